"""Collectives through shared memory, for the ranks on one machine.

Gloo's go through TCP and two more threads. That takes a millisecond to begin, and then cores that should be computing.
"""

import mmap
import os
import secrets
import select
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 64  # a cache line, so that no two ranks write to one
MOST_GATHERED_BYTES = 2000  # the smallest pipe holds two such messages, so no rank waits to write
_WINDOW_BYTES = 2**22  # of a tensor that is reduced at a time, so that it stays in the cache
_SMALLEST_PIECE_BYTES = 2**18  # of a window, among many ranks


class _Offer(NamedTuple):
    """A rank's open files, for the others to open."""

    name: str  # of its memory
    memory: Path
    pipes: dict[int, Path]  # by the rank that is to write


class SharedMemoryGroup:
    """The memory is anonymous, so it ends with a killed run, and a container's small /dev/shm is no limit.

    Each pair of ranks has a pipe each way, to wait on. Unlike a semaphore, it tells when the other end has died.
    """

    def __init__(self, index: int, count: int, timeout: timedelta) -> None:
        self.index, self.count, self._timeout = index, count, timeout
        self._others = [rank for rank in range(count) if rank != index]
        self._readers: list[Connection] = []
        self._writers: list[Connection] = []
        self._files, self._size = ExitStack(), 0
        self._slots: Tensor | None = None

    def connect(self, gather: Callable[[Any], Sequence[Any]]) -> bool:
        """Whether all have reached each other, which takes Linux's /proc. `gather` gives each one's value."""
        with ExitStack() as until_opened:
            offer, is_connected = None, False
            with suppress(AttributeError, OSError):
                offer = self._offer(until_opened)
            if all(offers := gather(offer)):
                with suppress(OSError):
                    self._open(offers)
                    is_connected = True
            return all(gather(is_connected))

    def _offer(self, until_opened: ExitStack) -> _Offer:
        until_opened.callback(os.close, memory := os.memfd_create(name := f"nmt-{secrets.token_hex()}"))
        folder, pipes = Path(f"/proc/{os.getpid()}/fd"), {}
        for rank in self._others:
            reader, writer = Pipe(duplex=False)
            self._readers.append(self._files.enter_context(reader))
            pipes[rank] = folder / str(until_opened.enter_context(writer).fileno())
        return _Offer(name, folder / str(memory), pipes)

    def _open(self, offers: Sequence[_Offer]) -> None:
        for offer in offers:
            if offer.name not in offer.memory.readlink().name:  # in a container or on a clone, that id is another's
                raise FileNotFoundError(offer.memory)
        self._memory = self._files.enter_context(offers[0].memory.open("r+b"))
        for rank in self._others:
            writer = Connection(os.open(offers[rank].pipes[self.index], os.O_WRONLY), readable=False)
            self._writers.append(self._files.enter_context(writer))

    def close(self) -> None:
        self._files.close()

    def all_gather(self, content: bytes) -> list[bytes]:
        """Of at most `MOST_GATHERED_BYTES`."""
        try:
            for writer in self._writers:
                writer.send_bytes(content)
            if not all(map(self._is_ready, self._readers)):
                raise RuntimeError(f"another rank has not answered in {self._timeout}")
            contents = [reader.recv_bytes() for reader in self._readers]
        except (EOFError, BrokenPipeError):
            raise RuntimeError("another rank has closed its connection") from None
        contents.insert(self.index, content)
        return contents

    def _is_ready(self, reader: Connection) -> bool:
        (poller := select.poll()).register(reader, select.POLLIN)  # its own `poll` takes several times as long
        return bool(poller.poll(self._timeout.total_seconds() * 1000))

    def barrier(self) -> None:
        self.all_gather(b"")

    def allocate(self, size: int) -> Tensor:
        """Bytes that all the ranks see."""
        start, self._size = self._size, self._size + size + -size % mmap.ALLOCATIONGRANULARITY
        if self.index == 0:
            self._memory.truncate(self._size)
        self.barrier()
        return torch.frombuffer(mmap.mmap(self._memory.fileno(), size, offset=start), dtype=torch.uint8)

    def average(self, flat: Tensor) -> None:
        """In place, as a reduce-scatter and an all-gather. Each piece is summed by one rank, so all get equal bits."""
        own, count = self.index, self.count
        if self._slots is None:
            piece = max(_WINDOW_BYTES // count // ALIGNMENT * ALIGNMENT, _SMALLEST_PIECE_BYTES)
            self._slots = self.allocate(count**2 * piece)
        slots = self._slots.view(flat.dtype).view(count, count, -1)  # [writer, piece, numbers]
        for window in flat.split(slots[0].numel()):
            pieces = window.tensor_split(count)
            for rank in self._others:
                slots[own, rank, : len(pieces[rank])].copy_(pieces[rank])
            self.barrier()
            for terms, rank in enumerate(self._others, 2):
                pieces[own].lerp_(slots[rank, own, : len(pieces[own])], 1 / terms)
            slots[own, own, : len(pieces[own])].copy_(pieces[own])
            self.barrier()
            for rank in self._others:
                pieces[rank].copy_(slots[rank, rank, : len(pieces[rank])])
