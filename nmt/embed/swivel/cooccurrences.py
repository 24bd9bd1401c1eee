"""Counting the co-occurrence matrix, and the grid that splits it into shards."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from nmt.embed.config import MAX_SHARD_SIZE, MAX_WINDOW
from nmt.embed.swivel.external_sort import KeyedCounts, sum_sorted
from nmt.embed.vocabulary import EOL_ID
from nmt.errors import UserError

COUNT_SCALE = 720_720  # counts are fixed-point, and this is 1; every distance up to 16 divides it
_BLOCKS_MULTIPLE = 8  # so that 2, 4 or 8 ranks get equal parts
_MAX_BLOCKS = 8192
_DISTANCE_BITS = MAX_WINDOW.bit_length()


@dataclass(frozen=True)
class ShardGrid:
    """Word i is in block i % blocks, at offset i // blocks, so each block mixes frequent and rare words.

    A shard is a block of rows by a block of columns. Cell keys sort by row block, column block, row and column.
    """

    words: int
    blocks: int

    @classmethod
    def for_words(cls, words: int, shard_size: int) -> "ShardGrid":
        blocks = min(-(-words // (shard_size * _BLOCKS_MULTIPLE)) * _BLOCKS_MULTIPLE, words)
        if blocks > _MAX_BLOCKS:
            raise UserError(f"{words:,} words make too many shards; raise swivel.shard_size, up to {MAX_SHARD_SIZE}")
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

    def locate(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each cell's shard, and its row and column within the shard."""
        shards, within = np.divmod(keys, self.side**2)
        return shards, *np.divmod(within, self.side)


def count_cooccurrences(
    text: Iterable[np.ndarray], grid: ShardGrid, window: int, capacity: int
) -> Iterator[KeyedCounts]:
    """Words d apart on a line add 1/d to both their cells, and each word adds 1 to its diagonal cell."""
    weights = np.rint(COUNT_SCALE / np.arange(window + 1).clip(min=1)).astype(np.int64)
    length, context = capacity // (2 * window + 1) + 1, np.full(window, EOL_ID, np.int32)
    for tokens in _rebatch(text, length):
        tokens = np.concatenate([context, tokens])
        tagged, context = _tagged_keys(tokens, grid, window), tokens[-window:]
        tagged.sort()
        yield sum_sorted(tagged >> _DISTANCE_BITS, weights[tagged & (2**_DISTANCE_BITS - 1)])


def _tagged_keys(tokens: np.ndarray, grid: ShardGrid, window: int) -> np.ndarray:
    """Return the keys that pair each word after the first `window` with the words before it.

    The low bits hold the distance, because sorting plain integers is several times faster than sorting with weights.
    """
    rows, columns = grid.row_keys(tokens) << _DISTANCE_BITS, grid.column_keys(tokens) << _DISTANCE_BITS
    later = np.flatnonzero(tokens[window:] != EOL_ID) + window
    parts = [rows[later] + columns[later]]
    for distance in range(1, window + 1):
        later = later[tokens[later - distance] != EOL_ID]
        earlier = later - distance
        parts += [rows[earlier] + columns[later] + distance, rows[later] + columns[earlier] + distance]
    return np.concatenate(parts)


def _rebatch(text: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    buffer = np.empty(0, np.int32)
    for tokens in text:
        buffer = np.concatenate([buffer, tokens])
        while len(buffer) >= length:
            yield buffer[:length]
            buffer = buffer[length:]
    yield buffer
