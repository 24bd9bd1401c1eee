"""The batch sampler for training: corpus mixing, shuffling and length bucketing."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nmt.data.batch import TokenPairs
from nmt.data.copy_augmentation import AugmentedPairs

_POOL_PAIRS = 2**18  # sorted together: enough for little padding, and few enough to start quickly on any corpus
_MIN_TRANSFORMED_POOL_PAIRS = 2**14

# Starts transforming some rows with a seed, and returns a function that waits for the result.
PoolTransform = Callable[[np.ndarray, tuple[int, ...]], Callable[[], TokenPairs]]


class WeightedCorpus(NamedTuple):
    rows: range  # among the stored pairs
    weight: float  # passes per epoch

    @property
    def epoch_size(self) -> int:
        return math.ceil(round(self.weight * len(self.rows), 6))

    def epoch_rows(self, seed: int, epoch: int) -> np.ndarray:
        """A partial pass continues where the last epoch's ended, so all pairs are used equally often."""
        rows = np.arange(self.rows.start, self.rows.stop, dtype=np.uint32)
        if not self.epoch_size:
            return rows[:0]
        if self.epoch_size % len(rows):
            np.random.default_rng([seed, self.rows.start]).shuffle(rows)
            rows = np.roll(rows, -epoch * self.epoch_size)
        return np.resize(rows, self.epoch_size)


class BatchSampler:
    """An endless iterator over batches, as rows of `self.pairs`. Without `corpora`, an epoch has each pair once.

    An epoch shuffles the pairs, splits them into pools, buckets each pool by length and shuffles its batches. The seed
    and three counters determine all of that, so resuming replays no data. `transform` (noise, subword regularization)
    runs on each pool before bucketing, while the previous pool is in use.
    """

    pairs: TokenPairs  # what the latest batch indexes
    _batches: list[np.ndarray]  # of the current pool

    def __init__(
        self,
        pairs: TokenPairs,
        max_tokens: int,
        seed: int,
        max_rows: int | None = None,
        corpora: Sequence[WeightedCorpus] = (),
        transform: PoolTransform | None = None,
        augmented: AugmentedPairs | None = None,
    ) -> None:
        self.pairs, self.max_tokens, self._seed, self._max_rows = pairs, max_tokens, seed, max_rows
        self._corpora = corpora or [WeightedCorpus(range(len(pairs)), 1)]
        self._transform, self._augmented = transform, augmented
        # Training waits for the first transformed pool, so these hold only a few hundred batches.
        pool_pairs = min(max(8 * max_tokens, _MIN_TRANSFORMED_POOL_PAIRS), _POOL_PAIRS) if transform else _POOL_PAIRS
        self._pool_count = math.ceil(sum(corpus.epoch_size for corpus in self._corpora) / pool_pairs)
        self._pools: dict[int, list[np.ndarray]] = {}  # of one epoch
        self._pending: dict[tuple[int, int], Callable[[], TokenPairs]] = {}
        self._epoch = self._pool = self._batch = 0
        self._bucket_pool()

    @property
    def epochs(self) -> float:
        """The fractional number of epochs consumed."""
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

    def _pool_rows(self, epoch: int, pool: int) -> np.ndarray:
        if epoch not in self._pools:
            order = np.concatenate([corpus.epoch_rows(self._seed, epoch) for corpus in self._corpora])
            np.random.default_rng([self._seed, epoch, 0]).shuffle(order)
            self._pools = {epoch: np.array_split(order, self._pool_count)}
        rows = self._pools[epoch][pool]
        # The final 1 separates this random stream from those that shuffle.
        return self._augmented.swap_in(rows, [self._seed, epoch, pool, 1]) if self._augmented else rows

    def _bucket_pool(self) -> None:
        current = self._epoch, self._pool
        if self._transform:
            self._pending = {
                key: self._pending.get(key) or self._transform(self._pool_rows(*key), (self._seed, *key))
                for key in (current, self._next_pool)
            }
            self.pairs = self._pending.pop(current)()
        rows = np.arange(len(self.pairs)) if self._transform else self._pool_rows(*current)
        batches = bucket_by_length(self.pairs, rows, self.max_tokens, self._max_rows)
        order = np.random.default_rng([self._seed, self._epoch, 1 + self._pool]).permutation(len(batches))
        self._batches = [batches[index] for index in order]

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "pool": self._pool, "batch": self._batch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._pool, self._batch = state["epoch"], state["pool"], state["batch"]
        self._bucket_pool()


def batch_by_size(rows: np.ndarray, widths: np.ndarray, max_tokens: int, max_rows: int | None) -> list[np.ndarray]:
    """Split `rows`, sorted by `widths`, into batches of at most `max_tokens` with padding. A longer row goes alone."""
    batches, start = [], 0
    while start < len(rows):
        candidates = widths[start : start + min(max_tokens // int(widths[start]), max_rows or max_tokens)]
        padded_tokens = candidates * np.arange(1, len(candidates) + 1)
        size = max(int(np.searchsorted(padded_tokens, max_tokens, side="right")), 1)
        batches.append(rows[start : start + size])
        start += size
    return batches


def bucket_by_length(
    pairs: TokenPairs, rows: np.ndarray, max_tokens: int, max_rows: int | None = None
) -> list[np.ndarray]:
    """Batch `rows` by a stable ascending sort on both sides' lengths, which leaves 1-2% padding on Multi30k."""
    widths = pairs.widths(rows)
    length_difference = pairs.target.lengths(rows) - pairs.source.lengths(rows)
    # The direction alternates, so that a batch that spans two widths still holds pairs of similar shape.
    order = np.lexsort((np.where(widths % 2, length_difference, -length_difference), widths))
    return batch_by_size(rows[order], widths[order], max_tokens, max_rows)
