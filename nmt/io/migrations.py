"""Upgrades for files that older releases stored, with a section for each format.

Each function takes what was read from a file and writes nothing, so the rest of nmt sees only the current version.
"""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

# Model folder (config.json). Versions 2 to 4 added model options, whose defaults mean what an older folder meant.

_ADDED_MODEL_FIELDS: dict[str, Any] = {
    "corrects": False,  # version 2
    "source_lang": None,  # version 5, as are the rest
    "target_lang": None,
    "split_sentences": True,
    "summarises": False,
    "tags": [],
    "inherited_tags": [],
    "subwords": None,
    "tokenized": None,
    "min_confidence": 0.0,
    "file_checksums": {},
}


def migrate_model_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add the top-level fields that an older config.json lacks."""
    return _ADDED_MODEL_FIELDS | manifest


def migrate_model_options(options: dict[str, Any], flags: Collection[str]) -> dict[str, Any]:
    """Give the options their declared types. `flags` names the boolean ones.

    Older releases stored what a Python caller passed, such as 1 or "true" for a flag, and True for a count.
    """
    return {
        name: bool(value) if name in flags else int(value) if isinstance(value, bool) else value
        for name, value in options.items()
    }


# Training checkpoint. Its identity says which run it belongs to, and its state has an entry for each part of the run.

_ADDED_IDENTITY_FIELDS: dict[str, Any] = {
    "origins": {},
    "tokenizers": None,
    "code_digest": None,
    "has_finished": False,
    "init_tags": None,
}
# What a run did before each of these options existed.
_ADDED_RUN_OPTIONS: dict[str, Any] = {
    "data.batch_size": None,
    "data.copy_augmentation": 0,
    "data.grow_vocab": True,
    "data.mix": [],
    "data.temperature": 1.0,
    **{f"data.{corpus}.weight": 1.0 for corpus in ("train", "valid")},
    **{f"data.{corpus}.transforms": [] for corpus in ("train", "valid")},
    **{f"data.{corpus}.tag": None for corpus in ("train", "valid")},
    "train.freeze": None,
    "vectors.src": None,
    "vectors.tgt": None,
    "vectors.freeze": False,
    "vectors.rescale": True,
}


def migrate_run_identity(identity: dict[str, Any]) -> dict[str, Any]:
    """Add the fields and options that an older identity lacks, except `changeable`."""
    settings = identity["settings"]
    if "lr" not in identity:  # the earliest name no learning rate or optimizer, and store two options as typed
        settings = {key: value for key, value in settings.items() if value or key != "data.batch_tokens"}
        settings |= {"optim": "adam", "init": settings["init"] and Path(settings["init"]).resolve().name}
        identity = identity | {"lr": None}
    tags = {f"data.mix.{name}.tag": None for name in settings.get("data.mix", ())}
    noise = {key.removesuffix("rate") + "english": False for key in settings if key.endswith(".noise.rate")}
    return _ADDED_IDENTITY_FIELDS | identity | {"settings": _ADDED_RUN_OPTIONS | tags | noise | settings}


def migrate_changeable_options(identity: dict[str, Any], model_options: dict[str, Any]) -> dict[str, Any]:
    """Add `changeable` to an identity that lacks it. `model_options` are those in the run's config.json."""
    changeable = {f"model.{key}": value for key, value in model_options.items()}
    return {"changeable": changeable | ({"optim.lr": identity["lr"]} if identity["lr"] else {})} | identity


def migrate_training_state(state: dict[str, Any]) -> dict[str, Any]:
    """Add the EMA (version 2), the frozen rows (version 3) and the checksum of metrics.jsonl."""
    parts = {"updater": {"frozen": {}} | state["updater"], "report": {"checksum": None} | state["report"]}
    return {"average": {}} | state | parts


def migrate_best_entry(history: list[dict[str, Any]], events: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Find the scores that an older weights file lacks. metrics.jsonl's `events` may be ahead of the checkpoints."""
    logged = [event | {"loss": event["valid_loss"]} for event in events if event.get("best")]
    return max([entry for entry in history if entry["is_best"]] + logged, key=lambda entry: entry["step"], default=None)


# Prepared data (manifest.json).

_ADDED_PREPARED_FIELDS: dict[str, Any] = {
    "sizes": {},  # version 2; empty means one corpus, data.train, with all the stored pairs
    "has_gold": False,  # version 2
    "tags": {},  # version 3
    "copy_augmentation": 0,  # version 4, as are the rest
    "extended_from": None,
    "languages": {},
    "file_checksums": {},
}


def migrate_prepared_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that an older manifest of prepared data lacks."""
    return _ADDED_PREPARED_FIELDS | manifest


# nmt-embed's tokens or shards (manifest.json). Its older checkpoints need no upgrade: they lack only their checksums.


def migrate_embed_manifest(manifest: dict[str, Any]) -> dict[str, Any] | None:
    """Upgrade version 1, which has no checksums, and calls its digest "checksum". Return None for a newer one."""
    if manifest["format_version"] != 1 or "digest" in manifest:  # with a digest, the version number is damaged
        return None
    return manifest | {"digest": manifest.get("checksum"), "checksums": {}}


def migrate_embed_inputs(
    manifest: dict[str, Any], inputs: Sequence[tuple[str, os.stat_result | None]], fingerprints: list[str | None]
) -> list[Any]:
    """Return the fingerprints of the files that the folder was made from.

    Version 1 stores each file's name, size and mtime instead. If `inputs` match those, their `fingerprints` apply.
    """
    stamps = [stat and [Path(path).name, stat.st_size, stat.st_mtime_ns] for path, stat in inputs]
    stored = manifest["origin"]["files"]
    return fingerprints if manifest["format_version"] == 1 and stored == stamps else stored
