"""nmt-train"""

import os
from pathlib import Path

from nmt.cli.command import Command
from nmt.cli.schema import Group
from nmt.cli.sweep import Job
from nmt.models.config import BUILT_IN, DEFAULT_PRESET, preset_names
from nmt.models.custom.config import CustomConfig
from nmt.train.config import TrainConfig, recipe_names
from nmt.train.optim.config import OPTIMIZERS


def _run(job: Job) -> None:
    from nmt.train.fit import fit_job  # late, so that --help does not wait for torch

    fit_job(job.config, job.user_keys, job.siblings)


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
            f"One of {', '.join(preset_names())}. For a class of your own, give model._target_=module.Class, "
            "and its arguments as model.* options.",
            {f"_{name}": schema for name, schema in BUILT_IN.items()},
            custom=CustomConfig,
        ),
        "optim": Group(
            "auto",
            f"One of {', '.join(OPTIMIZERS)}. auto picks muon where it is expected to do better, else adam.",
            OPTIMIZERS,
        ),
        "recipe": Group(None, f"A set of defaults for a task: {', '.join(recipe_names())}. Add --cfg job to see them."),
    },
    outputs=("out",),
    relocate=_use_subfolder,
    summarize=_print_scores,
).main

if __name__ == "__main__":  # for torchrun -m nmt.cli.train
    main()
