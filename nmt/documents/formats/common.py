"""Helpers for the formats that splice translations into the file's own text."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from nmt.documents.units import Document, InlineCode, TextUnit
from nmt.text.languages import base_language

LETTER = re.compile(r"[^\W\d_]")
UNPRINTABLE = r"\x00-\x08\x0e-\x1f\x7f\ud800-\udfff\ufffe\uffff"
_UNPRINTABLE, _LINE_ENDS = re.compile(f"[{UNPRINTABLE}]"), re.compile(r"[\t-\r\x85\u2028\u2029]+")


class Line(NamedTuple):
    text: str  # without the white space at its ends
    number: int
    start: int  # of that text in the file
    end: int


def combine(
    documents: Sequence[Document], assemble: Callable[[list[str]], str], warnings: Iterable[str] = ()
) -> Document:
    """One document with the units of all. `assemble` gets what each of them renders."""

    def render(translations: Sequence[TextUnit]) -> str:
        rest = iter(translations)
        return assemble([one.render(list(islice(rest, len(one.units)))) for one in documents])

    inner = (warning for one in documents for warning in one.warnings)
    return Document([unit for one in documents for unit in one.units], render, [*warnings, *inner])


def verbatim(text: str, *warnings: str) -> Document:
    return Document([], lambda _: text, warnings)


def join_strings(parts: Iterable[str | InlineCode]) -> TextUnit:
    """Join adjacent strings, and drop empty ones."""
    joined: TextUnit = []
    for is_text, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        some = list(run)
        joined += ["".join(map(str, some))] if is_text else some
    return joined


def printable(unit: TextUnit) -> TextUnit:
    """A translation with adjacent strings joined, and with no line end or control character of the model's."""
    parts = join_strings(unit)
    return [_UNPRINTABLE.sub("", _LINE_ENDS.sub(" ", part)) if isinstance(part, str) else part for part in parts]


def find_pairs(tags: Iterable[tuple[str, Hashable]]) -> dict[int, int]:
    """Given each tag's kind and name, map the index of each well-nested open or close tag to its partner's."""
    partners: dict[int, int] = {}
    stack: list[tuple[int, Hashable]] = []
    depths: Counter[Hashable] = Counter()
    for index, (kind, name) in enumerate(tags):
        if kind == "open":
            stack.append((index, name))
            depths[name] += 1
        while kind == "close" and depths[name]:
            start, opened = stack.pop()
            depths[opened] -= 1
            if opened == name:
                partners |= {start: index, index: start}
                break
    return partners


def split_lines(text: str) -> list[Line]:
    """A BOM counts as white space, since files are joined with `cat`."""
    found = re.finditer(r"(?!\Z)(?:[^\S\r\n]|\ufeff)*+([^\r\n]*+)(?:\r\n?|\n|\Z)", text)
    lines = ((one[1].rstrip(), one.start(1)) for one in found)
    return [Line(line, number, start, start + len(line)) for number, (line, start) in enumerate(lines, 1)]


def line_number(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def line_ending(text: str) -> str:
    return found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"


def language_warnings(declared: str | None, target_lang: str | None) -> list[str]:
    if None in (languages := {base_language(declared), base_language(target_lang)}) or len(languages) == 1:
        return []
    return [f"it declares the language {declared}, and that stays, though it is translated into {target_lang}"]
