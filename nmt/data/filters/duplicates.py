"""A set of 64-bit hashes that takes 8 bytes for each."""

from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_64_intdigest


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxh3_64_intdigest(text.encode()) for text in texts), np.uint64)


class HashSet:
    """Sorted arrays, each over twice as long as the next, as in a log-structured merge tree."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []

    def contains(self, hashes: np.ndarray) -> np.ndarray:
        found = np.zeros(len(hashes), bool)
        for run in self._runs:
            found |= run.take(np.searchsorted(run, hashes), mode="clip") == hashes
        return found

    def add(self, hashes: np.ndarray) -> np.ndarray:
        """Return whether each is new. Of equal ones, only the first can be."""
        distinct, firsts = np.unique(hashes, return_index=True)
        is_unseen, is_new = ~self.contains(distinct), np.zeros(len(hashes), bool)
        is_new[firsts[is_unseen]] = True
        if len(run := distinct[is_unseen]):
            while self._runs and len(self._runs[-1]) <= 2 * len(run):
                run = np.concatenate([self._runs.pop(), run])
            run.sort()
            self._runs.append(run)
        return is_new
