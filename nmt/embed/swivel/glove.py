"""Importing GloVe's vocabulary and its binary co-occurrences, in any order. The counts are taken as they are."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nmt.embed.config import EmbedConfig
from nmt.embed.swivel.cooccurrences import UNIT, Grid
from nmt.embed.swivel.external_sort import Sums, capacity, tally
from nmt.embed.swivel.shards import Counts
from nmt.embed.vocabulary import Words
from nmt.errors import UserError
from nmt.io.lines import open_binary, read_numbered_lines

_RECORD = np.dtype([("ids", "<i4", 2), ("count", "<f8")])  # the ids are line numbers of the vocabulary, from 1
_LARGEST_COUNT = 1e12
_LARGEST_TOTAL = 2**63 // UNIT  # of a word's counts, which are summed in int64


def import_glove(config: EmbedConfig, scratch: Path) -> Counts:
    listed, counts = _read_vocabulary(str(config.swivel.glove_vocab), config.encoding)
    words = Words.choose(counts.items(), config.min_count, config.max_words)
    grid, entries = Grid.for_words(len(words), config.swivel.shard_size), capacity(config.memory_mb)
    cells = _read_cells(str(config.swivel.glove_counts), words.ids(listed), grid, entries // 2)
    return Counts(words, grid, tally(cells, scratch, entries))


def _read_vocabulary(path: str, encoding: str) -> tuple[list[str], Counter[str]]:
    """The word of each line, and the counts. GloVe lists a word again if it met it behind a BOM."""
    listed, counts = [], Counter[str]()
    for number, line in read_numbered_lines(path, encoding):
        fields = line.encode().split()  # as GloVe, only at ASCII's white space
        if len(fields) < 2 or not fields[1].isdigit() or len(fields[1]) > 15:
            raise UserError(
                f"{path}, line {number} is not a word and its count, as GloVe's vocab_count writes them: {line[:40]!r}"
            )
        listed.append(fields[0].decode())
        counts[listed[-1]] += int(fields[1])
    if counts.total() >= 2**63:
        raise UserError(f"{path} has counts that sum to over {2**63:.2g}; it is damaged")
    if not listed:
        raise UserError(f"{path} is empty; give the file that GloVe's vocab_count wrote")
    return listed, counts


def _read_cells(path: str, own_ids: np.ndarray, grid: Grid, batch_size: int) -> Iterator[Sums]:
    """`own_ids` has our id for each of GloVe's, and is negative for the words that are not kept."""
    done, totals = 0, np.zeros(len(own_ids) + 1)
    for records in _read_binary(path, batch_size):
        ids, counts = records["ids"], records["count"]
        if len(bad := np.flatnonzero(((ids < 1) | (ids > len(own_ids))).any(1))):
            raise UserError(
                f"{path}, record {done + bad[0] + 1} has the ids {ids[bad[0]].tolist()}, out of the range from 1 to "
                f"{len(own_ids)}; give the output of GloVe's cooccur, with the vocabulary that it was counted with"
            )
        if len(bad := np.flatnonzero(~((counts >= 0) & (counts <= _LARGEST_COUNT)))):
            raise UserError(
                f"{path}, record {done + bad[0] + 1} has the count {counts[bad[0]]}, which is not from 0 to "
                f"{_LARGEST_COUNT:g}; the file is damaged"
            )
        np.add.at(totals, ids[:, 0], counts)
        if len(bad := np.flatnonzero(totals[ids[:, 0]] >= _LARGEST_TOTAL)):
            raise UserError(
                f"{path} has counts for word {ids[bad[0], 0]} that sum to over {_LARGEST_TOTAL:.2g}; it is damaged"
            )
        rows, columns = own_ids[ids.T - 1]
        values = np.rint(counts * UNIT).astype(np.int64)
        kept = (rows >= 0) & (columns >= 0) & (values > 0)
        yield Sums(grid.row_keys(rows[kept]) + grid.column_keys(columns[kept]), values[kept])
        done += len(records)
    if not done:
        raise UserError(f"{path} is empty; give the file that GloVe's cooccur wrote")


def _read_binary(path: str, batch_size: int) -> Iterator[np.ndarray]:
    with open_binary(path) as file:
        while content := file.read(batch_size * _RECORD.itemsize):
            if rest := len(content) % _RECORD.itemsize:
                raise UserError(
                    f"{path} ends {rest} bytes into a record of {_RECORD.itemsize}, so it is truncated, or is not "
                    "GloVe's binary co-occurrence file; copy or count it again"
                )
            yield np.frombuffer(content, _RECORD)
