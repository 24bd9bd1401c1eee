"""The way through a lattice that agrees best with an annotator.

MaxMatch wants the most gold edits, then the fewest other steps, then the fewest other edits. m2scorer lists every run
of steps that may merge into one edit, which takes cubic time. Here a path's weight also says how many tokens its last
edit has left unchanged, so steps merge on the way, and each node is visited once.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from nmt.metrics.lattice import MAX_UNCHANGED, GoldArcs, Lattice

# A weight's digits, from the lowest: unchanged tokens (two bits), edits, steps, gold edits.
_CLOSED = MAX_UNCHANGED + 1  # both bits: the last edit cannot grow, so adding 1 counts a new edit and clears them
_STEP = 1 << 18
_GOLD = 1 << 40
_UNREACHED = 1 << 60

Span = tuple[int, int, int, int]  # start and end in the source, then in the hypothesis


def best_edits(lattice: Lattice, annotators: Sequence[Sequence[GoldArcs]]) -> list[list[Span]]:
    """The edits that the hypothesis is taken to propose to each annotator, from left to right."""
    weights = _lightest_paths(lattice, annotators)
    return [_trace(lattice, weights[:, number], arcs) for number, arcs in enumerate(annotators)]


def _changed(weight: Any) -> Any:
    """After a step that changes a token, which grows the last edit or else starts one."""
    return weight + _STEP + (weight & _CLOSED == _CLOSED)


def _kept(weight: Any) -> Any:
    return weight + _STEP + (weight & _CLOSED != _CLOSED)


def _rewarded(weight: Any) -> Any:
    return (weight | _CLOSED) - _GOLD


def _lightest_paths(lattice: Lattice, annotators: Sequence[Sequence[GoldArcs]]) -> np.ndarray:
    """[source + 1, annotators, hypothesis + 1]"""
    weights = np.full((len(lattice.source) + 1, len(annotators), len(lattice.hypothesis) + 1), _UNREACHED)
    weights[0, :, 0] = _CLOSED
    ending = defaultdict(list)
    for number, gold in enumerate(annotators):
        for arcs in gold:
            ending[arcs.end].append((number, arcs))
    for i, row in enumerate(weights):
        if i:
            changed = _changed(weights[i - 1])
            np.copyto(row, changed, where=lattice.down[i - 1] > 0)
            diagonal = np.where(lattice.same[i - 1], _kept(weights[i - 1, :, :-1]), changed[:, :-1])
            np.minimum(row[:, 1:], diagonal, out=row[:, 1:], where=lattice.diagonal[i - 1] > 0)
        for number, (start, _, width, columns) in ending[i]:
            if start == i:  # the way to a gold insertion may itself end in insertions
                _insert_along(row, lattice.right[i])
            rewarded = _rewarded(weights[start, number, columns])
            row[number, columns + width] = np.minimum(row[number, columns + width], rewarded)
        _insert_along(row, lattice.right[i])
    return weights


def _insert_along(row: np.ndarray, steps: np.ndarray) -> None:
    """Within each run of insertions, the lightest way is a running minimum."""
    if not steps.any():
        return
    for start, stop in np.flatnonzero(np.diff(steps > 0, prepend=False, append=False)).reshape(-1, 2).tolist():
        distance, reached = np.arange(stop - start) * _STEP, row[:, start + 1 : stop + 1]
        lightest = np.minimum.accumulate(_changed(row[:, start:stop]) - distance, axis=1) + distance
        np.minimum(reached, lightest, out=reached)


def _trace(lattice: Lattice, weights: np.ndarray, gold: Sequence[GoldArcs]) -> list[Span]:
    origins = defaultdict(list)
    for start, end, width, columns in gold:
        for column in columns.tolist():
            origins[end, column + width].append((start, column))
    edits: list[Span] = []
    i, j = len(lattice.source), len(lattice.hypothesis)
    edit_end = None  # of the edit that the path is in, as it is walked backwards
    while i or j:
        weight = weights.item(i, j)
        if origin := next((node for node in origins.get((i, j), ()) if _rewarded(weights.item(node)) == weight), None):
            if lattice.source[origin[0] : i] != lattice.hypothesis[origin[1] : j] or i - origin[0] > 1:
                edits.append((origin[0], i, origin[1], j))
            i, j = origin
            continue
        has_diagonal = i and j and lattice.diagonal[i - 1, j - 1]
        is_same = has_diagonal and lattice.same[i - 1, j - 1]
        if is_same and _kept(weights.item(i - 1, j - 1)) == weight:
            i, j = i - 1, j - 1
            continue
        edit_end = edit_end or (i, j)
        if has_diagonal and not is_same and _changed(weights.item(i - 1, j - 1)) == weight:
            i, j = i - 1, j - 1
        elif i and lattice.down[i - 1, j] and _changed(weights.item(i - 1, j)) == weight:
            i -= 1
        else:
            j -= 1
        if weights.item(i, j) & _CLOSED == _CLOSED:
            edits.append((i, edit_end[0], j, edit_end[1]))
            edit_end = None
    return edits[::-1]
