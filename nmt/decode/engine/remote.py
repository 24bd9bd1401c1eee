"""An engine in a worker process. It keeps searching while the parent sends it segments and collects results."""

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

_POOLS_IN_FLIGHT = 2  # send twice the worker's slots, so that it never waits for a refill
_POLL_SECONDS = 0.005  # how long the worker waits for a result before it replies

_Reply = list[tuple[int, list[Candidate] | Exception]]


class _Message(NamedTuple):
    segments: dict[int, Segment]  # by id
    cancelled: list[int]


class RemoteEngine:
    """The parent's proxy for the worker's engine."""

    def __init__(self, child: ChildProcess, limits: Limits, engines: int) -> None:
        self._child, self._limits, self._engines = child, limits, engines
        self._items: dict[int, WorkItem] = {}
        self._in_flight, self._ids, self._message = Counter[PoolKey](), count(), _Message({}, [])

    @property
    def is_busy(self) -> bool:
        return bool(self._items or self._message.cancelled)

    def running_counts(self) -> Mapping[PoolKey, int]:
        return self._in_flight

    def fill(self, queue: Queue) -> list[Outcome]:
        for key, waiting in queue.waiting_counts().items():
            room = _POOLS_IN_FLIGHT * self._limits.slots(key) - self._in_flight[key]
            items = queue.take(key, min(room, math.ceil(waiting / self._engines)))
            self._in_flight[key] += len(items)
            for item, number in zip(items, self._ids, strict=False):
                self._items[number], self._message.segments[number] = item, item.segment
        return []

    def step(self) -> list[Outcome]:
        if not self.is_busy:
            return []
        self._child.send(self._message)
        self._message, outcomes = _Message({}, []), []
        for number, result in self._child.result():
            if number in self._items:
                outcomes.append((self._pop(number), result))
        self._in_flight = +self._in_flight  # drops the zero counts
        return outcomes

    def drop_aborted(self) -> None:
        for number in [number for number, item in self._items.items() if item.is_aborted]:
            self._pop(number)
            self._message.cancelled.append(number)

    def free_memory(self, completely: bool) -> None:
        """The worker's own scheduler does that."""

    def _pop(self, number: int) -> WorkItem:
        item = self._items.pop(number)
        self._in_flight[item.segment.pool_key] -= 1
        return item


class EngineServer:
    """The worker's side, called with each message. It submits each segment as a separate request."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._futures: dict[int, Future[Results]] = {}
        self._done: SimpleQueue[int | logging.LogRecord] = SimpleQueue()
        log.addFilter(self._defer)

    def __call__(self, message: _Message) -> _Reply:
        futures = self._scheduler.submit(*([segment] for segment in message.segments.values()))
        for number, future in zip(message.segments, futures, strict=True):
            self._futures[number] = future
            future.add_done_callback(partial(self._report, number))
        for number in message.cancelled:
            if cancelled := self._futures.pop(number, None):
                cancelled.cancel()
        reply: _Reply = []
        try:
            while True:
                done = self._done.get(block=not reply, timeout=_POLL_SECONDS)
                if isinstance(done, logging.LogRecord):
                    log.handle(done)
                elif ended := self._futures.pop(done, None):
                    reply.append((done, _result(ended)))
        except Empty:
            return reply

    def _report(self, number: int, _: object) -> None:
        self._done.put(number)

    def _defer(self, record: logging.LogRecord) -> bool:
        """Pass other threads' log records to the main thread, since only it may write to the parent."""
        if not (is_main := threading.current_thread() is threading.main_thread()):
            self._done.put(record)
        return is_main


def _result(future: Future[Results]) -> list[Candidate] | Exception:
    try:
        return future.result()[0]
    except Exception as error:
        return UserError(str(error)) if isinstance(error, UserError) else picklable_error(error)
