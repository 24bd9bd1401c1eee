"""Finding and reading a checkpoint's JSON files and weight files."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from nmt.errors import UserError, shorten

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER_CONFIG, ADDED_TOKENS, TARGET_VOCAB = "tokenizer_config.json", "added_tokens.json", "target_vocab.json"
ADAPTER_CONFIG = "adapter_config.json"
# The first that exists is read. An index lists shards.
WEIGHT_FILES = [name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def blame(path: Path) -> Iterator[None]:
    """Turn any error in reading or interpreting `path` into a UserError that names it."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from None
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else shorten(error)
        raise UserError(f"{path} is damaged, or not of a kind that nmt reads: {cause}") from None


def read_json(path: Path, is_optional: bool = False) -> dict[str, Any]:
    if is_optional and not path.exists():
        return {}
    with blame(path):
        if not isinstance(content := json.loads(path.read_bytes()), dict):
            raise TypeError("it holds no JSON object")
        return content


def reject_lfs_pointers(paths: list[Path]) -> None:
    """A clone made without Git LFS has a few lines of text instead of each large file."""
    for path in paths:
        with blame(path), path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UserError(f"{path} is only a Git LFS pointer; run git lfs pull in its folder")


def reject_adapter(folder: Path, name: str | Path) -> None:
    """With PEFT installed, transformers applies the adapter, so the base weights alone would be a different model."""
    if (folder / ADAPTER_CONFIG).exists():
        raise UserError(
            f"{name} has a PEFT adapter ({ADAPTER_CONFIG}), which nmt does not apply; "
            "merge it with merge_and_unload(), and save the model and its tokenizer in a new folder"
        )


def weight_files(folder: Path) -> list[Path]:
    """The weight file, or the shards that an index lists, whether or not they exist."""
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if not path:
        raise UserError(f"{folder} has no weights; it needs model.safetensors or pytorch_model.bin")
    if path.suffix != ".json":
        return [path]
    with blame(path):
        names = sorted(set(read_json(path)["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise ValueError(f"the shard {outside[0]} is not in its folder")
    return [folder / name for name in names]


class StoredTensors:
    """A checkpoint's tensors, memory-mapped if the format allows. The optional "model." prefix is removed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, Tensor] = {}
        self._origins: dict[str, tuple[Path, str]] = {}
        for path in weight_files(folder):
            for stored_name, tensor in _read_tensors(path).items():
                name = stored_name.removeprefix("model.")
                self.tensors[name], self._origins[name] = tensor, (path, stored_name)

    def load(self, name: str) -> Tensor:
        """Map one tensor separately, so that its pages are released as soon as it is freed."""
        path, stored_name = self._origins[name]
        if path.suffix != ".safetensors":
            return self.tensors[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(stored_name)
            return tensor

    def differ(self, name: str, other_name: str) -> bool:
        first, second = self.tensors[name], self.tensors[other_name]
        if first.data_ptr() == second.data_ptr():
            return False
        return not (first[:1].equal(second[:1]) and self.load(name).equal(self.load(other_name)))


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except UnpicklingError:
        raise UserError(f"cannot load {path}: it is damaged, or holds code, which nmt never runs") from None
    except Exception as error:  # a damaged pickle may raise anything
        raise UserError(f"cannot load {path}: {shorten(error) or 'it is truncated'}") from None
    if not isinstance(content, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in content.items()):
        raise UserError(f"cannot load {path}: it is not a state dict of tensors")
    return content
