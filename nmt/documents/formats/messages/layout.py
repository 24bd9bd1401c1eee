"""Splitting a message at its line ends and columns, except where a sentence is only wrapped."""

import re
from collections.abc import Iterator

from nmt.documents.formats.common import LETTER, join_strings
from nmt.documents.units import InlineCode, TextUnit, to_markup

_GAP = re.compile(r"( \| |(?<=[.!?。])\||(?<![^\S\xa0])[^\S\xa0]{2,}+|[\t-\r\x85\u2028\u2029])")  # a|b are plural forms
_COLUMN = re.compile(r"\S(?:\t|(?<![.!?])  )\s*+\S")
_ITEM = re.compile(r"[-*•+]+\s|--?\w|\(?\w{1,2}[.)]\s|[\w ]{1,20}:\s")
_OPTIONS = re.compile(r"--?[a-zA-Z?\d]\S*+(?: (?:[-<\[{]\S*+|[A-Z_.,]++))*+")
_MIN_WRAPPED_WORDS, _FULL_LINE = 3, 50  # characters, for the latter


def split_layout(message: TextUnit, ignores_indentation: bool) -> Iterator[TextUnit | str]:
    """Yield the text units, and between them as strings what is copied. A pair of codes is never split."""
    lines = iter(re.split(r"\n\s*+", to_markup(message)))
    line, depth = next(lines), 0
    is_table = bool(re.match(r"\s|-|.*\n", to_markup(message)))  # elsewhere, two spaces may be a slip
    unit: TextUnit = []
    for part in message:
        if isinstance(part, InlineCode):
            depth += (part.kind == "open") - (part.kind == "close")
            for _ in re.findall(r"\n\s*+", part.markup):
                line = next(lines, "")
            unit.append(part)
            continue
        for index, piece in enumerate(_GAP.split(part)):
            if index % 2 == 0 or (piece == "  " and not is_table):
                unit.append(piece)
                continue
            is_wrap = False
            if "\n" in piece:
                above, line = line, next(lines, "")
                is_indented = ignores_indentation and not piece.endswith("\n")
                is_wrap = piece.count("\n") == 1 and bool(above and line) and (is_indented or _wraps(above, line))
            if depth and "|" in piece:
                unit.append(piece)
            elif is_wrap or depth:
                unit.append(InlineCode("break", piece))
            else:
                yield from _trimmed(unit)
                yield piece
                unit = []
    yield from _trimmed(unit)


def _wraps(above: str, below: str) -> bool:
    above = above.rstrip()
    if above.endswith((".", "!", "?", ":", "。")) or len(above.split()) < _MIN_WRAPPED_WORDS:
        return False
    if _COLUMN.search(below) or _ITEM.match(below):
        return False
    return below[0].islower() or above.endswith(",") or len(above) >= _FULL_LINE


def _trimmed(parts: TextUnit) -> Iterator[TextUnit | str]:
    unit = join_strings(parts)
    has_words = any(isinstance(part, str) and LETTER.search(part) for part in unit)
    yield unit if has_words and not _OPTIONS.fullmatch(to_markup(unit).strip()) else to_markup(unit)
