"""What a decoder remembers between steps. The search owns it; a model only fills it in."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nmt.ops.backend import REFERENCE, Backend
from nmt.ops.cpu.allocator import zero_pages


@dataclass(frozen=True)
class Memory:
    """An encoded batch. Every tensor has sentences as its first dimension."""

    source: Tensor  # [sentences, source length], token ids
    mask: Tensor  # [sentences, source length], true at real tokens
    states: Tensor  # [sentences, source length, width]
    extras: dict[str, Tensor] = field(default_factory=dict)  # whatever else the encoder hands to the decoder

    def map(self, change: Callable[[Tensor], Tensor]) -> "Memory":
        extras = {name: change(tensor) for name, tensor in self.extras.items()}
        return Memory(change(self.source), change(self.mask), change(self.states), extras)


class DecodeState:
    """A batch of sentences part-way through decoding, each with the same number of beams.

    A model keeps three kinds of thing here, and they follow the search by themselves:
    - `per_sentence`: tensors [sentences, ...] that all beams share, such as cross-attention keys;
    - `per_beam`: tensors [sentences, beams, ...] that each step replaces, such as a recurrent state;
    - histories, through `remember`: a KV cache, with one entry for each token, such as self-attention keys.

    Histories are never reordered. A sentence's beams write into one buffer, at slot position * beams + beam, and
    `visible` marks the slots of each beam's own ancestors.
    """

    _backend = REFERENCE

    def __init__(self, memory: Memory, beams: int) -> None:
        sentences, source_length = memory.mask.shape
        device = memory.mask.device
        self.memory = memory
        self.beams = beams
        self.per_sentence: dict[Hashable, Tensor] = {}
        self.per_beam: dict[Hashable, Tensor] = {}
        self.lengths = torch.zeros(sentences, dtype=torch.long, device=device)  # tokens fed; a sentence's beams agree
        self._longest = 0  # bounds `lengths` without asking the device
        self._reserved = 0
        self._has_dropped = False
        self._histories: dict[Hashable, Tensor] = {}  # [sentences, capacity * beams, ...]
        self._beam_ids = torch.arange(beams, device=device)
        # [sentences, beams, capacity]: the beam that wrote each position of each beam's past
        self._ancestors = self.lengths.new_zeros(sentences, beams, source_length + 8)

    @property
    def can_rewind(self) -> bool:
        """A per-beam tensor has overwritten its earlier values."""
        return not self.per_beam

    @property
    def nbytes(self) -> int:
        memory, parts = self.memory, (self.memory.extras, self.per_sentence, self.per_beam, self._histories)
        return memory.states.nbytes + sum(tensor.nbytes for part in parts for tensor in part.values())

    def use_backend(self, backend: Backend) -> None:
        self._backend = backend

    def reserve(self, positions: int) -> None:
        """Show this many positions, used or not, so that all steps up to there have the same shapes."""
        self._reserved = positions
        self._make_room()

    def extend(self, count: int) -> Tensor:
        """Open `count` more positions in every beam, and return them as [sentences, count]."""
        self._longest += count
        self._make_room()
        device = self.lengths.device
        slots = self._positions = self.lengths[:, None] + torch.arange(count, device=device)
        self.lengths = self.lengths + count
        if self.beams > 1:  # a lone beam is its own ancestor everywhere
            positions, writers = torch.broadcast_tensors(self._positions[:, None, :], self._beam_ids[:, None])
            self._ancestors.scatter_(2, positions, writers)
            slots = (positions * self.beams + writers).flatten(1)
        sentences = torch.arange(slots.size(0), device=device)[:, None]
        self.write_rows = slots.add(sentences, alpha=self._capacity).flatten()
        return self._positions

    def remember(self, name: Hashable, entries: Tensor) -> Tensor:
        """Write entries [sentences, beams * count, ...] at the open positions. Returns [sentences, slots, ...]."""
        history = self.history(name, entries.shape[2:], entries.dtype)
        self._backend.copy_rows(history.flatten(0, 1), self.write_rows, entries.flatten(0, 1))
        return history[:, : self._span * self.beams]

    def history(self, name: Hashable, entry_shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The whole buffer [sentences, capacity, ...], for a kernel that writes at `write_rows` by itself."""
        if name not in self._histories:
            self._histories[name] = self._new_history(entry_shape, dtype)
        return self._histories[name]

    def visible(self) -> Tensor:
        """[sentences, beams * count, slots]: true where an open position may look at a slot of a history."""
        is_past = torch.arange(self._span, device=self.lengths.device) <= self._positions[:, :, None]
        if self.beams == 1:
            return is_past
        is_ancestor = self._ancestors[:, :, None, : self._span, None] == self._beam_ids
        return (is_ancestor & is_past[:, None, :, :, None]).flatten(3).flatten(1, 2)

    def reorder(self, parents: Tensor) -> None:
        """Let beam b of sentence s go on from that sentence's beam parents[s, b]."""
        sentences = torch.arange(len(parents), device=parents.device)[:, None]
        self._ancestors = self._ancestors[sentences, parents]
        self.per_beam = {name: tensor[sentences, parents] for name, tensor in self.per_beam.items()}

    def drop(self, finished: Tensor) -> Tensor:
        """Remove the sentences that the mask marks. Returns the old indices of the others, in their new order.

        The last sentences move into the gaps, so the large tensors are changed in place and hardly copied.
        """
        remaining = (~finished).nonzero()[:, 0]
        size = len(remaining)
        gaps = finished[:size].nonzero()[:, 0]
        movers = remaining[size - len(gaps) :]
        order = torch.arange(size, device=finished.device).index_copy_(0, gaps, movers)
        for name, history in self._histories.items():
            written = history[:, : self._longest * self.beams]
            self._backend.copy_rows(written, gaps, written, movers)
            self._histories[name] = history[:size]

        def without_them(tensor: Tensor) -> Tensor:
            if not self._has_dropped:  # a copy, because the model may have handed in a view of a weight, or one twice
                return tensor.index_select(0, order)
            self._backend.copy_rows(tensor, gaps, tensor, movers)
            return tensor[:size]

        for name, tensor in self.per_sentence.items():
            self.per_sentence[name] = without_them(tensor)
        self.memory, self._has_dropped = self.memory.map(without_them), True
        self.per_beam = {name: tensor[order] for name, tensor in self.per_beam.items()}
        self.lengths, self._ancestors = self.lengths[order], self._ancestors[order]
        return order

    def rewind(self, counts: Tensor) -> None:
        """Take back the last counts[s] tokens of each sentence s."""
        if not self.can_rewind:
            raise ValueError("a state with per-beam tensors cannot take tokens back")
        self.lengths = self.lengths - counts
        self._longest = int(self.lengths.max())

    def step_tensors(self) -> list[Tensor]:
        """The tensors that a step replaces. A CUDA graph writes their new values back into them."""
        return [self.lengths, self._ancestors, *self.per_beam.values()]

    def fork(self) -> "DecodeState":
        """A state with the same tensors, in which they can be replaced without a change to this one."""
        fork = copy.copy(self)
        fork.per_beam = dict(self.per_beam)
        return fork

    def count_replay(self) -> None:
        """A CUDA graph has fed one token, with no call of `extend`."""
        self._longest += 1

    @property
    def _capacity(self) -> int:
        return self._ancestors.size(2) * self.beams

    @property
    def _span(self) -> int:
        return max(self._longest, self._reserved)

    def _make_room(self) -> None:
        if self._span <= self._ancestors.size(2):
            return
        positions = self._span * 3 // 2
        self._ancestors = torch.nn.functional.pad(self._ancestors, (0, positions - self._ancestors.size(2)))
        for name, history in self._histories.items():
            self._histories[name] = self._new_history(history.shape[2:], history.dtype)
            self._histories[name][:, : history.size(1)] = history

    def _new_history(self, entry_shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        shape = (len(self.lengths), self._capacity, *entry_shape)
        return zero_pages(shape, dtype) if self.lengths.is_cpu else self.lengths.new_zeros(shape, dtype=dtype)
