"""nmt-train"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nmt.cli.command import Command
from nmt.cli.runner.schema import Group, format_value
from nmt.cli.runner.sweep import Job
from nmt.errors import UserError
from nmt.log import log
from nmt.models.config import BUILT_IN, DEFAULT_PRESET, TransformerConfig, preset_names
from nmt.models.custom.config import CustomConfig
from nmt.train.config import TrainConfig, read_recipe, recipe_names
from nmt.train.optim.config import OPTIMIZERS, CustomOptimizerConfig


def _run(job: Job) -> None:
    from nmt.train.fit import fit_job  # late, so that --help does not wait for torch
    from nmt.train.run.folder import RunFolder

    out = fit_job(job.config, job.user_keys, job.siblings)
    if job.config.teacher and (table := RunFolder(out).comparison).exists() and os.environ.get("RANK", "0") == "0":
        print(table.read_text(encoding="utf-8"), end="")


def _custom_model(values: dict[str, Any], user_keys: Collection[str], config_names: Collection[str]) -> CustomConfig:
    """A class gets the options that the user set. A Transformer's subclass gets those of a preset or a recipe too."""
    composed, recipes = values["model"], [one for one in recipe_names() if f"recipe/{one}" in config_names]
    class_keys = {key.split(".")[1] for key in user_keys if key.startswith("model.")}
    config = CustomConfig(**{key: value for key, value in composed.items() if key in class_keys})
    has_preset = "model" in user_keys and any(f"model/_{name}" in config_names for name in BUILT_IN)
    is_subclass = (has_preset or recipes) and "model/_transformer" in config_names and config.extends_transformer
    if has_preset and (values.get("init") or not is_subclass):
        raise UserError(f"{'init' if is_subclass else 'model._target_'} takes the place of a preset; leave out model=")
    if is_subclass:
        default = TransformerConfig()
        from_init = default.shape_options() if values.get("init") else {}
        changed = {key: composed[key] for key, value in default.options().items() if composed.get(key, value) != value}
        config = config.replace(**{key: value for key, value in changed.items() if key not in from_init})
    for recipe in recipes:
        options = read_recipe(recipe)[1].get("model", {})
        if ignored := [key for key in options if key not in config.arguments and (not is_subclass or key in changed)]:
            listed = " ".join(f"model.{key}={format_value(options[key])}" for key in ignored)
            log.warning(
                f"These options of recipe={recipe} do not apply to {'init' if is_subclass else 'a class of your own'}: "
                f"{listed}. Set any that it takes yourself."
            )
    return config


def _custom_optimizer(
    values: dict[str, Any], user_keys: Collection[str], config_names: Collection[str]
) -> CustomOptimizerConfig:
    """A class gets the options that the user set. A recipe's schedule applies too, but not what it tunes for Adam."""
    if "optim" in user_keys and any(f"optim/{name}" in config_names for name in OPTIMIZERS):
        raise UserError("optim._target_ takes the place of a built-in optimizer; leave out optim=")
    keys = {key.split(".")[1] for key in user_keys if key.startswith("optim.")}
    keys |= {"schedule", "warmup_steps", "clip_norm"}
    for recipe in (one for one in recipe_names() if f"recipe/{one}" in config_names):
        options = read_recipe(recipe)[1].get("optim", {})
        if listed := " ".join(f"optim.{key}={format_value(options[key])}" for key in options if key not in keys):
            log.warning(f"These options of recipe={recipe} do not apply to optim._target_: {listed}.")
    return CustomOptimizerConfig(**{key: value for key, value in values["optim"].items() if key in keys})


def _use_subfolder(job: Job) -> None:
    job.config.out = str(Path(job.config.out, job.name))


def _print_scores(finished: list[Job]) -> None:
    from nmt.train.run.best_model import score_table

    outs = {job.name: out for job in finished if (out := job.path("out"))}
    if outs and os.environ.get("RANK", "0") == "0":  # torchrun's other ranks would repeat it
        print(score_table(outs))


main = Command(
    name="nmt-train",
    summary="Train a model that translates or corrects text. The same command again resumes the run.",
    example="nmt-train data.train.src=train.en data.train.tgt=train.de out=runs/ende train.max_epochs=4",
    schema=TrainConfig,
    run=_run,
    groups={
        "model": Group(
            DEFAULT_PRESET,
            f"One of {', '.join(preset_names())}. For a class of your own, such as a subclass of "
            "nmt.Transformer, give model._target_=module.Class, and its arguments as model.* options.",
            {f"_{name}": schema for name, schema in BUILT_IN.items()},
            custom=_custom_model,
        ),
        "optim": Group(
            "auto",
            f"One of {', '.join(OPTIMIZERS)}. auto picks muon where it is expected to do better, else adam. For any "
            "torch optimizer, give optim._target_=module.Class, and its arguments as optim.* options.",
            OPTIMIZERS,
            custom=_custom_optimizer,
        ),
        "recipe": Group(None, f"A set of defaults for a task: {', '.join(recipe_names())}. Add --cfg job to see them."),
    },
    outputs=("out",),
    relocate=_use_subfolder,
    summarize=_print_scores,
).main

if __name__ == "__main__":  # for torchrun -m nmt.cli.train
    main()
