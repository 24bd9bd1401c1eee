"""Each metric with its references, behind one interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nmt.data.m2 import Annotated
from nmt.metrics.gleu import gleu, gleu_of_totals, mean_statistics
from nmt.metrics.maxmatch import MaxMatch, max_match, running_totals
from nmt.metrics.scores import Score, Scorer


class Benchmark(Protocol):
    def score(self, hypotheses: Sequence[str]) -> Score: ...

    def statistics(self, hypotheses: Sequence[str]) -> list[list[float]]:
        """A row of counts for each sentence."""

    def score_totals(self, totals: np.ndarray) -> float:
        """The score of any sample of sentences, from the sum of their rows."""


@dataclass(frozen=True)
class TranslationBenchmark:
    scorer: Scorer
    references: Sequence[Sequence[str]]

    def score(self, hypotheses: Sequence[str]) -> Score:
        return self.scorer(hypotheses, self.references)

    def statistics(self, hypotheses: Sequence[str]) -> list[list[float]]:
        return self.scorer.statistics(hypotheses, self.references)

    def score_totals(self, totals: np.ndarray) -> float:
        return self.scorer.score_totals(totals)


@dataclass(frozen=True)
class GleuBenchmark:
    gold: Sequence[Annotated]

    def score(self, hypotheses: Sequence[str]) -> Score:
        score, deviation = gleu(hypotheses, [one.source for one in self.gold], [one.corrected() for one in self.gold])
        signature = _signature(self.gold)
        summary = f"GLEU|{signature} = {score:.2f} (deviation = {deviation:.2f})"
        return Score("gleu", score, signature, summary, {"deviation": deviation})

    def statistics(self, hypotheses: Sequence[str]) -> list[list[float]]:
        """Means stand in for the 500 draws of references, which would take 500 times the memory to resample."""
        pairs = zip(hypotheses, self.gold, strict=True)
        return [mean_statistics(hypothesis, one.source, one.corrected()) for hypothesis, one in pairs]

    def score_totals(self, totals: np.ndarray) -> float:
        return gleu_of_totals(totals)


@dataclass(frozen=True)
class MaxMatchBenchmark:
    gold: Sequence[Annotated]

    def score(self, hypotheses: Sequence[str]) -> Score:
        result, signature = max_match(hypotheses, self.gold), _signature(self.gold)
        details = {"precision": result.precision, "recall": result.recall, **result._asdict()}
        rates = f"precision = {result.precision:.2f} recall = {result.recall:.2f}"
        counts = f"correct = {result.correct} proposed = {result.proposed} gold = {result.gold}"
        summary = f"F0.5|{signature} = {result.score:.2f} ({rates} {counts})"
        return Score("m2", result.score, signature, summary, details)

    def statistics(self, hypotheses: Sequence[str]) -> list[list[float]]:
        """In every sample, a sentence keeps the annotator that it has in the whole test set."""
        return np.diff(np.array(running_totals(hypotheses, self.gold), float), axis=0).tolist()

    def score_totals(self, totals: np.ndarray) -> float:
        return MaxMatch(*totals.tolist()).score


def _signature(gold: Sequence[Annotated]) -> str:
    return f"nrefs:{max(len(sentence.annotators) for sentence in gold)}|case:mixed|tok:none"
