"""Files of scored pairs and of analogies.

What vectors know: a word's neighbours, how alike two words are, and analogies. All go by cosine.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from nmt.errors import UserError
from nmt.io.lines import display_name, read_lines
from nmt.io.tables import Table
from nmt.io.word_vectors import Vectors
from nmt.log import log

_CANDIDATES = 300_000  # an analogy is answered from the first words of the file, as gensim's figures are
_SCORES_AT_A_TIME = 2**24


class Grade(NamedTuple):
    score: float
    asked: int  # the questions whose words all have a vector
    listed: int


class Space:
    """A word is found as it is written, or else in any letter case. Of several such, the first is taken."""

    def __init__(self, vectors: Vectors) -> None:
        self._words = vectors.words
        self._units = vectors.table / np.linalg.norm(vectors.table, axis=1, keepdims=True).clip(min=1e-30)
        self._rows: dict[str, int] = {}
        self._firsts = np.array([self._rows.setdefault(word.casefold(), row) for row, word in enumerate(self._words)])

    def neighbours(self, word: str, count: int) -> list[tuple[str, float]]:
        row = self._words.index(word) if word in self._words else self._rows.get(word.casefold())
        if row is None:
            return []
        cosines = self._units @ self._units[row]
        nearest = [other for other in np.argsort(-cosines, kind="stable")[: count + 1] if other != row][:count]
        return [(self._words[other], float(cosines[other])) for other in nearest]

    def similarity(self, pairs: list[tuple[str, str, float]]) -> Grade:
        """Spearman's correlation. It is NaN if the cosines or the scores are all alike."""
        rows, known = self._find([pair[:2] for pair in pairs], len(self._words))
        cosines = (self._units[rows[:, 0]] * self._units[rows[:, 1]]).sum(1)
        ours, theirs = _centred_ranks(cosines), _centred_ranks(np.array([pair[2] for pair in pairs])[known])
        spread = np.linalg.norm(ours) * np.linalg.norm(theirs)
        return Grade(float(ours @ theirs / spread) if spread else np.nan, len(rows), len(pairs))

    def analogies(self, questions: list[tuple[str, ...]]) -> Grade:
        """The number of right answers to "a is to b as c is to d": the word nearest to b - a + c, but those three."""
        (rows, _), units, right = self._find(questions, _CANDIDATES), self._units[:_CANDIDATES], 0
        firsts = self._firsts[:_CANDIDATES]
        others = np.flatnonzero(firsts != np.arange(len(firsts)))  # spellings in another case
        for batch in np.array_split(rows, len(rows) * len(units) // _SCORES_AT_A_TIME + 1):
            scores = (units[batch[:, 1]] - units[batch[:, 0]] + units[batch[:, 2]]) @ units.T
            np.put_along_axis(scores, batch[:, :3], -np.inf, 1)
            asked, other = np.nonzero((firsts[others] == batch[:, :3, None]).any(1))
            scores[asked, others[other]] = -np.inf
            right += int((firsts[scores.argmax(1)] == batch[:, 3]).sum())
        return Grade(right, len(rows), len(questions))

    def _find(self, questions: list[tuple[str, ...]], limit: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the questions whose words are all among the first `limit`, and which questions those are."""
        rows = np.array([[self._rows.get(word.casefold(), limit) for word in words] for words in questions])
        known = rows.max(1) < limit
        return rows[known], known


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (sizes.cumsum() - sizes / 2)[groups] - len(values) / 2


_ORDINARY = "all"  # the section of the questions that come before any heading


def read_pairs(path: str, encoding: str) -> list[tuple[str, str, float]]:
    """The first two columns of words, and the first of numbers after them. A title or a header may come before."""
    rows = list(_rows(path, encoding, width=3))
    words, scores = list[int](), list[int]()
    for place, column in enumerate(zip_longest(*(cells for _, cells in rows), fillvalue="")):
        numbers = sum(_score(cell) is not None for cell in column)
        if numbers and 2 * numbers >= sum(map(bool, column)) - 1:
            scores += [place] * (len(words) >= 2)
        elif any(column):
            words.append(place)
    if not scores:
        raise UserError(f"{display_name(path)} has no line of two words and a score, as in: tiger cat 7.35")
    pairs, has_header = [], False
    for number, cells in rows:
        if len(cells) > scores[0] and (score := _score(cells[scores[0]])) is not None:
            pairs.append((cells[words[0]], cells[words[1]], score))
            _warn_of_gaps(pairs[-1][:2], path, number)
        elif pairs:
            raise UserError(f"{display_name(path)}, line {number} has no score in column {scores[0] + 1}; mend it")
        elif len(cells) > scores[0] and not has_header:  # said, since a pair with a spoilt score looks the same
            log.info(f"{display_name(path)}, line {number} is taken for a header.")
            has_header = True
        elif len(cells) > words[1]:
            log.warning(f"{display_name(path)}, line {number} has no score, so it is taken for a title.")
    return pairs


def read_analogies(path: str, encoding: str) -> dict[str, list[tuple[str, ...]]]:
    """By section. A line that starts with a colon names one."""
    sections: dict[str, list[tuple[str, ...]]] = {}
    section = _ORDINARY
    for number, cells in _rows(path, encoding, width=4):
        if cells[0].startswith(":"):
            section = " ".join(cells)[1:].strip()
        elif len(cells) == 4:
            sections.setdefault(section, []).append(tuple(cells))
            _warn_of_gaps(cells, path, number)
        else:
            raise UserError(
                f"{display_name(path)}, line {number} has {len(cells)} word(s), starting with {cells[0][:40]!r}; "
                "an analogy has four, as in: man woman king queen"
            )
    if not sections:
        raise UserError(f"{display_name(path)} has no line of four words, as in: man woman king queen")
    return sections


def _warn_of_gaps(words: Iterable[str], path: str, number: int) -> None:
    """As in a spreadsheet's row of totals."""
    if not all(words):
        log.warning(f"{display_name(path)}, line {number} has an empty cell in the place of a word.")


def _rows(path: str, encoding: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Without comments, or empty cells at a line's end."""
    lines = ("" if line.lstrip('" ').startswith("#") else line.strip(" ") for line in read_lines(path, encoding))
    for number, cells in Table(lines, display_name(path), width=width).rows:
        while not cells[-1].strip():
            cells.pop()
        yield number, [cell.strip() for cell in cells]


def _score(cell: str) -> float | None:
    """No scale of similarity reaches the thousands, so a comma is a decimal one."""
    text = unicodedata.normalize("NFKC", cell[:100])  # as East Asian keyboards type a point
    is_number = re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text)
    return score if is_number and math.isfinite(score := float(text.replace(",", "."))) else None
