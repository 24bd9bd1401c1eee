"""The keys that say whether a file of sentences is a table of pairs."""

import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from nmt.errors import UserError
from nmt.io.quoting import LOOKAHEAD

INPUT_FORMATS = ("auto", "text", "table")
COLUMNS_DOC = "A table's source and target, by name or counted from 1, as [en,de] or [2,1]."
_TABLE_NAME = re.compile(r"\.(tsv|csv|jsonl)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)


def holds_for_most(lines: Iterable[str], test: Callable[[str], object]) -> bool:
    """Of the lines that have text."""
    texts = list(filter(None, map(str.strip, lines)))
    return 2 * sum(bool(test(text)) for text in texts) > len(texts)


def has_tabs(lines: Iterable[str]) -> bool:
    return holds_for_most(lines, lambda text: "\t" in text)


def table_suffix(path: str) -> str | None:
    return match[1].lower() if (match := _TABLE_NAME.search(str(path))) else None


def is_named_table(path: str, lines: Iterable[str]) -> bool:
    """Whether the name is a table's, and the file is not just one column of TSV."""
    if (suffix := table_suffix(path)) != "tsv":
        return bool(suffix)
    rows = list(islice(filter(None, map(str.strip, lines)), LOOKAHEAD))
    return any("\t" in row for row in rows) or any(rows and all(mark in row for row in rows) for mark in ",;")


def are_two_columns(columns: list[Any]) -> bool:
    """Both by name, or both counted from 1."""
    are_names = all(isinstance(column, str) for column in columns)
    return len(columns) == 2 and (are_names or all(isinstance(column, int) and column > 0 for column in columns))


def asks_for_table(input_format: str, columns: list[Any] | None) -> bool:
    if columns is None:
        return input_format == "table"
    if input_format == "text":
        raise UserError("input_format=text has no columns; leave out one of the two keys")
    if not are_two_columns(columns):
        raise UserError("columns takes source and target, by name or counted from 1: [en,de] or [2,1]")
    return True
