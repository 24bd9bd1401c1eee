"""Resume checks. A checkpoint stores its run's identity, and each difference in a rerun is applied or rejected."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import Any

from nmt.data.config import DataConfig
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import UserError, describe_changes
from nmt.formats.huggingface.files import ADAPTER_FILES, WEIGHT_FILES, weight_files
from nmt.formats.resolve import find_local
from nmt.io.checksums import file_checksum
from nmt.io.lines import is_rereadable
from nmt.log import log
from nmt.options import walk_options
from nmt.train.config import TrainConfig, VectorsConfig
from nmt.train.hooks.metric import ValidMetric
from nmt.train.languages import model_languages
from nmt.train.optim.config import CustomOptimizerConfig

_FIXED_OPTIONS = (
    "data.vocab_size",
    "data.joint_vocab",
    "data.grow_vocab",
    "data.temperature",
    "data.max_length",
    "data.batch_tokens",
    "data.batch_size",
    "data.copy_augmentation",
    "seed",
    "train.valid_beam",  # if these two changed, BLEU would not be comparable with the best so far
    "train.valid_tokenize",
)
_UPDATE_OPTIONS = ("optim.", "model.", "train.label_smoothing", "train.edit_weight", "train.average_decay")
_BUDGET_OPTIONS = ("train.max_", "train.patience")
_OTHER_OPTIONS = ("train.valid_every", "train.valid_metric", "source_lang", "target_lang", "precision")
_CHANGEABLE_OPTIONS = _UPDATE_OPTIONS + _BUDGET_OPTIONS + _OTHER_OPTIONS


def fixed_options(
    user_tokenizers: Tokenizers | None, has_language_tokens: bool, teacher: str | None, config: TrainConfig
) -> dict[str, Any]:
    """The options that must not change when a run resumes."""
    return {
        "model": config.model.architecture,
        **{f"model.{key}": value for key, value in config.model.shape_options().items()},
        **{key: attrgetter(key)(config) for key in _FIXED_OPTIONS},
        **_corpus_options(config.data, has_language_tokens),
        "train.freeze": sorted({*config.train.freeze}) if config.train.freeze else None,
        "data.tokenizer": f"checksum {user_tokenizers.digest()}" if user_tokenizers else config.data.tokenizer or None,
        "init": Path(config.init).resolve().name if config.init else None,
        "teacher": teacher,  # a digest
        **_optimizer_options(config),
        **{key: Path(path).name if path else None for key, path in _vector_files(config.vectors).items()},
        "vectors.freeze": config.vectors.freeze,
        "vectors.rescale": config.vectors.rescale,
    }


def changeable_options(config: TrainConfig, metric: ValidMetric, valid_sets: Mapping[str, str]) -> dict[str, Any]:
    """The options that affect the result but may change on resuming. All others affect only devices and speed."""
    options = {
        key: value for key, spec, value in walk_options(config) if spec.metadata and not key.startswith("model.")
    }
    options |= {f"model.{key}": value for key, value in config.model.options().items()}
    options |= model_languages(config.data)
    settings = {key: value for key, value in options.items() if key.startswith(_CHANGEABLE_OPTIONS)}
    if metric.digest:
        settings["train.valid_metric"] = f"{metric.name} (code {metric.digest})"
        settings["train.lower_is_better"] = metric.lower_is_better
    settings["data.valid_sets"] = ", ".join(f"{name} ({text})" for name, text in sorted(valid_sets.items())) or None
    return dict(json.loads(json.dumps(settings)))


def weight_origins(config: TrainConfig) -> dict[str, dict[str, str | None]]:
    """Identify the files that the initial weights come from. A missing file or a pipe has no checksum."""
    files = {key: [Path(path)] * is_rereadable(path) for key, path in _vector_files(config.vectors).items() if path}
    if config.init:
        folder = find_local(config.init)
        has_weights = folder and any((folder / name).is_file() for name in WEIGHT_FILES)
        paths = weight_files(folder) if folder and has_weights else []
        files["init"] = [*filter(Path.is_file, [*paths, *(folder / name for name in ADAPTER_FILES if folder)])]
    return {
        key: {
            "name": (name := str(attrgetter(key)(config))),
            "path": str(Path(name).resolve()),
            "checksum": " ".join(map(file_checksum, paths)) or None,
        }
        for key, paths in files.items()
    }


def check_same_run(out: Path, saved: dict[str, Any], config: TrainConfig, settings: dict[str, Any]) -> None:
    shape = config.model.shape_options()  # an option that the model has gained since the checkpoint had its default
    before = {f"model.{key}": value for key, value in config.model.defaults().items() if key in shape}
    before |= saved["settings"]
    before |= {key: settings[key] for key in saved["origins"] if settings[key]}  # check_origins compares these
    if before["model"] != settings["model"]:  # another architecture's options would only clutter the message
        before = {key: value for key, value in before.items() if not key.startswith("model.")}
    if any(before.get(key) != settings.get(key) for key in ("optim", "optim._target_")):  # as would these
        before = {
            key: value for key, value in before.items() if not key.startswith("optim.") or key == "optim._target_"
        }
    if changes := describe_changes(before, settings):
        raise _another_run(out, changes)


def check_same_code(out: Path, saved: dict[str, Any], config: TrainConfig, code_digest: str | None) -> None:
    if code_digest and saved["code_digest"] not in (None, code_digest) and not config.allow_changed_code:
        raise UserError(
            f"the code of {config.model.target} has changed since the run in {out} was saved; put the old code back, "
            "choose another out, or add allow_changed_code=true to go on with the new code"
        )


def check_origins(out: Path, saved: dict[str, Any], config: TrainConfig, has_finished: bool) -> None:
    now = weight_origins(config)
    for key, old in saved["origins"].items():
        new = now[key]
        is_same_path = old["name"] == new["name"] or old["path"] == new["path"]
        if (old["checksum"] == new["checksum"]) if old["checksum"] and new["checksum"] else is_same_path:
            continue
        if not is_same_path:
            raise _another_run(out, f"{key} was {old['name']}, and is now {new['name']}")
        if has_finished:
            raise _another_run(out, f"{key}={new['name']} has other weights than when the run began")
        # Only warn. Otherwise this run could not resume once its `init` run had trained further.
        log.warning(f"{key}={new['name']} has changed since this run began. The run goes on from its own checkpoint.")


def check_changes(out: Path, saved: dict[str, Any], now: dict[str, Any], is_over: bool, has_finished: bool) -> str:
    """Describe the options that change on resuming. Reject a change that no remaining step would apply."""
    before = saved["changeable"]
    too_late = [key for key in before if has_finished or (is_over and key.startswith(_UPDATE_OPTIONS))]
    if not saved["has_finished"]:  # a lower budget just ends the run
        too_late = [key for key in too_late if not key.startswith(_BUDGET_OPTIONS)]
    if changes := describe_changes({key: before[key] for key in too_late}, now):
        raise UserError(
            f"the run in {out} has finished, with other settings: {changes}; choose another out, or raise the budget "
            "or train.patience, whichever ended it, to go on with the new ones"
        )
    return describe_changes(before, now)


def _another_run(out: Path, changes: str) -> UserError:
    return UserError(f"{out} holds another run: {changes}; undo that, or choose another out")


def _optimizer_options(config: TrainConfig) -> dict[str, Any]:
    fixed = config.optim.fixed_options if isinstance(config.optim, CustomOptimizerConfig) else {}
    return {"optim": config.optim.name, **{f"optim.{key}": value for key, value in fixed.items()}}


def _vector_files(vectors: VectorsConfig) -> dict[str, str | None]:
    return {"vectors.src": vectors.src, "vectors.tgt": vectors.tgt}


def _corpus_options(data: DataConfig, has_language_tokens: bool) -> dict[str, Any]:
    """The options that determine, with the text, an epoch's pairs and the validation references."""
    settings: dict[str, Any] = {"data.mix": sorted(data.mix)}
    for key, corpus in (data.corpora() | {"data.valid": data.valid}).items():
        settings |= {f"{key}.weight": corpus.weight, f"{key}.transforms": corpus.active_transforms()}
        settings[f"{key}.tag"] = corpus.source_prefix().rstrip() or None
        if has_language_tokens:
            settings |= {f"{key}.source_lang": corpus.languages.source, f"{key}.target_lang": corpus.languages.target}
        if "sample_subwords" in corpus.active_transforms():
            settings[f"{key}.sampling"] = corpus.sampling
        if "noise" in corpus.active_transforms():
            settings |= {f"{key}.noise.{name}": value for name, value in asdict(corpus.noise).items()}
    return settings
