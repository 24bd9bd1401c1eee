"""Finding and reading a checkpoint's JSON files and weight files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from nmt.errors import UserError, shorten
from nmt.io.lazy_tensors import LazyTensor, open_pickled, open_safetensors

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER_CONFIG, ADDED_TOKENS, TARGET_VOCAB = "tokenizer_config.json", "added_tokens.json", "target_vocab.json"
SPECIAL_TOKENS_MAP, ADAPTER_CONFIG = "special_tokens_map.json", "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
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


def open_weights(folder: Path) -> dict[str, LazyTensor]:
    """A checkpoint's tensors. The optional "model." prefix is removed."""
    tensors = (item for path in weight_files(folder) for item in open_file(path).items())
    return {name.removeprefix("model."): tensor for name, tensor in tensors}


def open_file(path: Path) -> dict[str, LazyTensor]:
    try:
        return open_safetensors(path)[0] if path.suffix == ".safetensors" else open_pickled(path)
    except UnpicklingError:
        raise UserError(f"cannot load {path}: it is damaged, or holds code, which nmt never runs") from None
    except Exception as error:  # a damaged pickle may raise anything
        raise UserError(f"cannot load {path}: {shorten(error) or 'it is truncated'}") from None
