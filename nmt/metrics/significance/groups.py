"""Comparing groups of training runs, such as the seeds of two systems, by Welch's t-test on the runs' scores."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from statistics import mean, stdev, variance
from typing import NamedTuple

import numpy as np

from nmt.io.lines import display_name
from nmt.log import log
from nmt.metrics.base import Metric, Score

TEST_NAME = "Welch's t-test"
_quadrature = cache(np.polynomial.legendre.leggauss)

Groups = Mapping[str, Sequence[str]]  # the paths of each group's runs; the first group is the baseline
Outputs = Mapping[str, Sequence[str]]  # the lines of each path


class GroupResult(NamedTuple):
    name: str
    mean: float
    std: float | None  # the sample standard deviation; None for one run
    difference: float | None  # from the baseline's mean; None for the baseline
    p_value: float | None  # None for the baseline, and where the variance between runs is unknown
    runs: dict[str, Score]  # by path


def find_testable(groups: Groups, outputs: Outputs) -> set[str]:
    """Return the groups that show how much runs vary, and warn of the rest. Copies of a run would understate it."""
    testable = set()
    for name, paths in groups.items():
        firsts: dict[tuple[str, ...], str] = {}
        copies = [(first, path) for path in paths if (first := firsts.setdefault(tuple(outputs[path]), path)) != path]
        if copies:
            both = " and ".join(map(display_name, copies[0]))
            log.warning(f"{both} are identical, so the group {name} is not tested. Give each run its own seed.")
        elif len(paths) > 1:
            testable.add(name)
        elif len(groups) > 1:
            log.warning(f"The group {name} has one run, so it is not tested. Train it again with other seeds.")
    return testable


def compare_groups(groups: Groups, outputs: Outputs, metric: Metric, testable: Collection[str]) -> list[GroupResult]:
    results: list[GroupResult] = []
    for name, paths in groups.items():
        runs = {path: metric.corpus_score(outputs[path]) for path in paths}
        scores, difference, p_value = _numbers(runs), None, None
        if results:
            baseline = results[0]
            difference = mean(scores) - baseline.mean
            if name in testable and baseline.name in testable:
                p_value = welch_test(_numbers(baseline.runs), scores)
                if p_value is None:
                    log.warning(f"{metric.name} varies in neither {baseline.name} nor {name}, so there is no p-value.")
        results.append(
            GroupResult(name, mean(scores), stdev(scores) if scores[1:] else None, difference, p_value, runs)
        )
    return results


def welch_test(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Return the two-sided p-value of two or more scores each, or None if they differ but neither group varies."""
    if (difference := mean(second) - mean(first)) == 0:
        return 1.0
    one, other = variance(first) / len(first), variance(second) / len(second)  # of the means
    if one + other == 0:
        return None
    degrees = (one + other) ** 2 / (one**2 / (len(first) - 1) + other**2 / (len(second) - 1))  # Welch-Satterthwaite
    return _student_tails(difference / math.sqrt(one + other), degrees)


def _student_tails(t: float, degrees: float) -> float:
    """P(|T| > |t|) for Student's t. With t = sqrt(degrees) cot x, its density is proportional to sin(x)^(degrees-1)."""
    nodes, weights = _quadrature(64)
    u = (nodes + 1) / 2

    def integral(end: float) -> float:
        return end * float(weights @ (u * np.sin(end * u**2) ** (degrees - 1)))  # x = end u^2 smooths the start

    return min(1.0, integral(math.atan2(math.sqrt(degrees), abs(t))) / integral(math.pi / 2))


def _numbers(runs: Mapping[str, Score]) -> list[float]:
    return [float(score.score) for score in runs.values()]
