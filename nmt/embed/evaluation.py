"""Nearest neighbors, and word similarity and analogy evaluation, all by cosine similarity."""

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

_MAX_CANDIDATES = 300_000  # analogies search only the file's first words, as gensim does
_SCORES_PER_BATCH = 2**24
_DEFAULT_SECTION = "all"  # for the questions before any heading


class EvalResult(NamedTuple):
    score: float
    covered: int  # the questions whose words all have a vector
    total: int


class VectorSpace:
    """Lookups ignore case, and take the first match. Only `nearest_neighbors` prefers an exact match."""

    def __init__(self, vectors: Vectors) -> None:
        self._words = words = vectors.words
        self._normalized = vectors.table / np.linalg.norm(vectors.table, axis=1, keepdims=True).clip(min=1e-30)
        self._rows: dict[str, int] = {}
        self._canonical = np.array([self._rows.setdefault(word.casefold(), row) for row, word in enumerate(words)])

    def nearest_neighbors(self, word: str, count: int) -> list[tuple[str, float]]:
        row = self._words.index(word) if word in self._words else self._rows.get(word.casefold())
        if row is None:
            return []
        cosines = self._normalized @ self._normalized[row]
        nearest = [other for other in np.argsort(-cosines, kind="stable")[: count + 1] if other != row][:count]
        return [(self._words[other], float(cosines[other])) for other in nearest]

    def similarity(self, pairs: list[tuple[str, str, float]]) -> EvalResult:
        """Return Spearman's correlation, which is NaN if all the cosines or all the scores are equal."""
        rows, known = self._lookup([pair[:2] for pair in pairs], len(self._words))
        cosines = (self._normalized[rows[:, 0]] * self._normalized[rows[:, 1]]).sum(1)
        predicted, gold = _centered_ranks(cosines), _centered_ranks(np.array([pair[2] for pair in pairs])[known])
        norm = np.linalg.norm(predicted) * np.linalg.norm(gold)
        return EvalResult(float(predicted @ gold / norm) if norm else np.nan, len(rows), len(pairs))

    def analogies(self, questions: list[tuple[str, ...]]) -> EvalResult:
        """Count correct answers by 3CosAdd: d must be the word nearest to b - a + c, excluding a, b and c."""
        (rows, _), vectors, correct = self._lookup(questions, _MAX_CANDIDATES), self._normalized[:_MAX_CANDIDATES], 0
        canonical = self._canonical[:_MAX_CANDIDATES]
        variants = np.flatnonzero(canonical != np.arange(len(canonical)))  # case variants of earlier words
        for batch in np.array_split(rows, len(rows) * len(vectors) // _SCORES_PER_BATCH + 1):
            scores = (vectors[batch[:, 1]] - vectors[batch[:, 0]] + vectors[batch[:, 2]]) @ vectors.T
            np.put_along_axis(scores, batch[:, :3], -np.inf, 1)
            question, variant = np.nonzero((canonical[variants] == batch[:, :3, None]).any(1))
            scores[question, variants[variant]] = -np.inf
            correct += int((canonical[scores.argmax(1)] == batch[:, 3]).sum())
        return EvalResult(correct, len(rows), len(questions))

    def _lookup(self, questions: list[tuple[str, ...]], limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the questions whose words are all among the first `limit`, and a mask of those."""
        rows = np.array([[self._rows.get(word.casefold(), limit) for word in words] for words in questions])
        known = rows.max(1) < limit
        return rows[known], known


def read_similarity_pairs(path: str, encoding: str) -> list[tuple[str, str, float]]:
    """Read the first two text columns and the first numeric one after them, skipping a title or a header."""
    rows = list(_rows(path, encoding, width=3))
    words, scores = list[int](), list[int]()
    for index, column in enumerate(zip_longest(*(cells for _, cells in rows), fillvalue="")):
        numbers = sum(_parse_score(cell) is not None for cell in column)
        if numbers and 2 * numbers >= sum(map(bool, column)) - 1:
            scores += [index] * (len(words) >= 2)
        elif any(column):
            words.append(index)
    if not scores:
        raise UserError(f"{display_name(path)} has no line of two words and a score, as in: tiger cat 7.35")
    pairs, has_header = [], False
    for number, cells in rows:
        if len(cells) > scores[0] and (score := _parse_score(cells[scores[0]])) is not None:
            pairs.append((cells[words[0]], cells[words[1]], score))
            _warn_if_empty(pairs[-1][:2], path, number)
        elif pairs:
            raise UserError(f"{display_name(path)}, line {number} has no score in column {scores[0] + 1}; fix it")
        elif len(cells) > scores[0] and not has_header:  # logged, as a pair with a bad score looks the same
            log.info(f"{display_name(path)}, line {number} is taken for a header.")
            has_header = True
        elif len(cells) > words[1]:
            log.warning(f"{display_name(path)}, line {number} has no score, so it is taken for a title.")
    return pairs


def read_analogies(path: str, encoding: str) -> dict[str, list[tuple[str, ...]]]:
    """Read the questions by section. A line that starts with a colon begins a section."""
    sections: dict[str, list[tuple[str, ...]]] = {}
    section = _DEFAULT_SECTION
    for number, cells in _rows(path, encoding, width=4):
        if cells[0].startswith(":"):
            section = " ".join(cells)[1:].strip()
        elif len(cells) == 4:
            sections.setdefault(section, []).append(tuple(cells))
            _warn_if_empty(cells, path, number)
        else:
            raise UserError(
                f"{display_name(path)}, line {number} has {len(cells)} word(s), starting with {cells[0][:40]!r}; "
                "an analogy has four, as in: man woman king queen"
            )
    if not sections:
        raise UserError(f"{display_name(path)} has no line of four words, as in: man woman king queen")
    return sections


def _centered_ranks(values: np.ndarray) -> np.ndarray:
    """Ties get the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (sizes.cumsum() - sizes / 2)[groups] - len(values) / 2


def _warn_if_empty(words: Iterable[str], path: str, number: int) -> None:
    """This happens in a spreadsheet's row of totals."""
    if not all(words):
        log.warning(f"{display_name(path)}, line {number} has an empty cell instead of a word.")


def _rows(path: str, encoding: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's number and cells, without comments or trailing empty cells."""
    lines = ("" if line.lstrip('" ').startswith("#") else line.strip(" ") for line in read_lines(path, encoding))
    for number, cells in Table(lines, display_name(path), width=width).rows:
        while not cells[-1].strip():
            cells.pop()
        yield number, [cell.strip() for cell in cells]


def _parse_score(cell: str) -> float | None:
    """A comma is a decimal comma, because no similarity scale reaches the thousands."""
    text = unicodedata.normalize("NFKC", cell[:100])  # accepts full-width digits and points
    is_number = re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text)
    return score if is_number and math.isfinite(score := float(text.replace(",", "."))) else None
