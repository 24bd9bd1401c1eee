"""Reading source factors. Each factor has a line of labels for each source, with a label for each word."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, TypeVar

from nmt.errors import UserError
from nmt.io.lines import display_name, read_lines, trim_line

Entry = TypeVar("Entry")
Factor = tuple[str, Iterable[Any]]  # its name in messages, and its lines


def read_factors(paths: Sequence[str], encoding: str) -> list[Factor]:
    return [(display_name(path), read_lines(path, encoding)) for path in paths]


def listed_factors(factors: Any, name: str) -> list[Factor]:
    """A Python caller's factors: a list of lines for each, or the lines of the only one."""
    if factors is None:
        return []
    if not _is_list(factors):
        raise UserError(f"{name} takes a list with the lines of each factor, such as [['DET NOUN', 'VERB']]")
    factors = list(factors)
    if all(map(_is_list, factors)):
        return [(f"{name}[{index}]", lines) for index, lines in enumerate(factors)]
    return [(name, factors)]


def zip_factors(
    entries: Iterable[Entry], source_of: Callable[[Entry], str], factors: Sequence[Factor], skips_blank: bool = False
) -> Iterator[tuple[Entry, tuple[str, ...]]]:
    """Yield each entry with a line of each factor, whose labels are separated by single spaces.

    A table's reader drops blank rows. For its entries, `skips_blank` leaves blank lines out of the alignment.
    """
    readers = [(name, _split_lines(lines, name, skips_blank)) for name, lines in factors]
    for entry in entries:
        source = source_of(entry)
        if skips_blank and not source.strip():
            yield entry, ("",) * len(readers)
        else:
            yield entry, tuple(_next_labels(lines, name, source) for name, lines in readers)
    for name, lines in readers:
        if number := next((number for number, labels in lines if labels), None):
            raise UserError(f"{name}, line {number} has labels, but the source has ended; give a line for each source")


def append_factors(
    rows: Iterable[tuple[Any, ...]], factors: Sequence[Factor], skips_blank: bool = False
) -> Iterable[tuple[Any, ...]]:
    """Put a line of each factor at the end of each row, which starts with its source."""
    return (row + labels for row, labels in zip_factors(rows, itemgetter(0), factors, skips_blank)) if factors else rows


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | dict | set)


def _split_lines(lines: Iterable[Any], name: str, skips_blank: bool) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise UserError(f"{name}, line {number} is {type(line).__name__}; give its labels as one string")
        if number == 1 and "\r" in line.strip():
            raise UserError(f"{name} is a single line, because its rows end in CR alone; save it with LF or CRLF")
        if (labels := trim_line(line).split()) or not skips_blank:
            yield number, labels


def _next_labels(lines: Iterator[tuple[int, list[str]]], name: str, source: str) -> str:
    (number, labels), words = next(lines, (None, [])), len(source.split())
    if len(labels) == words:
        return " ".join(labels)
    if number is None:
        raise UserError(f"{name} ends before the source {source[:60]!r}; give a line for each source")
    raise UserError(
        f"{name}, line {number} has {len(labels)} label(s) for the {words} word(s) of {source[:60]!r}; give one for "
        "each word, where any whitespace separates words, even a no-break space"
    )
