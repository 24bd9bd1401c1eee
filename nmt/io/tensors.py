"""Safetensors files with a checksum in their own header, so that one rename replaces both."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nmt.errors import DamagedFileError, UserError
from nmt.io.checksums import checksum
from nmt.io.files import atomic_path, catch_write_errors
from nmt.io.lazy_tensors import LazyTensor, map_safetensors, open_safetensors

# All metadata is JSON under one key: safetensors orders keys at random, and equal runs should give equal files.
_HEADER, _CHECKSUM = "nmt", "checksum"
_Stored = TypeVar("_Stored", Tensor, LazyTensor)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any] | None = None) -> None:
    stored, header = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, header or {}
    metadata = {_HEADER: json.dumps({_CHECKSUM: tensors_checksum(stored, header), **header})}
    write_safetensors(path, stored, metadata)


def write_safetensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a file without a checksum, as other libraries read it."""
    with catch_write_errors(path), atomic_path(path) as partial:
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(error) from None


def load_tensors(path: Path, hint: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the memory-mapped tensors and the header. `hint` tells the user what to do about a damaged file."""
    return _verified(map_safetensors, path, hint)


def open_tensors(path: Path, hint: str) -> dict[str, LazyTensor]:
    """Like `load_tensors`, but nothing stays in memory."""
    return _verified(open_safetensors, path, hint)[0]


def tensors_checksum(tensors: Mapping[str, _Stored], header: Mapping[str, Any]) -> str:
    return checksum(_checksum_buffers(tensors, header))


def _verified(
    read: Callable[[Path], tuple[dict[str, _Stored], dict[str, str]]], path: Path, hint: str
) -> tuple[dict[str, _Stored], dict[str, Any]]:
    try:
        tensors, metadata = read(path)
        header = dict(json.loads(metadata.get(_HEADER, "{}")))
    except (SafetensorError, TypeError, ValueError) as error:
        raise DamagedFileError(f"{path} is damaged ({' '.join(str(error).split())[:100]}); {hint}") from None
    except OSError as error:
        if not path.exists():
            raise DamagedFileError(f"{path} is missing; {hint}") from None
        raise UserError(f"cannot read {path}: {error.strerror or error}") from None
    if (stored := header.pop(_CHECKSUM, None)) and stored != tensors_checksum(tensors, header):
        raise DamagedFileError(f"{path} is damaged: it does not match its checksum; {hint}")
    return tensors, header


def _checksum_buffers(tensors: Mapping[str, _Stored], header: Mapping[str, Any]) -> Iterator[Any]:
    yield json.dumps(header).encode()
    for name in sorted(tensors):
        tensor = tensors[name]
        yield f"{name} {tensor.dtype} {list(tensor.shape)}".encode()
        for part in tensor.chunks() if isinstance(tensor, LazyTensor) else [tensor.detach()]:
            yield part.as_strided([part.numel()], [1]).view(torch.uint8).numpy()
