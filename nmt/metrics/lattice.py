"""All the minimal alignments of a source with a hypothesis, and where gold edits lie among them.

Node (i, j) has consumed i tokens of the source and j of the hypothesis.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmt.data.m2 import GoldEdit

MAX_UNCHANGED = 2  # tokens that one edit may span and leave as they are


class GoldArcs(NamedTuple):
    """A gold edit leads from (start, j) to (end, j + width), for each j in `columns`."""

    start: int
    end: int
    width: int
    columns: np.ndarray


class Lattice:
    """`down` deletes a token, `right` inserts one, and `diagonal` keeps it (where `same`) or replaces it.

    Each is indexed by the node that the step leaves, and counts the edit distances that have the step on an optimal
    path. There are two: a replacement costs 1 in the first and 2 in the second.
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
        needed = before[-1, :, -1:] - after  # by a path that reaches the node, to be optimal
        self.down = (before[:-1] == needed[1:]).sum(1, dtype=np.int8)
        self.right = (before[..., :-1] == needed[..., 1:]).sum(1, dtype=np.int8)
        self.diagonal = (before[:-1, :, :-1] + saving == needed[1:, :, 1:]).sum(1, dtype=np.int8)

    def gold_arcs(self, edits: Sequence[GoldEdit]) -> list[GoldArcs]:
        """The arcs that earn a reward. The insertions at a position come last, and from left to right."""
        arcs = []
        insertions: dict[int, list[GoldEdit]] = {}
        for edit in edits:
            if edit.start == edit.end:
                insertions.setdefault(edit.start, []).append(edit)
                continue
            for tokens in map(str.split, edit.corrections):
                if len(columns := self._replacing(edit.start, edit.end, tokens)):
                    arcs.append(GoldArcs(edit.start, edit.end, len(tokens), columns))
        for row, rivals in insertions.items():
            arcs += [GoldArcs(row, row, stop - j, np.array([j])) for j, stop in self._inserting(row, rivals)]
        return arcs

    def _occurrences(self, tokens: list[str]) -> list[int]:
        starts = self._positions.get(tokens[0], []) if tokens else []
        return [j for j in starts if self.hypothesis[j : j + len(tokens)] == tokens]

    def _replacing(self, start: int, end: int, tokens: list[str]) -> np.ndarray:
        """The columns from which one edit can put `tokens` in the place of the source's span."""
        if not tokens:
            return np.flatnonzero(self.down[start:end].all(0))
        return np.array([j for j in self._occurrences(tokens) if self._is_one_edit(start, end, j, j + len(tokens))])

    def _is_one_edit(self, top: int, bottom: int, left: int, right: int) -> bool:
        """Whether steps merge into an arc. As in m2scorer, only the first shortest way to a node is extended."""
        ways = {(top, left): (0, 0)}  # length, unchanged tokens
        for i in range(top, bottom + 1):
            for j in range(left, right + 1):
                if (i, j) not in ways:
                    continue
                length, unchanged = ways[i, j]
                steps = []
                if i < bottom and j < right and self.diagonal[i, j]:
                    steps.append(((i + 1, j + 1), unchanged + self.same.item(i, j)))
                if i < bottom and self.down[i, j]:
                    steps.append(((i + 1, j), unchanged))
                if j < right and self.right[i, j]:
                    steps.append(((i, j + 1), unchanged))
                for node, count in steps:
                    if count <= MAX_UNCHANGED and (node not in ways or length + 1 < ways[node][0]):
                        ways[node] = (length + 1, count)
        way = ways.get((bottom, right))
        return way is not None and (way[0] == 1 or way[0] > way[1])  # kept tokens alone do not merge

    def _inserting(self, row: int, edits: list[GoldEdit]) -> list[tuple[int, int]]:
        """The hypothesis's spans that are rewarded for the gold insertions at one position: at most one for each.

        m2scorer sorts all of the row's insertion arcs, and tries them from both ends, changing ends after a miss.
        There are quadratically many, so this jumps from hit to hit, by the ranks that the arcs would have.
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
    """The most that a path to each node saves. In this form, insertions are a running maximum along the row."""
    rows, distances, columns = saving.shape
    table = np.zeros((rows + 1, distances, columns + 1), np.int32)
    for above, row, step in zip(table, table[1:, :, 1:], saving, strict=False):
        np.maximum.accumulate(np.maximum(above[:, :-1] + step, above[:, 1:]), axis=1, out=row)
    return table
