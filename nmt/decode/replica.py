"""A model on its device, which searches one batch at a time."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from nmt.data.store import Sentences
from nmt.data.tokenizer import Vocabulary
from nmt.decode.config import SearchConfig
from nmt.decode.draft import DraftSearch
from nmt.decode.graphs import graphs_for
from nmt.decode.hooks import BanSequences, BanTokens, KeepSource, Lead, LimitLength, ScoreHook
from nmt.decode.search import Candidate, Search
from nmt.errors import UserError
from nmt.log import log
from nmt.models.contract import Model
from nmt.parallel.devices import computing_on, is_out_of_memory

Found = list[list[Candidate]]  # for each sentence, best first

_SECONDS_OF_CAUTION = 300  # after running out of memory, which another program may have held only for a while


class Task(NamedTuple):
    sources: Sentences
    config: SearchConfig
    prefix_length: int = 0  # tokens of each source that are no part of its text
    corrects: bool = False  # the output is a correction, by the model's nature or by the keys
    most_positions: int | None = None  # that the decoder has, if they are learned


class Replica:
    def __init__(self, model: Model, target: Vocabulary, precision: str, may_capture: bool = True) -> None:
        self._model, self._target, self._precision = model.eval(), target, precision
        self.device = next(model.parameters()).device
        self._graphs = graphs_for(model, self.device) if may_capture else None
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
        texts = (
            [[*target.lead, *ids[task.prefix_length :]] for ids in sources.lists(rows)] if config.asks_for_edits else []
        )
        if config.keep_bias:
            hooks = (*hooks, KeepSource(texts, config.keep_bias, target.eos, device))
        hooks = (*hooks, *self._rules(), LimitLength(self._limits(task, rows), target.eos, device))
        memory = self._model.encode(*(torch.from_numpy(array).to(device) for array in sources.padded(rows)))
        if config.draft == "source":
            return DraftSearch(self._model, target)(memory, texts, hooks)
        search = Search(self._model, target, config.width, config.length_penalty, task.corrects, self._graphs)
        return [candidates[: config.nbest] for candidates in search(memory, hooks)]

    def _rules(self) -> Iterator[ScoreHook]:
        """What the vocabulary asks of any output."""
        target = self._target
        yield BanTokens(target.banned, self.device)
        if target.banned_sequences:
            yield BanSequences(target.banned_sequences, self.device)
        if target.lead:
            yield Lead(target.lead[0], target.forces_lead, target.eos)

    def _limits(self, task: Task, rows: np.ndarray) -> list[int]:
        """The most tokens in each output. A lead counts toward the model's positions, but not toward the text."""
        lengths = task.sources.lengths(rows) - len(task.sources.vocabulary.lead) - 1
        limits = [(task.config.max_output_length or 3 * one + 10) + len(self._target.lead) for one in lengths.tolist()]
        return [min(limit, task.most_positions - 1) for limit in limits] if task.most_positions else limits
