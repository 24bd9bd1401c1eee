"""Files of scored pairs and of analogies. Cells lie between tabs, semicolons, commas or else spaces."""

import csv
import math
import re
from collections.abc import Iterator

from nmt.data.lines import display_name, read_lines
from nmt.errors import UserError

_ORDINARY = "all"  # the section of the questions that come before any heading


def read_pairs(path: str, encoding: str) -> list[tuple[str, str, float]]:
    """Two words, and the first number after them. Lines before the first such one are a title or a header."""
    pairs, column = [], None
    for number, cells in _rows(path, encoding, least=3):
        scores = [_score(cell) for cell in cells]
        column = column or next((place for place in range(2, len(cells)) if scores[place] is not None), None)
        if column is None:
            continue
        if len(cells) <= column or (score := scores[column]) is None:
            raise UserError(f"{display_name(path)}, line {number} has no score in column {column + 1}; mend or cut it")
        pairs.append((cells[0], cells[1], score))
    if not pairs:
        raise UserError(f"{display_name(path)} has no line of two words and a score, as in: tiger cat 7.35")
    return pairs


def read_analogies(path: str, encoding: str) -> dict[str, list[tuple[str, ...]]]:
    """By section. A line that starts with a colon names one."""
    sections: dict[str, list[tuple[str, ...]]] = {}
    section = _ORDINARY
    for number, cells in _rows(path, encoding, least=4):
        if cells[0].startswith(":") and len(cells) != 4:
            section = " ".join(cells)[1:].strip()
        elif len(cells) == 4:
            sections.setdefault(section, []).append(tuple(cells))
        else:
            raise UserError(
                f"{display_name(path)}, line {number} has {len(cells)} word(s); an analogy has four, as in: "
                "man woman king queen"
            )
    if not sections:
        raise UserError(f"{display_name(path)} has no line of four words, as in: man woman king queen")
    return sections


def _rows(path: str, encoding: str, least: int) -> Iterator[tuple[int, list[str]]]:
    """Without blank lines, comments, or empty cells at a line's end."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        mark = next((mark for mark in "\t;," if line.count(mark) >= least - 1), " ")
        try:
            cells = [
                cell.strip() for cell in next(csv.reader([line.strip(" ")], delimiter=mark, skipinitialspace=True))
            ]
        except csv.Error as error:
            raise UserError(f"cannot read {display_name(path)}, line {number}: {error}") from None
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith("#"):
            yield number, cells


def _score(cell: str) -> float | None:
    """No scale of similarity reaches the thousands, so a comma is a decimal one."""
    is_number = re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", cell[:100])
    return score if is_number and math.isfinite(score := float(cell[:100].replace(",", "."))) else None
