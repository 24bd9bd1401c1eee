"""Confidence intervals and significance tests (paired bootstrap, approximate randomization), through sacrebleu."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sacrebleu.metrics import base
from sacrebleu.significance import PairedTest

from nmt.errors import UserError
from nmt.metrics.base import Metric, Score, Statistics
from nmt.metrics.config import METRICS, PAIRED_TESTS

_NAME = "score"  # PairedTest keys its results by the metric's name


class SystemResult(NamedTuple):
    score: Score
    interval: tuple[float, float]  # at 95% confidence
    p_value: float | None  # None for the baseline


class Comparison(NamedTuple):
    signature: str  # the metric's, with the number of samples and the seed
    systems: list[SystemResult]


def compare(outputs: Sequence[Sequence[str]], metric: Metric, paired_test: str) -> Comparison:
    """Test each output against the first, the baseline, which may be the only one."""
    _check_seed()
    if len(metric.rows) < 2:
        raise UserError("one sentence gives no interval or p-value; use a longer test set, or hyp=FILE for the score")
    scores = list(map(metric.corpus_score, outputs))
    adapter: Any = _PairedTestAdapter(metric, scores[0].signature)
    # With n_ar_confidence=0, randomization takes its intervals from the default number of bootstrap samples.
    inputs: Any = [("", score.statistics) for score in scores]
    signatures, columns = PairedTest(inputs, {_NAME: adapter}, None, PAIRED_TESTS[paired_test], n_ar_confidence=0)()
    results: list[Any] = columns[_NAME]
    systems = []
    for score, result in zip(scores, results, strict=True):
        p_value = result.p_value
        if p_value is not None:
            p_value = 1.0 if result.score == results[0].score else max(p_value, _min_p_value(scores[0], score))
        upper_bound = None if METRICS[score.metric].is_error_rate else 100
        low, high = np.clip([result.mean - result.ci, result.mean + result.ci], 0, upper_bound).tolist()
        systems.append(SystemResult(score, (low, high), p_value))
    return Comparison(str(signatures[_NAME]), systems)


def _min_p_value(baseline: Score, other: Score) -> float:
    """Return the probability that all the sentences that differ favor the same system.

    sacrebleu ignores the samples that tie with the observed difference, so without this floor it would report nearly
    identical systems as significantly different.
    """
    differing = sum(ours != theirs for ours, theirs in zip(baseline.statistics, other.statistics, strict=True))
    return min(1.0, 2 * 0.5**differing)


def _check_seed() -> None:
    """sacrebleu reads its seed only from the environment, and 0 or "none" makes its results irreproducible."""
    seed = os.environ.get("SACREBLEU_SEED")
    if seed is not None and not (seed.isdecimal() and int(seed)):
        raise UserError(f"SACREBLEU_SEED is {seed!r}; unset it, or make it a whole number above 0")


@dataclass(frozen=True)
class _PairedTestAdapter:
    """The interface that PairedTest needs of a metric, for systems given as sufficient statistics instead of text."""

    metric: Metric
    signature: str

    def _extract_corpus_statistics(self, rows: Statistics, references: None) -> Statistics:
        return rows

    def _aggregate_and_compute(self, rows: Statistics) -> base.Score:
        return self._compute_score_from_stats(np.sum(rows, axis=0))

    def _compute_score_from_stats(self, totals: np.ndarray) -> base.Score:
        return base.Score(_NAME, self.metric.score_from_statistics(totals))

    def get_signature(self) -> base.Signature:
        signature = base.Signature({"num_refs": None})
        for part in self.signature.split("|"):
            signature.update(*part.split(":", 1))
        return signature
