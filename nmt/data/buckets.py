"""Grouping sentences of like length into batches with a token budget."""

import math
from typing import Any

import numpy as np

from nmt.data.batch import TokenPairs

_POOL_PAIRS = 2**18  # sorted at a time: enough for little padding, few enough to start at once on any corpus


def cut_batches(rows: np.ndarray, widths: np.ndarray, tokens: int, most_rows: int | None = None) -> list[np.ndarray]:
    """Cut `rows`, whose `widths` ascend, into runs of at most `tokens` padded tokens. A wider row stands alone."""
    batches, start = [], 0
    while start < len(rows):
        candidates = widths[start : start + min(tokens // int(widths[start]), most_rows or tokens)]
        costs = candidates * np.arange(1, len(candidates) + 1)
        size = max(int(np.searchsorted(costs, tokens, side="right")), 1)
        batches.append(rows[start : start + size])
        start += size
    return batches


def bucket_pairs(pairs: TokenPairs, rows: np.ndarray, tokens: int, most_rows: int | None = None) -> list[np.ndarray]:
    """Batches of `rows`, from short to long. Rows of equal lengths keep their order."""
    widths = pairs.widths(rows)
    surplus = pairs.target.lengths(rows) - pairs.source.lengths(rows)
    # The direction alternates, so that a batch which spans two widths still holds pairs of one shape.
    order = np.lexsort((np.where(widths % 2, surplus, -surplus), widths))
    return cut_batches(rows[order], widths[order], tokens, most_rows)


class ShuffledBatches:
    """An endless stream of batches, as rows of `pairs`, with each pair once an epoch.

    An epoch shuffles the corpus, splits it into pools, buckets each pool and shuffles its batches. All of that follows
    from the seed and three counters, so a saved position is reached without replaying the data.
    """

    _epoch: int
    _pool: int
    _batch: int
    _batches: list[np.ndarray]  # the present pool's

    def __init__(self, pairs: TokenPairs, tokens: int, seed: int, most_rows: int | None = None) -> None:
        self.pairs, self.tokens, self._seed, self._most_rows = pairs, tokens, seed, most_rows
        self._pool_count = math.ceil(len(pairs) / _POOL_PAIRS)
        self.load_state_dict({"epoch": 0, "pool": 0, "batch": 0})

    @property
    def epochs(self) -> float:
        """How much has been given out."""
        return self._epoch + (self._pool + self._batch / len(self._batches)) / self._pool_count

    def __next__(self) -> np.ndarray:
        if self._batch == len(self._batches):
            self._batch, self._pool = 0, (self._pool + 1) % self._pool_count
            if self._pool == 0:
                self._epoch += 1
                self._shuffle_corpus()
            self._bucket_pool()
        self._batch += 1
        return self._batches[self._batch - 1]

    def _shuffle_corpus(self) -> None:
        order = np.arange(len(self.pairs), dtype=np.uint32)
        np.random.default_rng([self._seed, self._epoch, 0]).shuffle(order)
        self._pools = np.array_split(order, self._pool_count)

    def _bucket_pool(self) -> None:
        batches = bucket_pairs(self.pairs, self._pools[self._pool], self.tokens, self._most_rows)
        order = np.random.default_rng([self._seed, self._epoch, 1 + self._pool]).permutation(len(batches))
        self._batches = [batches[index] for index in order]

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "pool": self._pool, "batch": self._batch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._pool, self._batch = state["epoch"], state["pool"], state["batch"]
        self._shuffle_corpus()
        self._bucket_pool()
