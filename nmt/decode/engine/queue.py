"""Requests, and the queue of their segments that wait for a slot."""

import math
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

from nmt.decode.request import Candidate, PoolKey, Results, Segment


class Request:
    """Its future is never marked as running, so it can be cancelled until it is done."""

    def __init__(self, size: int) -> None:
        self.future: Future[Results] = Future()
        self.results: Results = [[]] * size
        self.remaining, self.caller = size, threading.get_ident()


class WorkItem(NamedTuple):
    segment: Segment
    request: Request
    offset: int  # its index in the request

    @property
    def is_aborted(self) -> bool:
        """Whether its request was cancelled or has failed."""
        return self.request.future.done()


# An item with its candidates, its error, or the key of the pool in which it must restart.
Outcome = tuple[WorkItem, list[Candidate] | BaseException | PoolKey]


class Queue:
    """A FIFO per pool key and calling thread. Callers are served round-robin, so a long input starves no one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[PoolKey, OrderedDict[int, deque[WorkItem]]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def put(self, items: Iterable[WorkItem], first: bool = False) -> None:
        key = caller = None
        with self._lock:
            for item in items:
                if item.segment.pool_key is not key or item.request.caller != caller:
                    key, caller = item.segment.pool_key, item.request.caller
                    waiting = self._waiting.setdefault(key, OrderedDict()).setdefault(caller, deque())
                waiting.appendleft(item) if first else waiting.append(item)

    def waiting_counts(self) -> dict[PoolKey, int]:
        with self._lock:
            return {key: sum(map(len, callers.values())) for key, callers in self._waiting.items()}

    def take(self, key: PoolKey, count: int, tokens: float = math.inf) -> list[WorkItem]:
        """Take up to `count` items that fit in `tokens` when padded. An item that is longer is taken alone."""
        taken: list[WorkItem] = []
        longest = 0
        with self._lock:
            callers = self._waiting.get(key)
            while callers and len(taken) < count:
                caller = next(iter(callers))
                waiting = callers[caller]
                longest = max(longest, waiting[0].segment.length)
                if taken and longest * (len(taken) + 1) > tokens:
                    break
                at_once = min(count - len(taken), len(waiting)) if len(callers) == 1 and tokens == math.inf else 1
                taken += [waiting.popleft() for _ in range(at_once)]
                callers.move_to_end(caller) if waiting else callers.pop(caller)
            if not callers:
                self._waiting.pop(key, None)
        return taken

    def drop_aborted(self) -> None:
        with self._lock:
            kept = {}
            for key, callers in self._waiting.items():
                remaining = (deque(one for one in waiting if not one.is_aborted) for waiting in callers.values())
                if nonempty := OrderedDict(pair for pair in zip(callers, remaining, strict=True) if pair[1]):
                    kept[key] = nonempty
            self._waiting = kept
