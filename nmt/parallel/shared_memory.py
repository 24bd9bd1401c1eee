"""Collectives through shared memory, for the ranks on one node.

Gloo's go through TCP and two extra threads, which adds a millisecond of latency and takes cores from the model.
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
MAX_GATHER_BYTES = 2000  # the smallest pipe buffer holds two such messages, so writes never block
_WINDOW_BYTES = 2**22  # how much of a tensor is reduced at a time, so that it stays in the CPU cache
_MIN_CHUNK_BYTES = 2**18  # a rank's part of a window, however many ranks there are


class _Handles(NamedTuple):
    """The /proc paths of a rank's file descriptors, which the other ranks open."""

    name: str  # of its memfd
    memory: Path
    pipes: dict[int, Path]  # by writing rank


class SharedMemoryGroup:
    """The memory is a memfd, so it is freed when a run is killed, and a container's small /dev/shm is no limit.

    Ranks synchronize through a pipe in each direction. Unlike a semaphore, a pipe shows when the other end has died.
    """

    def __init__(self, rank: int, world_size: int, timeout: timedelta) -> None:
        self.rank, self.world_size, self._timeout = rank, world_size, timeout
        self._peers = [peer for peer in range(world_size) if peer != rank]
        self._readers: list[Connection] = []
        self._writers: list[Connection] = []
        self._files, self._size = ExitStack(), 0
        self._buffer: Tensor | None = None

    def connect(self, gather: Callable[[Any], Sequence[Any]]) -> bool:
        """Return whether all ranks connected, which needs Linux's /proc. `gather` is an all-gather of objects."""
        with ExitStack() as temporary:
            handles, is_connected = None, False
            with suppress(AttributeError, OSError):
                handles = self._create_handles(temporary)
            if all(all_handles := gather(handles)):
                with suppress(OSError):
                    self._open(all_handles)
                    is_connected = True
            return all(gather(is_connected))

    def _create_handles(self, temporary: ExitStack) -> _Handles:
        temporary.callback(os.close, memory := os.memfd_create(name := f"nmt-{secrets.token_hex()}"))
        folder, pipes = Path(f"/proc/{os.getpid()}/fd"), {}
        for peer in self._peers:
            reader, writer = Pipe(duplex=False)
            self._readers.append(self._files.enter_context(reader))
            pipes[peer] = folder / str(temporary.enter_context(writer).fileno())
        return _Handles(name, folder / str(memory), pipes)

    def _open(self, all_handles: Sequence[_Handles]) -> None:
        for handles in all_handles:
            if handles.name not in handles.memory.readlink().name:  # the PID is from another container or VM
                raise FileNotFoundError(handles.memory)
        self._memory = self._files.enter_context(all_handles[0].memory.open("r+b"))
        for peer in self._peers:
            writer = Connection(os.open(all_handles[peer].pipes[self.rank], os.O_WRONLY), readable=False)
            self._writers.append(self._files.enter_context(writer))

    def close(self) -> None:
        self._files.close()

    def all_gather(self, payload: bytes) -> list[bytes]:
        """Each payload may have at most `MAX_GATHER_BYTES`."""
        try:
            for writer in self._writers:
                writer.send_bytes(payload)
            if not all(map(self._is_ready, self._readers)):
                raise RuntimeError(f"another rank has not answered in {self._timeout}")
            payloads = [reader.recv_bytes() for reader in self._readers]
        except (EOFError, BrokenPipeError):
            raise RuntimeError("another rank has closed its connection") from None
        payloads.insert(self.rank, payload)
        return payloads

    def _is_ready(self, reader: Connection) -> bool:
        (poller := select.poll()).register(reader, select.POLLIN)  # Connection.poll is several times slower
        return bool(poller.poll(self._timeout.total_seconds() * 1000))

    def barrier(self) -> None:
        self.all_gather(b"")

    def allocate(self, size: int) -> Tensor:
        """Return a uint8 tensor that all ranks share."""
        start, self._size = self._size, self._size + size + -size % mmap.ALLOCATIONGRANULARITY
        if self.rank == 0:
            self._memory.truncate(self._size)
        self.barrier()
        return torch.frombuffer(mmap.mmap(self._memory.fileno(), size, offset=start), dtype=torch.uint8)

    def all_reduce_mean(self, flat: Tensor) -> None:
        """In place, by reduce-scatter and all-gather. One rank sums each chunk, so all ranks get the same bits."""
        rank, world_size = self.rank, self.world_size
        if self._buffer is None:
            chunk_bytes = max(_WINDOW_BYTES // world_size // ALIGNMENT * ALIGNMENT, _MIN_CHUNK_BYTES)
            self._buffer = self.allocate(world_size**2 * chunk_bytes)
        buffer = self._buffer.view(flat.dtype).view(world_size, world_size, -1)  # [writer, chunk, values]
        for window in flat.split(buffer[0].numel()):
            chunks = window.tensor_split(world_size)
            for peer in self._peers:
                buffer[rank, peer, : len(chunks[peer])].copy_(chunks[peer])
            self.barrier()
            for terms, peer in enumerate(self._peers, 2):
                chunks[rank].lerp_(buffer[peer, rank, : len(chunks[rank])], 1 / terms)
            buffer[rank, rank, : len(chunks[rank])].copy_(chunks[rank])
            self.barrier()
            for peer in self._peers:
                chunks[peer].copy_(buffer[peer, peer, : len(chunks[peer])])
