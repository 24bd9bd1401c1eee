"""Continuous batching: each slot has its own position, so a new sentence enters as soon as another ends."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.data.store import Sentences
from nmt.decode.engine.cuda_graphs import Graphs, Work
from nmt.decode.engine.pools import SteppingPool
from nmt.decode.replica import Replica
from nmt.decode.request import PoolKey, Segment
from nmt.models.contract import ContinuousBatchingModel
from nmt.models.kv_cache import CacheShape, KVCache
from nmt.models.state import Memory

_REFILL_SHARE = 1 / 16  # of the slots must be free, so that the encoder has a batch
_SOURCE_UNIT = 16  # a GPU's sources are padded to multiples of it, so that few graphs serve them all
# A group for the encoder ends where a new one costs less than this many more tokens of padding.
_PADDING_TOKENS = {False: 32, True: 8192}


def graph_rows(count: int) -> int:
    """The sizes of steps that have a graph: 1, 2, 4 ... 64, 96, 128, 192, 256, 384 ..."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power > 64 and count <= power * 3 // 4 else power


def _steps_between_syncs(rows: int) -> int:
    """The host's work grows with the sentences, and must not drain the queue. But a step past EOS is wasted."""
    return 1 if rows <= 64 else min(max(rows // 1024 + 1, 2), 5)


class ContinuousPool(SteppingPool):
    """A step takes only the slots in use, by their ids. On a GPU it is padded to one of a few sizes."""

    def __init__(
        self, replica: Replica, kind: PoolKey, size: int, batch_tokens: int, graphs: Graphs | None, shape: CacheShape
    ) -> None:
        super().__init__(replica, kind, size, batch_tokens, graphs)
        self._model, self._shape = cast(ContinuousBatchingModel, replica.model), shape
        self._pads = replica.is_async and self._can_refill
        self._is_varlen = self._pads and replica.backend.has_varlen_kernel and replica.model.supports_varlen
        self._replays: dict[Hashable, Work | None] = {}
        self._layout: tuple[Tensor, int, int] | None = None  # until a segment comes or goes
        self._memory: Memory | None = None  # of each slot, if the head reads it

    @cached_property
    def _cache(self) -> KVCache:
        return self._model.new_cache(self._shape, self._search.beams.backpointers)

    @cached_property
    def _slots(self) -> Tensor:
        return self._search.beams.lengths.new_empty(self.size)

    @cached_property
    def _sources(self) -> Tensor:
        """What the encoder's graphs read."""
        most = min(max(self._batch_tokens, self.key.capacity), self.size * self.key.capacity)
        return self._search.beams.lengths.new_empty(2 * graph_rows(most))

    def room(self, waiting: int) -> tuple[int, float]:
        if not self._can_refill:
            return super().room(waiting)
        free = self.size - len(self.running)
        return free if free >= min(waiting, self.size * _REFILL_SHARE) else 0, math.inf

    def _encode(self, slots: np.ndarray, on_device: Tensor, segments: Sequence[Segment]) -> None:
        self._layout = None
        if self._is_varlen:
            self._encode_varlen(slots, segments)
        elif len(segments) == 1 and self._pads:
            self._encode_lone(int(slots[0]), segments[0])
        else:
            for group in self._groups(self._source_lengths[slots]):
                self._prefill(on_device[group], self._replica.encode_segments(segments[group]))

    def _encode_varlen(self, slots: np.ndarray, segments: Sequence[Segment]) -> None:
        """End to end, so that a few graphs serve all batches. The slots ascend, and so can be the segment ids."""
        sources = Sentences.from_ids([segment.source for segment in segments], self._replica.sources[0])
        offsets, start = sources.offsets, 0
        tokens_and_ids = np.stack([sources.tokens, np.repeat(slots, np.diff(offsets))])
        while start < len(slots):
            end = max(int(np.searchsorted(offsets, offsets[start] + self._batch_tokens, "right")) - 1, start + 1)
            count = int(offsets[end] - offsets[start])
            size = max(graph_rows(count), _SOURCE_UNIT)
            # Each token of filler is a sentence of its own, for the slot that is never used.
            filler = np.stack([np.full(size - count, sources.vocabulary.eos), self.size + np.arange(size - count)])
            batch = np.concatenate([tokens_and_ids[:, offsets[start] : offsets[end]], filler], axis=1)
            given = self._sources[: 2 * size].view(2, 1, size).copy_(self._replica.upload(batch[:, None]))
            self._run(("encoder", size), partial(self._prefill_varlen, *given))
            start = end

    def _prefill_varlen(self, tokens: Tensor, ids: Tensor) -> None:
        self._prefill(ids[0].clamp(max=self.size), self._model.encode(tokens, ids))

    def _groups(self, lengths: np.ndarray) -> list[slice]:
        """Of like length, from `lengths` that ascend."""
        groups, start, sums = [], 0, np.concatenate([[0], lengths.cumsum()])
        while start < len(lengths):
            padded = lengths[start:] * np.arange(1, len(lengths) - start + 1)
            padding = padded - (sums[start + 1 :] - sums[start])
            fits = (padded <= self._batch_tokens) & (padding <= _PADDING_TOKENS[self._replica.is_async])
            groups.append(slice(start, start + max(int(fits.sum()), 1)))
            start = groups[-1].stop
        return groups

    def _encode_lone(self, slot: int, segment: Segment) -> None:
        """In a graph, since one sentence gives the encoder's kernels too little work to hide their launches."""
        vocabulary, length = self._replica.sources[0], _padded_length(segment.length)
        padding, given = [vocabulary.pad] * (length - segment.length), self._sources[: 2 + length]
        given.copy_(self._replica.upload(np.array([slot, segment.length, *segment.source, vocabulary.eos, *padding])))

        def encode() -> None:
            mask = torch.arange(length, device=given.device) < given[1:2]
            self._prefill(given[:1], self._model.encode(given[None, 2:], mask[None]))

        self._run(("encoder", length), encode)

    def _prefill(self, slots: Tensor, memory: Memory) -> None:
        self._model.prefill(self._cache, slots, memory)
        if self._memory is None:
            positions = self.key.capacity if self._model.head.reads_memory else 0
            self._memory = memory.map(lambda part: part.new_zeros(self.size + 1, positions, *part.shape[2:]))
        if self._model.head.reads_memory:
            for name in ("source", "mask", "states"):
                kept, new = getattr(self._memory, name), getattr(memory, name)
                kept[slots] = F.pad(new, (0, 0) * (new.dim() - 2) + (0, kept.size(1) - new.size(1)))

    def _free(self, slots: Sequence[int]) -> None:
        super()._free(slots)
        self._layout = None

    def _advance(self) -> None:
        if self._layout is None:
            self._layout = self._lay_out()
        ids, oldest, source_span = self._layout
        for _ in range(_steps_between_syncs(len(ids)) if self._pads else 1):
            span = self.key.capacity if self._graphs else self._span(oldest)
            self._run((ids.size(0), source_span), partial(self._step, ids, span, source_span))
            self._steps += 1

    def _lay_out(self) -> tuple[Tensor, int, int]:
        """The slots of the next steps, the step at which the oldest was filled, and the span of their sources."""
        active = np.flatnonzero(self._admitted_at >= 0)
        rows, source_span = len(active), int(self._source_lengths[active].max())
        if self._pads:  # the kernels read no more of a source for a longer span, but a head that reads the memory does
            rows, is_free = min(graph_rows(rows), self.size), self._graphs and not self._model.head.reads_memory
            source_span = self.key.capacity if is_free else max(1 << (source_span - 1).bit_length(), _SOURCE_UNIT)
        ids = self._slots[:rows].copy_(self._replica.upload(np.append(active, np.full(rows - len(active), self.size))))
        return ids, int(self._admitted_at[active].min()), source_span

    def _step(self, ids: Tensor, span: int, source_span: int) -> None:
        assert self._memory
        (tokens, slots), memory = self._search.inputs(ids, span, source_span), self._memory
        if self._model.head.reads_memory:
            memory = memory.map(lambda part: part[:, :source_span].index_select(0, ids))
        self._search.step(self._model.step(tokens, self._cache, slots), memory, slots)

    def _run(self, key: Hashable, work: Callable[[], None]) -> None:
        """The first run of a shape is a plain one, which compiles the kernels. Its graph is captured then, once."""
        (self._replays.get(key) or work)()
        if self._graphs and key not in self._replays:
            self._replays[key] = self._graphs.capture(work)


def _padded_length(length: int) -> int:
    return length + -length % _SOURCE_UNIT
