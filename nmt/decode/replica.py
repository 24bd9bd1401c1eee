"""A model on its device, which searches one batch at a time."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nmt.data.store import Sentences
from nmt.data.vocabulary import Vocabulary
from nmt.decode.beams import Step
from nmt.decode.draft import DraftSearch
from nmt.decode.forcing import force
from nmt.decode.graphs import graphs_for
from nmt.decode.hooks import (
    BanRepeats,
    BanSequences,
    BanTokens,
    ForcePrefix,
    KeepSource,
    Lead,
    LimitLength,
    ScoreHook,
)
from nmt.decode.placing import PlacingStep
from nmt.decode.rivals import Rivals
from nmt.decode.sampling import SamplingStep, draw_chances
from nmt.decode.search import Found, Search
from nmt.decode.spelling import Probe
from nmt.decode.steps import BeamStep
from nmt.decode.tasks import Demand, Task
from nmt.errors import UserError
from nmt.log import log
from nmt.models.contract import Model
from nmt.models.state import Memory
from nmt.parallel.devices import computing_on, is_out_of_memory

_SECONDS_OF_CAUTION = 300  # after running out of memory, which another program may have held only for a while


class Replica:
    def __init__(self, model: Model, target: Vocabulary, precision: str, may_capture: bool = True) -> None:
        self._model, self._target, self._precision = model.eval(), target, precision
        self.device = next(model.parameters()).device
        self._graphs = graphs_for(model, self.device) if may_capture else None
        self._rivals = Rivals()
        self._too_large = math.inf  # the smallest batch that did not fit, in source tokens times beams
        self._cautious_until = -math.inf

    def __call__(self, task: Task, hooks: Sequence[ScoreHook] = ()) -> Found:
        if time.monotonic() > self._cautious_until:
            self._too_large = math.inf
        with computing_on(self.device, self._precision):
            return self._search_or_halve(task, np.arange(len(task.sources)), hooks)

    def _search_or_halve(self, task: Task, rows: np.ndarray, hooks: Sequence[ScoreHook]) -> Found:
        size = len(rows) * int(task.sources.lengths(rows).max()) * task.config.width
        if size < self._too_large or len(rows) == 1:
            try:
                return self._search(task, rows, hooks)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(rows) == 1:
                    raise UserError("one sentence does not fit in memory; lower beam or max_input_length") from error
            # Only out here has the traceback let go of the failed search's tensors.
            if self._too_large == math.inf:
                log.warning(f"{self.device} ran out of memory with {len(rows)} sentences; going on with fewer.")
            self._too_large, self._cautious_until = size, time.monotonic() + _SECONDS_OF_CAUTION
        return [found for half in np.array_split(rows, 2) for found in self._search_or_halve(task, half, hooks)]

    @torch.inference_mode()
    def _search(self, task: Task, rows: np.ndarray, hooks: Sequence[ScoreHook]) -> Found:
        sources, config, target, device = task.sources, task.config, self._target, self.device
        memory = self._encode([sources, *task.other_sources], rows)
        if task.targets:
            return force(self._model, memory, task.targets.take(rows))
        texts = (
            [[*target.lead, *ids[task.prefix_length :]] for ids in sources.lists(rows)] if config.asks_for_edits else []
        )
        demands = [task.demands[row] if task.demands else Demand() for row in rows]
        limits, hooks = self._limits(task, rows, demands), [*hooks]
        if config.keep_bias:
            hooks.append(KeepSource(texts, config.keep_bias, target.eos, device))
        if config.no_repeat_ngram_size:
            hooks.append(BanRepeats(config.no_repeat_ngram_size, [len(one.prefix) for one in demands], device))
        if any(one.prefix for one in demands):
            hooks.append(ForcePrefix([one.prefix for one in demands], device))
        hooks += [*self._rules(), LimitLength(limits, target.eos, device)]
        if config.draft == "source":
            return DraftSearch(self._model, target)(memory, texts, hooks)
        search = Search(self._model, target, config.width, config.length_penalty, task.corrects, self._graphs)
        return [candidates[: config.nbest] for candidates in search(memory, hooks, self._step(task, demands, limits))]

    def _encode(self, sides: Sequence[Sentences], rows: np.ndarray) -> Memory:
        first, *others = (
            tuple(torch.from_numpy(array).to(self.device) for array in sources.padded(rows)) for sources in sides
        )
        arguments: Sequence[Any] = (*first, *others)  # only an ensemble takes others
        return self._model.encode(*arguments)

    def _step(self, task: Task, demands: list[Demand], limits: list[int]) -> Step | None:
        config, eos = task.config, self._target.eos
        if config.sample:
            chances = draw_chances([one.seed for one in demands], max(limits) + 1, config.width, self.device)
            return SamplingStep(eos, chances, config.temperature, config.top_k, config.top_p)
        if task.background:
            terms = [one.terms for one in demands]
            probes = [term.probe for term in chain.from_iterable(terms)]
            rivalries = self._rivals(probes, task.background.neutral, partial(self._first_log_probs, task))
            step = BeamStep(eos, config.nbest, awaits_leader=True)
            return PlacingStep(terms, rivalries, task.background, limits, step, self.device)
        return None

    def _first_log_probs(self, task: Task, probes: Sequence[Probe]) -> Tensor:
        """[probes, vocabulary]: how a translation of each would start, after any lead."""
        sides = zip(zip(*probes, strict=True), (task.sources, *task.other_sources), strict=True)
        memory = self._encode([Sentences.from_ids(ids, one.vocabulary) for ids, one in sides], np.arange(len(probes)))
        state = self._model.start(memory, 1)
        fed = torch.tensor([[[self._target.bos, *self._target.lead]]] * len(probes), device=self.device)
        return self._model.head.log_probs(self._model.advance(fed, state)[:, :, -1], state.memory)[:, 0]

    def _rules(self) -> Iterator[ScoreHook]:
        """What the vocabulary asks of any output."""
        target = self._target
        yield BanTokens(target.banned, self.device)
        if target.banned_sequences:
            yield BanSequences(target.banned_sequences, self.device)
        if target.lead:
            yield Lead(target.lead[0], target.forces_lead, target.eos)

    def _limits(self, task: Task, rows: np.ndarray, demands: list[Demand]) -> list[int]:
        """The most tokens in each output. A lead counts toward the model's positions, but not toward the text."""
        lengths = (task.sources.lengths(rows) - len(task.sources.vocabulary.lead) - 1).tolist()
        usual = (3 * length + 10 + demand.size for length, demand in zip(lengths, demands, strict=True))
        limits = [(task.config.max_output_length or limit) + len(self._target.lead) for limit in usual]
        return [min(limit, task.most_positions - 1) for limit in limits] if task.most_positions else limits
