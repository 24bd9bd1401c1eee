"""Greedy and beam search over a batch. A step is a fixed number of tensor operations, whatever the batch holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nmt.data.tokenizer import Vocabulary
from nmt.decode.hooks import ScoreHook
from nmt.models.contract import Model
from nmt.models.state import Memory
from nmt.ops.topk import top_k


class Candidate(NamedTuple):
    tokens: list[int]  # without EOS
    log_prob: float  # with EOS


def normalise(log_prob: float, length: int, length_penalty: float) -> float:
    """A hypothesis's score. `length` counts EOS."""
    return log_prob / length**length_penalty


class _Beams:
    """The live hypotheses of the sentences that are still in the batch."""

    def __init__(self, model: Model, memory: Memory, width: int, bos: int, hooks: Sequence[ScoreHook]) -> None:
        size, device = len(memory.mask), memory.mask.device
        self._model, self._hooks = model, hooks
        self._state = model.start(memory, width)
        self.sentences = torch.arange(size, device=device)  # [live]: rows of the first batch
        self._tokens = torch.full((size, width, 1), bos, device=device)  # [live, width, 1 + length]
        self.log_probs = torch.full((size, width), -torch.inf, device=device)
        self.log_probs[:, 0] = 0  # all beams start alike, so only one counts

    @property
    def prefixes(self) -> Tensor:
        return self._tokens[:, :, 1:]

    def extensions(self, count: int) -> tuple[Tensor, Tensor]:
        """Each beam's best next tokens, after the summed log-probabilities they lead to: [live, width, count]."""
        hidden = self._model.advance(self._tokens[:, :, -1:], self._state)
        log_probs = self._model.head.log_probs(hidden[:, :, 0], self._state.memory)
        for hook in self._hooks:
            hook(log_probs, self.prefixes, self.sentences)
        best, tokens = top_k(log_probs.flatten(0, 1), min(count, log_probs.size(2)))
        shape = (*self.log_probs.shape, -1)
        # A model that has overflowed gives NaN, which would outrank everything and never end.
        totals = (best.view(shape) + self.log_probs[:, :, None]).nan_to_num(nan=-torch.inf, neginf=-torch.inf)
        return totals, tokens.view(shape)

    def reorder(self, parents: Tensor) -> None:
        self._state.reorder(parents)
        self._tokens = self._tokens.take_along_dim(parents[:, :, None], dim=1)

    def append(self, tokens: Tensor, log_probs: Tensor) -> None:
        self._tokens = torch.cat([self._tokens, tokens[:, :, None]], dim=2)
        self.log_probs = log_probs

    def drop(self, done: Tensor) -> None:
        if done.any():
            order = self._state.drop(done)
            self.sentences, self._tokens = self.sentences[order], self._tokens[order]
            self.log_probs = self.log_probs[order]


class _Finished:
    """Hypotheses that have ended. They stay tensors until the search is over."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.counts = torch.zeros(size, dtype=torch.long, device=device)
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, beams: _Beams, ended: Tensor, parents: Tensor, log_probs: Tensor) -> None:
        """Record the extensions that `ended` marks. All three are [live, width]."""
        rows, ranks = ended.nonzero(as_tuple=True)
        if len(rows):
            self._steps.append(
                (beams.sentences[rows], beams.prefixes[rows, parents[rows, ranks]], log_probs[rows, ranks])
            )
            self.counts.index_add_(0, beams.sentences, ended.sum(1))

    def best(self, count: int, length_penalty: float) -> list[list[Candidate]]:
        found: list[list[Candidate]] = [[] for _ in range(len(self.counts))]
        for step in self._steps:
            for sentence, tokens, log_prob in zip(*(part.tolist() for part in step), strict=True):
                found[sentence].append(Candidate(tokens, log_prob))
        for candidates in found:
            candidates.sort(key=lambda one: -normalise(one.log_prob, len(one.tokens) + 1, length_penalty))
        return [candidates[:count] for candidates in found]


@dataclass(frozen=True)
class Search:
    """Gives each sentence its finished hypotheses, best first. One of the hooks must limit the length."""

    model: Model
    vocabulary: Vocabulary
    width: int
    length_penalty: float

    def __call__(self, memory: Memory, hooks: Sequence[ScoreHook]) -> list[list[Candidate]]:
        beams = _Beams(self.model, memory, self.width, self.vocabulary.bos, hooks)
        finished = _Finished(len(memory.mask), memory.mask.device)
        step = self._greedy_step if self.width == 1 else self._beam_step
        while len(beams.sentences):
            step(beams, finished)
            beams.drop((finished.counts[beams.sentences] >= self.width) | beams.log_probs[:, 0].isneginf())
        return finished.best(self.width, self.length_penalty)

    def _greedy_step(self, beams: _Beams, finished: _Finished) -> None:
        log_probs, tokens = (part[:, :, 0] for part in beams.extensions(1))
        ended = (tokens == self.vocabulary.eos) & log_probs.isfinite()
        finished.add(beams, ended, torch.zeros_like(tokens), log_probs)
        beams.append(tokens, log_probs)

    def _beam_step(self, beams: _Beams, finished: _Finished) -> None:
        """Rank the best 2 * width extensions. An EOS in the first half ends a hypothesis; the best others go on."""
        width = self.width
        totals, tokens = beams.extensions(width + 1)  # a beam has one EOS, so it can never supply more
        log_probs, picks = totals.flatten(1).topk(2 * width)
        parents, tokens = picks // totals.size(2), tokens.flatten(1).gather(1, picks)
        is_eos = tokens == self.vocabulary.eos
        finished.add(beams, (is_eos & log_probs.isfinite())[:, :width], parents[:, :width], log_probs[:, :width])
        log_probs, picks = log_probs.masked_fill(is_eos, -torch.inf).topk(width)
        beams.reorder(parents.gather(1, picks))
        beams.append(tokens.gather(1, picks), log_probs)
