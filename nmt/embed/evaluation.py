"""Files of scored pairs and of analogies."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from nmt.data.lines import display_name, read_lines
from nmt.data.tables import Table
from nmt.errors import UserError
from nmt.log import log

_ORDINARY = "all"  # the section of the questions that come before any heading


def read_pairs(path: str, encoding: str) -> list[tuple[str, str, float]]:
    """The first two columns of words, and the first of numbers after them. A title or a header may come before."""
    rows = list(_rows(path, encoding, width=3))
    words, scores = list[int](), list[int]()
    for place, column in enumerate(zip_longest(*(cells for _, cells in rows), fillvalue="")):
        numbers = sum(_score(cell) is not None for cell in column)
        if numbers and 2 * numbers >= sum(map(bool, column)) - 1:
            scores += [place] * (len(words) >= 2)
        elif any(column):
            words.append(place)
    if not scores:
        raise UserError(f"{display_name(path)} has no line of two words and a score, as in: tiger cat 7.35")
    pairs, has_header = [], False
    for number, cells in rows:
        if len(cells) > scores[0] and (score := _score(cells[scores[0]])) is not None:
            pairs.append((cells[words[0]], cells[words[1]], score))
            _warn_of_gaps(pairs[-1][:2], path, number)
        elif pairs:
            raise UserError(f"{display_name(path)}, line {number} has no score in column {scores[0] + 1}; mend it")
        elif len(cells) > scores[0] and not has_header:  # said, since a pair with a spoilt score looks the same
            log.info(f"{display_name(path)}, line {number} is taken for a header.")
            has_header = True
        elif len(cells) > words[1]:
            log.warning(f"{display_name(path)}, line {number} has no score, so it is taken for a title.")
    return pairs


def read_analogies(path: str, encoding: str) -> dict[str, list[tuple[str, ...]]]:
    """By section. A line that starts with a colon names one."""
    sections: dict[str, list[tuple[str, ...]]] = {}
    section = _ORDINARY
    for number, cells in _rows(path, encoding, width=4):
        if cells[0].startswith(":"):
            section = " ".join(cells)[1:].strip()
        elif len(cells) == 4:
            sections.setdefault(section, []).append(tuple(cells))
            _warn_of_gaps(cells, path, number)
        else:
            raise UserError(
                f"{display_name(path)}, line {number} has {len(cells)} word(s), starting with {cells[0][:40]!r}; "
                "an analogy has four, as in: man woman king queen"
            )
    if not sections:
        raise UserError(f"{display_name(path)} has no line of four words, as in: man woman king queen")
    return sections


def _warn_of_gaps(words: Iterable[str], path: str, number: int) -> None:
    """As in a spreadsheet's row of totals."""
    if not all(words):
        log.warning(f"{display_name(path)}, line {number} has an empty cell in the place of a word.")


def _rows(path: str, encoding: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Without comments, or empty cells at a line's end."""
    lines = ("" if line.lstrip('" ').startswith("#") else line.strip(" ") for line in read_lines(path, encoding))
    for number, cells in Table(lines, display_name(path), width=width).rows:
        while not cells[-1].strip():
            cells.pop()
        yield number, [cell.strip() for cell in cells]


def _score(cell: str) -> float | None:
    """No scale of similarity reaches the thousands, so a comma is a decimal one."""
    text = unicodedata.normalize("NFKC", cell[:100])  # as East Asian keyboards type a point
    is_number = re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text)
    return score if is_number and math.isfinite(score := float(text.replace(",", "."))) else None
