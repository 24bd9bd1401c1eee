"""The scheduler: one queue for all callers, and for each engine a thread that refills its pools and steps them."""

import atexit
import copy
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from typing import Any, Protocol
from weakref import WeakSet

from nmt.decode.engine.queue import Outcome, Queue, Request, WorkItem
from nmt.decode.replica import Limits
from nmt.decode.request import PoolKey, Results, Segment
from nmt.errors import UserError
from nmt.parallel.threads import get_intra_op_threads, release_openmp_threads, set_intra_op_threads

CLOSED = "this Translator has been closed; load it again"
_MAX_BACKGROUND_THREADS = 64  # one is enough, unless callbacks or extra rounds block
_BUSY_FRACTION = 0.25  # with more of its slots in use, two engines on a core each are faster than one on both
_IDLE_SECONDS = 5.0  # until an engine's thread ends, and its large pools are freed

_OPEN: WeakSet["Scheduler"] = WeakSet()
_THREADS: WeakSet[threading.Thread] = WeakSet()  # one may outlive its scheduler while it frees the model
# Never freed, since freeing a parent's pinned memory or CUDA graphs aborts a forked child.
_INHERITED: list["EngineInterface"] = []


class EngineInterface(Protocol):
    """An `Engine` or a `RemoteEngine`. Only one thread at a time calls it."""

    @property
    def is_busy(self) -> bool: ...

    def running_counts(self) -> Mapping[PoolKey, int]:
        """Return the number of segments in progress for each key."""

    def fill(self, queue: Queue) -> list[Outcome]:
        """Take as many items as there is room for. An idle engine always has room."""

    def step(self) -> list[Outcome]: ...

    def drop_aborted(self) -> None: ...

    def free_memory(self, completely: bool) -> None:
        """Free everything, including work in progress, or else only what an idle engine can spare."""


class _Runner:
    def __init__(self, engine: EngineInterface) -> None:
        self.engine, self.is_awake, self.has_aborted = engine, False, False
        self.is_starting = False  # woken, but has not taken its work yet
        self.thread: threading.Thread | None = None


class Scheduler:
    def __init__(self, engines: Sequence[EngineInterface], limits: Limits, shares_cores: bool) -> None:
        """With `shares_cores`, engines wake only when the others are full, and divide the CPU cores among them.

        So a single sentence gets all cores, and a file gets an engine per core, which is faster than one large batch.
        """
        self.limits, self._shares_cores, self._cores = limits, shares_cores, get_intra_op_threads()
        self._failure: BaseException | None = None
        self._start(engines)
        release_openmp_threads()
        _OPEN.add(self)

    def _start(self, engines: Sequence[EngineInterface]) -> None:
        self._runners, self._queue, self._changed = list(map(_Runner, engines)), Queue(), threading.Condition()
        self._executor = ThreadPoolExecutor(_MAX_BACKGROUND_THREADS, "nmt-finish")
        self._requests: dict[Future[Results], Request] = {}
        self._threads: WeakSet[threading.Thread] = WeakSet()

    def restart_after_fork(self) -> None:
        """Reset in a forked child, where the threads are gone and the requests belong to the parent."""
        engines = [runner.engine for runner in self._runners]
        _INHERITED.extend(map(copy.copy, engines))
        for engine in engines:
            engine.free_memory(completely=True)
        self._start(engines)

    @property
    def max_active(self) -> int:
        """The number of engines that may run at once."""
        count = len(self._runners) or 1
        return self._cores // math.ceil(self._cores / count) if self._shares_cores else count

    @property
    def is_in_engine(self) -> bool:
        """Whether an engine's own thread is asking."""
        return threading.current_thread() in self._threads

    def submit(self, *groups: Sequence[Segment]) -> list[Future[Results]]:
        """Queue a request for each group. The longest segments go first, so that the pools drain quickly."""
        requests, cores = [Request(len(segments)) for segments in groups], get_intra_op_threads()
        load = len(self._requests) + sum(map(len, groups))
        items = [
            WorkItem(self._with_faster_search(segment, load, cores), request, offset)
            for request, segments in zip(requests, groups, strict=True)
            for offset, segment in enumerate(segments)
        ]
        items = _longest_first(items)
        release_openmp_threads()
        for request in requests:
            if request.remaining:
                request.future.add_done_callback(self._forget)
            else:
                request.future.set_result([])
        with self._changed:
            self.check()
            self._requests |= {request.future: request for request in requests if request.remaining}
            self._queue.put(items)
            self._cores = cores
            if items and not (self._shares_cores and self._awake):
                self._wake(1 if self._shares_cores else len(self._runners))
        return [request.future for request in requests]

    def _with_faster_search(self, segment: Segment, load: int, cores: int) -> Segment:
        """Greedy search gives the output of a draft. On a GPU it has CUDA graphs, so draft=auto prefers it there."""
        if segment.pool_key.search != "speculative" or not segment.options.may_draft:
            return segment
        limit = self.limits.drafts_per_core
        drafts = segment.options.config.draft == "source" if limit is None else load <= limit * cores
        return segment if drafts else segment._replace(pool_key=segment.pool_key._replace(search="beam"))

    def run_in_background(self, job: Callable[[], None]) -> None:
        try:
            self._executor.submit(job)
        except RuntimeError:  # executors reject work after the main thread has ended
            threading.Thread(target=job).start()

    def check(self) -> None:
        if self._failure:
            raise self._failure.with_traceback(None)

    def close(self, failure: BaseException | None = None, wait: bool = True) -> None:
        """Fail the remaining requests, and release the engines."""
        with self._changed:
            self._failure = self._failure or failure or UserError(CLOSED)
            futures, threads, self._runners = list(self._requests), list(self._threads), []
            self._changed.notify_all()
        for future in futures:
            resolve_future(future, self._failure)
        for thread in threads if wait else ():
            if thread is not threading.current_thread():
                thread.join()

    def _forget(self, future: Future[Results]) -> None:
        with self._changed:
            request = self._requests.pop(future, None)  # after a fork, it may be the parent's
            for runner in self._runners if request and request.remaining else ():
                runner.has_aborted = True
        if future.cancelled():
            future.set_running_or_notify_cancel()  # which `wait` and `as_completed` need

    @property
    def _awake(self) -> int:
        return sum(runner.is_awake for runner in self._runners)

    def _wake(self, count: int) -> None:
        for runner in [one for one in self._runners[: self.max_active] if not one.is_awake][:count]:
            runner.is_awake = runner.is_starting = True
            if runner.thread:
                self._changed.notify_all()
            else:
                # Not an executor, which rejects work after the main thread has ended, and finishes its queue at exit.
                runner.thread = threading.Thread(target=self._run, args=[runner], name="nmt-engine", daemon=True)
                runner.thread.start()
                self._threads.add(runner.thread)
                _THREADS.add(runner.thread)

    def _run(self, runner: _Runner) -> None:
        engine = runner.engine
        try:
            while self._wait_for_work(runner):
                if runner.has_aborted:
                    runner.has_aborted = False
                    self._queue.drop_aborted()
                    engine.drop_aborted()
                # A busy engine leaves new segments to the engines that it has just woken.
                skips_fill = self._shares_cores and self._queue and self._wake_more(runner) and engine.is_busy
                if self._shares_cores:
                    set_intra_op_threads(max(self._cores // max(self._awake, 1), 1))
                if self._queue and not skips_fill:
                    self._deliver(engine.fill(self._queue))
                runner.is_starting = False
                self._deliver(engine.step())
        except BaseException as error:  # a request's errors come back as outcomes, so the engine itself has failed
            self.close(error, wait=False)

    def _wait_for_work(self, runner: _Runner) -> bool:
        if not (runner.engine.is_busy or self._queue):
            release_openmp_threads()
        with self._changed:
            runner.is_awake = runner.engine.is_busy or bool(self._queue)
            self._changed.wait_for(lambda: runner.is_awake or self._failure, _IDLE_SECONDS)
            if runner.is_awake and not self._failure:
                return True
            runner.engine.free_memory(completely=bool(self._failure))
            runner.thread = None
            return False

    def _wake_more(self, runner: _Runner) -> bool:
        """Wake enough engines for the work that exceeds this one's slots, or `_BUSY_FRACTION` of them if it is busy."""
        running, fraction = runner.engine.running_counts(), _BUSY_FRACTION if runner.engine.is_busy else 1.0
        with self._changed:
            starting = sum(other.is_starting for other in self._runners if other is not runner)
            waiting = self._queue.waiting_counts().items() if self._awake < self.max_active else ()
            loads = ((count + running.get(key, 0)) / self.limits.slots(key) for key, count in waiting)
            self._wake(count := max(math.ceil(sum(max(load - fraction, 0) for load in loads)) - starting, 0))
        return count > 0

    def _deliver(self, outcomes: list[Outcome]) -> None:
        if not outcomes:
            return
        finished: list[tuple[Request, Results | BaseException]] = []
        restarts = []
        with self._changed:
            for (segment, request, offset), outcome in outcomes:
                if isinstance(outcome, list):
                    request.results[offset], request.remaining = outcome, request.remaining - 1
                    if not request.remaining:
                        finished.append((request, request.results))
                elif isinstance(outcome, PoolKey):
                    restarts.append(WorkItem(segment._replace(pool_key=outcome), request, offset))
                else:
                    finished.append((request, outcome))
            self._queue.put((item for item in reversed(restarts) if not item.is_aborted), first=True)
        for request, result in finished:
            resolve_future(request.future, result)


def _longest_first(items: list[WorkItem]) -> list[WorkItem]:
    """Targets that are forced on one source stay together, since they share most of their work."""
    if not (items and items[0].segment.pool_key.search == "forced"):
        return sorted(items, key=lambda item: -item.segment.length)
    groups = [list(group) for _, group in groupby(items, lambda item: tuple(item.segment.source))]
    return [item for group in sorted(groups, key=lambda group: -group[0].segment.length) for item in group]


def resolve_future(future: Future[Any], result: object) -> None:
    """Set the future's result or exception, unless it is already done or cancelled."""
    with suppress(InvalidStateError):
        future.set_exception(result) if isinstance(result, BaseException) else future.set_result(result)


@atexit.register
def _close_all() -> None:
    """A thread that is inside torch when Python exits aborts the process."""
    for scheduler in list(_OPEN):
        scheduler.close()
    for thread in list(_THREADS):
        thread.join()


def _after_fork() -> None:
    for scheduler in list(_OPEN):
        scheduler.restart_after_fork()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_after_fork)
