"""The co-occurrence matrix on disk. One file holds the nonzero cells of each shard in turn."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nmt.embed.prepared import PreparedWriter, explain_damage, read_manifest
from nmt.embed.swivel.cooccurrences import COUNT_SCALE, ShardGrid
from nmt.embed.swivel.external_sort import KeyedCounts
from nmt.embed.vocabulary import VOCABULARY_FILE, WordVocab
from nmt.errors import UserError

KIND = "shards"
_CELLS, _STARTS, _TOTALS = "cells.bin", "starts.bin", "totals.bin"
_CELL = np.dtype([("row", "<u2"), ("column", "<u2"), ("count", "<f4")])


class Cooccurrences(NamedTuple):
    """The result of counting locally, counting on Spark, or importing GloVe's counts."""

    words: WordVocab
    grid: ShardGrid
    cells: Iterable[KeyedCounts]  # sorted by key


def write_shards(writer: PreparedWriter, counts: Cooccurrences, origin: dict[str, Any]) -> None:
    words, grid, cells = counts
    starts, totals = np.zeros(grid.blocks**2 + 1, "<i8"), np.zeros((2, grid.words), "<f8")

    def records() -> Iterator[memoryview]:
        for keys, values in cells:
            shards, rows, columns = grid.locate(keys)
            stored = np.empty(len(keys), _CELL)
            stored["row"], stored["column"], stored["count"] = rows, columns, values / COUNT_SCALE
            np.add.at(starts[1:], shards, 1)
            amounts = stored["count"].astype(np.float64)
            for side, offsets, blocks in zip(totals, (rows, columns), np.divmod(shards, grid.blocks), strict=True):
                np.add.at(side, offsets * grid.blocks + blocks, amounts)  # sequential, so independent of batching
            yield stored.data

    writer.write(VOCABULARY_FILE, words.serialize())
    writer.write(_CELLS, records())
    if not starts.any():
        raise UserError("no two of the kept words occur together; check the counts, or lower min_count")
    writer.write(_STARTS, [starts.cumsum().astype("<i8").data])
    writer.write(_TOTALS, [totals.data])
    writer.finish(words=grid.words, blocks=grid.blocks, origin=origin)


class ShardedMatrix:
    def __init__(self, folder: Path) -> None:
        if not (manifest := read_manifest(folder, KIND)):
            raise UserError(f"{folder} holds no finished shards; to count them, give input or swivel.glove_counts")
        with explain_damage(folder):
            self.folder = folder
            self.grid = grid = ShardGrid(int(manifest["words"]), int(manifest["blocks"]))
            self.totals = np.fromfile(folder / _TOTALS, "<f8").reshape(2, grid.words)  # of each row, and each column
            self._starts = np.fromfile(folder / _STARTS, "<i8").reshape(grid.blocks**2 + 1)
            self.cell_count = manifest["sizes"][_CELLS] // _CELL.itemsize
            if (np.diff(self._starts, prepend=0, append=self.cell_count) < 0).any() or not (self.totals >= 0).all():
                raise ValueError(f"{_STARTS} or {_TOTALS} has numbers out of range")

    def read(self, row_block: int, column_block: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows, columns and counts of a shard's cells, sorted by row."""
        start, end = self._starts[row_block * self.grid.blocks + column_block :][:2]
        with explain_damage(self.folder):
            cells = np.fromfile(self.folder / _CELLS, _CELL, end - start, offset=start * _CELL.itemsize)
            rows, columns, counts = cells["row"].astype(np.int64), cells["column"].astype(np.int64), cells["count"]
            if (rows >= self.grid.size(row_block)).any() or (columns >= self.grid.size(column_block)).any():
                raise ValueError(f"{_CELLS} has ids out of range")
            if (np.diff(rows) < 0).any() or not (counts > 0).all():
                raise ValueError(f"{_CELLS} has cells out of order, or counts that are not positive")
        return rows, columns, counts.copy()
