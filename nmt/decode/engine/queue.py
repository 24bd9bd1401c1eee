"""Requests, and the segments of theirs that wait for a slot."""

import math
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

from nmt.decode.request import Candidate, PoolKey, Results, Segment


class Request:
    """Its future stays pending until it is done, so it can be cancelled at any time before that."""

    def __init__(self, size: int) -> None:
        self.future: Future[Results] = Future()
        self.found: Results = [[]] * size
        self.remaining, self.caller = size, threading.get_ident()


class WorkItem(NamedTuple):
    segment: Segment
    request: Request
    place: int  # in the request

    @property
    def is_abandoned(self) -> bool:
        """Its request was cancelled, or has failed."""
        return self.request.future.done()


# What has become of a task: its result, its error, or the kind of pool in which it must start again.
Outcome = tuple[WorkItem, list[Candidate] | BaseException | PoolKey]


class Queue:
    """Calling threads take turns, so one's long list does not starve others. Its own tasks keep their order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[PoolKey, OrderedDict[int, deque[WorkItem]]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def put(self, tasks: Iterable[WorkItem], first: bool = False) -> None:
        kind = caller = None
        with self._lock:
            for task in tasks:
                if task.segment.pool_key is not kind or task.request.caller != caller:
                    kind, caller = task.segment.pool_key, task.request.caller
                    line = self._waiting.setdefault(kind, OrderedDict()).setdefault(caller, deque())
                line.appendleft(task) if first else line.append(task)

    def demand(self) -> dict[PoolKey, int]:
        with self._lock:
            return {kind: sum(map(len, callers.values())) for kind, callers in self._waiting.items()}

    def take(self, kind: PoolKey, count: int, tokens: float = math.inf) -> list[WorkItem]:
        """At most `count`, which padded to the longest make at most `tokens`. A longer one comes alone."""
        taken: list[WorkItem] = []
        longest = 0
        with self._lock:
            callers = self._waiting.get(kind)
            while callers and len(taken) < count:
                caller = next(iter(callers))
                line = callers[caller]
                longest = max(longest, line[0].segment.length)
                if taken and longest * (len(taken) + 1) > tokens:
                    break
                at_once = min(count - len(taken), len(line)) if len(callers) == 1 and tokens == math.inf else 1
                taken += [line.popleft() for _ in range(at_once)]
                callers.move_to_end(caller) if line else callers.pop(caller)
            if not callers:
                self._waiting.pop(kind, None)
        return taken

    def drop_abandoned(self) -> None:
        with self._lock:
            kept = {}
            for kind, callers in self._waiting.items():
                lines = (
                    (caller, deque(one for one in line if not one.is_abandoned)) for caller, line in callers.items()
                )
                if left := OrderedDict((caller, line) for caller, line in lines if line):
                    kept[kind] = left
            self._waiting = kept
