"""Searching a batch, step by step.

The search goes in strides, within which the host reads no result. Between strides it collects what has ended.
Strides make up stretches. The steps of a stretch run the same operations on the same shapes, so one CUDA graph serves
them all. Between stretches the buffers grow, and finished sentences are dropped.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nmt.data.vocabulary import Vocabulary
from nmt.decode.beams import Beams, Endings, Pace, Step
from nmt.decode.graphs import Graphs, Work
from nmt.decode.hooks import ScoreHook
from nmt.decode.steps import BeamStep, GreedyStep
from nmt.models.contract import Model
from nmt.models.state import Memory

# A CPU pays for all the arithmetic that is wasted. A GPU pays for each wait, and each change of shape:
# a new graph takes a plain step, a capture, and the driver's time to build it.
CPU_PACE, GPU_PACE = Pace(1, 1, 0.0), Pace(4, 8, 0.25)


class Candidate(NamedTuple):
    tokens: list[int]  # without EOS
    log_prob: float  # with EOS
    log_probs: Sequence[float] = ()  # of each token and of EOS, if they were given and not searched for


Found = list[list[Candidate]]  # for each sentence, best first


def normalise(log_prob: float, length: int, length_penalty: float) -> float:
    """A hypothesis's score. `length` counts EOS."""
    return log_prob / length**length_penalty


class _ReplayedStep:
    """A stretch's first step is a plain one, which sets up the state and the libraries. The others replay a graph."""

    def __init__(self, step: Step, graphs: Graphs) -> None:
        self._step, self._graphs = step, graphs
        self._stretch = range(0)
        self._replay: Work | None = None

    def start(self, beams: Beams) -> None:
        self._step.start(beams)

    def __call__(self, beams: Beams) -> Endings:
        if self._stretch != beams.stretch:
            self._stretch, self._replay = beams.stretch, None
            endings = self._step(beams)
            self._replay = self._graphs.capture(partial(self._step_in_place, beams))
            return endings
        if self._replay is None:
            return self._step(beams)
        beams.count_replay()
        return Endings(*self._replay())

    def _step_in_place(self, beams: Beams) -> list[Tensor]:
        """A graph's addresses are fixed. The step runs on a fork, so even a capture that fails changes nothing."""
        fork = beams.fork()
        endings = [part.clone() for part in self._step(fork)]  # they hold the tokens from before the step
        for old, new in zip(beams.carried(), fork.carried(), strict=True):
            if new is not old:
                old.copy_(new)
        return endings


def _collect(steps: list[Endings], beams: Beams, found: Found) -> None:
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
    awaits_leader: bool = False  # as in `BeamStep`
    graphs: Graphs | None = None  # with these, a hook's Python runs only at the start of each stretch

    def __call__(self, memory: Memory, hooks: Sequence[ScoreHook], step: Step | None = None) -> Found:
        """Without a `step`, it is greedy or beam search."""
        pace, eos = CPU_PACE if memory.mask.is_cpu else GPU_PACE, self.vocabulary.eos
        beams = Beams(self.model, memory, self.width, self.vocabulary.bos, hooks)
        found: Found = [[] for _ in range(len(memory.mask))]
        step = step or (GreedyStep(eos) if self.width == 1 else BeamStep(eos, self.width, self.awaits_leader))
        if self.graphs:
            step = _ReplayedStep(step, self.graphs)
        step.start(beams)
        with self.graphs.held() if self.graphs else nullcontext():
            goes_on = True
            while goes_on:
                beams.begin_stride(pace)
                _collect([step(beams) for _ in beams.stride], beams, found)
                goes_on = beams.drop_finished(pace.finished_share)
        for candidates in found:
            candidates.sort(key=lambda one: -normalise(one.log_prob, len(one.tokens) + 1, self.length_penalty))
        return [candidates[: self.width] for candidates in found]
