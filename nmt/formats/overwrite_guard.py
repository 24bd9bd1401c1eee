"""Keeps a command's output from overwriting the files of a model or a training run."""

import os
from pathlib import Path

from nmt.errors import UserError
from nmt.io.files import LOCK

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_FILES = (
    *_WEIGHTS,
    *("config.json", "*_config.json", "*.index.json"),
    *("*.model", "*.spm", "*.imported.json", "tokenizer.json", "vocab.json", "target_vocab.json", "merges.txt"),
    *("*.segmented.json", "source.factors.json", "added_tokens.json", "special_tokens_map.json"),
    *(LOCK, "metrics.jsonl", "progress.png", "run.yaml", "provenance.jsonl", "nmt-train.log", "trace.json"),
)
_FOLDERS = ("checkpoints", "prepared", "tensorboard")


def model_files(folder: Path) -> list[Path]:
    """The model's files at the top level of its folder. In the hub's cache, they are symbolic links."""
    return [path for pattern in _FILES for path in folder.glob(pattern)]


def reject_model_file(key: str, name: str) -> None:
    """Other files may be written in a model folder, as with `output=runs/ende/test.hyp`."""
    output = Path(name)
    for path in (Path(os.path.realpath(output.parent), output.name), Path(os.path.realpath(output))):
        owners = [parent.parent for parent in path.parents if parent.name in _FOLDERS and _is_run(parent.parent)]
        if any(map(path.match, _FILES)) and (_is_model(path.parent) or _is_run(path.parent)):
            owners.append(path.parent)
        if owners:
            raise UserError(f"{key}={name} belongs to the model in {owners[0]}; choose another {key}")


def _is_model(folder: Path) -> bool:
    has_config = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    return has_config and any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def _is_run(folder: Path) -> bool:
    return (folder / "prepared" / "manifest.json").is_file() or any(folder.glob("checkpoints/step-*.safetensors"))
