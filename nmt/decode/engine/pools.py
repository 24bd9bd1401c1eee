"""Pools of slots. Each slot holds one segment's beams, and segments with the same `PoolKey` share a pool."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from nmt.decode.alignment.attention import align_tokens
from nmt.decode.engine.cuda_graphs import Graphs
from nmt.decode.engine.queue import Outcome, WorkItem
from nmt.decode.replica import Replica
from nmt.decode.request import Candidate, PoolKey, Segment
from nmt.decode.search.beam import BeamSearch
from nmt.decode.search.forced import forced_decode
from nmt.decode.search.sampling import Sampling
from nmt.decode.search.speculative import SpeculativeSearch

SEARCHES = {"beam": BeamSearch, "sampling": Sampling}
_FREE = -1


class Pool(ABC):
    """A pool allocates nothing until it admits its first items."""

    def __init__(self, replica: Replica, key: PoolKey, size: int, batch_tokens: int, graphs: Graphs | None) -> None:
        self._replica, self.key, self.size, self._batch_tokens = replica, key, size, batch_tokens
        self._graphs = graphs
        self.running: dict[int, WorkItem] = {}  # by slot
        self.memory_checked = -math.inf  # when a larger pool last failed to fit

    def room(self, waiting: int) -> tuple[int, float]:
        """Return how many segments, and how many padded tokens, it can admit now."""
        return 0 if self.running else self.size, self._batch_tokens

    @abstractmethod
    def admit(self, items: Sequence[WorkItem]) -> None:
        """Start on these items. They are in `running` even if this raises."""

    @abstractmethod
    def step(self) -> list[Outcome]: ...

    def release(self, slots: Sequence[int]) -> None:
        for slot in slots:
            del self.running[slot]

    def _outcome(self, item: WorkItem, candidates: list[Candidate], length: int) -> Outcome:
        """An output that was stopped by the pool's capacity restarts in the next length bucket."""
        return item, self.key.next_bucket() if self.key.capacity - 1 <= length < item.segment.limit else candidates


class OnePassPool(Pool):
    """For scoring, aligning and speculative decoding, which feed many tokens at a time. One step ends the batch."""

    def admit(self, items: Sequence[WorkItem]) -> None:
        self.running = dict(enumerate(items))

    def step(self) -> list[Outcome]:
        replica, items = self._replica, list(self.running.values())
        segments = [item.segment for item in items]
        if self.key.search == "forced":
            results = forced_decode(replica, segments)
        elif self.key.search == "alignment":
            results = align_tokens(replica, segments)
        else:
            results = SpeculativeSearch(replica, self.key, segments).run()
        self.running = {}
        lengths = (len(best[0].tokens) if best else 0 for best in results)
        return list(map(self._outcome, items, results, lengths))


class SteppingPool(Pool):
    """Decodes one token per step.

    On a GPU, the host queues a few steps between syncs, and each sync reads the state from before them. So the device
    stays busy while the host collects results and admits new sentences.
    """

    def __init__(self, replica: Replica, key: PoolKey, size: int, batch_tokens: int, graphs: Graphs | None) -> None:
        super().__init__(replica, key, size, batch_tokens, None if key.needs_host else graphs)
        self._steps, self._admitted_at = 0, np.full(size, _FREE)
        self._last_change = 0  # the step at which a slot was last filled or freed
        self._source_lengths = np.zeros(size, dtype=np.int64)
        self._unread: tuple[int, Callable[[], np.ndarray]] | None = None

    @cached_property
    def _search(self) -> BeamSearch:
        """It has one spare slot, whose id pads a step to the size of a CUDA graph."""
        return SEARCHES[self.key.search](self._replica, self.key, self.size + 1)

    def admit(self, items: Sequence[WorkItem]) -> None:
        items = sorted(items, key=lambda item: item.segment.length)
        slots, segments = np.flatnonzero(self._admitted_at == _FREE)[: len(items)], [item.segment for item in items]
        self.running.update(zip(slots.tolist(), items, strict=True))
        self._admitted_at[slots], self._source_lengths[slots] = self._steps, [segment.length for segment in segments]
        self._last_change = self._steps
        self._search.admit(on_device := self._replica.upload(slots), segments)
        self._encode(slots, on_device, segments)

    @abstractmethod
    def _encode(self, slots: np.ndarray, on_device: Tensor, segments: Sequence[Segment]) -> None:
        """Run the encoder for newly filled slots. The segments are sorted shortest first."""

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
        was_filled = (self._admitted_at != _FREE) & (self._admitted_at < steps)  # when the snapshot was taken
        (done,) = (was_filled & (log_probs()[:-1, 0] == -math.inf)).nonzero()
        if len(done):
            self._last_change = steps
            return self._collect(done)
        if steps - self._last_change > 2 * self.key.capacity:  # a broken kernel must not hang the check on loading
            raise RuntimeError("a search did not stop at its length limit")
        return []

    def _collect(self, done: np.ndarray) -> list[Outcome]:
        slots = done.tolist()
        items = [self.running[slot] for slot in slots]
        with self._replica.side_stream():
            on_device, segments = self._replica.upload(done), [item.segment for item in items]
            results = self._search.results(on_device, segments, self._span(int(self._admitted_at[done].min())))
        errors = self._search.errors
        outcomes = [
            (item, errors[slot]) if slot in errors else self._outcome(item, *result)
            for slot, item, result in zip(slots, items, results, strict=True)
        ]
        self._free(slots)
        return outcomes

    def release(self, slots: Sequence[int]) -> None:
        self._search.stop(self._replica.upload(np.array(slots)))
        self._free(slots)

    def _free(self, slots: Sequence[int]) -> None:
        super().release(slots)
        self._search.free(slots)
        self._admitted_at[slots] = _FREE

    def _span(self, admitted_at: int) -> int:
        """Return an upper bound on the next position of any slot that was filled at that step or later."""
        return min(self._steps - admitted_at + 1, self.key.capacity)
