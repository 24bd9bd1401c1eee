"""The TSV and CSV reader for corpora, references, glossaries and question files. docs/data.md gives its rules."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import Any

from nmt.errors import UserError
from nmt.log import log

Row = tuple[int, list[str]]  # the number of its first line, and its cells

LOOKAHEAD_LINES = 1000
QUOTED = re.compile(r'"(?:[^"]|"")*+"')
# A pair of quotes around both a tab and a line break is two stray quotes, in two rows.
_TSV_CELL = re.compile(r'("(?:[^"\t]|"")*+"|"(?:[^"\n]|"")*+")(?![^\t\n])|([^\t\n]+)')

_DEFAULT_NAMES = (("src", "tgt"), ("source", "target"))
_QUALIFIER = re.compile(r"([ _-]?(term|text|word|phrase|sentence)s?)?( \(.*\))?$")
_ROLES = dict.fromkeys(["source", "src", "term", "terms", "original"], "source")
_ROLES |= dict.fromkeys(["target", "tgt", "trg", "translation", "translations"], "target")
# Each entry lists the names of one language.
_LANGUAGES = """ar/arabic cs/czech da/danish de/german/deutsch el/greek en/english/englisch/anglais es/spanish/español
    fi/finnish fr/french/français he/hebrew hi/hindi hu/hungarian it/italian/italiano ja/japanese ko/korean nl/dutch
    pl/polish pt/portuguese ro/romanian ru/russian sv/swedish tr/turkish uk/ukrainian vi/vietnamese zh/chinese"""
_LANGUAGE_OF = {name: names for names in _LANGUAGES.split() for name in names.split("/")}
_LANGUAGE_CODE = re.compile(r"[a-z]{2}([-_]\w\w)?", re.IGNORECASE)
_CODES_THAT_ARE_WORDS = {"da", "el", "es", "he", "hi", "it", "ja"}

_MAX_HEADER_ROW = 10
_MIN_NOTE_ROWS = 10  # this many consecutive wide rows are an appended corpus with notes, not stray tabs
_MAX_ROW_LINES = 20  # in a dirty file, a longer row lies between two stray quotes
_NUMBER = r"[\W_]*\d[\W\d_]*[A-Z]{,4}"  # or a date, with its time zone
_NOT_TEXT = re.compile(rf"{_NUMBER}|(?=.*(\d|_|://|\w\w[./]\w\w))[!-~]+")  # or an id, a path or a URL
_LABEL = re.compile(r".{,39}[^.?!。？！]")


class Table:
    """Detects the separator, header and quoting from the first lines, and then streams the rows.

    `columns` are the source and target columns that the user set with `option`. A row has at least `width` cells.
    With `is_prose`, commas may be part of the text, so the file is CSV only if it has a header.
    Unless `is_strict`, a row with bad quotes or the wrong number of cells is no error, and `pairs` marks it.
    """

    def __init__(
        self,
        lines: Iterator[str],
        name: str,
        columns: Sequence[Any] | None = None,
        option: str | None = None,
        *,
        width: int = 2,
        is_prose: bool = False,
        is_strict: bool = True,
    ) -> None:
        self.name, self._columns, self._option, self._is_strict = name, columns, option, is_strict
        self._names = columns if columns and isinstance(columns[0], str) else None
        head = list(islice(lines, LOOKAHEAD_LINES))
        if "\r" in "".join(head).strip() and sum(map(bool, head)) == 1:
            raise UserError(f"{name} is a single line, because its rows end in CR alone; save it with LF or CRLF")
        if declared := head and re.fullmatch(r"sep=([,;\t|])", head[0], re.IGNORECASE):  # Excel's separator line
            head[0] = ""
        self.separator = declared[1] if declared else self._find_separator(head, width, is_prose)
        # With a larger width, the caller tells titles from rows.
        start, has_header = self._find_start(head, is_prose) if width == 2 else (0, False)
        if is_prose and not has_header:  # a title could be a sentence without a translation
            self.separator, start = declared[1] if declared else "\t", 0
        for index in range(start):
            if any(naive_split(head[index], self.separator)):
                log.warning(f"{name}, line {index + 1} is above the table, so it is skipped as a title.")
        self.header = next(_split_csv([head[start]], self.separator, name, start + 1))[1] if has_header else None
        below, number = chain(head[start + has_header :], lines), start + has_header + 1
        if self.separator == "\t" and not (has_header and head[start].count('"') > 3):
            rows = _split_tsv(below, name, number, is_strict)
        else:
            rows = _split_csv(below, self.separator, name, number, is_strict)
        self.sample = list(islice(rows, LOOKAHEAD_LINES))
        self.rows = chain(self.sample, rows)

    def _find_separator(self, head: list[str], width: int, is_prose: bool) -> str:
        """The header's separator, or else the one that most rows have outside quotes."""
        lines = list(filter(str.strip, head))
        for line in lines[:_MAX_HEADER_ROW]:
            for separator in "\t" if "\t" in line.strip() else ",;":
                if find_names(naive_split(line, separator), self._names):
                    return separator
        unquoted = QUOTED.sub("", "\n".join(lines)).split("\n")
        tabs, spaces = (sum(line.count(char) >= width - 1 for line in lines) for char in "\t ")
        semicolons, commas = (sum(line.count(char) >= width - 1 for line in unquoted) for char in ";,")
        if width > 2 and spaces >= 2 * max(tabs, semicolons, commas):
            return " "
        if 2 * tabs >= max(semicolons, commas):
            return "\t"
        if semicolons == commas and not is_prose:
            raise UserError(f"every row of {self.name} has both , and ; so either may separate cells; add a header row")
        return ";" if semicolons > commas else ","

    def _find_start(self, head: list[str], is_prose: bool) -> tuple[int, bool]:
        """Return the index of the table's first line, and whether that line is a header."""
        rows = [naive_split(line, self.separator) for line in head]
        non_empty = [index for index, cells in enumerate(rows) if any(cells)][: _MAX_HEADER_ROW + 1]
        # A line with an open quote is the start of a longer row.
        full = [index for index in non_empty if sum(map(bool, rows[index])) > 1 or head[index].count('"') % 2]
        for index in full:
            if find_names(rows[index], self._names):
                return index, True
        for position, index in enumerate(full if not self._names else ()):
            if not named_columns(_blank_code_columns(rows[index], [rows[below] for below in full[position + 1 :]])):
                continue
            # Language names are ordinary words too, so below a data row they are data.
            above = [row for row in full[:position] if not next(filter(None, rows[row]), "").endswith(":")]
            if not above or (is_prose and self.separator != "\t"):
                return index, True
            ambiguity = f"{self.name}, line {index + 1} looks like a header, but line {above[0] + 1} like a row"
            if not any(rows[index - 1]):
                raise UserError(f"{ambiguity}; remove the title, or else the blank line")
            log.warning(f"{ambiguity}, so both are read as rows.")
            break
        return (full[0] if full else 0), False

    def pairs(self) -> Iterator[tuple[int, str, str, bool]]:
        """Yield each row's line number, source and target, and whether it is malformed, as by a stray tab.

        Unless `is_strict`, the target of a malformed row is all that follows its first cell.
        """
        if not self.sample:
            return
        shapes = Counter((len(cells), _filled_width(cells)) for _, cells in self.sample)
        max_cells, filled = min(shapes, key=lambda shape: (shape[1] < 2, -shapes[shape], shape))  # of a typical row
        source, target = self._pick_columns(filled)
        header, is_csv, last = self.header, self.separator != "\t", max(source, target)
        # If hardly any row has the columns, the file is not the table that it was taken for.
        is_strict = self._is_strict or 4 * sum(len(cells) > last for _, cells in self.sample) < len(self.sample)
        wider = [count for count, with_text in shapes.elements() if count > max_cells and with_text > filled]
        if header and (is_csv or len(header) > max_cells):
            max_cells = filled = len(header)
        elif is_csv:  # only a header distinguishes a column of notes from an unquoted comma
            max_cells = filled = max(min(shapes)[0], 2)
        elif len(wider) > max(len(self.sample) // 10, 2) or 2 * len(wider) >= len(self.sample):
            self._warn_about_notes(f"{len(wider)} of the first {len(self.sample)} rows", max_cells)
            max_cells = max(wider)

        def width_if_wide(row: Row) -> int:
            return len(row[1]) if len(row[1]) > max_cells and _filled_width(row[1]) > max(filled, last + 1) else 0

        for width, run in groupby(self.rows, width_if_wide):
            ahead = list(islice(run, _MIN_NOTE_ROWS if width else 0))
            if width and is_csv and is_strict:
                raise UserError(
                    f"{self.name}, line {ahead[0][0]} has {width} column(s), and "
                    f"{'its header' if header else 'another row'} {max_cells}; "
                    f"put a text that holds {self.separator!r} in quotes, or name a column of notes in a header"
                )
            if len(ahead) == _MIN_NOTE_ROWS and not is_csv and (is_strict or self._columns):
                self._warn_about_notes(f"From line {ahead[0][0]} on, rows", max_cells)
                max_cells = width
            for number, cells in chain(ahead, run):
                if not is_strict and (len(cells) <= last or width > max_cells):
                    yield number, cells[0], self.separator.join(cells[1:]), True
                elif len(cells) <= last:
                    raise UserError(self._too_few_cells(number, cells, last + 1))
                elif cells != header:  # the header repeats in concatenated files
                    yield number, cells[source], cells[target], width > max_cells

    def _warn_about_notes(self, rows: str, max_cells: int) -> None:
        log.warning(
            f"{rows} of {self.name} have over {max_cells} columns. "
            "The extra ones are ignored as notes; if they come from tabs in the text, remove those."
        )

    def _pick_columns(self, width: int) -> tuple[int, int]:
        name, header, columns, (number, first) = self.name, self.header, self._columns, self.sample[0]
        hint = "name two columns source and target in a header row"
        hint += f", or pick them, as in {self._option}=[2,3]" if self._option else ""
        if columns and not self._names:
            if header and self.separator != "\t" and len(header) < max(columns):
                raise UserError(f"{name} has {len(header)} columns, so the columns {columns} cannot be picked")
            return columns[0] - 1, columns[1] - 1
        if header:
            if len(picked := find_names(header, columns) or named_columns(header)) != 2:
                problem = f"names {len(picked)} languages" if picked else "has stray quotes"
                raise UserError(f"the header of {name} {problem}; {hint}")
            if not find_names(header, columns):
                log.info(f"{name} translates its column {header[picked[0]].strip()} into {header[picked[1]].strip()}.")
        elif columns:
            raise UserError(f"{name}, line {number} does not name the columns {columns}; fix {self._option}")
        else:
            first_filled = next(index for index in range(len(first)) if self._column(index))
            picked = [first_filled, first_filled + 1]
            named = _find_headings(_blank_code_columns(first, [row[1] for row in self.sample[1:9]]))
            if width > first_filled + 2 and any(len(first[index].strip()) > 2 for index in named.values()):
                raise UserError(f"{name}, line {number} may be a header, but not a clear one; {hint}")
        labels = [] if columns else [index for index in picked if self._is_label_column(index, width)]
        if len(labels) > bool(header):  # columns named source and target may hold language codes
            raise UserError(f"column {labels[0] + 1} of {name} holds only labels; {hint}")
        for index in picked if width > len(header or ()) else ():  # R's header leaves out its row numbers
            if _are_ids(self._column(index)):
                if width > max(picked) + 1:
                    raise UserError(f"column {index + 1} of {name} holds only numbers or ids; {hint}")
                log.warning(f"Column {index + 1} of {name} holds only numbers or ids, and is read as text.")
        return picked[0], picked[1]

    def _is_label_column(self, index: int, width: int) -> bool:
        """Whether the column has a few short, repeated values, while two others have varied text."""
        labels = set(self._column(index))
        if not 0 < len(labels) <= max(len(self.sample) // 8, 3) or not all(map(_LABEL.fullmatch, labels)):
            return False
        columns = map(self._column, range(width))
        return sum(len(set(column)) >= 3 * len(labels) and not _are_ids(column) for column in columns) > 1

    def _column(self, index: int) -> list[str]:
        return [cells[index].strip() for _, cells in self.sample if index < len(cells) and cells[index].strip()]

    def _too_few_cells(self, number: int, cells: list[str], needed: int) -> str:
        line, is_tsv = self.separator.join(cells), self.separator == "\t"
        hint = f"separate source and target by {'a tab' if is_tsv else repr(self.separator)}"
        if is_tsv and len(cells) == 1:
            hint += ", or if the file is CSV, make its first line the header src,tgt"
            hint += f", or name its own in {self._option}" if self._option else ""
        return f"{self.name}, line {number} has {len(cells)} column(s) but needs {needed}: {line[:40]!r}; {hint}"


def naive_split(line: str, separator: str) -> list[str]:
    """Split without parsing quotes, which is enough to recognize a title or a header."""
    return [cell.strip().strip('"') or cell.strip().replace('""', "") for cell in line.split(separator)]


def find_names(cells: Iterable[str], names: Sequence[str] | None) -> list[int] | None:
    """The indices of the cells called `names`, or by default src and tgt, or source and target."""
    folded = [cell.strip().casefold() for cell in cells]
    for pair in [[name.casefold() for name in names]] if names else _DEFAULT_NAMES:
        if all(name in folded for name in pair):
            return [folded.index(name) for name in pair]
    return None


def named_columns(cells: Sequence[str]) -> list[int]:
    """The source and target columns, or else those of two or more languages. Empty if the row is not a header."""
    columns = _find_headings(cells)
    if "source" in columns and "target" in columns:
        return [columns["source"], columns["target"]]
    languages = [column for heading, column in columns.items() if heading not in ("source", "target")]
    names = [cells[column].strip() for column in languages]
    are_words = all(name.lower() in _CODES_THAT_ARE_WORDS and not name.isupper() for name in names)
    return languages if len(languages) > 1 and not (are_words and cells[0].strip() == names[0]) else []


def _filled_width(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _are_ids(column: list[str]) -> bool:
    cells = column[1:] or column  # the first may be a heading
    return 2 * sum(bool(_NOT_TEXT.fullmatch(cell[:200])) for cell in cells) > len(cells)


def _find_headings(cells: Sequence[str]) -> dict[str, int]:
    """Map each role (source, target) and language that the cells name to its first column."""
    columns: dict[str, int] = {}
    for column, cell in enumerate(cells):
        if len(text := cell.strip().casefold()) < 100:
            stem = _QUALIFIER.sub("", text, count=1) or text
            if heading := _ROLES.get(stem) or _LANGUAGE_OF.get(re.sub(r"[-_]\w\w$", "", stem)):
                columns.setdefault(heading, column)
    return columns


def _blank_code_columns(cells: list[str], below: Sequence[list[str]]) -> list[str]:
    """Blank the cells of columns that have a language code in every row, as those are not headings."""
    if len(cells) < 3 or not below:
        return cells
    columns = (["".join(row[index : index + 1]).strip() for row in below] for index in range(len(cells)))
    are_codes = (all(_LANGUAGE_CODE.fullmatch(cell) or _find_headings([cell]) for cell in column) for column in columns)
    return ["" if is_code else cell for cell, is_code in zip(cells, are_codes, strict=True)]


def _split_csv(lines: Iterable[str], separator: str, name: str, start: int, is_strict: bool = True) -> Iterator[Row]:
    """Yield the non-blank rows. `start` is the number of the first line.

    Unless `is_strict`, a line with bad quotes is a row of one cell, and the lines that it swallowed are read again.
    """
    source, number = iter(lines), start
    taken: list[str] = []  # the lines of the current row
    again: deque[str] = deque()

    def terminated() -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line + "\n"

    while True:
        try:
            for cells in csv.reader(terminated(), delimiter=separator, skipinitialspace=True, strict=True):
                if not is_strict and len(taken) > _MAX_ROW_LINES:
                    raise csv.Error
                if any(map(str.strip, cells)):
                    yield number, cells
                number += len(taken)  # errors cite the first line of a row, where an unclosed quote starts
                taken.clear()
            return
        except csv.Error as error:
            if is_strict:
                raise UserError(
                    f"{name}, line {number} has a cell whose quotes do not enclose it ({error}); "
                    'write "a" b as """a"" b"'
                ) from None
        yield number, taken[:1]
        number += 1
        again.extendleft(reversed(taken[1:]))
        taken.clear()


def _split_tsv(lines: Iterator[str], name: str, start: int, is_strict: bool) -> Iterator[Row]:
    """TSV is quoted only if a spreadsheet wrote it. That makes no difference until the first quote, so decide there."""
    had_comma = False
    for number, line in enumerate(lines, start):
        if '"' in line:
            ahead = [line, *islice(lines, LOOKAHEAD_LINES)]
            if has_quoting(ahead, is_file_start=number == start, had_comma=had_comma):
                log.info(f"{name} is quoted as spreadsheets do it, so the quotes around its cells are removed.")
                yield from _split_csv(chain(ahead, lines), "\t", name, number, is_strict)
            else:
                yield from _split_at_tabs(chain(ahead, lines), name, number)
        elif line.strip():
            had_comma = had_comma or "," in line
            yield number, line.split("\t")


def _split_at_tabs(lines: Iterator[str], name: str, start: int) -> Iterator[Row]:
    has_warned = False
    for number, line in enumerate(lines, start):
        cells = line.split("\t")
        if '""' in line and not has_warned and any(QUOTED.fullmatch(cell) and cell.count('""') > 1 for cell in cells):
            has_warned = True
            log.warning(f"{name}, line {number} is quoted as spreadsheets do it, but other rows are not; quotes stay.")
        if line.strip():
            yield number, cells


def has_quoting(lines: list[str], is_file_start: bool, had_comma: bool) -> bool:
    """A spreadsheet quotes either all text cells or those that need it. Plain text has quotes in other places."""
    cells = _TSV_CELL.findall("\n".join(lines))
    quoted, bare = [cell[1:-1] for cell, _ in cells if cell], [cell for _, cell in cells if cell]
    if is_file_start and len(quoted) > 3 and not any(map(str.isalpha, "".join(bare))):
        return True
    needs_quotes = '"'
    if len({line.count("\t") for line in lines if line.strip()}) > 1:
        needs_quotes += "\t\n"
    if sum("," in cell for cell in quoted) > 2 and not (had_comma or any("," in cell for cell in bare)):
        needs_quotes += ","  # as Excel does
    needed = sum(any(char in cell for char in needs_quotes) for cell in quoted)
    return needed > len(quoted) - needed + sum('"' in cell for cell in bare)
