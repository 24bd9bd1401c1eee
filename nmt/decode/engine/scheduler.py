"""One queue for all callers, and a thread for each engine that takes from it."""

import atexit
import copy
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol
from weakref import WeakSet

from nmt.decode.engine.queue import Outcome, Queue, Request, WorkItem
from nmt.decode.replica import Limits
from nmt.decode.request import PoolKey, Results, Segment
from nmt.errors import UserError
from nmt.parallel.threads import get_intra_op_threads, release_openmp_threads, set_intra_op_threads

CLOSED = "this Translator has been closed; load it again"
_MOST_THREADS_BESIDE = 64  # one is enough, unless callbacks or further rounds wait
_BUSY_SHARE = 0.25  # of its slots. With more, two engines on a core each are faster than one on both.
_IDLE_SECONDS = 5.0  # until an engine's thread ends, and its large pools are freed


class Worker(Protocol):
    """An engine, in this process or in another. One thread at a time calls it."""

    @property
    def is_busy(self) -> bool: ...

    def held(self) -> Mapping[PoolKey, int]:
        """How many segments of each kind it is working on."""

    def fill(self, queue: Queue) -> list[Outcome]:
        """Take what there is room for. An idle one always has room."""

    def step(self) -> list[Outcome]: ...

    def drop_abandoned(self) -> None: ...

    def free_memory(self, completely: bool) -> None:
        """All of it, with any work, or else what an idle one can spare."""


class _Runner:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.is_awake, self.has_abandoned = worker, False, False
        self.is_starting = False  # it has been woken, and has yet to take its work
        self.thread: threading.Thread | None = None


class Scheduler:
    def __init__(self, workers: Sequence[Worker], limits: Limits, shares_cores: bool) -> None:
        """Workers that share the callers' cores wake only as the work overflows, and divide the cores between them.

        So a lone sentence has all cores, and a file has an engine on each, which is faster than all on one batch.
        """
        self.limits, self._shares_cores, self._cores = limits, shares_cores, get_intra_op_threads()
        self._failure: BaseException | None = None
        self._start(workers)
        release_openmp_threads()
        _OPEN.add(self)

    def _start(self, workers: Sequence[Worker]) -> None:
        self._runners, self._queue, self._changed = list(map(_Runner, workers)), Queue(), threading.Condition()
        self._executor = ThreadPoolExecutor(_MOST_THREADS_BESIDE, "nmt-finish")
        self._requests: dict[Future[Results], Request] = {}
        self._threads: WeakSet[threading.Thread] = WeakSet()

    def restart_after_fork(self) -> None:
        """The threads are gone, and the requests are the parent's."""
        workers = [runner.worker for runner in self._runners]
        _INHERITED.extend(map(copy.copy, workers))
        for worker in workers:
            worker.free_memory(completely=True)
        self._start(workers)

    @property
    def worker_count(self) -> int:
        """How many may work at once."""
        most = len(self._runners) or 1
        return self._cores // math.ceil(self._cores / most) if self._shares_cores else most

    def submit(self, *groups: Sequence[Segment]) -> list[Future[Results]]:
        """A request for each group. The longest segments go first, so that the pools empty quickly at the end."""
        requests, cores = [Request(len(segments)) for segments in groups], get_intra_op_threads()
        tasks = [
            WorkItem(segment, request, place)
            for request, segments in zip(requests, groups, strict=True)
            for place, segment in enumerate(segments)
        ]
        tasks.sort(key=lambda task: -task.segment.length)
        release_openmp_threads()
        for request in requests:
            if request.remaining:
                request.future.add_done_callback(self._forget)
            else:
                request.future.set_result([])
        with self._changed:
            self.check()
            self._requests |= {request.future: request for request in requests if request.remaining}
            self._queue.put(tasks)
            self._cores = cores
            if tasks and not (self._shares_cores and self._awake):
                self._wake(1 if self._shares_cores else len(self._runners))
        return [request.future for request in requests]

    def run_beside(self, job: Callable[[], None]) -> None:
        try:
            self._executor.submit(job)
        except RuntimeError:  # the main thread has ended, and others go on
            threading.Thread(target=job).start()

    def check(self) -> None:
        if self._failure:
            raise self._failure.with_traceback(None)

    def close(self, failure: BaseException | None = None, wait: bool = True) -> None:
        """Fails the requests that are left, and lets go of the workers."""
        with self._changed:
            self._failure = self._failure or failure or UserError(CLOSED)
            futures, threads, self._runners = list(self._requests), list(self._threads), []
            self._changed.notify_all()
        for future in futures:
            settle(future, self._failure)
        for thread in threads if wait else ():
            if thread is not threading.current_thread():
                thread.join()

    def _forget(self, future: Future[Results]) -> None:
        with self._changed:
            request = self._requests.pop(future, None)  # after a fork, it may be the parent's
            for runner in self._runners if request and request.remaining else ():
                runner.has_abandoned = True
        if future.cancelled():
            future.set_running_or_notify_cancel()  # which `wait` and `as_completed` need

    @property
    def _awake(self) -> int:
        return sum(runner.is_awake for runner in self._runners)

    def _wake(self, count: int) -> None:
        for runner in [one for one in self._runners[: self.worker_count] if not one.is_awake][:count]:
            runner.is_awake = runner.is_starting = True
            if runner.thread:
                self._changed.notify_all()
            else:
                # Not an executor's: those refuse work once the main thread has ended, and finish all of it at exit.
                runner.thread = threading.Thread(target=self._run, args=[runner], name="nmt-engine", daemon=True)
                runner.thread.start()
                self._threads.add(runner.thread)
                _THREADS.add(runner.thread)

    def _run(self, runner: _Runner) -> None:
        worker = runner.worker
        try:
            while self._await_work(runner):
                if runner.has_abandoned:
                    runner.has_abandoned = False
                    self._queue.drop_abandoned()
                    worker.drop_abandoned()
                # Newcomers are left to the helpers that they have woken.
                leaves_them = self._shares_cores and self._queue and self._wake_helpers(runner) and worker.is_busy
                self._take_cores()
                if self._queue and not leaves_them:
                    self._deliver(worker.fill(self._queue))
                runner.is_starting = False
                self._deliver(worker.step())
        except BaseException as error:  # a request's own faults are outcomes, so this one is the worker's
            self.close(error, wait=False)

    def _await_work(self, runner: _Runner) -> bool:
        if not (runner.worker.is_busy or self._queue):
            release_openmp_threads()
        with self._changed:
            runner.is_awake = runner.worker.is_busy or bool(self._queue)
            self._changed.wait_for(lambda: runner.is_awake or self._failure, _IDLE_SECONDS)
            if runner.is_awake and not self._failure:
                return True
            runner.worker.free_memory(completely=bool(self._failure))
            runner.thread = None
            return False

    def _take_cores(self) -> None:
        if self._shares_cores:
            set_intra_op_threads(max(self._cores // max(self._awake, 1), 1))

    def _wake_helpers(self, runner: _Runner) -> bool:
        """Enough for the work beyond this one's slots, or beyond its share of them once it is under way."""
        held, share = runner.worker.held(), _BUSY_SHARE if runner.worker.is_busy else 1.0
        with self._changed:
            coming = sum(other.is_starting for other in self._runners if other is not runner)
            demand = self._queue.demand().items() if self._awake < self.worker_count else ()
            loads = ((count + held.get(kind, 0)) / self.limits.slots(kind) for kind, count in demand)
            self._wake(count := max(math.ceil(sum(max(load - share, 0) for load in loads)) - coming, 0))
        return count > 0

    def _deliver(self, outcomes: list[Outcome]) -> None:
        if not outcomes:
            return
        settled: list[tuple[Request, Results | BaseException]] = []
        again = []
        with self._changed:
            for (segment, request, place), outcome in outcomes:
                if isinstance(outcome, list):
                    request.found[place], request.remaining = outcome, request.remaining - 1
                    if not request.remaining:
                        settled.append((request, request.found))
                elif isinstance(outcome, PoolKey):
                    again.append(WorkItem(segment._replace(pool_key=outcome), request, place))
                else:
                    settled.append((request, outcome))
            self._queue.put((task for task in reversed(again) if not task.is_abandoned), first=True)
        for request, result in settled:
            settle(request.future, result)


def settle(future: Future[Any], result: object) -> None:
    """Unless it is done already, as when it was cancelled."""
    with suppress(InvalidStateError):
        future.set_exception(result) if isinstance(result, BaseException) else future.set_result(result)


_OPEN: WeakSet[Scheduler] = WeakSet()
_THREADS: WeakSet[threading.Thread] = WeakSet()  # one may outlive its scheduler, as it frees the model
# Never freed, since freeing a parent's pinned memory or CUDA graphs aborts a forked child.
_INHERITED: list[Worker] = []


@atexit.register
def _close_all() -> None:
    """A thread that is in torch as Python exits aborts the process."""
    for scheduler in list(_OPEN):
        scheduler.close()
    for thread in list(_THREADS):
        thread.join()


def _after_a_fork() -> None:
    for scheduler in list(_OPEN):
        scheduler.restart_after_fork()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_after_a_fork)
