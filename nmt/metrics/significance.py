"""Confidence intervals and paired tests, through sacrebleu."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sacrebleu.metrics import base
from sacrebleu.significance import PairedTest

from nmt.errors import UserError
from nmt.metrics.config import PAIRED_TESTS
from nmt.metrics.translation import Benchmark, Rows, Score

_NAME = "score"  # PairedTest files its results under the metric's name


@dataclass(frozen=True)
class System:
    score: Score
    interval: tuple[float, float]  # at 95% confidence
    p_value: float | None  # None for the baseline


@dataclass(frozen=True)
class Comparison:
    signature: str  # the metric's, with the number of samples and the seed
    systems: list[System]


def compare(outputs: Sequence[Sequence[str]], benchmark: Benchmark, paired_test: str) -> Comparison:
    """The first output is the baseline, and may be the only one."""
    _check_seed()
    if len(benchmark.rows) < 2:
        raise UserError("one sentence gives no interval or p-value; use a longer test set, or hyp=FILE for the score")
    scores, statistics = zip(*map(benchmark.measure, outputs), strict=True)
    metric: Any = _CountedMetric(benchmark, scores[0].signature)
    # With n_ar_confidence=0, randomization takes its intervals from the default number of bootstrap samples.
    test = PairedTest(
        [("", rows) for rows in statistics], {_NAME: metric}, None, PAIRED_TESTS[paired_test], n_ar_confidence=0
    )
    signatures, columns = test()
    results: list[Any] = columns[_NAME]
    systems = []
    for score, rows, result in zip(scores, statistics, results, strict=True):
        p_value = result.p_value
        if p_value is not None:
            p_value = 1.0 if result.score == results[0].score else max(p_value, _least_p_value(statistics[0], rows))
        most = None if score.metric == "ter" else 100
        low, high = np.clip([result.mean - result.ci, result.mean + result.ci], 0, most).tolist()
        systems.append(System(score, (low, high), p_value))
    return Comparison(str(signatures[_NAME]), systems)


def _least_p_value(baseline: Rows, other: Rows) -> float:
    """The chance that all the sentences that differ favour one system.

    sacrebleu leaves out the samples that tie with the observed difference, so it finds systems that hardly differ to
    differ significantly.
    """
    differing = sum(ours != theirs for ours, theirs in zip(baseline, other, strict=True))
    return min(1.0, 2 * 0.5**differing)


def _check_seed() -> None:
    """sacrebleu takes its seed from the environment alone, and with 0 or none its results do not repeat."""
    seed = os.environ.get("SACREBLEU_SEED")
    if seed is not None and not (seed.isdecimal() and int(seed)):
        raise UserError(f"SACREBLEU_SEED is {seed!r}; unset it, or make it a whole number above 0")


@dataclass(frozen=True)
class _CountedMetric:
    """What PairedTest asks of a metric, for systems that come as rows of statistics in place of text."""

    benchmark: Benchmark
    signature: str

    def _extract_corpus_statistics(self, rows: Rows, references: None) -> Rows:
        return rows

    def _aggregate_and_compute(self, rows: Rows) -> base.Score:
        return self._compute_score_from_stats(np.sum(rows, axis=0))

    def _compute_score_from_stats(self, totals: np.ndarray) -> base.Score:
        return base.Score(_NAME, self.benchmark.score_totals(totals))

    def get_signature(self) -> base.Signature:
        signature = base.Signature({"num_refs": None})
        for part in self.signature.split("|"):
            signature.update(*part.split(":", 1))
        return signature
