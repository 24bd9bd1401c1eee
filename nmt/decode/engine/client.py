"""The callers' handle on the engines."""

import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

from nmt.decode.engine.scheduler import Scheduler, resolve_future
from nmt.decode.request import Output, PoolKey, Results, Segment
from nmt.errors import UserError
from nmt.parallel.children import ChildProcess


class EngineClient:
    """Closing it, or dropping the last reference to it, ends the engines' threads and processes."""

    def __init__(
        self,
        scheduler: Scheduler,
        children: Sequence[ChildProcess] = (),
        cleanup: ExitStack | None = None,
        on_gpu: bool = False,
    ) -> None:
        self._scheduler, self._children, cleanup = scheduler, children, cleanup or ExitStack()
        self._owner_pid = os.getpid() if children or on_gpu else None  # neither children nor CUDA survive a fork
        cleanup.callback(scheduler.close, wait=False)  # the garbage collector may call from any thread
        self._finalize = weakref.finalize(self, cleanup.close)

    def submit(self, segments: Sequence[Segment]) -> Future[Results]:
        self.check()
        if self._scheduler.is_in_engine:  # it would wait for itself
            raise UserError("a logits processor cannot use the Translator that calls it; load a second one")
        return self._scheduler.submit(segments)[0]

    def then(self, results: Future[Results], finish: Callable[[Results], Output]) -> Future[Output]:
        """Return a future for `finish(results.result())`. It and its callbacks run outside the engines' threads."""
        future: Future[Output] = Future()
        weak_results = weakref.ref(results)  # a future never drops its callbacks, and must not keep the model alive

        def forward_cancellation(done: Future[Output]) -> None:
            if done.cancelled():
                done.set_running_or_notify_cancel()
                if inner := weak_results():
                    inner.cancel()

        def complete(done: Future[Results]) -> None:
            try:
                resolve_future(future, finish(done.result()))
            except BaseException as error:
                resolve_future(future, error)

        future.add_done_callback(forward_cancellation)
        results.add_done_callback(lambda done: self._scheduler.run_in_background(partial(complete, done)))
        return future

    def slots(self, key: PoolKey) -> int:
        """Return the default number of slots of all engines together."""
        return self._scheduler.max_active * self._scheduler.limits.slots(key)

    def check(self) -> None:
        """Raise if the client is closed, or a worker process has died."""
        if self._owner_pid not in (None, os.getpid()):
            raise UserError("a Translator on a GPU or several devices does not survive a fork; load it after forking")
        if self._finalize.alive and (dead := next((child for child in self._children if child.is_dead), None)):
            self._scheduler.close(dead.exit_error(), wait=False)
            self._finalize()
        self._scheduler.check()

    def close(self) -> None:
        self._finalize()
        self._scheduler.close()


def failed_future(error: Exception) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future
