"""Importing GloVe's vocabulary and binary co-occurrence file, shuffled or not. The counts are used unchanged."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nmt.embed.config import EmbedConfig
from nmt.embed.swivel.cooccurrences import COUNT_SCALE, ShardGrid
from nmt.embed.swivel.external_sort import KeyedCounts, entries_that_fit, external_sort
from nmt.embed.swivel.shards import Cooccurrences
from nmt.embed.vocabulary import WordVocab
from nmt.errors import UserError
from nmt.io.lines import open_binary, read_numbered_lines

_RECORD = np.dtype([("ids", "<i4", 2), ("count", "<f8")])  # the ids are line numbers of the vocabulary, from 1
_MAX_COUNT = 1e12
_MAX_TOTAL = 2**63 // COUNT_SCALE  # of a word's counts, which are summed in int64


def import_glove(config: EmbedConfig, scratch: Path) -> Cooccurrences:
    glove_words, counts = _read_vocabulary(str(config.swivel.glove_vocab), config.encoding)
    words = WordVocab.from_counts(counts.items(), config.min_count, config.max_words)
    grid, entries = ShardGrid.for_words(len(words), config.swivel.shard_size), entries_that_fit(config.memory_mb)
    cells = _read_cells(str(config.swivel.glove_counts), words.ids(glove_words), grid, entries // 2)
    return Cooccurrences(words, grid, external_sort(cells, scratch, entries))


def _read_vocabulary(path: str, encoding: str) -> tuple[list[str], Counter[str]]:
    """Return the word of each line, and the counts. GloVe lists a word twice if it also saw it after a BOM."""
    glove_words, counts = [], Counter[str]()
    for number, line in read_numbered_lines(path, encoding):
        fields = line.encode().split()  # like GloVe, only at ASCII whitespace
        if len(fields) < 2 or not fields[1].isdigit() or len(fields[1]) > 15:
            raise UserError(
                f"{path}, line {number} is not a word and its count, as GloVe's vocab_count writes them: {line[:40]!r}"
            )
        glove_words.append(fields[0].decode())
        counts[glove_words[-1]] += int(fields[1])
    if counts.total() >= 2**63:
        raise UserError(f"{path} has counts that sum to over {2**63:.2g}; it is damaged")
    if not glove_words:
        raise UserError(f"{path} is empty; give the file that GloVe's vocab_count wrote")
    return glove_words, counts


def _read_cells(path: str, id_map: np.ndarray, grid: ShardGrid, batch_size: int) -> Iterator[KeyedCounts]:
    """`id_map` maps GloVe's ids to ours, and is negative for words outside the vocabulary."""
    offset, totals = 0, np.zeros(len(id_map) + 1)
    for records in _read_binary(path, batch_size):
        ids, counts = records["ids"], records["count"]
        if len(bad := np.flatnonzero(((ids < 1) | (ids > len(id_map))).any(1))):
            raise UserError(
                f"{path}, record {offset + bad[0] + 1} has the ids {ids[bad[0]].tolist()}, out of the range from 1 to "
                f"{len(id_map)}; give the output of GloVe's cooccur, with the vocabulary that it was counted with"
            )
        if len(bad := np.flatnonzero(~((counts >= 0) & (counts <= _MAX_COUNT)))):
            raise UserError(
                f"{path}, record {offset + bad[0] + 1} has the count {counts[bad[0]]}, which is not from 0 to "
                f"{_MAX_COUNT:g}; the file is damaged"
            )
        np.add.at(totals, ids[:, 0], counts)
        if len(bad := np.flatnonzero(totals[ids[:, 0]] >= _MAX_TOTAL)):
            raise UserError(
                f"{path} has counts for word {ids[bad[0], 0]} that sum to over {_MAX_TOTAL:.2g}; it is damaged"
            )
        rows, columns = id_map[ids.T - 1]
        values = np.rint(counts * COUNT_SCALE).astype(np.int64)
        kept = (rows >= 0) & (columns >= 0) & (values > 0)
        yield KeyedCounts(grid.row_keys(rows[kept]) + grid.column_keys(columns[kept]), values[kept])
        offset += len(records)
    if not offset:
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
