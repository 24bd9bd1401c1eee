"""A text unit as one line for the model, and that line's translation as a text unit.

    <p><b>Run <code>make</code> as\\n<a href="x">root</a>.</b></p>   →   Run {1} as <2/> <3>root</3>.

Pairs of codes become <1> and </1>, empty codes <1/>, breaks <1/> between spaces, and placeholders {1}.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

from nmt.documents.formats.common import LETTER, find_pairs, join_strings
from nmt.documents.units import TextUnit, splice
from nmt.text.tags import inline_tag

_ANY_TAG = r"</?\d+>|<\d+/>|\{\d+\}"
_TAG = re.compile(f"({_ANY_TAG})")
# What a translation copies: a tag, a number or a sign. Groups 1 and 3 are the white space beside it.
_COPIED = re.compile(rf"((?<!\s)\s++)?({_ANY_TAG}|\d++(?:[.,]\d++)*+|[^\w\s])(?=(\s*+))")
_NO_BREAK_SPACE = re.compile("[\xa0\u2007\u202f]")
_NUMBER_IN_TEXT = re.compile(r"[<{]/?(\d+)")
_TEMPLATES = {"open": "<{}>", "close": "</{}>", "empty": "<{}/>", "break": "<{}/>", "placeholder": "{{{}}}"}
_IN_ORDER = ("empty", "break")
# A line's source tag or task prefix is obeyed and dropped, but not after an invisible character, which no model sees.
_LIKE_A_SOURCE_TAG = re.compile(r"<(?!\d+/?>)|>>|__|\[|[^:.<{]{1,60}: ")
_ZERO_WIDTH_SPACE = "\u200b"


class _Token(NamedTuple):
    """A string, or the codes that share one tag."""

    kind: str  # "text", "space", or a kind of code
    start: int  # in the unit
    end: int


class TaggedLine:
    text: str  # empty if the unit has nothing to translate

    def __init__(self, unit: TextUnit) -> None:
        self._unit, self._parts = unit, _split_edge_spaces(join_strings(unit))
        self._tags: dict[str, _Token] = {}  # in the order of the source
        strings = "".join(part for part in unit if isinstance(part, str))
        if not LETTER.search(strings):
            self.text = ""
            return
        tokens = _without_edges(_tokenize(self._parts))
        self._start, self._end = tokens[0].start, tokens[-1].end
        line = self._write(tokens, taken=set(_NUMBER_IN_TEXT.findall(strings)))
        # T5 obeys a task prefix even after its own, so that is copied instead.
        prefix = re.match(r"[\w ]+: +(?=\S)", line) if inline_tag(line, is_pretrained=True) else None
        self._copied = prefix[0] if prefix else ""
        line = line.removeprefix(self._copied)
        self._guard = _ZERO_WIDTH_SPACE * bool(_LIKE_A_SOURCE_TAG.match(line))
        self.text = self._guard + line

    def restore(self, translation: str) -> TextUnit | None:
        """Returns None if the translation is blank, or has lost, repeated or crossed a tag."""
        if translation == self.text:
            return self._unit
        line = translation.replace(self._guard, "", 1).strip()
        line = _restore_no_break_spaces(self.text, line)
        strings, tags = [""], []
        for piece in _TAG.split(line):
            if piece in self._tags:
                tags.append(piece)
                strings.append("")
            else:
                strings[-1] += piece
        if not (any(map(str.strip, strings)) and self._are_valid(tags)):
            return None
        parts = [*self._parts[: self._start], self._copied]
        for index, (kind, start, end) in enumerate(map(self._tags.__getitem__, tags)):
            if kind == "break":
                strings[index], strings[index + 1] = strings[index].rstrip(" "), strings[index + 1].lstrip(" ")
            parts += [strings[index], *self._parts[start:end]]
        restored = join_strings([*parts, strings[-1], *self._parts[self._end :]])
        return self._unit if restored == join_strings(self._unit) else restored

    def _write(self, tokens: list[_Token], taken: set[str]) -> str:
        numbers, opened, pieces = (number for number in count(1) if str(number) not in taken), list[int](), []
        for token in tokens:
            if isinstance(part := self._parts[token.start], str):
                pieces.append(part)
                continue
            number = opened.pop() if token.kind == "close" else next(numbers)
            opened += [number] * (token.kind == "open")
            self._tags[tag := _TEMPLATES[token.kind].format(number)] = token
            pieces.append(f" {tag} " if token.kind == "break" else tag)
        return "".join(pieces)

    def _are_valid(self, tags: list[str]) -> bool:
        def self_closing(some: Iterable[str]) -> list[str]:
            return [tag for tag in some if self._tags[tag].kind in _IN_ORDER]

        opened: list[str] = []
        for tag in tags:
            if self._tags[tag].kind == "open":
                opened.append(tag)
            elif self._tags[tag].kind == "close" and not (opened and opened.pop() == tag.replace("/", "")):
                return False
        return sorted(tags) == sorted(self._tags) and self_closing(tags) == self_closing(self._tags)


def _restore_no_break_spaces(source: str, translation: str) -> str:
    """A model reads them as plain spaces. They go back beside the same tag, number or sign, as in `10 km`."""
    if not _NO_BREAK_SPACE.search(source):
        return translation
    old = {
        place: source[start:end] for place, start, end in _spaces(source) if _NO_BREAK_SPACE.search(source, start, end)
    }
    new = {(start, end): old[place] for place, start, end in _spaces(translation) if place in old}
    return splice(translation, ((*where, space) for where, space in new.items()))


def _spaces(line: str) -> Iterator[tuple[tuple[str, int, int], int, int]]:
    """Yield the place and range of each such space. A place is its neighbour, which one of its kind, and the side."""
    seen = Counter[str]()
    for found in _COPIED.finditer(line):
        neighbour = found[2].replace(",", ".") if found[2][0].isdigit() else found[2]
        seen[neighbour] += 1
        yield from (((neighbour, seen[neighbour], side), *found.span(side)) for side in (1, 3) if found[side])


def _split_edge_spaces(unit: TextUnit) -> TextUnit:
    """Make the white space at each end of a string a string of its own."""
    parts: TextUnit = []
    for part in unit:
        parts += filter(None, part.partition(core)) if isinstance(part, str) and (core := part.strip()) else [part]
    return parts


def _tokenize(parts: TextUnit) -> list[_Token]:
    """Codes with no word between them share a tag where they can, so that the model cannot separate them."""
    tokens: list[_Token] = []

    def last(distance: int) -> str | None:
        return tokens[-distance].kind if len(tokens) >= distance else None

    for index, part in enumerate(parts):
        kind, joined = ("space" if part.isspace() else "text") if isinstance(part, str) else part.kind, 0
        if kind == "close" and last(1) == "open":  # as in <i class="icon"></i>
            kind, joined = "empty", 1
        elif kind == "close" and (last(2), last(1)) == ("open", "placeholder"):  # as in a link around code
            kind, joined = "placeholder", 2
        elif (last(1), kind) in (("open", "empty"), ("empty", "close")):  # as in a link's icon, which moves with it
            kind, joined = "open" if kind == "empty" else "close", 1
        elif kind == "break" and (last(2), last(1)) == ("break", "space"):
            joined = 2
        elif kind in _IN_ORDER and last(1) in _IN_ORDER:
            kind, joined = "break" if "break" in (kind, last(1)) else "empty", 1
        start = tokens[-joined].start if joined else index
        tokens[len(tokens) - joined :] = [_Token(kind, start, index + 1)]
    return tokens


def _without_edges(tokens: list[_Token]) -> list[_Token]:
    """Leave out the white space and the codes that stay at the ends, and the pairs that enclose all the rest."""
    partners = find_pairs((token.kind, None) for token in tokens)
    first, last = 0, len(tokens) - 1
    while True:
        if tokens[first].kind in ("space", *_IN_ORDER):
            first += 1
        elif tokens[last].kind in ("space", *_IN_ORDER):
            last -= 1
        elif partners.get(first) == last:
            first, last = first + 1, last - 1
        else:
            return tokens[first : last + 1]
