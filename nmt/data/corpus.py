"""Sentence pairs from aligned files, TSV, CSV, JSON Lines, M2 and correct text."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nmt.data.config import TRANSFORMS, CorpusConfig, NoiseConfig
from nmt.data.lines import align, peek, read_lines
from nmt.data.m2 import Annotated, is_m2, parse_m2
from nmt.data.tags import check_tag
from nmt.errors import UserError, unknown
from nmt.log import log

Pair = tuple[str, str]
_Rows = Iterable[tuple[int, str]]  # line numbers and lines

_USUAL_NAMES = (["src", "tgt"], ["source", "target"])
_CSV_HEADER = "make its first line the header src,tgt"
_PREAMBLE = re.compile(r"[,; ]*|sep=[,;]", re.IGNORECASE)
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')  # a whole cell, as spreadsheets write one


def check_corpus(corpus: CorpusConfig, key: str) -> None:
    if corpus.noise != NoiseConfig() and "noise" not in corpus.applied():
        raise UserError(f"{key}.noise has no effect without {key}.clean or {key}.transforms=[noise]")
    if corpus.sampling != CorpusConfig.sampling and "sample_subwords" not in corpus.applied():
        raise UserError(f"{key}.sampling has no effect without {key}.transforms=[sample_subwords]")
    if corpus.tag is not None:
        check_tag(corpus.tag, key)
    given = [name for name in ("src", "tgt", "path", "clean") if getattr(corpus, name)]
    if given not in (["src", "tgt"], ["path"], ["clean"]):
        raise UserError(
            f"give either both {key}.src and {key}.tgt, or {key}.path for one TSV, CSV, JSON Lines or M2 file, "
            f"or {key}.clean for correct text; further corpora go under data.mix.NAME"
        )
    for name in corpus.transforms or ():
        if name.lower() not in TRANSFORMS:
            raise unknown(f"transform in {key}.transforms", name, TRANSFORMS)
    if corpus.clean and "skip_unchanged" in corpus.applied():
        raise UserError(f"skip_unchanged would leave nothing of {key}.clean; take it out of {key}.transforms")
    if corpus.columns is None:
        return
    are_names = all(isinstance(column, str) for column in corpus.columns)
    are_numbers = all(isinstance(column, int) and column > 0 for column in corpus.columns)
    if not corpus.path or len(corpus.columns) != 2 or not (are_names or are_numbers):
        raise UserError(f"{key}.columns takes two columns of {key}.path, by name or counted from 1: [en,de] or [2,1]")


def read_pairs(corpus: CorpusConfig, key: str, encoding: str) -> Iterator[tuple[str, ...]]:
    """Each source and its target. A sentence in M2 has each different correction as a further target."""
    for entry in read_entries(corpus, key, encoding):
        yield (entry.source, *dict.fromkeys(entry.corrected())) if isinstance(entry, Annotated) else entry


def read_entries(corpus: CorpusConfig, key: str, encoding: str) -> Iterator[Pair | Annotated]:
    """Without outer white space, and transformed but for what is random. `key` is the corpus's place in the config."""
    entries: Iterable[Sequence[str] | Annotated]
    if corpus.clean:
        opening, lines = _peek_rows(read_lines(corpus.clean, encoding), corpus.clean)
        if is_m2(opening) and any("|||" in row for row in opening):
            raise UserError(f"{corpus.clean} is M2; give it as {key}.path, with {key}.transforms=[from_target,noise]")
        entries = ((line, line) for line in lines)
    elif corpus.path:
        entries = _read_table(corpus.path, corpus.columns, key, encoding)
    else:
        paths = corpus.files()
        files = [read_lines(path, encoding) for path in paths]  # all opened first, as pipes may have one writer
        entries = align([_peek_rows(lines, path)[1] for lines, path in zip(files, paths, strict=True)], paths)
    skips_unchanged, is_from_target = (name in corpus.applied() for name in ("skip_unchanged", "from_target"))
    for entry in entries:
        source, *targets = [entry.source, *entry.corrected()] if isinstance(entry, Annotated) else map(str.strip, entry)
        if skips_unchanged and all(target == source for target in targets):
            continue
        if is_from_target:
            yield from ((target, target) for target in dict.fromkeys(targets))
        else:
            yield entry if isinstance(entry, Annotated) else (source, targets[0])


def checksum_bytes(pairs: Iterable[Pair]) -> bytes:
    """What a corpus's checksum is taken of. Checkpoints store the checksum, so this may never change."""
    return "".join(f"{source}\n{target}\n" for source, target in pairs).encode()


def _peek_rows(lines: Iterator[str], path: str) -> tuple[list[str], Iterator[str]]:
    """The first rows with text, and all the lines."""
    opening, lines = peek(lines)
    if len(opening) == 1 and "\r" in opening[0].strip():
        raise UserError(f"{path} is a single line, because its rows end in CR alone; save it with LF or CRLF")
    return opening, lines


def _read_table(path: str, columns: list[Any] | None, key: str, encoding: str) -> Iterator[Sequence[str] | Annotated]:
    opening, lines = _peek_rows(_without_preamble(read_lines(path, encoding)), path)
    if not opening:
        return
    first = opening[0].strip()
    if is_m2(opening):
        if columns:
            raise UserError(f"{path} is M2, which has no columns; leave out {key}.columns")
        yield from parse_m2(lines, path)
        return
    is_json = first.startswith(("{", "[")) and "\t" not in first  # by content, because a pipe has no file name
    if not is_json and (mark := _csv_mark(first, columns)):
        yield from _read_csv(lines, mark, path, columns)
        return
    rows = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    yield from (_read_json if is_json else _read_tsv)(rows, path, columns, key)


def _without_preamble(lines: Iterator[str]) -> Iterator[str]:
    """What a spreadsheet writes above a CSV file's header becomes blank lines."""
    for line in lines:
        if not _PREAMBLE.fullmatch(line):
            yield line
            break
        yield ""
    yield from lines


def _find_columns(names: Iterable[str], wanted: list[Any] | None) -> list[int] | None:
    """Where the wanted names, or else the usual ones, stand among `names`."""
    folded = [name.strip().casefold() for name in names]
    for pair in [[str(name).casefold() for name in wanted]] if wanted else _USUAL_NAMES:
        if all(name in folded for name in pair):
            return [folded.index(name) for name in pair]
    return None


def _numbered(columns: list[Any] | None) -> list[int] | None:
    """Where the columns stand, if they are given by number."""
    return [column - 1 for column in columns] if columns and isinstance(columns[0], int) else None


def _csv_mark(header: str, columns: list[Any] | None) -> str | None:
    """What lies between the cells of a table with quoting. Only its header tells that from the marks in sentences."""
    names = None if _numbered(columns) else columns
    if _find_columns(header.split("\t"), names):
        return None
    marks = "\t" if "\t" in header else ",;"
    return next((mark for mark in marks if _find_columns(header.replace('"', "").split(mark), names)), None)


def _read_csv(lines: Iterable[str], mark: str, path: str, columns: list[Any] | None) -> Iterator[Sequence[str]]:
    # A line break within quotes becomes a space, as in JSON Lines.
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=mark, skipinitialspace=True, strict=True)
    cure = f"put a text that holds {mark!r} or a quote in quotes, and double the quotes within it"
    indices, width, number = None, 0, 1  # a row is named by its first line: an open quote runs on far past its fault
    try:
        for cells in reader:
            if not any(map(str.strip, cells)):
                pass
            elif not indices:
                indices, width = _numbered(columns) or _find_columns(cells, columns), len(cells)
                if not indices:
                    raise UserError(f"{path}, line {number} has stray quotes among the columns' names; take them out")
                if width <= max(indices):
                    raise UserError(f"{path} has {width} columns, so the columns {columns} cannot be picked")
            elif len(cells) <= max(indices) or any(map(str.strip, cells[width:])):
                raise UserError(f"{path}, line {number} has {len(cells)} column(s), and its header {width}; {cure}")
            else:
                yield [cells[index].replace("\n", " ") for index in indices]
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number} is not CSV ({error}); {cure}") from None


def _read_tsv(rows: _Rows, path: str, columns: list[Any] | None, key: str) -> Iterator[Sequence[str]]:
    indices = _numbered(columns)
    for number, line in _warning_of_quoting(rows, path):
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
            may_be_csv = len(cells) == 1 and re.search("[,;]", line)
            raise UserError(
                f"{path}, line {number} has {len(cells)} column(s) but needs {max(indices) + 1}, separated by tabs: "
                + repr(line[:40])
                + (f"; if the file is CSV, {_CSV_HEADER}, or name its own in {key}.columns" if may_be_csv else "")
            )
        yield [cells[index] for index in indices]


def _warning_of_quoting(rows: _Rows, path: str) -> _Rows:
    """A spreadsheet quotes some cells of TSV, or all. Real text has such quotes too, so they cannot be taken off."""
    has_warned, are_all_quoted = False, True
    for count, (number, line) in enumerate(rows, 1):
        if '"' not in line:
            are_all_quoted = False
        elif not has_warned:
            quoted = [cell for cell in line.split("\t") if _QUOTED.fullmatch(cell)]
            are_all_quoted = are_all_quoted and len(quoted) > 1
            if any('""' in cell[1:-1] for cell in quoted) or (are_all_quoted and count > 2):
                has_warned = True
                log.warning(
                    f"{path}, line {number} is quoted as spreadsheets do it, but quotes in TSV are kept as text. "
                    f"If a spreadsheet wrote the file, save it as CSV, and {_CSV_HEADER}."
                )
        yield number, line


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
