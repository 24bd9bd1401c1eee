"""What a checkpoint says of its run, and what becomes of a rerun that differs: it is applied, or it is refused."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import Any

from nmt.data.config import DataConfig
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import UserError, describe_changes
from nmt.formats.huggingface.files import WEIGHT_FILES, weight_files
from nmt.formats.resolve import find_local
from nmt.io.checksums import file_checksum
from nmt.io.lines import is_rereadable
from nmt.log import log
from nmt.models.base_config import ModelConfig
from nmt.options import walk_options
from nmt.train.config import TrainConfig, VectorsConfig

_FIXED_KEYS = (
    "data.vocab_size",
    "data.joint_vocab",
    "data.max_length",
    "data.batch_tokens",
    "data.batch_size",
    "data.copy_augmentation",
    "seed",
    "train.valid_beam",  # with another of these two, BLEU could not be compared with the best so far
    "train.valid_tokenize",
)
_UPDATE_KEYS = ("optim.", "model.", "train.label_smoothing", "train.edit_weight", "train.average_decay")
_BUDGET_KEYS = ("train.max_", "train.patience")
_RESULT_KEYS = (*_UPDATE_KEYS, *_BUDGET_KEYS, "train.valid_every", "train.valid_metric", "source_lang", "precision")


def migrated(saved: dict[str, Any], model: ModelConfig | None) -> dict[str, Any]:
    """An older checkpoint's identity. `model` is that in its run's config.json."""
    if not saved or "changeable" in saved:
        return saved
    if "lr" not in saved:  # the first name no rate and no optimizer, and have the batch size and `init` as typed
        settings = {key: value for key, value in saved["settings"].items() if value or key != "data.batch_tokens"}
        init = settings["init"] and Path(settings["init"]).resolve().name
        saved = saved | {"lr": None, "settings": settings | {"optim": "adam", "init": init}}
    changeable = {f"model.{key}": value for key, value in (model.options() if model else {}).items()}
    return saved | {"changeable": changeable | ({"optim.lr": saved["lr"]} if saved["lr"] else {})}


def fixed_settings(config: TrainConfig, own_tokenizers: Tokenizers | None) -> dict[str, Any]:
    """What may not change when a run resumes."""
    return {
        "model": config.model.architecture,
        **{f"model.{key}": value for key, value in config.model.shape_options().items()},
        **{key: attrgetter(key)(config) for key in _FIXED_KEYS},
        **_mixture(config.data),
        "data.tokenizer": f"checksum {own_tokenizers.digest()}" if own_tokenizers else None,
        "init": Path(config.init).resolve().name if config.init else None,
        "optim": config.optim.name,
        **_vectors(config.vectors),
    }


def changeable_settings(config: TrainConfig, valid_sets: Mapping[str, str]) -> dict[str, Any]:
    """What may change, and changes the result. Other keys decide only where and how fast the run goes."""
    options = {key: value for key, _, value in walk_options(config) if not key.startswith("model.")}
    options |= {f"model.{key}": value for key, value in config.model.options().items()}
    settings = {key: value for key, value in options.items() if key.startswith(_RESULT_KEYS)}
    settings["data.valid_sets"] = ", ".join(f"{name} ({text})" for name, text in sorted(valid_sets.items())) or None
    return dict(json.loads(json.dumps(settings)))


def origins(config: TrainConfig) -> dict[str, dict[str, str | None]]:
    """The files that the first weights come from. One that has gone, or is a pipe, has no checksum."""
    files = {key: [Path(path)] * is_rereadable(path) for key, path in _vector_files(config.vectors).items()}
    if config.init:
        folder = find_local(config.init)
        has_weights = folder and any((folder / name).is_file() for name in WEIGHT_FILES)
        files["init"] = [path for path in weight_files(folder) if path.is_file()] if folder and has_weights else []
    return {
        key: {
            "name": (name := str(attrgetter(key)(config))),
            "path": str(Path(name).resolve()),
            "checksum": " ".join(map(file_checksum, paths)) or None,
        }
        for key, paths in files.items()
    }


def refuse_another_run(out: Path, saved: dict[str, Any], config: TrainConfig, settings: dict[str, Any]) -> None:
    before = _unsaved_defaults(config) | saved["settings"]
    before |= {key: settings[key] for key in saved.get("origins", ()) if settings[key]}  # check_origins knows better
    if before["model"] != settings["model"]:  # another architecture's keys would only be noise
        before = {key: value for key, value in before.items() if not key.startswith("model.")}
    if changes := describe_changes(before, settings):
        raise _another_run(out, changes)


def refuse_other_code(out: Path, saved: dict[str, Any], config: TrainConfig, code_digest: str | None) -> None:
    if code_digest and saved.get("code_digest") not in (None, code_digest) and not config.allow_changed_code:
        raise UserError(
            f"the code of {config.model.target} has changed since the run in {out} was saved; put the old code back, "
            "choose another out, or add allow_changed_code=true to go on with the new code"
        )


def check_origins(out: Path, saved: dict[str, Any], config: TrainConfig, has_finished: bool) -> None:
    now = origins(config)
    for key, old in saved.get("origins", {}).items():
        new = now[key]
        is_same_place = old["name"] == new["name"] or old["path"] == new["path"]
        if (old["checksum"] == new["checksum"]) if old["checksum"] and new["checksum"] else is_same_place:
            continue
        if not is_same_place:
            raise _another_run(out, f"{key} was {old['name']}, and is now {new['name']}")
        if has_finished:
            raise _another_run(out, f"{key}={new['name']} has other weights than when the run began")
        # Refusing would strand the run whenever the one that it starts from trains on.
        log.warning(f"{key}={new['name']} has changed since this run began. The run goes on from its own checkpoint.")


def applied_changes(out: Path, saved: dict[str, Any], now: dict[str, Any], is_over: bool, has_finished: bool) -> str:
    """The changes that a resumed run takes on. Those that it has no step left to apply are refused."""
    before = saved["changeable"]
    too_late = {
        key: value for key, value in before.items() if has_finished or (is_over and key.startswith(_UPDATE_KEYS))
    }
    if not saved.get("has_finished"):  # a lower budget ends the run where it stands
        too_late = {key: value for key, value in too_late.items() if not key.startswith(_BUDGET_KEYS)}
    if changes := describe_changes(too_late, now):
        raise UserError(
            f"the run in {out} has finished, with other settings: {changes}; choose another out, or raise the budget "
            "or train.patience, whichever ended it, to go on with the new ones"
        )
    return describe_changes(before, now)


def _another_run(out: Path, changes: str) -> UserError:
    return UserError(f"{out} holds another run: {changes}; undo that, or choose another out")


def _unsaved_defaults(config: TrainConfig) -> dict[str, Any]:
    """What keys stood at in a checkpoint from before they existed."""
    shape = config.model.shape_options()
    model = {f"model.{key}": value for key, value in config.model.defaults().items() if key in shape}
    tags = {f"{key}.tag": None for key in config.data.corpora()}
    data = {"data.batch_size": None, "data.copy_augmentation": 0}
    return {**data, **_mixture(DataConfig()), **_vectors(VectorsConfig()), **tags, **model}


def _vector_files(vectors: VectorsConfig) -> dict[str, str]:
    return {f"vectors.{key}": path for key in ("src", "tgt") if (path := getattr(vectors, key))}


def _vectors(vectors: VectorsConfig) -> dict[str, Any]:
    names = {key: Path(path).name for key, path in _vector_files(vectors).items()}
    switches = {"vectors.freeze": vectors.freeze, "vectors.rescale": vectors.rescale}
    return {"vectors.src": None, "vectors.tgt": None, **names, **switches}


def _mixture(data: DataConfig) -> dict[str, Any]:
    """What decides, besides the text, which pairs an epoch holds and what they are scored against."""
    settings: dict[str, Any] = {"data.mix": sorted(data.mix)}
    for key, corpus in (data.corpora() | {"data.valid": data.valid}).items():
        settings |= {f"{key}.weight": corpus.weight, f"{key}.transforms": corpus.active_transforms()}
        settings[f"{key}.tag"] = corpus.source_prefix().rstrip() or None
        if "sample_subwords" in corpus.active_transforms():
            settings[f"{key}.sampling"] = corpus.sampling
        if "noise" in corpus.active_transforms():
            settings |= {f"{key}.noise.{name}": value for name, value in asdict(corpus.noise).items()}
    return settings
