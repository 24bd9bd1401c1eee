"""Loading a model, and starting the engines that run it: threads around one replica, or a process for each device."""

import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from nmt.decode.engine.scheduler import Scheduler, settle
from nmt.decode.request import PoolKey, Results, Segment
from nmt.errors import UserError
from nmt.parallel.children import ChildProcess

# str | Path
Result = TypeVar("Result")
# Sequence[tuple[ModelSpec, dict[str, torch.Tensor]]]  # each member, and its weights

#  # they take turns to run Python


class EngineClient:
    """What callers hold of the engines. When they close it or let go of it, the threads and processes end."""

    def __init__(
        self,
        scheduler: Scheduler,
        children: Sequence[ChildProcess] = (),
        ending: ExitStack | None = None,
        on_gpu: bool = False,
    ) -> None:
        self._scheduler, self._children, ending = scheduler, children, ending or ExitStack()
        self._only_process = os.getpid() if children or on_gpu else None  # neither children nor CUDA survive a fork
        ending.callback(scheduler.close, wait=False)  # the garbage collector may call from any thread
        self._end = weakref.finalize(self, ending.close)

    def submit(self, segments: Sequence[Segment]) -> Future[Results]:
        self.check()
        return self._scheduler.submit(segments)[0]

    def then(self, found: Future[Results], finish: Callable[[Results], Result]) -> Future[Result]:
        """`finish` and the new future's callbacks run in a thread that no engine waits for."""
        future: Future[Result] = Future()
        pending = weakref.ref(found)  # a future keeps its callbacks for good, and must not keep the model

        def pass_on_cancellation(done: Future[Result]) -> None:
            if done.cancelled():
                done.set_running_or_notify_cancel()
                if inner := pending():
                    inner.cancel()

        def complete(done: Future[Results]) -> None:
            try:
                settle(future, finish(done.result()))
            except BaseException as error:
                settle(future, error)

        future.add_done_callback(pass_on_cancellation)
        found.add_done_callback(lambda done: self._scheduler.run_beside(partial(complete, done)))
        return future

    def slots(self, kind: PoolKey) -> int:
        """Of all engines, by default."""
        return self._scheduler.worker_count * self._scheduler.limits.slots(kind)

    def check(self) -> None:
        """Raises if it is closed, or if a worker has died."""
        if self._only_process not in (None, os.getpid()):
            raise UserError(
                "a Translator on a GPU or on several devices does not survive a fork; load it after forking"
            )
        if self._end.alive and (dead := next((child for child in self._children if child.is_dead), None)):
            self._scheduler.close(dead.exit_error(), wait=False)
            self._end()
        self._scheduler.check()

    def close(self) -> None:
        self._end()
        self._scheduler.close()
