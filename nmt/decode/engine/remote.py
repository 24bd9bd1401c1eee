"""An engine in a child process. It searches on while its parent exchanges segments for results."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import NamedTuple

from nmt.decode.engine.queue import Outcome, Queue, WorkItem
from nmt.decode.engine.scheduler import Scheduler
from nmt.decode.replica import Limits
from nmt.decode.request import Candidate, PoolKey, Results, Segment
from nmt.errors import UserError, picklable_error
from nmt.log import log
from nmt.parallel.children import ChildProcess

_POOLS_IN_FLIGHT = 2  # the child's slots, and as many segments again, so that it never waits for a refill
_SECONDS_BETWEEN_EXCHANGES = 0.005  # at most, while the child is busy

_Answer = list[tuple[int, list[Candidate] | Exception]]


class _Message(NamedTuple):
    segments: dict[int, Segment]  # by their numbers
    cancelled: list[int]


class RemoteEngine:
    """The parent's side."""

    def __init__(self, child: ChildProcess, limits: Limits, engines: int) -> None:
        self._child, self._limits, self._engines = child, limits, engines
        self._tasks: dict[int, WorkItem] = {}
        self._in_flight, self._numbers, self._message = Counter[PoolKey](), count(), _Message({}, [])

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks or self._message.cancelled)

    def held(self) -> Mapping[PoolKey, int]:
        return self._in_flight

    def fill(self, queue: Queue) -> list[Outcome]:
        for kind, waiting in queue.demand().items():
            room = _POOLS_IN_FLIGHT * self._limits.slots(kind) - self._in_flight[kind]
            tasks = queue.take(kind, min(room, math.ceil(waiting / self._engines)))
            self._in_flight[kind] += len(tasks)
            for task, number in zip(tasks, self._numbers, strict=False):
                self._tasks[number], self._message.segments[number] = task, task.segment
        return []

    def step(self) -> list[Outcome]:
        if not self.is_busy:
            return []
        self._child.send(self._message)
        self._message, outcomes = _Message({}, []), []
        for number, result in self._child.result():
            if number in self._tasks:
                outcomes.append((self._pop(number), result))
        self._in_flight = +self._in_flight  # without the kinds that are over
        return outcomes

    def drop_abandoned(self) -> None:
        for number in [number for number, task in self._tasks.items() if task.is_abandoned]:
            self._pop(number)
            self._message.cancelled.append(number)

    def free_memory(self, completely: bool) -> None:
        """The child's own scheduler sees to that."""

    def _pop(self, number: int) -> WorkItem:
        task = self._tasks.pop(number)
        self._in_flight[task.segment.pool_key] -= 1
        return task


class EngineServer:
    """The child's side, which is called with each message. Each segment is a request of its own."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._futures: dict[int, Future[Results]] = {}
        self._done: SimpleQueue[int | logging.LogRecord] = SimpleQueue()
        log.addFilter(self._defer)

    def __call__(self, message: _Message) -> _Answer:
        futures = self._scheduler.submit(*([segment] for segment in message.segments.values()))
        for number, future in zip(message.segments, futures, strict=True):
            self._futures[number] = future
            future.add_done_callback(partial(self._report, number))
        for number in message.cancelled:
            if cancelled := self._futures.pop(number, None):
                cancelled.cancel()
        answer: _Answer = []
        try:
            while True:
                done = self._done.get(block=not answer, timeout=_SECONDS_BETWEEN_EXCHANGES)
                if isinstance(done, logging.LogRecord):
                    log.handle(done)
                elif ended := self._futures.pop(done, None):
                    answer.append((done, _result(ended)))
        except Empty:
            return answer

    def _report(self, number: int, _: object) -> None:
        self._done.put(number)

    def _defer(self, record: logging.LogRecord) -> bool:
        """Only the main thread may talk to the parent."""
        if not (is_main := threading.current_thread() is threading.main_thread()):
            self._done.put(record)
        return is_main


def _result(future: Future[Results]) -> list[Candidate] | Exception:
    try:
        return future.result()[0]
    except Exception as error:
        return UserError(str(error)) if isinstance(error, UserError) else picklable_error(error)
