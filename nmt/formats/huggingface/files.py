"""Which files make a checkpoint, and reading those that are JSON.

A checkpoint's tensors under their own names, mapped from disk where the format allows.
"""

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

from nmt.errors import UserError

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER_CONFIG, ADDED_TOKENS, TARGET_VOCAB = "tokenizer_config.json", "added_tokens.json", "target_vocab.json"
ADAPTER_CONFIG = "adapter_config.json"
# Of each of these lists, the first that a checkpoint has is read.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
TOKENIZER_FILES = {
    "marian": (("source.spm", "target.spm", "vocab.json"),),
    "t5": (("tokenizer.json",), ("spiece.model",), ("vocab.json", "merges.txt")),
    "bart": (("tokenizer.json",), ("vocab.json", "merges.txt")),
}
_POINTER = b"version https://git-lfs"
_CLASSES = {
    "marian": ("MarianMTModel", "MarianModel"),
    "t5": ("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model"),
    "bart": ("BartForConditionalGeneration", "BartModel"),
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames the file for whatever goes wrong with what it holds."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from None
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise UserError(f"{path} is damaged, or not of a kind that nmt reads: {cause}") from None


def read_json(path: Path, is_optional: bool = False) -> dict[str, Any]:
    if is_optional and not path.exists():
        return {}
    with reading(path):
        if not isinstance(content := json.loads(path.read_bytes()), dict):
            raise TypeError("it holds no JSON object")
        return content


def refuse_pointers(paths: list[Path]) -> None:
    """A clone that was made without Git LFS has a few lines of text in the place of each large file."""
    for path in paths:
        with reading(path), path.open("rb") as file:
            if file.read(len(_POINTER)) == _POINTER:
                raise UserError(f"{path} only points at its content; run git lfs pull in its folder")


def refuse_adapter(folder: Path, name: str | Path) -> None:
    """With PEFT installed, transformers applies the adapter, so the weights alone are another model."""
    if (folder / ADAPTER_CONFIG).exists():
        raise UserError(
            f"{name} has a PEFT adapter ({ADAPTER_CONFIG}), which nmt does not apply; "
            "merge it with merge_and_unload(), and save the model and its tokenizer in a new folder"
        )


def family(config: dict[str, Any], name: str | Path) -> str:
    """marian, t5 or bart. Any other is refused, and so is one of these with a head for another task."""
    kind, classes = str(config.get("model_type", "untyped")), config.get("architectures")
    classes = classes if isinstance(classes, list) else []
    if kind not in _CLASSES or (classes and not any(one in _CLASSES[kind] for one in classes)):
        what = f"{kind} ({', '.join(map(str, classes))})" if classes else kind
        what = " ".join(what.split())[:200]
        raise UserError(
            f"{name} has the architecture {what}; nmt loads only Marian, T5 and BART models that write text"
        )
    return kind


def tokenizer_files(folder: Path, kind: str) -> tuple[str, ...]:
    for names in TOKENIZER_FILES[kind]:
        if all((folder / name).is_file() for name in names):
            return names
    choices = ", or ".join(" and ".join(names) for names in TOKENIZER_FILES[kind])
    raise UserError(f"{folder} has no tokenizer; it needs {choices}")


def weight_files(folder: Path) -> list[Path]:
    """One file, or the shards that an index lists, whether or not those are there."""
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if not path:
        raise UserError(f"{folder} has no weights; it needs model.safetensors or pytorch_model.bin")
    if path.suffix != ".json":
        return [path]
    with reading(path):
        names = sorted(set(read_json(path)["weight_map"].values()))
        if strays := [name for name in names if Path(name).name != name]:
            raise ValueError(f"the shard {strays[0]} is not in its folder")
    return [folder / name for name in names]


class StoredTensors:
    """Names lose the "model." that only some checkpoints put before them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, Tensor] = {}
        self._origins: dict[str, tuple[Path, str]] = {}
        for path in weight_files(folder):
            for stored_name, tensor in _read(path).items():
                name = stored_name.removeprefix("model.")
                self.tensors[name], self._origins[name] = tensor, (path, stored_name)

    def borrow(self, name: str) -> Tensor:
        """For a tensor that is read once. It gets a mapping of its own, whose pages leave memory when it does."""
        path, stored_name = self._origins[name]
        if path.suffix != ".safetensors":
            return self.tensors[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(stored_name)
            return tensor

    def differ(self, one: str, other: str) -> bool:
        first, second = self.tensors[one], self.tensors[other]
        if first.data_ptr() == second.data_ptr():
            return False
        return not (first[:1].equal(second[:1]) and self.borrow(one).equal(self.borrow(other)))


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except UnpicklingError:
        raise UserError(f"cannot load {path}: it is damaged, or holds code, which nmt never runs") from None
    except Exception as error:  # a damaged pickle may raise anything
        raise UserError(f"cannot load {path}: {' '.join(str(error).split())[:200] or 'it is cut short'}") from None
    if not isinstance(content, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in content.items()):
        raise UserError(f"cannot load {path}: it holds more than tensors by their names")
    return content
