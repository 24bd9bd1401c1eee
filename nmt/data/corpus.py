"""Sentence pairs from aligned files, TSV and JSON Lines."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from nmt.data.config import CorpusConfig
from nmt.data.lines import read_aligned, read_lines
from nmt.errors import UserError

Pair = tuple[str, str]
_Rows = Iterable[tuple[int, str]]  # line numbers and lines

_USUAL_NAMES = (["src", "tgt"], ["source", "target"])


def check_corpus(corpus: CorpusConfig, key: str) -> None:
    if (bool(corpus.src), bool(corpus.tgt), bool(corpus.path)) not in ((True, True, False), (False, False, True)):
        raise UserError(f"give either both {key}.src and {key}.tgt, or {key}.path for one TSV or JSON Lines file")
    if corpus.columns is None:
        return
    are_names = all(isinstance(column, str) for column in corpus.columns)
    are_numbers = all(isinstance(column, int) and column > 0 for column in corpus.columns)
    if not corpus.path or len(corpus.columns) != 2 or not (are_names or are_numbers):
        raise UserError(f"{key}.columns takes two columns of {key}.path, by name or counted from 1: [en,de] or [2,1]")


def read_pairs(corpus: CorpusConfig, key: str, encoding: str) -> Iterator[Pair]:
    """Every pair, without outer white space. `key` is the corpus's place in the config, for messages."""
    if corpus.path:
        pairs = _read_table(corpus.path, corpus.columns, key, encoding)
    else:
        pairs = read_aligned(corpus.files(), encoding)
    return ((source.strip(), target.strip()) for source, target in pairs)


def checksum_bytes(pairs: Iterable[Pair]) -> bytes:
    """What a corpus's checksum is taken of. Checkpoints store the checksum, so this may never change."""
    return "".join(f"{source}\n{target}\n" for source, target in pairs).encode()


def _read_table(path: str, columns: list[Any] | None, key: str, encoding: str) -> Iterator[Sequence[str]]:
    rows = ((number, line) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip())
    if not (opening := list(islice(rows, 2))):
        return
    first = opening[0][1].strip()
    if len(opening) == 1 and "\r" in first:
        raise UserError(f"{path} is a single line, because its rows end in CR alone; save it with LF or CRLF")
    is_json = first.startswith(("{", "[")) and "\t" not in first  # by content, because a pipe has no file name
    yield from (_read_json if is_json else _read_tsv)(chain(opening, rows), path, columns, key)


def _find_columns(names: Iterable[str], wanted: list[Any] | None) -> list[int] | None:
    """Where the wanted names, or else the usual ones, stand among `names`."""
    folded = [name.strip().casefold() for name in names]
    for pair in [[str(name).casefold() for name in wanted]] if wanted else _USUAL_NAMES:
        if all(name in folded for name in pair):
            return [folded.index(name) for name in pair]
    return None


def _read_tsv(rows: _Rows, path: str, columns: list[Any] | None, key: str) -> Iterator[Sequence[str]]:
    indices = [column - 1 for column in columns] if columns and isinstance(columns[0], int) else None
    for number, line in rows:
        cells = line.split("\t")
        if indices is None:
            if indices := _find_columns(cells, columns):
                continue  # a header
            if len(cells) > 1 and sum(bool(cell.strip()) for cell in cells) == 1:
                yield "", ""  # half a pair, or a spreadsheet's title above the header
                continue
            if columns:
                raise UserError(f"{path}, line {number} does not name the columns {columns}; mend {key}.columns")
            indices = [0, 1]
        if len(cells) <= max(indices):
            raise UserError(
                f"{path}, line {number} has {len(cells)} column(s) but needs {max(indices) + 1}, separated by tabs"
            )
        yield [cells[index] for index in indices]


def _read_json(rows: _Rows, path: str, columns: list[Any] | None, key: str) -> Iterator[Sequence[str]]:
    for number, line in rows:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UserError(f"{path}, line {number} is not a JSON object; JSON Lines has one whole object a line")
        if isinstance(record.get("translation"), dict):  # as Hugging Face datasets export their pairs
            record = record["translation"]
        if not (indices := _find_columns(record, columns)):
            raise UserError(
                f"{path}, line {number} has the fields {list(record)}; name source and target as {key}.columns=[a,b]"
            )
        values = list(record.values())
        try:
            # Encoding refuses half a surrogate pair, which JSON can spell.
            pair = ["" if values[index] is None else values[index].encode().decode() for index in indices]
        except (AttributeError, UnicodeError):
            raise UserError(f"{path}, line {number}: source and target must be strings of valid text") from None
        yield [text.replace("\r\n", " ").replace("\n", " ") for text in pair]
