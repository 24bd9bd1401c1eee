"""The order in which training meets its pairs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nmt.data.batch import TokenPairs
from nmt.data.copy_augmentation import AugmentedPairs

_POOL_PAIRS = 2**18  # sorted at a time: enough for little padding, few enough to start at once on any corpus
_FEWEST_RENEWED_POOL_PAIRS = 2**14

# Starts to make new pairs of some rows, from a seed. What it returns waits for them.
Renew = Callable[[np.ndarray, tuple[int, ...]], Callable[[], TokenPairs]]


class WeightedCorpus(NamedTuple):
    """One corpus among the stored pairs."""

    rows: range
    weight: float  # passes in an epoch

    @property
    def epoch_size(self) -> int:
        return math.ceil(round(self.weight * len(self.rows), 6))

    def epoch_rows(self, seed: int, epoch: int) -> np.ndarray:
        """Part of a pass goes on where the last epoch's ended, so all pairs are used equally often."""
        rows = np.arange(self.rows.start, self.rows.stop, dtype=np.uint32)
        if not self.epoch_size:
            return rows[:0]
        if self.epoch_size % len(rows):
            np.random.default_rng([seed, self.rows.start]).shuffle(rows)
            rows = np.roll(rows, -epoch * self.epoch_size)
        return np.resize(rows, self.epoch_size)


class BatchSampler:
    """An endless stream of batches, as rows of `self.pairs`. Without `parts`, each pair comes once an epoch.

    An epoch shuffles the corpus, splits it into pools, buckets each pool and shuffles its batches. All of that follows
    from the seed and three counters, so a saved position is reached without replaying the data. With `renew`, a pool's
    pairs are made anew before they are bucketed, and while the pool before it is in use.
    """

    pairs: TokenPairs  # those of the latest batch
    _epoch: int
    _pool: int
    _batch: int
    _batches: list[np.ndarray]  # the present pool's

    def __init__(
        self,
        pairs: TokenPairs,
        max_tokens: int,
        seed: int,
        max_rows: int | None = None,
        corpora: Sequence[WeightedCorpus] = (),
        renew: Renew | None = None,
        augmented: AugmentedPairs | None = None,
    ) -> None:
        self.pairs, self.max_tokens, self._seed, self._max_rows = pairs, max_tokens, seed, max_rows
        self._corpora, self._renew, self._augmented = (
            corpora or [WeightedCorpus(range(len(pairs)), 1)],
            renew,
            augmented,
        )
        # Training waits for the first renewed pool, so those are only large enough to fill some hundred batches.
        pool_pairs = min(max(8 * max_tokens, _FEWEST_RENEWED_POOL_PAIRS), _POOL_PAIRS) if renew else _POOL_PAIRS
        self._pool_count = math.ceil(sum(corpus.epoch_size for corpus in self._corpora) / pool_pairs)
        self._pools: dict[int, list[np.ndarray]] = {}  # of one epoch
        self._started: dict[tuple[int, int], Callable[[], TokenPairs]] = {}
        self.load_state_dict({"epoch": 0, "pool": 0, "batch": 0})

    @property
    def epochs(self) -> float:
        """How much has been given out."""
        return self._epoch + (self._pool + self._batch / len(self._batches)) / self._pool_count

    def __next__(self) -> np.ndarray:
        if self._batch == len(self._batches):
            self._batch, (self._epoch, self._pool) = 0, self._next_pool
            self._bucket_pool()
        self._batch += 1
        return self._batches[self._batch - 1]

    @property
    def _next_pool(self) -> tuple[int, int]:
        return divmod(self._epoch * self._pool_count + self._pool + 1, self._pool_count)

    def _rows(self, epoch: int, pool: int) -> np.ndarray:
        if epoch not in self._pools:
            order = np.concatenate([corpus.epoch_rows(self._seed, epoch) for corpus in self._corpora])
            np.random.default_rng([self._seed, epoch, 0]).shuffle(order)
            self._pools = {epoch: np.array_split(order, self._pool_count)}
        rows = self._pools[epoch][pool]
        # The last number keeps these draws apart from those that shuffle.
        return self._augmented.swapped_in(rows, [self._seed, epoch, pool, 1]) if self._augmented else rows

    def _bucket_pool(self) -> None:
        here = self._epoch, self._pool
        if self._renew:
            self._started = {
                place: self._started.get(place) or self._renew(self._rows(*place), (self._seed, *place))
                for place in (here, self._next_pool)
            }
            self.pairs = self._started.pop(here)()
        rows = np.arange(len(self.pairs)) if self._renew else self._rows(*here)
        batches = bucket_by_length(self.pairs, rows, self.max_tokens, self._max_rows)
        order = np.random.default_rng([self._seed, self._epoch, 1 + self._pool]).permutation(len(batches))
        self._batches = [batches[index] for index in order]

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "pool": self._pool, "batch": self._batch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._pool, self._batch = state["epoch"], state["pool"], state["batch"]
        self._bucket_pool()


def batch_by_size(
    rows: np.ndarray, widths: np.ndarray, max_tokens: int, max_rows: int | None = None
) -> list[np.ndarray]:
    """Cut `rows`, whose `widths` ascend, into runs of at most `tokens` padded tokens. A wider row stands alone."""
    batches, start = [], 0
    while start < len(rows):
        candidates = widths[start : start + min(max_tokens // int(widths[start]), max_rows or max_tokens)]
        costs = candidates * np.arange(1, len(candidates) + 1)
        size = max(int(np.searchsorted(costs, max_tokens, side="right")), 1)
        batches.append(rows[start : start + size])
        start += size
    return batches


def bucket_by_length(
    pairs: TokenPairs, rows: np.ndarray, max_tokens: int, max_rows: int | None = None
) -> list[np.ndarray]:
    """Batches of `rows`, from short to long. Rows of equal lengths keep their order."""
    widths = pairs.widths(rows)
    surplus = pairs.target.lengths(rows) - pairs.source.lengths(rows)
    # The direction alternates, so that a batch which spans two widths still holds pairs of one shape.
    order = np.lexsort((np.where(widths % 2, surplus, -surplus), widths))
    return batch_by_size(rows[order], widths[order], max_tokens, max_rows)
