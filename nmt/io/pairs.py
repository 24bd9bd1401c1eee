"""Detecting and parsing sentence pairs in one file (TSV, CSV or JSON Lines), and checking those in a Python list."""

import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from nmt.errors import UserError, shorten
from nmt.io.lines import check_line_size, peek, trim_line
from nmt.io.tables import LOOKAHEAD_LINES, QUOTED, Table, find_names, naive_split, named_columns
from nmt.log import log

Pair = tuple[str, str]

_LINE_BREAKS, _SURROGATE = re.compile(r"\r?\n"), re.compile("[\ud800-\udfff]")
_TABLE_SUFFIX = re.compile(r"\.(tsv|csv|jsonl)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)


class PairRow(NamedTuple):
    number: int  # of its first line
    source: str
    target: str
    is_malformed: bool = False  # then the two texts hold all of the row, split anywhere


def most_lines_match(lines: Iterable[str], predicate: Callable[[str], object]) -> bool:
    """Whether `predicate` holds for over half of the non-blank lines."""
    texts = list(filter(None, map(str.strip, lines)))
    return 2 * sum(bool(predicate(text)) for text in texts) > len(texts)


def has_tabs(lines: Iterable[str]) -> bool:
    return most_lines_match(lines, lambda text: "\t" in text)


def table_suffix(path: str) -> str | None:
    return match[1].lower() if (match := _TABLE_SUFFIX.search(str(path))) else None


def has_table_name(path: str, lines: Iterable[str]) -> bool:
    """Whether the file has a table's suffix, and is not just a single column of TSV."""
    if (suffix := table_suffix(path)) != "tsv":
        return bool(suffix)
    rows = list(islice(filter(None, map(str.strip, lines)), LOOKAHEAD_LINES))
    return any("\t" in row for row in rows) or any(rows and all(separator in row for row in rows) for separator in ",;")


def clean_pairs(pairs: Iterable[Any], name: str) -> Iterator[Pair]:
    """Check a Python caller's pairs, and yield them as a table would give them: a line break becomes a space."""
    for index, item in enumerate(pairs):
        pair = item.tolist() if hasattr(item, "tolist") else item  # a NumPy row
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)):
            raise UserError(f"{name}[{index}] must be two strings, (source, target), not {shorten(reprlib.repr(pair))}")
        for text in pair:
            if not text.isascii() and _SURROGATE.search(text):
                raise UserError(f"{name}[{index}] is not valid text, since it has a lone surrogate; remove that")
            check_line_size(text, name, index + 1)
        yield _LINE_BREAKS.sub(" ", trim_line(pair[0])), _LINE_BREAKS.sub(" ", trim_line(pair[1]))


def is_column_pair(columns: list[Any]) -> bool:
    """Whether these are two names, or two numbers counted from 1."""
    are_names = all(isinstance(column, str) for column in columns)
    return len(columns) == 2 and (are_names or all(isinstance(column, int) and column > 0 for column in columns))


def is_table_requested(input_format: str, columns: list[Any] | None) -> bool:
    if columns is None:
        return input_format == "table"
    if input_format == "text":
        raise UserError("input_format=text has no columns; remove one of the two options")
    if not is_column_pair(columns):
        raise UserError("columns takes source and target, by name or counted from 1: [en,de] or [2,1]")
    return True


def is_table(lines: Iterable[str]) -> bool:
    """Whether the lines are pairs rather than sentences. It takes a majority: any one sentence may look like a row."""
    rows = list(islice(filter(str.strip, lines), LOOKAHEAD_LINES))
    return has_tabs(rows) or most_lines_match(rows, _json_object) or any(_is_csv(rows, separator) for separator in ",;")


def parse_pairs(
    lines: Iterator[str], name: str, columns: list[Any] | None, option: str | None, *, skip_stray_tabs: bool = False
) -> Iterator[Pair]:
    """`option` is the name of `columns` in error messages."""
    skipped = []
    for number, source, target, has_stray_tab in parse_rows(lines, name, columns, option):
        if not has_stray_tab:
            yield source, target
        elif skip_stray_tabs:
            skipped.append(number)
        else:
            raise UserError(f"{name}, line {number} has more columns than the other rows; remove its stray tab")
    if skipped:
        log.warning(
            f"{len(skipped):,} row(s) of {name} are skipped, as a stray tab gives them more columns than the others: "
            f"line {', '.join(map(str, skipped[:5]))}{' and more' * (len(skipped) > 5)}."
        )


def parse_rows(
    lines: Iterator[str], name: str, columns: list[Any] | None, option: str | None, *, is_strict: bool = True
) -> Iterator[PairRow]:
    """Detect the format by content, as a pipe has no file name.

    A row with a stray tab is marked as malformed. Other bad rows are errors if `is_strict`, and else are marked too.
    """
    first_lines, lines = peek(lines)
    first = first_lines[0] if first_lines else ""
    is_json = (first.lstrip().startswith(("{", "[")) and "\t" not in first) or any(map(_json_object, first_lines))
    if is_json and not is_strict:  # a dirty table may start with a line of code
        head = list(islice(lines, LOOKAHEAD_LINES))
        is_json = not has_tabs(head) or most_lines_match(head, _json_object)
        lines = chain(head, lines)
    if is_json:
        yield from _parse_json(lines, name, columns, option, is_strict)
        return
    table = Table(lines, name, columns, option, is_prose=True, is_strict=is_strict)
    for number, source, target, is_malformed in table.pairs():
        yield PairRow(number, source.strip().replace("\n", " "), target.strip().replace("\n", " "), is_malformed)


def _is_csv(rows: list[str], separator: str) -> bool:
    for index, header in enumerate(rows[:3]):
        if named_columns(naive_split(header, separator)):
            below = QUOTED.sub("x", "\n".join(rows[index + 1 :])).split("\n")
            return 2 * [row.count(separator) for row in below].count(header.count(separator)) > len(below)
    return False


def _json_object(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _parse_json(
    lines: Iterator[str], name: str, columns: list[Any] | None, option: str | None, is_strict: bool
) -> Iterator[PairRow]:
    names = list(map(str, columns)) if columns else None
    has_pair, error = False, None
    held: list[PairRow] = []  # bad rows wait until a good one shows that the file has the fields
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = PairRow(number, *_json_pair(line, f"{name}, line {number}", names, option), False)
            has_pair = True
        except UserError as problem:
            row, error = PairRow(number, line.strip(), "", True), error or problem
            if is_strict or len(held) == LOOKAHEAD_LINES:
                raise error from None
        held.append(row)
        if has_pair:
            yield from held
            held.clear()
    if error and not has_pair:
        raise error


def _json_pair(line: str, place: str, names: list[str] | None, option: str | None) -> Pair:
    if (record := _json_object(line)) is None:
        raise UserError(f"{place} is not a JSON object; JSON Lines has one whole object a line")
    if isinstance(record.get("translation"), dict):  # as Hugging Face datasets export their pairs
        record = record["translation"]
    if not (indices := find_names(record, names)):
        hint = f"name source and target as {option}=[a,b]" if option else "name two of them source and target"
        raise UserError(f"{place} has the fields {list(record)}; {hint}")
    values = list(record.values())
    try:
        # Encoding rejects a lone surrogate, which JSON can hold.
        pair = ["" if values[index] is None else values[index].encode().decode() for index in indices]
    except (AttributeError, UnicodeError):
        raise UserError(f"{place}: source and target must be strings of valid text") from None
    source, target = (text.strip().replace("\r\n", " ").replace("\n", " ") for text in pair)
    return source, target
