"""How ranks with no common parent learn that one of them has failed, and why."""

import os
import threading
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from nmt.errors import UserError
from nmt.log import log

_SECONDS_FOR_NEWS = 3
_SECONDS_TO_LEAVE = 8  # NCCL may wait for a dead peer for ever, and then the process has to be ended from outside


class Watchdog:
    """A ring in which each rank tells the next one thing: that it has finished, or why the run has failed."""

    def __init__(self, index: int, count: int) -> None:
        self._index, self._count = index, count
        self._cause: str | None = None
        self._has_left, self._one_message = threading.Event(), threading.Lock()
        self._listener = threading.Thread(target=self._listen, daemon=True)

    def __enter__(self) -> None:
        if self._count > 1:
            self._group = dist.new_group(backend="gloo", timeout=timedelta(days=3650))
            self._listener.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._count == 1:
            return
        self._has_left.set()
        if isinstance(error, RuntimeError):  # it may be a collective that has lost its peer
            self._listener.join(_SECONDS_FOR_NEWS)
            if self._cause:
                raise UserError(self._cause) from None
        reason = str(error) if isinstance(error, UserError) else repr(error)
        self._tell(f"rank {self._index} has stopped: {reason}" if error else None)
        self._listener.join(_SECONDS_FOR_NEWS)

    def _listen(self) -> None:
        previous, message = (self._index - 1) % self._count, [None]
        try:
            dist.recv_object_list(message, previous, self._group)
            self._cause = message[0]
        except RuntimeError:
            self._cause = f"rank {previous} has died; its torchrun says how"
        if self._cause:
            self._tell(self._cause)
            if not self._has_left.wait(_SECONDS_TO_LEAVE):
                log.error(f"error: {self._cause}")
                os._exit(2)

    def _tell(self, cause: str | None) -> None:
        if self._one_message.acquire(blocking=False):
            with suppress(RuntimeError):  # the next rank is the one that died
                dist.send_object_list([cause], (self._index + 1) % self._count, self._group)
