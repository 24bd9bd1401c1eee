"""Tuning a corrector's threshold."""

import pytest

from nmt import Edit
from nmt.train.threshold import THRESHOLDS, tune_threshold

SOURCE, REFERENCE = "a b c", "x b c"


def tuned(right, wrong, alarms):
    edits = [[Edit(0, 1, "a", "x", confidence=one)] for one in right]
    edits += [[Edit(4, 5, "c", "y", confidence=one)] for one in wrong]
    false_alarms = [[Edit(4, 5, "c", "y", confidence=one) for one in alarms]]
    return tune_threshold([SOURCE] * len(edits), [REFERENCE] * len(edits), edits, false_alarms)


@pytest.mark.parametrize(
    ("right", "wrong", "alarms", "expected"),
    [
        ([0.35, 0.9], [], [], 0.0),
        ([0.65, 0.9], [0.15, 0.45], [], 0.5),
        ([0.35, 0.9], [], [0.72], 0.75),
        ([0.35] * 1000, [], [0.72], 0.0),  # one false alarm in 3,000 words
        ([0.99], [], [0.94], 0.95),
        ([0.9], [], [1.0], THRESHOLDS[-1]),
    ],
)
def test_it_has_the_best_f_half_of_those_with_few_false_alarms(right, wrong, alarms, expected):
    assert tuned(right, wrong, alarms) == expected
