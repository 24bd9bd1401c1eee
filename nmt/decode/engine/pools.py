"""Pools of slots. Each slot holds one segment's beams, and a step advances all of a pool's slots by a token."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from nmt.decode.engine.cuda_graphs import Graphs
from nmt.decode.engine.queue import Outcome, WorkItem
from nmt.decode.replica import Replica
from nmt.decode.request import Candidate, PoolKey, Segment
from nmt.decode.search.beam import BeamSearch
from nmt.decode.search.constrained import ConstrainedSearch
from nmt.decode.search.forced import force
from nmt.decode.search.sampling import Sampling
from nmt.decode.search.speculative import SpeculativeSearch

SEARCHES = {"beam": BeamSearch, "sampling": Sampling, "constrained": ConstrainedSearch}
_FREE = -1


class Pool(ABC):
    """It allocates nothing until it admits its first tasks."""

    def __init__(self, replica: Replica, kind: PoolKey, size: int, batch_tokens: int, graphs: Graphs | None) -> None:
        self._replica, self.key, self.size, self._batch_tokens = replica, kind, size, batch_tokens
        self._graphs = graphs
        self.running: dict[int, WorkItem] = {}  # by slot
        self.memory_checked = -math.inf  # when it was last found that no larger one fits

    def room(self, waiting: int) -> tuple[int, float]:
        """How many segments it takes now, and how many padded tokens."""
        return 0 if self.running else self.size, self._batch_tokens

    @abstractmethod
    def admit(self, tasks: Sequence[WorkItem]) -> None:
        """They are in `tasks` even if it fails."""

    @abstractmethod
    def step(self) -> list[Outcome]: ...

    def release(self, slots: Sequence[int]) -> None:
        for slot in slots:
            del self.running[slot]

    def _outcome(self, task: WorkItem, candidates: list[Candidate], length: int) -> Outcome:
        """A search that only the pool's capacity has ended starts again, in a longer pool."""
        return task, self.key.longer() if self.key.capacity - 1 <= length < task.segment.limit else candidates


class OnePassPool(Pool):
    """For forced and speculative decoding, which feed many tokens at a time. One step does the whole batch."""

    def admit(self, tasks: Sequence[WorkItem]) -> None:
        self.running = dict(enumerate(tasks))

    def step(self) -> list[Outcome]:
        replica, tasks = self._replica, list(self.running.values())
        segments = [task.segment for task in tasks]
        if self.key.search == "forced":
            found = force(replica, segments)
        else:
            found = SpeculativeSearch(replica, self.key, segments).run()
        self.running = {}
        lengths = (len(best[0].tokens) if best else 0 for best in found)
        return list(map(self._outcome, tasks, found, lengths))


class SteppingPool(Pool):
    """On a GPU, the host looks at the state one sync late, while the device works on the steps queued since."""

    def __init__(self, replica: Replica, kind: PoolKey, size: int, batch_tokens: int, graphs: Graphs | None) -> None:
        self._can_refill = SEARCHES[kind.search].can_refill
        super().__init__(replica, kind, size, batch_tokens, graphs if self._can_refill else None)
        self._steps, self._admitted_at = 0, np.full(size, _FREE)
        self._last_change = 0  # the step at which a segment last came or went
        self._source_lengths = np.zeros(size, dtype=np.int64)
        self._unread: tuple[int, Callable[[], np.ndarray]] | None = None

    @cached_property
    def _search(self) -> BeamSearch:
        """It has one more slot, which is never used, and which pads a step to the size of a CUDA graph."""
        return SEARCHES[self.key.search](self._replica, self.key, self.size + 1)

    def admit(self, tasks: Sequence[WorkItem]) -> None:
        tasks = sorted(tasks, key=lambda task: task.segment.length)
        slots, segments = np.flatnonzero(self._admitted_at == _FREE)[: len(tasks)], [task.segment for task in tasks]
        self.running.update(zip(slots.tolist(), tasks, strict=True))
        self._admitted_at[slots], self._source_lengths[slots] = self._steps, [segment.length for segment in segments]
        self._last_change = self._steps
        self._search.admit(on_device := self._replica.upload(slots), segments)
        self._encode(slots, on_device, segments)

    @abstractmethod
    def _encode(self, slots: np.ndarray, on_device: Tensor, segments: Sequence[Segment]) -> None:
        """The segments come shortest first."""

    @abstractmethod
    def _advance(self) -> None:
        """Queue the steps until the next sync, and count them in `_steps`."""

    def step(self) -> list[Outcome]:
        self._advance()
        snapshot: tuple[int, Callable[[], np.ndarray]] | None
        snapshot = self._steps, self._replica.download(self._search.beams.log_probs)
        if self._replica.is_async:
            snapshot, self._unread = self._unread, snapshot
        if not snapshot:
            return []
        steps, log_probs = snapshot
        was_in = (self._admitted_at != _FREE) & (self._admitted_at < steps)  # as the snapshot was taken
        (done,) = (was_in & (log_probs()[:-1, 0] == -math.inf)).nonzero()
        if len(done):
            self._last_change = steps
            return self._collect(done)
        if steps - self._last_change > 2 * self.key.capacity:  # a broken kernel must not hang the check on loading
            raise RuntimeError("a search does not end at its length limit")
        return []

    def _collect(self, done: np.ndarray) -> list[Outcome]:
        slots = done.tolist()
        tasks = [self.running[slot] for slot in slots]
        with self._replica.beside_queued_work():
            on_device, segments = self._replica.upload(done), [task.segment for task in tasks]
            results = self._search.results(on_device, segments, self._span(int(self._admitted_at[done].min())))
        self._free(slots)
        return [self._outcome(task, *result) for task, result in zip(tasks, results, strict=True)]

    def release(self, slots: Sequence[int]) -> None:
        self._search.stop(self._replica.upload(np.array(slots)))
        self._free(slots)

    def _free(self, slots: Sequence[int]) -> None:
        super().release(slots)
        self._admitted_at[slots] = _FREE

    def _span(self, admitted_at: int) -> int:
        """Above the position that a slot feeds next, if it was filled at that step or later."""
        return min(self._steps - admitted_at + 1, self.key.capacity)
