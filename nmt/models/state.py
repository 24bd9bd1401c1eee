"""The encoder's output and the incremental decoding state. The search owns the state, and a model fills it in."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nmt.ops.backend import REFERENCE, Backend
from nmt.ops.cpu.allocator import zero_pages


@dataclass(frozen=True)
class Memory:
    """The encoder's output for a batch. The first dimension of every tensor is the sentences."""

    source: Tensor  # [sentences, source length], token ids
    mask: Tensor  # [sentences, source length], true at real tokens
    states: Tensor  # [sentences, source length, width]
    extras: dict[str, Tensor] = field(default_factory=dict)  # anything else that the decoder needs

    def map(self, function: Callable[[Tensor], Tensor]) -> "Memory":
        extras = {name: function(tensor) for name, tensor in self.extras.items()}
        return Memory(function(self.source), function(self.mask), function(self.states), extras)

    def right_padded(self) -> "Memory":
        """Move the padding to the right. It is in the middle if an encoder appended states to a padded batch."""
        order = (~self.mask).argsort(dim=1, stable=True)
        source = self.source.gather(1, order) if self.source.shape == order.shape else self.source
        return Memory(source, self.mask.gather(1, order), self.states.take_along_dim(order[:, :, None], 1), self.extras)


class DecodeState:
    """The incremental state of a batch of sentences, each with the same number of beams.

    A model stores three kinds of tensor here, and the search keeps them in step with its beams:
    - `per_sentence`: [sentences, ...], shared by all beams, such as cross-attention keys;
    - `per_beam`: [sentences, beams, ...], replaced at each step, such as a recurrent state;
    - the KV cache, through `remember`: one entry for each token, such as self-attention keys.

    The KV cache is never reordered. A sentence's beams write to one buffer, at index position * beams + beam, and
    `visible` follows the beam backpointers to select each beam's own past (cache indirection).
    """

    def __init__(self, memory: Memory, beams: int) -> None:
        sentences, source_length = memory.mask.shape
        device = memory.mask.device
        self.memory = memory
        self.beams = beams
        self._backend = REFERENCE
        self.per_sentence: dict[Hashable, Tensor] = {}
        self.per_beam: dict[Hashable, Tensor] = {}
        self.lengths = torch.zeros(sentences, dtype=torch.long, device=device)  # tokens fed so far
        self._max_length = 0  # an upper bound on `lengths` that needs no sync
        self._reserved = 0
        self._has_dropped = False
        self._kv_cache: dict[Hashable, Tensor] = {}  # [sentences, capacity * beams, ...]
        self._beam_ids = torch.arange(beams, device=device)
        # [sentences, beams, capacity]: the beam that wrote each position of each beam's past
        self._backpointers = self.lengths.new_zeros(sentences, beams, source_length + 8)

    @property
    def can_rewind(self) -> bool:
        """False if there are per-beam tensors, since their earlier values are gone."""
        return not self.per_beam

    @property
    def nbytes(self) -> int:
        memory, parts = self.memory, (self.memory.extras, self.per_sentence, self.per_beam, self._kv_cache)
        return memory.states.nbytes + sum(tensor.nbytes for part in parts for tensor in part.values())

    def use_backend(self, backend: Backend) -> None:
        self._backend = backend

    def reserve(self, positions: int) -> None:
        """Expose this many positions of the KV cache, so that shapes stay static for a CUDA graph."""
        self._reserved = positions
        self._grow()

    def extend(self, count: int) -> Tensor:
        """Add `count` positions to every beam, and return them as [sentences, count]."""
        self._max_length += count
        self._grow()
        device = self.lengths.device
        rows = self._positions = self.lengths[:, None] + torch.arange(count, device=device)
        self.lengths = self.lengths + count
        if self.beams > 1:  # with one beam, all backpointers stay 0
            positions, writers = torch.broadcast_tensors(self._positions[:, None, :], self._beam_ids[:, None])
            self._backpointers.scatter_(2, positions, writers)
            rows = (positions * self.beams + writers).flatten(1)
        sentences = torch.arange(rows.size(0), device=device)[:, None]
        self.write_rows = rows.add(sentences, alpha=self._capacity).flatten()
        return self._positions

    def remember(self, name: Hashable, entries: Tensor) -> Tensor:
        """Append entries [sentences, beams * count, ...] to the KV cache, and return it as [sentences, keys, ...]."""
        buffer = self.kv_buffer(name, entries.shape[2:], entries.dtype)
        self._backend.copy_rows(buffer.flatten(0, 1), self.write_rows, entries.flatten(0, 1))
        return buffer[:, : self._span * self.beams]

    def prefixes(self, tokens: Tensor) -> Tensor:
        """Append tokens [sentences, beams, count], and return each beam's tokens so far, padded on the right."""
        written, span = self.remember(DecodeState.prefixes, tokens.flatten(1)), self._span
        rows = torch.arange(span, device=tokens.device) * self.beams + self._backpointers[:, :, :span]
        return written.gather(1, rows.flatten(1)).view_as(rows)

    def kv_buffer(self, name: Hashable, entry_shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The whole buffer [sentences, capacity, ...], for a kernel that writes to `write_rows` itself."""
        if name not in self._kv_cache:
            self._kv_cache[name] = self._new_buffer(entry_shape, dtype)
        return self._kv_cache[name]

    def visible(self) -> Tensor:
        """The attention mask [sentences, beams * count, keys] from the new positions to the KV cache."""
        is_past = torch.arange(self._span, device=self.lengths.device) <= self._positions[:, :, None]
        if self.beams == 1:
            return is_past
        is_ancestor = self._backpointers[:, :, None, : self._span, None] == self._beam_ids
        return (is_ancestor & is_past[:, None, :, :, None]).flatten(3).flatten(1, 2)

    def reorder(self, parents: Tensor) -> None:
        """Make beam b of sentence s continue from that sentence's beam parents[s, b]."""
        sentences = torch.arange(len(parents), device=parents.device)[:, None]
        self._backpointers = self._backpointers[sentences, parents]
        self.per_beam = {name: tensor[sentences, parents] for name, tensor in self.per_beam.items()}

    def drop(self, finished: Tensor) -> Tensor:
        """Remove the finished sentences. Returns the old indices of the others, in their new order.

        The last sentences move into the gaps, so the large tensors are updated in place with little copying.
        """
        remaining = (~finished).nonzero()[:, 0]
        size = len(remaining)
        gaps = finished[:size].nonzero()[:, 0]
        moved = remaining[size - len(gaps) :]
        order = torch.arange(size, device=finished.device).index_copy_(0, gaps, moved)
        for name, buffer in self._kv_cache.items():
            written = buffer[:, : self._max_length * self.beams]
            self._backend.copy_rows(written, gaps, written, moved)
            self._kv_cache[name] = buffer[:size]

        def compact(tensor: Tensor) -> Tensor:
            if not self._has_dropped:  # copy first: the tensor may be a view of a weight, or be stored twice
                return tensor.index_select(0, order)
            self._backend.copy_rows(tensor, gaps, tensor, moved)
            return tensor[:size]

        for name, tensor in self.per_sentence.items():
            self.per_sentence[name] = compact(tensor)
        self.memory, self._has_dropped = self.memory.map(compact), True
        self.per_beam = {name: tensor[order] for name, tensor in self.per_beam.items()}
        self.lengths, self._backpointers = self.lengths[order], self._backpointers[order]
        return order

    def rewind(self, counts: Tensor) -> None:
        """Remove the last counts[s] tokens of each sentence s, as when speculative decoding rejects them.

        A sentence's beams share one length, because a position that one beam rewrites may be another's past.
        """
        if not self.can_rewind:
            raise ValueError("a state with per-beam tensors cannot rewind")
        self.lengths = self.lengths - counts
        self._max_length = int(self.lengths.max())

    def step_tensors(self) -> list[Tensor]:
        """The tensors that a step replaces. A CUDA graph copies their new values back into them."""
        return [self.lengths, self._backpointers, *self.per_beam.values()]

    def fork(self) -> "DecodeState":
        """A shallow copy, whose `step_tensors` can be replaced without changing this state."""
        fork = copy.copy(self)
        fork.per_beam = dict(self.per_beam)
        return fork

    def count_replay(self) -> None:
        """Account for the token that a CUDA graph replay fed without calling `extend`."""
        self._max_length += 1

    @property
    def _capacity(self) -> int:
        return self._backpointers.size(2) * self.beams

    @property
    def _span(self) -> int:
        return max(self._max_length, self._reserved)

    def _grow(self) -> None:
        if self._span <= self._backpointers.size(2):
            return
        positions = self._span * 3 // 2
        self._backpointers = torch.nn.functional.pad(self._backpointers, (0, positions - self._backpointers.size(2)))
        for name, buffer in self._kv_cache.items():
            self._kv_cache[name] = self._new_buffer(buffer.shape[2:], buffer.dtype)
            self._kv_cache[name][:, : buffer.size(1)] = buffer

    def _new_buffer(self, entry_shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        shape = (len(self.lengths), self._capacity, *entry_shape)
        return zero_pages(shape, dtype) if self.lengths.is_cpu else self.lengths.new_zeros(shape, dtype=dtype)


class TreeState(DecodeState):
    """A state for one call of `advance`, on the nodes of each sentence's prefix tree: tokens [sentences, 1, nodes].

    A node attends to its ancestors (tree attention). It is cached once, as its own beam's token at its position.
    """

    def __init__(self, started: DecodeState, beams: Tensor, positions: Tensor, backpointers: Tensor) -> None:
        """`beams` and `positions` are [sentences, nodes], and `backpointers` is [sentences, beams, positions]."""
        super().__init__(started.memory, started.beams)
        self.per_sentence, self._backend = started.per_sentence, started._backend
        self._writers, self._positions, self._backpointers = beams, positions, backpointers
        self._max_length = backpointers.size(2)

    def extend(self, count: int) -> Tensor:
        sentences = torch.arange(len(self.lengths), device=self.lengths.device)[:, None]
        self.write_rows = (self._positions * self.beams + self._writers + sentences * self._capacity).flatten()
        return self._positions

    def visible(self) -> Tensor:
        ancestors = self._backpointers.take_along_dim(self._writers[:, :, None], 1)  # [sentences, nodes, positions]
        is_future = torch.arange(self._span, device=self.lengths.device) > self._positions[:, :, None]
        return (ancestors.masked_fill(is_future, -1)[..., None] == self._beam_ids).flatten(2)
