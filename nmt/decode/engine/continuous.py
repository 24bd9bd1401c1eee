"""Continuous batching, for the Transformer: each slot has its own position, and is refilled when it ends.

Refilling keeps the GEMMs large, since one with few rows is bound by reading the weights. The KV cache is allocated once
and never reordered: each beam writes its own row, and self-attention follows the beam backpointers. The source's keys
and values are stored once per sentence.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.data.store import Sentences
from nmt.decode.engine.cuda_graphs import Graphs, Work
from nmt.decode.engine.pools import SteppingPool
from nmt.decode.engine.queue import Outcome
from nmt.decode.replica import Replica
from nmt.decode.request import PoolKey, Segment
from nmt.models.contract import ContinuousBatchingModel
from nmt.models.kv_cache import CacheShape, KVCache
from nmt.models.state import Memory

_SOURCE_MULTIPLE = 16  # a GPU pads sources to a multiple of this, so that few graphs are needed


def graph_size(count: int) -> int:
    """Round up to a size that gets its own CUDA graph: 1, 2, 4 ... 64, 96, 128, 192, 256 ... (21 sizes to 8,192)."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power > 64 and count <= power * 3 // 4 else power


def _steps_between_syncs(rows: int, is_async: bool) -> int:
    """The steps between syncs must cover the host's work, which grows with the batch. But steps past EOS are wasted."""
    if not is_async:  # on a CPU, only a small model has many rows, and then the host's work is much of a step
        return 1 if rows < 192 else 2
    return 1 if rows <= 64 else min(max(rows // 1024 + 1, 2), 5)


class ContinuousPool(SteppingPool):
    """A step takes the ids of the slots in use, so free slots cost nothing. A GPU pads the ids to a `graph_size`."""

    def __init__(
        self, replica: Replica, key: PoolKey, size: int, batch_tokens: int, graphs: Graphs | None, shape: CacheShape
    ) -> None:
        super().__init__(replica, key, size, batch_tokens, graphs)
        self._model, self._shape = cast(ContinuousBatchingModel, replica.model), shape
        # The copy head and positions=distance need padded batches, which have a graph only for a single sentence.
        self._is_varlen = replica.is_async and replica.backend.has_varlen_kernel and replica.model.supports_varlen
        self._replays: dict[Hashable, Work | None] = {}
        self._active: tuple[Tensor, int, int] | None = None  # cached until a slot is filled or freed
        self._memory: Memory | None = None  # each slot's encoder output, if the head reads it
        self._has_custom_encoder = self._model.has_custom_encoder
        self._too_long: list[int] = []  # slots whose memory a custom encoder made longer than the KV cache

    @cached_property
    def _cache(self) -> KVCache:
        return self._model.new_cache(self._shape, self._search.beams.backpointers)

    @cached_property
    def _slots(self) -> Tensor:
        return self._search.beams.lengths.new_empty(self.size)

    @cached_property
    def _encoder_inputs(self) -> Tensor:
        """The static input buffer of the encoder's CUDA graphs."""
        tokens = min(max(self._batch_tokens, self.key.capacity), self.size * self.key.capacity)
        return self._search.beams.lengths.new_empty(2 * graph_size(tokens))

    def room(self, waiting: int) -> tuple[int, float]:
        free = self.size - len(self.running)
        return free if free >= min(waiting, self.size * self._replica.limits.refill) else 0, math.inf

    def _encode(self, slots: np.ndarray, on_device: Tensor, segments: Sequence[Segment]) -> None:
        self._active = None
        if self._is_varlen:
            self._encode_varlen(slots, segments)
        elif self._has_custom_encoder:
            for group in self._length_groups(self._source_lengths[slots]):
                self._encode_custom(slots[group], on_device[group], segments[group])
        elif len(segments) == 1 and self._replica.is_async:
            self._encode_single(int(slots[0]), segments[0])
        else:
            for group in self._length_groups(self._source_lengths[slots]):
                self._prefill(on_device[group], self._replica.encode_segments(segments[group]))

    def _encode_custom(self, slots: np.ndarray, on_device: Tensor, segments: Sequence[Segment]) -> None:
        memory = self._replica.encode_segments(segments)
        if (length := memory.mask.size(1)) > self.key.capacity:
            self._too_long += slots.tolist()
            return
        self._source_lengths[slots] = self._source_lengths[slots].clip(min=length)
        self._prefill(on_device, memory)

    def _encode_varlen(self, slots: np.ndarray, segments: Sequence[Segment]) -> None:
        """Encode variable-length batches, padded to a `graph_size`. The slots ascend, so they serve as segment ids."""
        sources = Sentences.from_ids([segment.source for segment in segments], self._replica.sources[0])
        offsets, start = sources.offsets, 0
        tokens_and_ids = np.stack([sources.tokens, np.repeat(slots, np.diff(offsets))])
        while start < len(slots):
            end = max(int(np.searchsorted(offsets, offsets[start] + self._batch_tokens, "right")) - 1, start + 1)
            count = int(offsets[end] - offsets[start])
            size = max(graph_size(count), _SOURCE_MULTIPLE)
            # Each padding token is its own sentence, and goes to the spare slot.
            padding = np.stack([np.full(size - count, sources.vocabulary.eos), self.size + np.arange(size - count)])
            batch = np.concatenate([tokens_and_ids[:, offsets[start] : offsets[end]], padding], axis=1)
            inputs = self._encoder_inputs[: 2 * size].view(2, 1, size).copy_(self._replica.upload(batch[:, None]))
            self._run(("encoder", size), partial(self._prefill_varlen, *inputs))
            start = end

    def _prefill_varlen(self, tokens: Tensor, ids: Tensor) -> None:
        self._prefill(ids[0].clamp(max=self.size), self._model.encode(tokens, ids))

    def _length_groups(self, lengths: np.ndarray) -> list[slice]:
        """Split ascending `lengths` into padded batches of similar length."""
        groups, start, sums = [], 0, np.concatenate([[0], lengths.cumsum()])
        while start < len(lengths):
            padded = lengths[start:] * np.arange(1, len(lengths) - start + 1)
            padding = padded - (sums[start + 1 :] - sums[start])
            fits = (padded <= self._batch_tokens) & (padding <= self._replica.limits.padding)
            groups.append(slice(start, start + max(int(fits.sum()), 1)))
            start = groups[-1].stop
        return groups

    def _encode_single(self, slot: int, segment: Segment) -> None:
        """Encode one padded sentence in a graph, since it is too little work to hide the kernel launches."""
        vocabulary, length = self._replica.sources[0], segment.length + -segment.length % _SOURCE_MULTIPLE
        padding, inputs = [vocabulary.pad] * (length - segment.length), self._encoder_inputs[: 2 + length]
        inputs.copy_(self._replica.upload(np.array([slot, segment.length, *segment.source, vocabulary.eos, *padding])))

        def encode() -> None:
            mask = torch.arange(length, device=inputs.device) < inputs[1:2]
            self._prefill(inputs[:1], self._model.encode(inputs[None, 2:], mask[None]))

        self._run(("encoder", length), encode)

    def _prefill(self, slots: Tensor, memory: Memory) -> None:
        self._model.prefill(self._cache, slots, memory)
        if self._memory is None:
            positions = self.key.capacity if self._model.head.reads_memory else 0
            self._memory = replace(memory, extras={}).map(
                lambda part: part.new_zeros(self.size + 1, positions, *part.shape[2:])
            )
        if self._model.head.reads_memory:
            for name in ("source", "mask", "states"):
                kept, new = getattr(self._memory, name), getattr(memory, name)
                kept[slots] = F.pad(new, (0, 0) * (new.dim() - 2) + (0, kept.size(1) - new.size(1)))

    def _free(self, slots: Sequence[int]) -> None:
        super()._free(slots)
        self._active, self._too_long = None, [slot for slot in self._too_long if slot in self.running]

    def step(self) -> list[Outcome]:
        if not self._too_long:
            return super().step()
        outcomes: list[Outcome] = [(self.running[slot], self.key.next_bucket()) for slot in self._too_long]
        self.release(self._too_long)
        return outcomes

    def _advance(self) -> None:
        ids, oldest, source_span = self._active = self._active or self._gather_active()
        for _ in range(_steps_between_syncs(len(ids), self._replica.is_async)):
            span = self.key.capacity if self._graphs else self._span(oldest)
            self._run((ids.size(0), source_span), partial(self._step, ids, span, source_span))
            self._steps += 1

    def _gather_active(self) -> tuple[Tensor, int, int]:
        """Return the ids of the slots in use, the step at which the oldest was filled, and their source span."""
        active = np.flatnonzero(self._admitted_at >= 0)
        rows, source_span = len(active), int(self._source_lengths[active].max())
        if self._replica.is_async:
            # A longer source span costs the kernels nothing, but does cost a head that reads the memory.
            rows, rounded = min(graph_size(rows), self.size), max(1 << (source_span - 1).bit_length(), _SOURCE_MULTIPLE)
            source_span = self.key.capacity if self._graphs and not self._model.head.reads_memory else rounded
        ids = self._slots[:rows].copy_(self._replica.upload(np.append(active, np.full(rows - len(active), self.size))))
        return ids, int(self._admitted_at[active].min()), source_span

    def _step(self, ids: Tensor, span: int, source_span: int) -> None:
        assert self._memory
        (tokens, slots), memory = self._search.inputs(ids, span, source_span), self._memory
        if self._model.head.reads_memory:
            memory = memory.map(lambda part: part[:, :source_span].index_select(0, ids))
        self._search.step(self._model.step(tokens, self._cache, slots), memory, slots)

    def _run(self, key: Hashable, work: Callable[[], None]) -> None:
        """Replay the graph for this shape. The first time, run eagerly to compile the kernels, and then capture."""
        (self._replays.get(key) or work)()
        if self._graphs and key not in self._replays:
            self._replays[key] = self._graphs.capture(work)
