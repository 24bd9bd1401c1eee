"""The hypotheses of a batch, part-way through a search."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.decode.hooks import Progress, ScoreHook
from nmt.models.contract import Model
from nmt.models.state import Memory

_TOKENS_AT_A_TIME = 32


class Pace(NamedTuple):
    steps: int  # in a stride
    strides: int  # in a stretch
    finished_share: float  # of the batch, before they are dropped


class Endings(NamedTuple):
    """What one step has ended."""

    ended: Tensor  # [live, width]: which of its best extensions
    log_probs: Tensor  # [live, width]
    parents: Tensor  # [live, width]: the beams that they extend
    tokens: Tensor  # [live, width, capacity]: those beams


class Step(Protocol):
    """One kind of search. Like a hook, it reads no tensor on the host."""

    def start(self, beams: "Beams") -> None: ...

    def __call__(self, beams: "Beams") -> Endings:
        """Add a token to each beam."""


class Beams:
    """The hypotheses of the sentences that are still in the batch. One with no chance left has a sum of -inf."""

    def __init__(self, model: Model, memory: Memory, width: int, bos: int, hooks: Sequence[ScoreHook]) -> None:
        size, device = len(memory.mask), memory.mask.device
        self._model, self._hooks = model, hooks
        self._state = model.start(memory, width)
        self.stride = self.stretch = range(0)
        self.sentences = torch.arange(size, device=device)  # [live]: rows of the first batch
        self.tokens = self.sentences.new_zeros(size, width, 0)  # [live, width, capacity], without BOS
        self.length = self.sentences.new_zeros(1)
        self.last = self.sentences.new_full((size, width, 1), bos)
        self.log_probs = torch.zeros(size, width, device=device)
        self.notes: dict[
            str, Tensor
        ] = {}  # [live, ...]: what a `Step` keeps. It replaces them, and never writes in one.

    def begin_stride(self, pace: Pace) -> None:
        self.stride = range(self.stride.stop, self.stride.stop + pace.steps)
        if self.stride.start < self.stretch.stop:
            return
        self.stretch = range(self.stride.start, self.stride.start + pace.steps * pace.strides)
        self._state.reserve(self.stretch.stop)
        if self.stretch.stop > self.tokens.size(2):
            self.tokens = F.pad(self.tokens, (0, max(len(self.stretch), _TOKENS_AT_A_TIME)))

    def next_log_probs(self, needed: Tensor | None = None) -> Tensor:
        """[live, width, vocabulary], as the hooks leave them."""
        hidden = self._model.advance(self.last, self._state)
        log_probs = self._model.head.log_probs(hidden[:, :, 0], self._state.memory)
        for hook in self._hooks:
            hook(log_probs, Progress(self.tokens, self.length, self.sentences, self.stretch, needed))
        return log_probs

    def totals(self, log_probs: Tensor) -> Tensor:
        """The sums that next tokens [live, width, count] would lead to."""
        # A model that has overflowed gives NaN, which would outrank everything and never end.
        return (log_probs + self.log_probs[:, :, None]).nan_to_num(nan=-torch.inf, neginf=-torch.inf)

    def reorder(self, parents: Tensor) -> None:
        self._state.reorder(parents)
        self.tokens = self.tokens.gather(1, parents[:, :, None].expand_as(self.tokens))

    def append(self, tokens: Tensor, log_probs: Tensor) -> None:
        self.last, self.log_probs = tokens[:, :, None], log_probs
        self.tokens.index_copy_(2, self.length, self.last)
        self.length = self.length + 1

    def drop_finished(self, least_share: float) -> bool:
        """Returns whether any sentence goes on."""
        done = self.log_probs.isneginf().all(1)
        count, live = sum(done.tolist()), done.size(0)
        if count and self.stride.stop == self.stretch.stop and least_share <= count / live < 1:
            order = self._state.drop(done)
            self.sentences, self.tokens = self.sentences[order], self.tokens[order]
            self.last, self.log_probs = self.last[order], self.log_probs[order]
            self.notes = {name: note[order] for name, note in self.notes.items()}
        return count < live

    def carried(self) -> list[Tensor]:
        """All that a step replaces and the next one reads."""
        return [self.tokens, self.length, self.last, self.log_probs, *self.notes.values(), *self._state.carried()]

    def fork(self) -> "Beams":
        fork = copy.copy(self)
        fork._state, fork.notes = self._state.fork(), dict(self.notes)
        return fork

    def count_replay(self) -> None:
        self._state.count_replay()
