"""Greedy and beam search over a batch.

The search goes in strides, within which the host reads no result. Between strides it collects what has ended.
Strides make up stretches. The steps of a stretch run the same operations on the same shapes, so one CUDA graph serves
them all. Between stretches the buffers grow, and finished sentences are dropped.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.data.tokenizer import Vocabulary
from nmt.decode.graphs import Graphs, Work
from nmt.decode.hooks import Progress, ScoreHook
from nmt.models.contract import Model
from nmt.models.state import Memory
from nmt.ops.topk import top_k


class Candidate(NamedTuple):
    tokens: list[int]  # without EOS
    log_prob: float  # with EOS


def normalise(log_prob: float, length: int, length_penalty: float) -> float:
    """A hypothesis's score. `length` counts EOS."""
    return log_prob / length**length_penalty


class Pace(NamedTuple):
    steps: int  # in a stride
    strides: int  # in a stretch
    finished_share: float  # of the batch, before they are dropped


# A CPU pays for all the arithmetic that is wasted. A GPU pays for each wait, and each change of shape:
# a new graph takes a plain step, a capture, and the driver's time to build it.
CPU_PACE, GPU_PACE = Pace(1, 1, 0.0), Pace(4, 8, 0.25)
_TOKENS_AT_A_TIME = 32


class _Beams:
    """The hypotheses of the sentences that are still in the batch. One with no chance left has a sum of -inf."""

    def __init__(self, model: Model, memory: Memory, width: int, bos: int, hooks: Sequence[ScoreHook]) -> None:
        size, device = len(memory.mask), memory.mask.device
        self._model, self._hooks = model, hooks
        self._state = model.start(memory, width)
        self.stride = self.stretch = range(0)
        self.sentences = torch.arange(size, device=device)  # [live]: rows of the first batch
        self.endings = torch.zeros_like(self.sentences)  # [live]: how many hypotheses have ended
        self.has_leader_ended = torch.zeros_like(self.sentences, dtype=torch.bool)  # [live]: a step's best was EOS
        self.tokens = self.sentences.new_zeros(size, width, 0)  # [live, width, capacity], without BOS
        self._length = self.sentences.new_zeros(1)
        self._last = self.sentences.new_full((size, width, 1), bos)
        self.log_probs = torch.full((size, width), -torch.inf, device=device)
        self.log_probs[:, 0] = 0  # all beams start alike, so only one counts

    def begin_stride(self, pace: Pace) -> None:
        self.stride = range(self.stride.stop, self.stride.stop + pace.steps)
        if self.stride.start < self.stretch.stop:
            return
        self.stretch = range(self.stride.start, self.stride.start + pace.steps * pace.strides)
        self._state.reserve(self.stretch.stop)
        if self.stretch.stop > self.tokens.size(2):
            self.tokens = F.pad(self.tokens, (0, max(len(self.stretch), _TOKENS_AT_A_TIME)))

    def extensions(self, count: int) -> tuple[Tensor, Tensor]:
        """Each beam's best next tokens, after the summed log-probabilities they lead to: [live, width, count]."""
        hidden = self._model.advance(self._last, self._state)
        log_probs = self._model.head.log_probs(hidden[:, :, 0], self._state.memory)
        for hook in self._hooks:
            hook(log_probs, Progress(self.tokens, self._length, self.sentences, self.stretch))
        best, tokens = top_k(log_probs.flatten(0, 1), min(count, log_probs.size(2)))
        shape = (*self.log_probs.shape, -1)
        # A model that has overflowed gives NaN, which would outrank everything and never end.
        totals = (best.view(shape) + self.log_probs[:, :, None]).nan_to_num(nan=-torch.inf, neginf=-torch.inf)
        return totals, tokens.view(shape)

    def reorder(self, parents: Tensor) -> None:
        self._state.reorder(parents)
        self.tokens = self.tokens.gather(1, parents[:, :, None].expand_as(self.tokens))

    def append(self, tokens: Tensor, log_probs: Tensor) -> None:
        self._last, self.log_probs = tokens[:, :, None], log_probs
        self.tokens.index_copy_(2, self._length, self._last)
        self._length = self._length + 1

    def drop_finished(self, least_share: float) -> bool:
        """Returns whether any sentence goes on."""
        done = self.log_probs[:, 0].isneginf()
        count, live = sum(done.tolist()), done.size(0)
        if count and self.stride.stop == self.stretch.stop and least_share <= count / live < 1:
            order = self._state.drop(done)
            self.sentences, self.endings, self.tokens = self.sentences[order], self.endings[order], self.tokens[order]
            self._last, self.log_probs = self._last[order], self.log_probs[order]
            self.has_leader_ended = self.has_leader_ended[order]
        return count < live

    def carried(self) -> list[Tensor]:
        """All that a step replaces and the next one reads."""
        own = [self.endings, self.has_leader_ended, self.tokens, self._length, self._last, self.log_probs]
        return own + self._state.carried()

    def fork(self) -> "_Beams":
        fork = copy.copy(self)
        fork._state = self._state.fork()
        return fork

    def count_replay(self) -> None:
        self._state.count_replay()


class _Endings(NamedTuple):
    """What one step has ended."""

    ended: Tensor  # [live, width]: which of its best extensions
    log_probs: Tensor  # [live, width]
    parents: Tensor  # [live, width]: the beams that they extend
    tokens: Tensor  # [live, width, capacity]: those beams


_Step = Callable[[_Beams], _Endings]


class _ReplayedStep:
    """A stretch's first step is a plain one, which sets up the state and the libraries. The others replay a graph."""

    def __init__(self, step: _Step, graphs: Graphs) -> None:
        self._step, self._graphs = step, graphs
        self._stretch = range(0)
        self._replay: Work | None = None

    def __call__(self, beams: _Beams) -> _Endings:
        if self._stretch != beams.stretch:
            self._stretch, self._replay = beams.stretch, None
            endings = self._step(beams)
            self._replay = self._graphs.capture(partial(self._step_in_place, beams))
            return endings
        if self._replay is None:
            return self._step(beams)
        beams.count_replay()
        return _Endings(*self._replay())

    def _step_in_place(self, beams: _Beams) -> list[Tensor]:
        """A graph's addresses are fixed. The step runs on a fork, so even a capture that fails changes nothing."""
        fork = beams.fork()
        endings = [part.clone() for part in self._step(fork)]  # they hold the tokens from before the step
        for old, new in zip(beams.carried(), fork.carried(), strict=True):
            old.copy_(new)
        return endings


def _collect(steps: list[_Endings], beams: _Beams, found: list[list[Candidate]]) -> None:
    places = torch.stack([step.ended for step in steps]).nonzero()
    if not len(places):
        return
    _, log_probs, parents, tokens = (torch.stack(parts) for parts in zip(*steps, strict=True))
    step, row, rank = places.unbind(1)
    columns = (step, beams.sentences[row], tokens[step, row, parents[step, row, rank]], log_probs[step, row, rank])
    for index, sentence, ids, log_prob in zip(*(column.tolist() for column in columns), strict=True):
        found[sentence].append(Candidate(ids[: beams.stride[index]], log_prob))


@dataclass(frozen=True)
class Search:
    """Gives each sentence its finished hypotheses, best first. One of the hooks must limit the length."""

    model: Model
    vocabulary: Vocabulary
    width: int
    length_penalty: float
    # A corrector is so sure that its other beams hold junk, which skips words and would end the search before the best.
    awaits_leader: bool = False
    graphs: Graphs | None = None  # with these, a hook's Python runs only at the start of each stretch

    def __call__(self, memory: Memory, hooks: Sequence[ScoreHook]) -> list[list[Candidate]]:
        pace = CPU_PACE if memory.mask.is_cpu else GPU_PACE
        beams = _Beams(self.model, memory, self.width, self.vocabulary.bos, hooks)
        found: list[list[Candidate]] = [[] for _ in range(len(memory.mask))]
        step: _Step = self._greedy_step if self.width == 1 else self._beam_step
        if self.graphs:
            step = _ReplayedStep(step, self.graphs)
        with self.graphs.held() if self.graphs else nullcontext():
            goes_on = True
            while goes_on:
                beams.begin_stride(pace)
                _collect([step(beams) for _ in beams.stride], beams, found)
                goes_on = beams.drop_finished(pace.finished_share)
        for candidates in found:
            candidates.sort(key=lambda one: -normalise(one.log_prob, len(one.tokens) + 1, self.length_penalty))
        return [candidates[: self.width] for candidates in found]

    def _greedy_step(self, beams: _Beams) -> _Endings:
        log_probs, tokens = (part[:, :, 0] for part in beams.extensions(1))
        is_eos = tokens == self.vocabulary.eos
        beams.append(tokens, log_probs.masked_fill(is_eos, -torch.inf))
        return _Endings(is_eos & (log_probs > -torch.inf), log_probs, torch.zeros_like(tokens), beams.tokens)

    def _beam_step(self, beams: _Beams) -> _Endings:
        """Rank the best 2 * width extensions. An EOS in the first half ends a hypothesis; the best others go on."""
        width = self.width
        totals, tokens = beams.extensions(width + 1)  # a beam has one EOS, so it can never supply more
        log_probs, picks = totals.flatten(1).topk(2 * width)
        parents, tokens = picks // totals.size(2), tokens.flatten(1).gather(1, picks)
        is_eos = tokens == self.vocabulary.eos
        ended = (is_eos & (log_probs > -torch.inf))[:, :width]
        endings = _Endings(ended, log_probs[:, :width], parents[:, :width], beams.tokens)
        beams.endings = beams.endings + ended.sum(1)
        is_done = beams.endings >= width
        if self.awaits_leader:
            beams.has_leader_ended = beams.has_leader_ended | ended[:, 0]
            is_done &= beams.has_leader_ended
        log_probs, picks = log_probs.masked_fill(is_eos | is_done[:, None], -torch.inf).topk(width)
        beams.reorder(parents.gather(1, picks))
        beams.append(tokens.gather(1, picks), log_probs)
        return endings
