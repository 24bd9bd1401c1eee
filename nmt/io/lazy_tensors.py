"""Stored tensors that are read a few rows at a time, so that a large model is never in memory twice.

A memory map would keep each page resident once it is read. A file stays open, so replacing it changes nothing.
"""

import json
import os
import struct
import weakref
import zipfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from nmt.errors import UserError

_CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """Indexing it with a range of rows returns them in new memory."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[int, int], Tensor]  # from the first row and the end
    origin: Hashable = None  # if two tensors have the same one, they are tied

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        def read(start: int, end: int) -> Tensor:
            return torch.atleast_1d(tensor.detach())[start:end].clone(memory_format=torch.contiguous_format)

        return cls(tensor.shape, tensor.dtype, read, (tensor.data_ptr(), tensor.shape, tensor.stride()))

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def __getitem__(self, rows: slice) -> Tensor:
        start, end, _ = rows.indices(len(self))
        if end <= start or not self.shape.numel():
            return torch.empty(max(end - start, 0), *self.shape[1:], dtype=self.dtype, device="cpu")
        return self.read(start, end)

    def load(self) -> Tensor:
        return self[:].view(self.shape)

    def chunks(self) -> Iterator[Tensor]:
        rows = max(_CHUNK_ELEMENTS // max(self.shape[1:].numel(), 1), 1)
        return (self[start : start + rows] for start in range(0, len(self), rows))

    def column_sums(self) -> Tensor:
        """In fp32. A list of partial sums would pin the freed chunks in the heap, up to the tensor's whole size."""
        total = torch.zeros(self.shape[1:], dtype=torch.float32, device="cpu")
        for rows in self.chunks():
            total += rows.sum(0, dtype=torch.float32)
        return total

    def equals(self, other: "LazyTensor") -> bool:
        if self is other or (self.origin is not None and self.origin == other.origin):
            return True
        return self.shape == other.shape and all(map(torch.equal, self.chunks(), other.chunks()))

    def map(self, function: Callable[[Tensor], Tensor]) -> "LazyTensor":
        """Apply a function that changes each row by itself, in fp32."""
        return LazyTensor(self.shape, torch.float32, lambda start, end: function(self.read(start, end).float()))

    def skip(self, rows: int) -> "LazyTensor":
        shape = torch.Size([len(self) - rows, *self.shape[1:]])
        return replace(self, shape=shape, read=lambda start, end: self.read(start + rows, end + rows), origin=None)


Weight = Tensor | LazyTensor


def as_tensor(weight: Weight) -> Tensor:
    return weight.load() if isinstance(weight, LazyTensor) else weight


def load_all(tensors: Mapping[str, LazyTensor]) -> dict[str, Tensor]:
    return {name: tensor.load() for name, tensor in tensors.items()}


def concatenate(first: LazyTensor, second: LazyTensor) -> LazyTensor:
    def read(start: int, end: int) -> Tensor:
        middle = len(first)
        return torch.cat([first[start:end], second[max(start - middle, 0) : max(end - middle, 0)]])

    shape = torch.Size([len(first) + len(second), *first.shape[1:]])
    return LazyTensor(shape, torch.promote_types(first.dtype, second.dtype), read)


def map_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the memory-mapped tensors and the metadata."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118


def open_safetensors(path: Path) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Return the tensors and the metadata. The library checks the file, but does not tell where a tensor is."""
    while True:
        file = _File(path)
        mapped, metadata = map_safetensors(path)
        if file.is_current():  # or else it was replaced in between
            break
    start = 8 + int.from_bytes(file.read(0, 8).numpy(), "little")
    header = json.loads(file.read(8, start - 8).numpy().tobytes())
    tensors = {name: file.tensor(start + header[name]["data_offsets"][0], like) for name, like in mapped.items()}
    return tensors, metadata


def open_pickled(path: Path) -> dict[str, LazyTensor]:
    """Open a state dict of `torch.save`, running no code. One from before torch 1.6 is read whole."""
    if zipfile.is_zipfile(path):
        file, content = _File(path), _unpickle(path, "meta")
        starts = {name: like.untyped_storage()._checkpoint_offset for name, like in content.items()}
        if _stored_members(path, file).issuperset(starts.values()):  # torch's offsets are wrong after another zip tool
            return {
                name: file.tensor(starts[name] + one.storage_offset() * one.itemsize, one)
                for name, one in content.items()
            }
    return {name: LazyTensor.of(tensor) for name, tensor in _unpickle(path, "cpu").items()}


def _unpickle(path: Path, device: str) -> dict[str, Any]:
    content = torch.load(path, map_location=device, weights_only=True)
    if not isinstance(content, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in content.items()):
        raise TypeError("it is not a state dict of tensors")
    return content


def _stored_members(path: Path, file: "_File") -> set[int]:
    """Where each uncompressed member's data start: after 30 bytes of header, a name and an extra field."""
    with zipfile.ZipFile(path) as archive:
        headers = [one.header_offset for one in archive.infolist() if one.compress_type == zipfile.ZIP_STORED]
    return {start + 30 + sum(struct.unpack("<HH", file.read(start + 26, 4).numpy().data)) for start in headers}


class _File:
    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("rb")
        self._last_strided = (0, 0), torch.empty(0)
        weakref.finalize(self, self._file.close)

    def is_current(self) -> bool:
        return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())

    def read(self, offset: int, size: int) -> Tensor:
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._file.seek(offset)
        if self._file.readinto(buffer.numpy().data) < size:
            raise UserError(f"cannot load {self._path}: it is truncated")
        return buffer

    def tensor(self, offset: int, like: Tensor) -> LazyTensor:
        """The tensor at this offset, with the shape, dtype and strides of `like`."""
        shape, dtype, strides = like.shape, like.dtype, like.stride()
        read = partial(self._read_rows, offset, shape[1:], dtype)
        if not like.is_contiguous():
            read = partial(self._read_strided, offset, shape, strides, dtype)
        return LazyTensor(shape, dtype, read, (self, offset, shape, strides))

    def _read_rows(self, offset: int, row: torch.Size, dtype: torch.dtype, start: int, end: int) -> Tensor:
        size = row.numel() * dtype.itemsize
        return self.read(offset + start * size, (end - start) * size).view(dtype).view(-1, *row)

    def _read_strided(
        self, offset: int, shape: torch.Size, strides: Sequence[int], dtype: torch.dtype, start: int, end: int
    ) -> Tensor:
        """Converters from TensorFlow saved transposed matrices. Each row spans all of one, so the last is kept."""
        size = (1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))) * dtype.itemsize
        if self._last_strided[0] != (offset, size):
            self._last_strided = (offset, size), self.read(offset, size)
        return LazyTensor.of(self._last_strided[1].view(dtype).as_strided(shape, strides))[start:end]
