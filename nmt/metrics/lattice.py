"""MaxMatch's edit lattice, and the shortest path through it.

The lattice holds all minimal alignments of a source with a hypothesis. Node (i, j) has consumed i source tokens and j
hypothesis tokens. The best path has the most gold edits, then the fewest other steps, then the fewest other edits.

m2scorer adds an arc for every run of steps that may merge into one edit, which takes cubic time. Here a path's weight
also counts the unchanged tokens in its last edit, so steps merge during the search, which visits each node once.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nmt.io.m2 import GoldEdit

MAX_UNCHANGED = 2  # unchanged tokens that one edit may span

# A path's weight packs four counters, from the lowest bits: unchanged tokens (two bits), edits, steps, gold edits.
_CLOSED = MAX_UNCHANGED + 1  # both bits: the last edit cannot grow, so adding 1 counts a new edit and clears them
_STEP = 1 << 18
_GOLD = 1 << 40
_UNREACHED = 1 << 60

EditRange = tuple[int, int, int, int]  # start and end in the source, then in the hypothesis


class GoldArcs(NamedTuple):
    """A gold edit leads from (start, j) to (end, j + width), for each j in `columns`."""

    start: int
    end: int
    width: int
    columns: np.ndarray


class EditLattice:
    """`down` deletes a token, `right` inserts one, and `diagonal` keeps it (where `same`) or replaces it.

    Each is indexed by the step's start node, and counts the edit distances under which the step is on an optimal path.
    There are two distances: a replacement costs 1 in the first and 2 in the second.
    """

    def __init__(self, source: Sequence[str], hypothesis: Sequence[str]) -> None:
        self.source, self.hypothesis = list(source), list(hypothesis)
        self._positions: dict[str, list[int]] = {}
        for position, token in enumerate(hypothesis):
            self._positions.setdefault(token, []).append(position)
        self.same = np.zeros((len(source), len(hypothesis)), bool)
        for row, token in zip(self.same, source, strict=True):
            row[self._positions.get(token, [])] = True

        # What a diagonal step saves over a deletion and an insertion: [source, distance, hypothesis].
        saving = np.stack([self.same + np.int8(1), self.same * np.int8(2)], axis=1)
        before = _best_savings(saving)
        after = _best_savings(saving[::-1, :, ::-1])[::-1, :, ::-1]
        needed = before[-1, :, -1:] - after  # the saving with which an optimal path reaches the node
        self.down = (before[:-1] == needed[1:]).sum(1, dtype=np.int8)
        self.right = (before[..., :-1] == needed[..., 1:]).sum(1, dtype=np.int8)
        self.diagonal = (before[:-1, :, :-1] + saving == needed[1:, :, 1:]).sum(1, dtype=np.int8)

    def gold_arcs(self, edits: Sequence[GoldEdit]) -> list[GoldArcs]:
        """Return the arcs that match a gold edit. The insertions at a position come last, from left to right."""
        arcs = []
        insertions: dict[int, list[GoldEdit]] = {}
        for edit in edits:
            if edit.start == edit.end:
                insertions.setdefault(edit.start, []).append(edit)
                continue
            for tokens in map(str.split, edit.corrections):
                if len(columns := self._replacement_columns(edit.start, edit.end, tokens)):
                    arcs.append(GoldArcs(edit.start, edit.end, len(tokens), columns))
        for row, row_edits in insertions.items():
            arcs += [GoldArcs(row, row, stop - j, np.array([j])) for j, stop in self._insertion_spans(row, row_edits)]
        return arcs

    def _occurrences(self, tokens: list[str]) -> list[int]:
        starts = self._positions.get(tokens[0], []) if tokens else []
        return [j for j in starts if self.hypothesis[j : j + len(tokens)] == tokens]

    def _replacement_columns(self, start: int, end: int, tokens: list[str]) -> np.ndarray:
        """Return the columns from which one edit can replace the source's span with `tokens`."""
        if not tokens:
            return np.flatnonzero(self.down[start:end].all(0))
        return np.array([j for j in self._occurrences(tokens) if self._is_one_edit(start, end, j, j + len(tokens))])

    def _is_one_edit(self, top: int, bottom: int, left: int, right: int) -> bool:
        """Whether steps merge into an arc. As in m2scorer, only the first shortest path to a node is extended."""
        paths = {(top, left): (0, 0)}  # length, unchanged tokens
        for i in range(top, bottom + 1):
            for j in range(left, right + 1):
                if (i, j) not in paths:
                    continue
                length, unchanged = paths[i, j]
                steps = []
                if i < bottom and j < right and self.diagonal[i, j]:
                    steps.append(((i + 1, j + 1), unchanged + self.same.item(i, j)))
                if i < bottom and self.down[i, j]:
                    steps.append(((i + 1, j), unchanged))
                if j < right and self.right[i, j]:
                    steps.append(((i, j + 1), unchanged))
                for node, count in steps:
                    if count <= MAX_UNCHANGED and (node not in paths or length + 1 < paths[node][0]):
                        paths[node] = (length + 1, count)
        path = paths.get((bottom, right))
        return path is not None and (path[0] == 1 or path[0] > path[1])  # kept tokens alone do not merge

    def _insertion_spans(self, row: int, edits: list[GoldEdit]) -> list[tuple[int, int]]:
        """Return the hypothesis spans that match the gold insertions at one position, at most one for each.

        m2scorer sorts all of the row's insertion arcs, and tries them from both ends, changing ends after a miss. There
        are quadratically many, so this jumps from hit to hit, using the ranks that the arcs would have.
        """
        steps = self.right[row]
        spans = [
            (j, j + len(tokens), number)
            for number, edit in enumerate(edits)
            for tokens in map(str.split, edit.corrections)
            for j in self._occurrences(tokens)
            if steps[j : j + len(tokens)].all()
        ]
        if len(spans) < 2:
            return [span[:2] for span in spans]
        first_rank = _first_ranks(steps)
        # A single step is listed once for each distance that has it, ahead of the longer arcs from its node.
        hits = sorted(
            _Hit(first_rank[j] + offset, number, j, stop)
            for j, stop, number in spans
            for offset in (range(steps[j]) if stop == j + 1 else [steps.item(j) + stop - j - 2])
        )
        low, high, is_left_turn, rewarded = 0, first_rank[-1] - 1, True, []
        while hits := [hit for hit in hits if low <= hit.rank <= high]:
            left_misses, right_misses = hits[0].rank - low, high - hits[-1].rank
            if left_misses < right_misses + is_left_turn:
                hit, high, is_left_turn = hits[0], high - left_misses - (not is_left_turn), True
                hits = [other for other in hits if other.edit > hit.edit and steps[hit.stop : hit.stop + 1].any()]
                low = first_rank[hit.stop]
            else:
                hit, low, is_left_turn = hits[-1], low + right_misses + is_left_turn, False
                hits = [other for other in hits if other.edit < hit.edit and steps[hit.start - 1 : hit.start].any()]
                high = first_rank[hit.start - 1] + steps.item(hit.start - 1) - 1
            rewarded.append((hit.start, hit.stop))
        return sorted(rewarded)


class _Hit(NamedTuple):
    rank: int
    edit: int
    start: int
    stop: int


def _first_ranks(steps: np.ndarray) -> list[int]:
    """For each node of a row, how many insertion arcs leave the nodes before it."""
    columns = np.arange(len(steps))
    next_gap = np.minimum.accumulate(np.where(steps, len(steps), columns)[::-1])[::-1]
    return [0, *(next_gap - columns + (steps == 2)).cumsum().tolist()]


def _best_savings(saving: np.ndarray) -> np.ndarray:
    """Return the best saving of a path to each node. In this form, insertions are a running maximum along the row."""
    rows, distances, columns = saving.shape
    table = np.zeros((rows + 1, distances, columns + 1), np.int32)
    for above, row, step in zip(table, table[1:, :, 1:], saving, strict=False):
        np.maximum.accumulate(np.maximum(above[:, :-1] + step, above[:, 1:]), axis=1, out=row)
    return table


def best_edits(lattice: EditLattice, annotators: Sequence[Sequence[GoldArcs]]) -> list[list[EditRange]]:
    """Return, for each annotator, the hypothesis's edits that match best, from left to right."""
    weights = _shortest_paths(lattice, annotators)
    return [_backtrace(lattice, weights[:, number], arcs) for number, arcs in enumerate(annotators)]


def _after_change(weight: Any) -> Any:
    """A changed token extends the last edit, or starts a new one if that is closed."""
    return weight + _STEP + (weight & _CLOSED == _CLOSED)


def _after_keep(weight: Any) -> Any:
    return weight + _STEP + (weight & _CLOSED != _CLOSED)


def _after_gold(weight: Any) -> Any:
    return (weight | _CLOSED) - _GOLD


def _shortest_paths(lattice: EditLattice, annotators: Sequence[Sequence[GoldArcs]]) -> np.ndarray:
    """Return the weight of the shortest path to each node: [source + 1, annotators, hypothesis + 1]."""
    weights = np.full((len(lattice.source) + 1, len(annotators), len(lattice.hypothesis) + 1), _UNREACHED)
    weights[0, :, 0] = _CLOSED
    ending = defaultdict(list)
    for number, gold in enumerate(annotators):
        for arcs in gold:
            ending[arcs.end].append((number, arcs))
    for i, row in enumerate(weights):
        if i:
            changed = _after_change(weights[i - 1])
            np.copyto(row, changed, where=lattice.down[i - 1] > 0)
            diagonal = np.where(lattice.same[i - 1], _after_keep(weights[i - 1, :, :-1]), changed[:, :-1])
            np.minimum(row[:, 1:], diagonal, out=row[:, 1:], where=lattice.diagonal[i - 1] > 0)
        for number, (start, _, width, columns) in ending[i]:
            if start == i:  # the path to a gold insertion may itself end in insertions
                _insert_along(row, lattice.right[i])
            rewarded = _after_gold(weights[start, number, columns])
            row[number, columns + width] = np.minimum(row[number, columns + width], rewarded)
        _insert_along(row, lattice.right[i])
    return weights


def _insert_along(row: np.ndarray, steps: np.ndarray) -> None:
    """Within each run of insertions, the shortest path is a running minimum."""
    if not steps.any():
        return
    for start, stop in np.flatnonzero(np.diff(steps > 0, prepend=False, append=False)).reshape(-1, 2).tolist():
        distance, reached = np.arange(stop - start) * _STEP, row[:, start + 1 : stop + 1]
        shortest = np.minimum.accumulate(_after_change(row[:, start:stop]) - distance, axis=1) + distance
        np.minimum(reached, shortest, out=reached)


def _backtrace(lattice: EditLattice, weights: np.ndarray, gold: Sequence[GoldArcs]) -> list[EditRange]:
    origins = defaultdict(list)
    for start, end, width, columns in gold:
        for column in columns.tolist():
            origins[end, column + width].append((start, column))
    edits: list[EditRange] = []
    i, j = len(lattice.source), len(lattice.hypothesis)
    edit_end = None  # where the current edit ends; the path is followed backwards
    while i or j:
        weight = weights.item(i, j)
        gold_origins = (node for node in origins.get((i, j), ()) if _after_gold(weights.item(node)) == weight)
        if origin := next(gold_origins, None):
            if lattice.source[origin[0] : i] != lattice.hypothesis[origin[1] : j] or i - origin[0] > 1:
                edits.append((origin[0], i, origin[1], j))
            i, j = origin
            continue
        has_diagonal = i and j and lattice.diagonal[i - 1, j - 1]
        is_same = has_diagonal and lattice.same[i - 1, j - 1]
        if is_same and _after_keep(weights.item(i - 1, j - 1)) == weight:
            i, j = i - 1, j - 1
            continue
        edit_end = edit_end or (i, j)
        if has_diagonal and not is_same and _after_change(weights.item(i - 1, j - 1)) == weight:
            i, j = i - 1, j - 1
        elif i and lattice.down[i - 1, j] and _after_change(weights.item(i - 1, j)) == weight:
            i -= 1
        else:
            j -= 1
        if weights.item(i, j) & _CLOSED == _CLOSED:
            edits.append((i, edit_end[0], j, edit_end[1]))
            edit_end = None
    return edits[::-1]
