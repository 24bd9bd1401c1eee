"""The one reader of tables: corpora, references, glossaries and question files. docs/data.md states its rules."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import Any

from nmt.errors import UserError
from nmt.log import log

Row = tuple[int, list[str]]  # the number of its first line, and its cells

LOOKAHEAD_LINES = 1000  # lines
QUOTED = re.compile(r'"(?:[^"]|"")*+"')
# A pair of quotes around both a tab and a line break is two stray quotes, in two rows.
_TSV_CELL = re.compile(r'("(?:[^"\t]|"")*+"|"(?:[^"\n]|"")*+")(?![^\t\n])|([^\t\n]+)')

_USUAL = (("src", "tgt"), ("source", "target"))
_QUALIFIER = re.compile(r"([ _-]?(term|text|word|phrase|sentence)s?)?( \(.*\))?$")
_ROLES = dict.fromkeys(["source", "src", "term", "terms", "original"], "source")
_ROLES |= dict.fromkeys(["target", "tgt", "trg", "translation", "translations"], "target")
# Each word is the names of one language.
_LANGUAGES = """ar/arabic cs/czech da/danish de/german/deutsch el/greek en/english/englisch/anglais es/spanish/español
    fi/finnish fr/french/français he/hebrew hi/hindi hu/hungarian it/italian/italiano ja/japanese ko/korean nl/dutch
    pl/polish pt/portuguese ro/romanian ru/russian sv/swedish tr/turkish uk/ukrainian vi/vietnamese zh/chinese"""
_LANGUAGE_OF = {name: names for names in _LANGUAGES.split() for name in names.split("/")}
_CODE = re.compile(r"[a-z]{2}([-_]\w\w)?", re.IGNORECASE)
_CODES_THAT_ARE_WORDS = {"da", "el", "es", "he", "hi", "it", "ja"}

_HEADER_WITHIN = 10  # rows
_RUN_OF_NOTES = 10  # rows: stray tabs do not come in runs, but a corpus that was appended to another does
_NUMBER = r"[\W_]*\d[\W\d_]*[A-Z]{,4}"  # or a date, with its time zone
_NOT_TEXT = re.compile(rf"{_NUMBER}|(?=.*(\d|_|://|\w\w[./]\w\w))[!-~]+")  # or an id, a key or an address
_LABEL = re.compile(r".{,39}[^.?!。？！]")


class Table:
    """Settles its layout from the first lines, and then streams.

    `columns` are the source's and the target's as the user gave them, by the option `key`. A row has at least `width`
    cells. Prose has commas of its own, so only a header makes it CSV.
    """

    def __init__(
        self,
        lines: Iterator[str],
        name: str,
        columns: Sequence[Any] | None = None,
        key: str | None = None,
        *,
        width: int = 2,
        is_prose: bool = False,
    ) -> None:
        self.name, self._columns, self._key = name, columns, key
        self._names = columns if columns and isinstance(columns[0], str) else None
        opening = list(islice(lines, LOOKAHEAD_LINES))
        if "\r" in "".join(opening).strip() and sum(map(bool, opening)) == 1:
            raise UserError(f"{name} is a single line, because its rows end in CR alone; save it with LF or CRLF")
        if stated := opening and re.fullmatch(r"sep=([,;\t|])", opening[0], re.IGNORECASE):  # Excel's way to name it
            opening[0] = ""
        self.separator = stated[1] if stated else self._find_separator(opening, width, is_prose)
        # Only the reader of a wider row knows it from a title.
        start, has_header = self._find_start(opening, is_prose) if width == 2 else (0, False)
        if is_prose and not has_header:  # then nothing tells a title from a sentence that lacks its translation
            self.separator, start = stated[1] if stated else "\t", 0
        for index in range(start):
            if any(rough_cells(opening[index], self.separator)):
                log.warning(f"{name}, line {index + 1} stands above the table, and is taken for a title.")
        self.header = next(split_csv([opening[start]], self.separator, name, start + 1))[1] if has_header else None
        below, number = chain(opening[start + has_header :], lines), start + has_header + 1
        if self.separator == "\t" and not (has_header and opening[start].count('"') > 3):
            rows = split_tsv(below, name, number)
        else:
            rows = split_csv(below, self.separator, name, number)
        self.sample = list(islice(rows, LOOKAHEAD_LINES))
        self.rows = chain(self.sample, rows)

    def _find_separator(self, opening: list[str], width: int, is_prose: bool) -> str:
        """That of the header, or else the one that most rows have outside quotes."""
        lines = list(filter(str.strip, opening))
        for line in lines[:_HEADER_WITHIN]:
            for separator in "\t" if "\t" in line.strip() else ",;":
                if find_names(rough_cells(line, separator), self._names):
                    return separator
        unquoted = QUOTED.sub("", "\n".join(lines)).split("\n")
        tabs, spaces = (sum(line.count(mark) >= width - 1 for line in lines) for mark in "\t ")
        semicolons, commas = (sum(line.count(mark) >= width - 1 for line in unquoted) for mark in ";,")
        if width > 2 and spaces >= 2 * max(tabs, semicolons, commas):
            return " "
        if 2 * tabs >= max(semicolons, commas):
            return "\t"
        if semicolons == commas and not is_prose:
            raise UserError(f"every row of {self.name} has both , and ; so either may separate cells; add a header row")
        return ";" if semicolons > commas else ","

    def _find_start(self, opening: list[str], is_prose: bool) -> tuple[int, bool]:
        """The index of the table's first line, and whether that is a header."""
        rows = [rough_cells(line, self.separator) for line in opening]
        texts = [index for index, cells in enumerate(rows) if any(cells)][: _HEADER_WITHIN + 1]
        # A line with an open quote is the start of a longer row.
        full = [index for index in texts if sum(map(bool, rows[index])) > 1 or opening[index].count('"') % 2]
        for index in full:
            if find_names(rows[index], self._names):
                return index, True
        for place, index in enumerate(full if not self._names else ()):
            if not named_columns(without_codes(rows[index], [rows[below] for below in full[place + 1 :]])):
                continue
            # These names are also words, so below a row of text they are text.
            above = [row for row in full[:place] if not next(filter(None, rows[row]), "").endswith(":")]
            if not above or (is_prose and self.separator != "\t"):
                return index, True
            doubt = f"{self.name}, line {index + 1} looks like a header, but line {above[0] + 1} like a row"
            if not any(rows[index - 1]):
                raise UserError(f"{doubt}; take out what is a title, or else the blank line")
            log.warning(f"{doubt}, so both are read as rows.")
            break
        return (full[0] if full else 0), False

    def pairs(self) -> Iterator[tuple[int, str, str, bool]]:
        """Each row's line number, source and target, and whether a stray tab may have cut them."""
        if not self.sample:
            return
        shapes = Counter((len(cells), _filled_width(cells)) for _, cells in self.sample)
        most, filled = min(shapes, key=lambda shape: (shape[1] < 2, -shapes[shape], shape))  # those of a usual row
        source, target = self._pick_columns(filled)
        header, is_csv, last = self.header, self.separator != "\t", max(source, target)
        wider = [count for count, with_text in shapes.elements() if count > most and with_text > filled]
        if header and (is_csv or len(header) > most):
            most = filled = len(header)
        elif is_csv:  # only a header can tell a column of notes from a comma that lacks its quotes
            most = filled = max(min(shapes)[0], 2)
        elif len(wider) > max(len(self.sample) // 10, 2) or 2 * len(wider) >= len(self.sample):
            self._warn_of_notes(f"{len(wider)} of the first {len(self.sample)} rows", most)
            most = max(wider)

        def width_if_wide(row: Row) -> int:
            return len(row[1]) if len(row[1]) > most and _filled_width(row[1]) > max(filled, last + 1) else 0

        for width, run in groupby(self.rows, width_if_wide):
            ahead = list(islice(run, _RUN_OF_NOTES if width else 0))
            if width and is_csv:
                raise UserError(
                    f"{self.name}, line {ahead[0][0]} has {width} column(s), and "
                    f"{'its header' if header else 'another row'} {most}; "
                    f"put a text that holds {self.separator!r} in quotes, or name a column of notes in a header"
                )
            if len(ahead) == _RUN_OF_NOTES:
                self._warn_of_notes(f"From line {ahead[0][0]} on, rows", most)
                most = width
            for number, cells in chain(ahead, run):
                if len(cells) <= last:
                    raise UserError(self._too_few_cells(number, cells, last + 1))
                if cells != header:  # which comes again where files were concatenated
                    yield number, cells[source], cells[target], width > most

    def _warn_of_notes(self, rows: str, most: int) -> None:
        log.warning(
            f"{rows} of {self.name} have over {most} columns. "
            "The further ones are taken for notes; if they come from tabs in the text, take those out."
        )

    def _pick_columns(self, width: int) -> tuple[int, int]:
        name, header, columns, (number, first) = self.name, self.header, self._columns, self.sample[0]
        cure = "name two columns source and target in a header row"
        cure += f", or pick them, as in {self._key}=[2,3]" if self._key else ""
        if columns and not self._names:
            if header and self.separator != "\t" and len(header) < max(columns):
                raise UserError(f"{name} has {len(header)} columns, so the columns {columns} cannot be picked")
            return columns[0] - 1, columns[1] - 1
        if header:
            if len(picked := find_names(header, columns) or named_columns(header)) != 2:
                fault = f"names {len(picked)} languages" if picked else "has stray quotes"
                raise UserError(f"the header of {name} {fault}; {cure}")
            if not find_names(header, columns):
                log.info(f"{name} translates its column {header[picked[0]].strip()} into {header[picked[1]].strip()}.")
        elif columns:
            raise UserError(f"{name}, line {number} does not name the columns {columns}; mend {self._key}")
        else:
            margin = next(index for index in range(len(first)) if self._column(index))
            picked, named = [margin, margin + 1], headings(without_codes(first, [row[1] for row in self.sample[1:9]]))
            if width > margin + 2 and any(len(first[index].strip()) > 2 for index in named.values()):
                raise UserError(f"{name}, line {number} may be a header, but not a clear one; {cure}")
        labels = [] if columns else [index for index in picked if self._holds_labels(index, width)]
        if len(labels) > bool(header):  # a header's source and target may be the languages of each row
            raise UserError(f"column {labels[0] + 1} of {name} holds only labels; {cure}")
        for index in picked if width > len(header or ()) else ():  # R's header leaves out its row numbers
            if _are_ids(self._column(index)):
                if width > max(picked) + 1:
                    raise UserError(f"column {index + 1} of {name} holds only numbers or ids; {cure}")
                log.warning(f"Column {index + 1} of {name} holds only numbers or ids, and is read as text.")
        return picked[0], picked[1]

    def _holds_labels(self, index: int, width: int) -> bool:
        """A few short texts that repeat, beside two columns of text that varies."""
        labels = set(self._column(index))
        if not 0 < len(labels) <= max(len(self.sample) // 8, 3) or not all(map(_LABEL.fullmatch, labels)):
            return False
        columns = map(self._column, range(width))
        return sum(len(set(column)) >= 3 * len(labels) and not _are_ids(column) for column in columns) > 1

    def _column(self, index: int) -> list[str]:
        return [cells[index].strip() for _, cells in self.sample if index < len(cells) and cells[index].strip()]

    def _too_few_cells(self, number: int, cells: list[str], needed: int) -> str:
        line, is_tsv = self.separator.join(cells), self.separator == "\t"
        cure = f"separate source and target by {'a tab' if is_tsv else repr(self.separator)}"
        if is_tsv and len(cells) == 1:
            cure += ", or if the file is CSV, make its first line the header src,tgt"
            cure += f", or name its own in {self._key}" if self._key else ""
        return f"{self.name}, line {number} has {len(cells)} column(s) but needs {needed}: {line[:40]!r}; {cure}"


def rough_cells(line: str, separator: str) -> list[str]:
    """Without regard to quoting, which is enough to tell a title or a header."""
    return [cell.strip().strip('"') or cell.strip().replace('""', "") for cell in line.split(separator)]


def _filled_width(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _are_ids(column: list[str]) -> bool:
    cells = column[1:] or column  # the first may be a heading
    return 2 * sum(bool(_NOT_TEXT.fullmatch(cell[:200])) for cell in cells) > len(cells)


def find_names(cells: Iterable[str], names: Sequence[str] | None) -> list[int] | None:
    """Where `names`, or else the usual ones, stand."""
    folded = [cell.strip().casefold() for cell in cells]
    for pair in [[name.casefold() for name in names]] if names else _USUAL:
        if all(name in folded for name in pair):
            return [folded.index(name) for name in pair]
    return None


def headings(cells: Sequence[str]) -> dict[str, int]:
    """Each role and each language that the cells name, with the first column that does."""
    found: dict[str, int] = {}
    for column, cell in enumerate(cells):
        if len(text := cell.strip().casefold()) < 100:
            stem = _QUALIFIER.sub("", text, count=1) or text
            if heading := _ROLES.get(stem) or _LANGUAGE_OF.get(re.sub(r"[-_]\w\w$", "", stem)):
                found.setdefault(heading, column)
    return found


def named_columns(cells: Sequence[str]) -> list[int]:
    """Those of source and target, or else those of two or more languages. Empty if the cells are no header."""
    found = headings(cells)
    if "source" in found and "target" in found:
        return [found["source"], found["target"]]
    languages = [column for heading, column in found.items() if heading not in ("source", "target")]
    names = [cells[column].strip() for column in languages]
    are_words = all(name.lower() in _CODES_THAT_ARE_WORDS and not name.isupper() for name in names)
    return languages if len(languages) > 1 and not (are_words and cells[0].strip() == names[0]) else []


def without_codes(cells: list[str], below: Sequence[list[str]]) -> list[str]:
    """A wide table may give its languages in every row, and then those of the first row are no headings."""
    if len(cells) < 3 or not below:
        return cells
    columns = (["".join(row[index : index + 1]).strip() for row in below] for index in range(len(cells)))
    are_codes = (all(_CODE.fullmatch(one) or headings([one]) for one in column) for column in columns)
    return ["" if is_code else cell for cell, is_code in zip(cells, are_codes, strict=True)]


def split_csv(lines: Iterable[str], separator: str, name: str, start: int) -> Iterator[Row]:
    """The rows that have text. `start` is the number of the first line."""
    ended = (line + "\n" for line in lines)
    reader, number = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True), start
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = start + reader.line_num  # a row is named by its first line: an open quote runs on past its fault
    except csv.Error as error:
        raise UserError(
            f'{name}, line {number} has a cell whose quotes do not enclose it ({error}); write "a" b as """a"" b"'
        ) from None


def split_tsv(lines: Iterator[str], name: str, start: int) -> Iterator[Row]:
    """Both readings agree up to the first quote, so the decision waits until then."""
    had_comma = False
    for number, line in enumerate(lines, start):
        if '"' in line:
            ahead = [line, *islice(lines, LOOKAHEAD_LINES)]
            if _has_quoting(ahead, is_whole=number == start, had_comma=had_comma):
                log.info(f"{name} is quoted as spreadsheets do it, so the quotes around its cells are taken off.")
                yield from split_csv(chain(ahead, lines), "\t", name, number)
            else:
                yield from _split_at_tabs(chain(ahead, lines), name, number)
        elif line.strip():
            had_comma = had_comma or "," in line
            yield number, line.split("\t")


def _split_at_tabs(lines: Iterator[str], name: str, start: int) -> Iterator[Row]:
    has_warned = False
    for number, line in enumerate(lines, start):
        cells = line.split("\t")
        if '""' in line and not has_warned and any(QUOTED.fullmatch(one) and one.count('""') > 1 for one in cells):
            has_warned = True
            log.warning(f"{name}, line {number} is quoted as spreadsheets do it, but other rows are not; quotes stay.")
        if line.strip():
            yield number, cells


def _has_quoting(lines: list[str], is_whole: bool, had_comma: bool) -> bool:
    """A spreadsheet quotes every text, or those that need it. Real text has quotes where a spreadsheet puts none."""
    cells = _TSV_CELL.findall("\n".join(lines))
    quoted, bare = [cell[1:-1] for cell, _ in cells if cell], [cell for _, cell in cells if cell]
    if is_whole and len(quoted) > 3 and not any(map(str.isalpha, "".join(bare))):
        return True
    signs = '"'
    if len({line.count("\t") for line in lines if line.strip()}) > 1:
        signs += "\t\n"
    if sum("," in cell for cell in quoted) > 2 and not (had_comma or any("," in cell for cell in bare)):
        signs += ","  # as Excel does
    needed = sum(any(sign in cell for sign in signs) for cell in quoted)
    return needed > len(quoted) - needed + sum('"' in cell for cell in bare)
