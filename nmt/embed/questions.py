"""What vectors know: a word's neighbours, how alike two words are, and analogies. All go by cosine."""

from typing import NamedTuple

import numpy as np

from nmt.data.vectors import Vectors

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
