"""Learning to find bad pairs in a corpus that has no labels.

As in Bicleaner, a classifier learns to tell a sample of the corpus from pairs that were spoilt on purpose. The share of
the sample that scores as those do estimates the corpus's noise, which sets the threshold: a clean corpus stays whole.
"""

from typing import NamedTuple

import numpy as np

MIN_PAIRS = 200
COST = 3.0  # of losing a good pair, if keeping a bad one costs 1
_TAIL = 0.25  # the worst quarter of the spoilt pairs is taken to score as no good pair does
_MAX_NOISE = 0.75
_MAX_LOSS = 0.03  # of the sample, in good pairs, to catch half of the bad ones
_GRID_POINTS, _BANDWIDTH = 100, 0.12  # of the density estimate; the second is in standard deviations
_SIGNIFICANCE = 3.5  # of a valley's depth, in standard errors
_NEWTON_STEPS = 8


class Classifier(NamedTuple):
    weights: np.ndarray
    threshold: float

    def rejects(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights > self.threshold


def train_classifier(real: np.ndarray, spoilt: np.ndarray) -> Classifier | None:
    """Both are [pair, feature]. The second round learns without the pairs that the first rejects."""
    classifier = None
    for _ in range(2):
        weights = _logistic_regression(real[~classifier.rejects(real)] if classifier else real, spoilt)
        if (threshold := find_threshold(real @ weights, spoilt @ weights)) is None:
            return None
        classifier = Classifier(weights, threshold)
    return classifier


def find_threshold(real: np.ndarray, spoilt: np.ndarray) -> float | None:
    """The score above which to reject pairs, or None if the scores do not separate good pairs from bad ones."""
    if min(len(real), len(spoilt)) < MIN_PAIRS // 2:
        return None
    found = [one for one in (_between_modes(real, spoilt), _in_tail(real, spoilt)) if one is not None]
    return min(found, default=None)


def _in_tail(real: np.ndarray, spoilt: np.ndarray) -> float | None:
    """For a few bad pairs, which score as the spoilt ones do."""
    caught = np.arange(1, 200) / 200
    thresholds = np.quantile(spoilt, 1 - caught)
    rejected = 1 - np.searchsorted(np.sort(real), thresholds, "right") / len(real)
    noise = rejected / caught  # each estimate is too high, by the good pairs that are rejected
    in_tail = np.interp(_TAIL, caught, noise)
    if in_tail > _MAX_NOISE or (np.interp(0.5, caught, noise) - in_tail) / 2 > _MAX_LOSS:
        return None
    upper_bounds = noise + 2 * np.sqrt(rejected / len(real)) / caught  # so that the lowest is not so by chance
    found = noise[np.argmin(np.where(caught >= _TAIL, upper_bounds, np.inf))] * caught
    gain = found - COST * (rejected - found).clip(min=0)
    return float(thresholds[np.flatnonzero(gain == gain.max())[-1]])


def _between_modes(real: np.ndarray, spoilt: np.ndarray) -> float | None:
    """For many bad pairs, which form a second mode near the spoilt ones. Returns a score in the valley before it.

    They may be milder than the spoilt pairs, which misleads `_in_tail`: a neighbouring line has the right topic.
    """
    ordered, grid = np.sort(real), np.linspace(np.quantile(real, 0.01), np.quantile(real, 0.995), _GRID_POINTS)
    radius = _BANDWIDTH * real.std()
    counts = np.searchsorted(ordered, grid + radius) - np.searchsorted(ordered, grid - radius)
    is_like_spoilt = grid >= (mildest := np.quantile(spoilt, 0.02))
    # Walk from that mode to the nearest valley only, since the good pairs may have several modes.
    mode = int(np.argmax(counts * is_like_spoilt))
    walk = counts[mode::-1]
    lowest = np.minimum.accumulate(walk)
    peaks = np.minimum(walk, walk[0])
    rises = np.flatnonzero(peaks - lowest > _SIGNIFICANCE * np.sqrt(peaks + lowest))
    if not len(rises) or is_like_spoilt[mode - rises[0]]:
        return None
    bottom, peak = int(walk[: rises[0]].argmin()), min(walk[0], walk[rises[0] :].max())
    is_floor = walk <= walk[bottom] + (peak - walk[bottom]) / (1 + COST)
    steps = np.argmax(is_floor), bottom + np.argmin(is_floor[bottom:]) - 1
    return float(np.clip(mildest, grid[mode - steps[1]], grid[mode - steps[0]]))


def _logistic_regression(real: np.ndarray, spoilt: np.ndarray) -> np.ndarray:
    """By Newton's method, with L2 regularization."""
    inputs, labels = np.concatenate([real, spoilt]), np.arange(len(real) + len(spoilt)) >= len(real)
    weights = np.zeros(inputs.shape[1])
    for _ in range(_NEWTON_STEPS):
        predicted = (1 + np.tanh(inputs @ weights / 2)) / 2
        hessian = (inputs.T * predicted * (1 - predicted)) @ inputs + np.eye(len(weights))
        weights -= np.linalg.solve(hessian, inputs.T @ (predicted - labels) + weights)
    return weights
