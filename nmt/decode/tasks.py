"""A batch, as a worker is given it, and how sentences are grouped into batches."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from nmt.data.buckets import cut_batches
from nmt.data.store import Sentences
from nmt.decode.config import SearchConfig
from nmt.decode.glossary import Background, Glossary
from nmt.decode.spelling import Term
from nmt.models.ensemble import EnsembleSpec

Result = TypeVar("Result")

# The most sentences and hypotheses in a batch. A single core gains nothing from more, and small ones share out evenly.
_BATCH_FOR_A_CORE, _BATCH_FOR_A_DEVICE = (64, 128), (1024, 1024)


class Demand(NamedTuple):
    """What is asked of one sentence's output."""

    prefix: Sequence[int] = ()  # with the tokenizer's lead
    terms: Sequence[Term] = ()
    seed: Sequence[int] = ()

    @property
    def size(self) -> int:
        """Enough tokens to meet it."""
        return len(self.prefix) + sum(len(term.spaced) for term in self.terms)


class Task(NamedTuple):
    sources: Sentences
    config: SearchConfig
    prefix_length: int = 0  # tokens of each source that are no part of its text
    corrects: bool = False  # the output is a correction, by the model's nature or by the keys
    most_positions: int | None = None  # that the decoder has, if they are learned
    demands: Sequence[Demand] = ()  # one for each source, if any
    background: Background | None = None  # if the demands have terms
    other_sources: Sequence[Sentences] = ()  # as an ensemble's later members cut them, if they differ
    targets: Sentences | None = None  # to be scored, in place of a search


class Setting(NamedTuple):
    """What stays the same from one window of lines to the next."""

    spec: EnsembleSpec
    config: SearchConfig
    device_type: str
    glossary: Glossary | None = None

    def batches(self, rows: np.ndarray, lengths: np.ndarray, width: int) -> list[list[int]]:
        """They do not depend on how many workers there are, and so neither do the results."""
        order = rows[np.argsort(lengths[rows], kind="stable")]
        is_for_a_core = self.device_type == "cpu" and self.spec.is_thread_safe
        sentences, hypotheses = _BATCH_FOR_A_CORE if is_for_a_core else _BATCH_FOR_A_DEVICE
        most_rows = self.config.batch_size or max(min(sentences, hypotheses // width), 1)
        batches = [one.tolist() for one in cut_batches(order, lengths[order], self.config.batch_tokens, most_rows)]
        return sorted(batches, key=lambda one: -lengths[one].sum())  # the longest first, so the workers end together

    def task(self, texts: Sequence[str], sources: Sequence[list[int]]) -> Task:
        """`sources` are the ids of `texts` with the source prefix, for the first member."""
        spec = self.spec
        others = [
            Sentences.from_ids(one.encode([self.config.source_prefix + text for text in texts]), one.vocabulary)
            for one in spec.other_sources
        ]
        first = Sentences.from_ids(sources, spec.tokenizers.source.vocabulary)
        return Task(first, self.config, most_positions=spec.most_positions, other_sources=others)


def by_row(batches: Sequence[Sequence[int]], results: Sequence[Sequence[Result]]) -> dict[int, Result]:
    return dict(zip(chain.from_iterable(batches), chain.from_iterable(results), strict=True))
