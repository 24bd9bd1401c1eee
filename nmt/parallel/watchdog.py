"""Failure detection under torchrun, where the ranks have no common parent to watch them."""

import os
import threading
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from nmt.errors import UserError
from nmt.log import log

_MESSAGE_WAIT_SECONDS = 3
_EXIT_WAIT_SECONDS = 8  # NCCL may wait forever for a dead peer, so after this the watchdog ends the process


def describe_failure(rank: int, error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return f"rank {rank} was interrupted"
    return f"rank {rank} has stopped: {error if isinstance(error, UserError) else repr(error)}"


class Watchdog:
    """A thread on each rank, in a ring. Each rank sends the next one message: None if it finished, or the error.

    After a failure, the other ranks end within about ten seconds.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._cause: str | None = None
        self._has_exited, self._send_once = threading.Event(), threading.Lock()
        self._listener = threading.Thread(target=self._listen, daemon=True)

    def __enter__(self) -> None:
        if self._world_size > 1:
            self._group = dist.new_group(backend="gloo", timeout=timedelta(days=3650))
            self._listener.start()

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._world_size == 1:
            return
        self._has_exited.set()
        # This may be a collective that lost its peer, but not if it has a traceback as a note, from `run_on_all`.
        if isinstance(error, RuntimeError) and not hasattr(error, "__notes__"):
            self._listener.join(_MESSAGE_WAIT_SECONDS)
            if self._cause:
                raise UserError(self._cause) from None
        self._send(describe_failure(self._rank, error) if error else None)
        self._listener.join(_MESSAGE_WAIT_SECONDS)

    def _listen(self) -> None:
        previous, message = (self._rank - 1) % self._world_size, [None]
        try:
            dist.recv_object_list(message, previous, self._group)
            self._cause = message[0]
        except RuntimeError:
            self._cause = f"rank {previous} has died; its torchrun says how"
        if self._cause:
            self._send(self._cause)
            if not self._has_exited.wait(_EXIT_WAIT_SECONDS):
                log.error(f"error: {self._cause}")
                os._exit(2)

    def _send(self, cause: str | None) -> None:
        if self._send_once.acquire(blocking=False):
            with suppress(RuntimeError):  # the next rank is the one that died
                dist.send_object_list([cause], (self._rank + 1) % self._world_size, self._group)
