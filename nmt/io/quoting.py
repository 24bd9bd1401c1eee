"""Lines into cells. CSV always has quoting. TSV has it only if a spreadsheet wrote it, which its quotes give away."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from nmt.errors import UserError
from nmt.log import log

Row = tuple[int, list[str]]  # the number of its first line, and its cells

LOOKAHEAD = 1000  # lines
QUOTED = re.compile(r'"(?:[^"]|"")*+"')
# A pair of quotes around both a tab and a line break is two stray quotes, in two rows.
_TSV_CELL = re.compile(r'("(?:[^"\t]|"")*+"|"(?:[^"\n]|"")*+")(?![^\t\n])|([^\t\n]+)')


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
            ahead = [line, *islice(lines, LOOKAHEAD)]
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
