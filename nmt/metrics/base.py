"""The base class of all metrics, and `build_metric`, which makes one by name."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nmt.errors import UserError
from nmt.io.m2 import AnnotatedSentence
from nmt.metrics.config import METRICS

Statistics = list[list[float]]  # sufficient statistics, such as n-gram counts: [sentences, counts]


class References(NamedTuple):
    texts: Sequence[Sequence[str]] = ()  # [references, lines]; a blank line is a missing reference
    sources: Sequence[str] = ()
    gold: Sequence[AnnotatedSentence] = ()  # the annotators' edits, if the references came from M2
    joined: str = ""  # the kinds of subwords that were joined, here or in the hypotheses, for the signature


@dataclass(frozen=True)
class Score:
    metric: str
    score: float  # 0 to 100, but an error rate has no upper bound
    signature: str
    summary: str  # in sacrebleu's format
    statistics: Statistics = field(repr=False, compare=False)
    details: dict[str, Any] = field(default_factory=dict)  # extra fields for format=json


class Metric(ABC):
    """A metric bound to its references. The two abstract methods are enough for scores and significance tests."""

    def __init__(self, name: str, references: References, tokenize: str | None, lowercase: bool) -> None:
        self.name, self.references = name, references
        self.signature = self._note_joining(f"nrefs:{len(references.texts)}")
        # Methods take a hypothesis for every line, but score only these lines, which have a reference.
        self.rows = self._rows_with_references()
        if not self.rows:
            raise UserError("there is nothing to score: every reference is blank")

    @abstractmethod
    def sentence_statistics(self, hypotheses: Sequence[str]) -> Statistics:
        """Return the sufficient statistics of each of `rows`."""

    @abstractmethod
    def score_from_statistics(self, totals: np.ndarray) -> float:
        """Score any set of sentences, such as a bootstrap sample, from the sum of their statistics."""

    def corpus_score(self, hypotheses: Sequence[str]) -> Score:
        statistics = self.sentence_statistics(hypotheses)
        score = self.score_from_statistics(np.sum(statistics, axis=0))
        summary = f"{METRICS[self.name].label}|{self.signature} = {score:.2f}"
        return Score(self.name, score, self.signature, summary, statistics)

    def sentence_scores(self, hypotheses: Sequence[str]) -> tuple[str, list[float]]:
        """Return the signature, and a score for each of `rows`."""
        return self.signature, list(map(self.score_from_statistics, np.array(self.sentence_statistics(hypotheses))))

    def validation_scores(self, hypotheses: Sequence[str]) -> dict[str, float]:
        return {self.name: self.corpus_score(hypotheses).score}

    def _note_joining(self, signature: str) -> str:
        return f"{signature}|join:{self.references.joined}" if self.references.joined else signature

    def _rows_with_references(self) -> list[int]:
        return [row for row, lines in enumerate(zip(*self.references.texts, strict=True)) if any(map(str.strip, lines))]


def build_metric(name: str, references: References, tokenize: str | None = None, lowercase: bool = False) -> Metric:
    """Without `tokenize`, the metric chooses a tokenizer by the text's script."""
    return pkgutil.resolve_name(METRICS[name].cls)(name, references, tokenize, lowercase)
