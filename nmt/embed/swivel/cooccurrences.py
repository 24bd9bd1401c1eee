"""How the matrix of co-occurrences is cut into shards, and how a text's windows fill its cells."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from nmt.embed.config import LARGEST_SHARD, LONGEST_WINDOW
from nmt.embed.swivel.external_sort import Sums, sum_sorted
from nmt.embed.vocabulary import BREAK
from nmt.errors import UserError

UNIT = 720_720  # a count of 1. Every distance up to 16 divides it.
_BLOCKS_UNIT = 8  # so that 2, 4 or 8 ranks get equal shares
_MOST_BLOCKS = 8192
_DISTANCE_BITS = LONGEST_WINDOW.bit_length()


@dataclass(frozen=True)
class Grid:
    """Word i lies in block i % blocks, at offset i // blocks, so each block mixes frequent and rare words.

    A shard is a block of rows by a block of columns. Cells' keys rise by row block, column block, row and column.
    """

    words: int
    blocks: int

    @classmethod
    def for_words(cls, words: int, shard_size: int) -> "Grid":
        blocks = min(-(-words // (shard_size * _BLOCKS_UNIT)) * _BLOCKS_UNIT, words)
        if blocks > _MOST_BLOCKS:
            raise UserError(f"{words:,} words make too many shards; raise swivel.shard_size, up to {LARGEST_SHARD}")
        return cls(words, blocks)

    @property
    def side(self) -> int:
        """Words in the first block. Later ones may have one fewer."""
        return -(-self.words // self.blocks)

    @property
    def key_count(self) -> int:
        return (self.blocks * self.side) ** 2

    def size(self, block: int) -> int:
        return len(range(block, self.words, self.blocks))

    def row_keys(self, words: np.ndarray) -> np.ndarray:
        """A cell's key is its row's plus its column's."""
        offsets, blocks = np.divmod(words.astype(np.int64), self.blocks)
        return (blocks * self.blocks * self.side + offsets) * self.side

    def column_keys(self, words: np.ndarray) -> np.ndarray:
        offsets, blocks = np.divmod(words.astype(np.int64), self.blocks)
        return blocks * self.side**2 + offsets

    def places(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each cell's shard, and its row and column there."""
        shards, within = np.divmod(keys, self.side**2)
        return shards, *np.divmod(within, self.side)


def count_windows(text: Iterable[np.ndarray], grid: Grid, window: int, capacity: int) -> Iterator[Sums]:
    """Words d apart on a line add 1/d to both their cells, and each word adds 1 to its own."""
    weights = np.rint(UNIT / np.arange(window + 1).clip(min=1)).astype(np.int64)
    length, before = capacity // (2 * window + 1) + 1, np.full(window, BREAK, np.int32)
    for tokens in _regrouped(text, length):
        tokens = np.concatenate([before, tokens])
        marked, before = _marked_keys(tokens, grid, window), tokens[-window:]
        marked.sort()
        yield sum_sorted(marked >> _DISTANCE_BITS, weights[marked & (2**_DISTANCE_BITS - 1)])


def _marked_keys(tokens: np.ndarray, grid: Grid, window: int) -> np.ndarray:
    """The keys of each word after the first `window`, with the words before it. The last bits hold the distance,
    because sorting plain numbers is several times faster than sorting them with their weights."""
    rows, columns = grid.row_keys(tokens) << _DISTANCE_BITS, grid.column_keys(tokens) << _DISTANCE_BITS
    later = np.flatnonzero(tokens[window:] != BREAK) + window
    parts = [rows[later] + columns[later]]
    for distance in range(1, window + 1):
        later = later[tokens[later - distance] != BREAK]
        earlier = later - distance
        parts += [rows[earlier] + columns[later] + distance, rows[later] + columns[earlier] + distance]
    return np.concatenate(parts)


def _regrouped(text: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    held = np.empty(0, np.int32)
    for tokens in text:
        held = np.concatenate([held, tokens])
        while len(held) >= length:
            yield held[:length]
            held = held[length:]
    yield held
