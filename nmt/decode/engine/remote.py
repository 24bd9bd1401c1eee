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
from weakref import WeakValueDictionary

import cloudpickle

from nmt.decode.engine.queue import Outcome, Queue, WorkItem
from nmt.decode.engine.scheduler import Scheduler
from nmt.decode.replica import Limits
from nmt.decode.request import Candidate, PoolKey, RequestOptions, Results, Segment
from nmt.errors import UserError, one_line, picklable_error
from nmt.log import log
from nmt.parallel.children import ChildProcess

_POOLS_IN_FLIGHT = 2  # send twice the worker's slots, so that it never waits for a refill
_POLL_SECONDS = 0.005  # how long the worker waits for a result before it replies

_Reply = list[tuple[int, list[Candidate] | Exception]]


class _Message(NamedTuple):
    segments: dict[int, Segment]  # by id
    cancelled: list[int]
    # Options with processors or suppressed words are sent once, since they may be large or have state.
    new_options: dict[int, bytes]  # by id
    options_ids: dict[int, int]  # of the segments that are sent without their options
    kept_options: list[int]  # the ids of those that the parent still has


class RemoteEngine:
    """The parent's proxy for the worker's engine."""

    def __init__(self, child: ChildProcess, limits: Limits, engines: int) -> None:
        self._child, self._limits, self._engines = child, limits, engines
        self._items: dict[int, WorkItem] = {}
        self._in_flight, self._ids, self._message = Counter[PoolKey](), count(), _Message({}, [], {}, {}, [])
        self._sent_options = WeakValueDictionary[int, RequestOptions]()

    @property
    def is_busy(self) -> bool:
        return bool(self._items or self._message.cancelled)

    def running_counts(self) -> Mapping[PoolKey, int]:
        return self._in_flight

    def fill(self, queue: Queue) -> list[Outcome]:
        failed: list[Outcome] = []
        for key, waiting in queue.waiting_counts().items():
            room = _POOLS_IN_FLIGHT * self._limits.slots(key) - self._in_flight[key]
            items = queue.take(key, min(room, math.ceil(waiting / self._engines)))
            if key.needs_host:
                failed += filter(None, map(self._add_without_options, items))
                continue
            self._in_flight[key] += len(items)
            for item, number in zip(items, self._ids, strict=False):
                self._items[number], self._message.segments[number] = item, item.segment
        return failed

    def _add_without_options(self, item: WorkItem) -> Outcome | None:
        segment, message, options = item.segment, self._message, item.segment.options
        if id(options) not in self._sent_options:
            try:
                message.new_options[id(options)] = cloudpickle.dumps(options)
            except Exception as error:  # any object may fail to pickle, in any way
                return item, _cannot_send(error)
            self._sent_options[id(options)] = options
        self._items[number := next(self._ids)], message.options_ids[number] = item, id(options)
        message.segments[number] = segment._replace(options=None)  # type: ignore[arg-type]
        self._in_flight[segment.pool_key] += 1
        return None

    def step(self) -> list[Outcome]:
        if not self.is_busy:
            return []
        self._child.send(self._message._replace(kept_options=list(self._sent_options)))
        self._message, outcomes = _Message({}, [], {}, {}, []), []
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
        self._options: dict[int, RequestOptions | UserError] = {}
        self._done: SimpleQueue[int | logging.LogRecord] = SimpleQueue()
        log.addFilter(self._defer)

    def __call__(self, message: _Message) -> _Reply:
        reply = self._attach_options(message)
        futures = self._scheduler.submit(*([segment] for segment in message.segments.values()))
        for number, future in zip(message.segments, futures, strict=True):
            self._futures[number] = future
            future.add_done_callback(partial(self._report, number))
        for number in message.cancelled:
            if cancelled := self._futures.pop(number, None):
                cancelled.cancel()
        try:
            while True:
                done = self._done.get(block=not reply, timeout=_POLL_SECONDS)
                if isinstance(done, logging.LogRecord):
                    log.handle(done)
                elif ended := self._futures.pop(done, None):
                    reply.append((done, _result(ended)))
        except Empty:
            return reply

    def _attach_options(self, message: _Message) -> _Reply:
        """Give the segments their options. Remove those whose options cannot be loaded, and return their errors."""
        for key, pickled in message.new_options.items():
            try:
                self._options[key] = cloudpickle.loads(pickled)
            except Exception as error:
                self._options[key] = _cannot_send(error)
        failed: _Reply = []
        for number, key in message.options_ids.items():
            segment = message.segments.pop(number)
            if isinstance(options := self._options[key], UserError):
                failed.append((number, options))
            else:
                message.segments[number] = segment._replace(options=options)
        self._options = {key: self._options[key] for key in message.kept_options}
        return failed

    def _report(self, number: int, _: object) -> None:
        self._done.put(number)

    def _defer(self, record: logging.LogRecord) -> bool:
        """Pass other threads' log records to the main thread, since only it may write to the parent."""
        if not (is_main := threading.current_thread() is threading.main_thread()):
            self._done.put(record)
        return is_main


def _cannot_send(error: Exception) -> UserError:
    return UserError(f"logits_processors cannot be copied to a worker process ({one_line(error)}); load with devices=1")


def _result(future: Future[Results]) -> list[Candidate] | Exception:
    try:
        return future.result()[0]
    except Exception as error:
        return UserError(str(error)) if isinstance(error, UserError) else picklable_error(error)
