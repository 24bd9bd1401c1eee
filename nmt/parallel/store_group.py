"""Messages between torchrun's ranks through its key-value store, for work that needs no collectives on tensors.

Unlike a process group, this leaves torch.distributed as it was, and lets each rank run at its own pace.
"""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self, TypeVar
from uuid import uuid4

import torch.distributed as dist

from nmt.errors import UserError
from nmt.parallel.launch import torchrun_store
from nmt.parallel.watchdog import describe_failure

Result = TypeVar("Result")

SILENCE_SECONDS = 30  # a rank or a store that is silent for this long is dead
_ARRIVAL_SECONDS = 30 * 60
_HEARTBEAT_SECONDS, _POLL_SECONDS, _LEAVE_SECONDS = 0.25, 0.01, 3
_MAX_VALUE_BYTES = 1 << 22  # a TCPStore rejects a request of over 8 MiB
_WAITING = "waiting"


class StoreGroup:
    """All ranks enter it together, and leave it together. If one fails or dies, the others raise a UserError."""

    def __init__(self) -> None:
        self.rank, self.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._store, self._gathers = torchrun_store(), 0
        self._name = f"nmt/{uuid4().hex}"  # rank 0's prefixes all keys, since a store may outlive a restart
        self._failure: str | None = None
        self._is_store_lost = False
        self._is_leaving = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        if self.rank:
            key = _invitation(self.rank)
            self._call(self._store.set, key, _WAITING)
            if not _poll(lambda: self._call(self._store.get, key).decode() != _WAITING, _ARRIVAL_SECONDS):
                raise UserError(_absent(0))
            self._name = self._call(self._store.get, key).decode()
        self._heartbeat.start()
        self._barrier()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if not error:
            self._barrier()
        self._leave(error)

    def add(self, counter: str, amount: int = 1) -> int:
        """Add to a counter that all ranks share, and return its new value."""
        self._check()
        return self._add(counter, amount)

    def send(self, key: str, value: Any) -> None:
        """Leave a JSON value for one rank to `receive`."""
        self._check()
        content = json.dumps(value)
        for start in range(0, len(content), _MAX_VALUE_BYTES):
            part = content[start : start + _MAX_VALUE_BYTES]
            self._call(self._store.append, self._key(f"{key}/value"), part)  # type: ignore[attr-defined]
        self._add(key)

    def has(self, key: str) -> bool:
        return self._call(self._store.check, [self._key(key)])

    def receive(self, key: str) -> Any:
        """Wait for a value, and take it out of the store."""
        value = self._read(key)
        for name in (key, f"{key}/value"):
            self._call(self._store.delete_key, self._key(name))
        return value

    def all_gather(self, value: Any) -> list[Any]:
        self._gathers += 1
        self.send(f"gather/{self._gathers}/{self.rank}", value)
        return [self._read(f"gather/{self._gathers}/{rank}") for rank in range(self.world_size)]

    def wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._check()
            time.sleep(_POLL_SECONDS)

    def _read(self, key: str) -> Any:
        self.wait_for(lambda: self.has(key))
        return json.loads(self._call(self._store.get, self._key(f"{key}/value")))

    def _barrier(self) -> None:
        try:
            self.all_gather(None)
        except BaseException as error:
            self._leave(error)
            raise

    def _leave(self, error: BaseException | None) -> None:
        """The store may end with this process, so give the other ranks time to read from it."""
        if error:
            with suppress(UserError):
                self._report(describe_failure(self.rank, error))
        self._is_leaving.set()
        self._heartbeat.join()
        with suppress(UserError):
            if error or self.rank == 0:
                _poll(lambda: self._add("stopped", 0) == self.world_size, _LEAVE_SECONDS if error else SILENCE_SECONDS)

    def _beat(self) -> None:
        """Rank 0 watches the others' heartbeats, and they watch its. This ends at a failure, or on leaving."""
        watched = [0] if self.rank else range(1, self.world_size)
        beats, missed, is_last = Counter[int](), Counter[int](), False
        try:
            while not is_last:
                self._add(f"beats/{self.rank}")
                for rank in watched:
                    count = self._add(f"beats/{rank}", 0)
                    beats[rank], missed[rank] = count, missed[rank] + 1 if count == beats[rank] else 0
                    if not count and self.rank == 0:
                        self._call(self._store.compare_set, _invitation(rank), _WAITING, self._name)
                    if missed[rank] * _HEARTBEAT_SECONDS > (SILENCE_SECONDS if count else _ARRIVAL_SECONDS):
                        self._report(f"rank {rank} has died; its torchrun says how" if count else _absent(rank))
                is_last = self._is_leaving.wait(_HEARTBEAT_SECONDS)
                if self.has("failure"):
                    self._failure, is_last = self._call(self._store.get, self._key("failure")).decode(), True
            self._add("stopped")
        except UserError as error:
            self._failure = self._failure or str(error)

    def _report(self, failure: str) -> None:
        """Only the first failure is kept, since it causes the others."""
        self._call(self._store.compare_set, self._key("failure"), "", failure)

    def _check(self) -> None:
        if self._failure:
            raise UserError(self._failure)

    def _add(self, counter: str, amount: int = 1) -> int:
        return self._call(self._store.add, self._key(counter), amount)

    def _key(self, name: str) -> str:
        return f"{self._name}/{name}"

    def _call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        """Call the store in a thread, because it ignores its timeout, and Ctrl-C, if its machine has vanished."""
        future = Future[Result]()

        def run() -> None:
            try:
                future.set_result(method(*arguments))
            except Exception as error:
                future.set_exception(error)

        if not self._is_store_lost:
            threading.Thread(target=run, daemon=True).start()
            with suppress(dist.DistError, TimeoutError):
                return future.result(SILENCE_SECONDS)
        self._is_store_lost = True
        raise UserError(self._failure or "the first machine has stopped, or cannot be reached; its torchrun says why")


def _invitation(rank: int) -> str:
    """The key under which a waiting rank gets the group's name."""
    return f"nmt/invitation/{rank}"


def _absent(rank: int) -> str:
    return f"rank {rank} has not joined in {_ARRIVAL_SECONDS // 60} minutes; run the same command on every machine"


def _poll(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return is_met
