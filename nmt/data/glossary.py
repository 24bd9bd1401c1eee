"""A glossary's entries, from a TSV or CSV file or from a mapping."""

import csv
import re
import unicodedata
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from nmt.data.lines import display_name, read_lines
from nmt.errors import UserError
from nmt.log import log

_LONGEST_TERM = 200  # characters
_MOST_LINES, _MOST_ROWS_ABOVE_A_HEADER = 1_000_000, 10
_COMMENT = "# "
_NAME_THEM = "name two columns source and target in a header row"
_ROLES = {
    "source": re.compile(r"(source|src)([ _-]?(term|text|word|phrase)s?)?( \(.*\))?|terms?|original"),
    "target": re.compile(r"(target|tgt|trg)([ _-]?(term|text|word|phrase)s?)?( \(.*\))?|translations?"),
}
# Each word is the names of one language.
_LANGUAGES = """ar/arabic cs/czech da/danish de/german/deutsch el/greek en/english/englisch/anglais es/spanish/español
    fi/finnish fr/french/français he/hebrew hi/hindi hu/hungarian it/italian/italiano ja/japanese ko/korean nl/dutch
    pl/polish pt/portuguese ro/romanian ru/russian sv/swedish tr/turkish uk/ukrainian vi/vietnamese zh/chinese"""
_LANGUAGE_OF = {name: names for names in _LANGUAGES.split() for name in names.split("/")}
_AFTER_A_LANGUAGE = re.compile(r"[-_]\w\w$| \(.*\)$| (term|text|word|phrase)s?$")

_Columns = tuple[int, int]  # the source's and the target's


class Entry(NamedTuple):
    source: str
    target: str
    place: str  # for messages


class _Row(NamedTuple):
    number: int
    cells: list[str]

    @property
    def filled(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell]


def tidy(text: str) -> str:
    """With single spaces and composed accents."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def entries_of(terms: Mapping[str, str]) -> list[Entry]:
    if strange := [pair for pair in terms.items() if not all(isinstance(term, str) for term in pair)]:
        raise UserError(f"a glossary maps text to text, not {strange[0][0]!r} to {strange[0][1]!r}")
    return [_entry(tidy(source), tidy(target), f"the glossary, at {source[:40]!r}") for source, target in terms.items()]


def read_glossary(path: str) -> list[Entry]:
    """Always UTF-8: a spreadsheet's encoding is seldom the input's."""
    name, lines = display_name(path), list(islice(read_lines(path, has_encoding_key=False), _MOST_LINES + 1))
    if len(lines) > _MOST_LINES:
        raise UserError(f"{name} has over {_MOST_LINES:,} lines, which is too many for a glossary")
    rows, (source, target) = _find_table(_read_rows(lines, name), name)
    padded = ((row.number, row.cells + [""] * (1 + max(source, target))) for row in rows)
    return [_entry(cells[source], cells[target], f"{name}, line {number}") for number, cells in padded]


def _entry(source: str, target: str, place: str) -> Entry:
    if not (source and target):
        raise UserError(f"{place} has no {'target' if source else 'source'} term; add it, or take the entry out")
    if max(len(source), len(target)) > _LONGEST_TERM:
        raise UserError(f"{place} has a term of over {_LONGEST_TERM} characters; shorten it, or close its quotes")
    if odd := [one for one in source + target if unicodedata.category(one) in ("Cc", "Cs")]:
        raise UserError(f"{place} holds the character {odd[0]!r}; take it out, or save the file as UTF-8")
    return Entry(source, target, place)


def _read_rows(lines: list[str], name: str) -> list[_Row]:
    """The rows with text, split as a spreadsheet would."""
    if any("\r" in line.strip() for line in lines):
        raise UserError(f"{name} ends its lines with CR alone; save it with LF or CRLF")
    if lines and (stated := re.fullmatch(r"sep=([,;\t|])", lines[0], re.IGNORECASE)):  # Excel's way to name it
        return _split(["", *lines[1:]], stated[1], name)
    tabs, semicolons, commas = (_rows_with(lines, separator) for separator in "\t;,")
    if tabs and tabs >= max(semicolons, commas):
        return _split(lines, "\t", name)
    if semicolons == commas > 0:
        raise UserError(f"every row of {name} has both , and ; so either may separate the terms; add a header row")
    return _split(lines, ";" if semicolons > commas else ",", name)


def _rows_with(lines: list[str], separator: str) -> int:
    """How many have it outside quotes."""
    return sum(separator in re.sub(r'"[^"]*"', "", line) for line in lines if not line.startswith(_COMMENT))


def _split(lines: list[str], separator: str, name: str) -> list[_Row]:
    ended = (line.rstrip(" ") + "\n" for line in lines)
    reader, rows, number = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True), [], 1
    try:
        for cells in reader:
            rows.append(_Row(number, [tidy(cell) for cell in cells]))
            number = reader.line_num + 1
    except csv.Error:
        raise UserError(
            f'{name}, line {number} has a cell whose quotes do not enclose it; write "a" b as """a"" b"'
        ) from None
    return [row for row in rows if row.filled and not row.cells[0].startswith(_COMMENT)]


def _find_table(rows: list[_Row], name: str) -> tuple[list[_Row], _Columns]:
    """The rows of terms, and where the terms stand in them."""
    first = next((index for index, row in enumerate(rows) if len(row.filled) > 1), None)
    if first is None:
        raise UserError(f"{name} has no row of two terms; separate source and target by a tab, a comma or a semicolon")
    places = range(first, min(first + _MOST_ROWS_ABOVE_A_HEADER, len(rows)))
    headers = ((index, _header_columns(rows, index, index == first, name)) for index in places)
    start, columns = next((header for header in headers if header[1]), (first, None))
    for title in rows[:start]:
        log.warning(f"{name}, line {title.number} stands above the table, and is taken for a title.")
    if not columns:
        return rows[start:], _unnamed_columns(rows[start:], name)
    if start + 1 == len(rows):
        raise UserError(f"{name} has a header and no terms")
    return rows[start + 1 :], columns


def _headings(rows: list[_Row], index: int) -> dict[int, str]:
    """What the row's cells name, by column: a role or a language. One that the next row repeats is no heading."""
    below, found = dict(enumerate(rows[index + 1].cells)) if index + 1 < len(rows) else {}, {}
    for column, cell in enumerate(rows[index].cells):
        role = next((role for role, names in _ROLES.items() if names.fullmatch(cell.casefold())), None)
        heading = role or _LANGUAGE_OF.get(_AFTER_A_LANGUAGE.sub("", cell.casefold()))
        if heading and cell != below.get(column):
            found[column] = heading
    return found


def _header_columns(rows: list[_Row], index: int, is_first: bool, name: str) -> _Columns | None:
    """If the row names both roles, or two languages. Codes such as it and es are words too, so they must come first."""
    row, headings = rows[index], _headings(rows, index)
    sources, targets = ([column for column, heading in headings.items() if heading == role] for role in _ROLES)
    if sources and targets:
        return sources[0], targets[0]
    languages: dict[str, int] = {}
    for column, heading in headings.items():
        if heading not in _ROLES and (is_first or len(row.cells[column]) > 2):
            languages.setdefault(heading, column)
    if len(languages) > 2:
        raise UserError(f"{name}, line {row.number} names {len(languages)} languages; rename two to source and target")
    if len(languages) < 2:
        return None
    source, target = languages.values()
    log.info(f"{name} translates its column {row.cells[source]} into {row.cells[target]}.")
    return source, target


def _unnamed_columns(rows: list[_Row], name: str) -> _Columns:
    """The first two, unless a wider table gives cause for doubt."""
    margin = min(row.filled[0] for row in rows)  # a table need not start in the first column
    if len(rows[0].filled) > 2:
        if _headings(rows, 0):
            raise UserError(f"{name}, line {rows[0].number} may be a header, but not a clear one; {_NAME_THEM}")
        if all(row.cells[row.filled[0]].rstrip(".").isdecimal() for row in rows[1:] or rows):
            raise UserError(f"the first column of {name} holds only numbers; {_NAME_THEM}")
    return margin, margin + 1
