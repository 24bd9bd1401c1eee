"""Finds the text units among the tokens of HTML or Markdown, and puts their translations in their place."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from nmt.documents.formats.common import LETTER, find_pairs, printable
from nmt.documents.formats.html.elements import LINKS, WORD, ElementStack, Kind, Run, Token
from nmt.documents.units import Document, InlineCode, TextUnit, splice

FIRST_WORD = re.compile(r"[^\W\d_]+(?![\w@]|[.:/]\S)")  # not the start of an address
UNFINISHED = re.compile(r"(?:\b(?:an?|the|of|to|and|or|for|with|from)|[、，])$")
WHITE_SPACE = ("space", "wrap", "br")
SPACES = re.compile("  +")


class _Span(NamedTuple):
    """Tokens that are one part of a text unit."""

    kind: Kind
    first: int
    stop: int


class _Unit(NamedTuple):
    source: TextUnit
    first: int
    stop: int
    codes: list[tuple[InlineCode, _Span]]


def build_document(text: str, runs: list[Run]) -> Document:
    stack = ElementStack()
    attributes = []
    for run in runs:
        stack.resolve(run.tokens)
        attributes += [attribute for token in run.tokens for attribute in token.attributes]
    for attribute in attributes:
        ElementStack().resolve(attribute.tokens)
    found = {id(run): list(_find_units(text, run.tokens)) for run in runs + attributes}
    units = [unit for each in found.values() for unit in each]

    def render(translations: Sequence[TextUnit]) -> str:
        changed = {id(unit): new for unit, new in zip(units, translations, strict=True) if new != unit.source}

        def rewrite(run: Run, offset: int = 0) -> Iterator[tuple[int, int, str]]:
            """The run's change to the text from the offset on, or else the changes of its attributes."""
            own = [unit for unit in found.get(id(run), ()) if id(unit) in changed]
            if not own:
                for token in run.tokens:
                    for attribute in token.attributes:
                        yield from rewrite(attribute, offset)
                return
            for token in run.tokens:
                token.markup = text[token.start : token.end]
                if token.attributes:
                    changes = [change for each in token.attributes for change in rewrite(each, token.start)]
                    token.markup = splice(token.markup, changes)
            parts: list[str | Token] = []
            position = 0
            for unit in own:
                parts += [*run.tokens[position : unit.first], *_restore(changed[id(unit)], unit, run.tokens)]
                position = unit.stop
            parts += run.tokens[position:]
            yield run.tokens[0].start - offset, run.tokens[-1].end - offset, run.write(parts)

        output = splice(text, [change for run in runs for change in rewrite(run)])
        return output.replace("\xa0", "&nbsp;") if "&nbsp;" in text and "\xa0" not in text else output

    return Document([list(unit.source) for unit in units], render)


def _restore(translation: TextUnit, unit: _Unit, tokens: list[Token]) -> Iterator[str | Token]:
    """The translation with tokens for its codes."""
    spans: defaultdict[InlineCode, deque[_Span]] = defaultdict(deque)
    for code, span in unit.codes:
        spans[code].append(span)
    for part in _collapse_spaces(translation):
        if isinstance(part, str):
            yield part
        else:
            span = spans[part].popleft()
            yield from tokens[span.first : span.stop]


def _collapse_spaces(unit: TextUnit) -> TextUnit:
    return [SPACES.sub(" ", part) if isinstance(part, str) else part for part in printable(unit) if part]


def _find_units(text: str, tokens: list[Token]) -> Iterator[_Unit]:
    for block in _blocks(tokens):
        for line in _split_lines(block, tokens):
            for spans in _split_links(line, tokens):
                if any(span.kind == "text" and LETTER.search(tokens[span.first].text) for span in spans):
                    yield _make_unit(text, _trim(spans, tokens), tokens)


def _blocks(tokens: list[Token]) -> Iterator[list[_Span]]:
    """The inline content of each block that has text. White space in a row is one span."""
    spans: list[_Span] = []
    position, has_text = 0, False
    while position < len(tokens):
        token = tokens[position]
        kind, first = token.kind, position
        position += token.length
        if kind in WHITE_SPACE and spans and spans[-1].kind in WHITE_SPACE:
            last = spans.pop()
            kind = "block" if kind == last.kind == "br" else max(kind, last.kind, key=WHITE_SPACE.index)
            first = last.first
        if kind == "block":
            if has_text:
                yield spans
            spans, has_text = [], False
        else:
            spans.append(_Span(kind, first, position))
            has_text = has_text or kind == "text"
    if has_text:
        yield spans


def _split_lines(spans: list[_Span], tokens: list[Token]) -> Iterator[list[_Span]]:
    """Split at each <br>, unless the sentence runs on."""
    first = 0
    cuts = [index for index, span in enumerate(spans) if span.kind == "br"]
    lines = [_plain(spans[a + 1 : b], tokens) for a, b in pairwise([-1, *cuts, len(spans)])] if cuts else []
    for cut, (before, after) in zip(cuts, pairwise(lines), strict=True):
        # A line that starts with a link is an entry of a list, whatever its case.
        entry = cut + 1 < len(spans) and spans[cut + 1].kind == "open" and tokens[spans[cut + 1].first].name in LINKS
        if not _runs_on(before, after.upper() if entry else after):
            yield spans[first:cut]
            first = cut + 1
    yield spans[first:]


def _runs_on(before: str, after: str) -> bool:
    if not before or not after or before[-1] in ".!?:;。！？" or " " not in before + after:
        return before.endswith(("、", "，"))
    return (after[0].islower() and FIRST_WORD.match(after) is not None) or UNFINISHED.search(before[-6:]) is not None


def _split_links(spans: list[_Span], tokens: list[Token]) -> Iterator[list[_Span]]:
    """Split between adjacent links. With no words outside the links, as in `Home | About`, each stands alone."""
    edges, adjacent, depth, words_outside, after_link = [], [], 0, False, False
    for index, span in enumerate(spans):
        token = tokens[span.first]
        if span.kind == "open" and token.name in LINKS:
            if not depth:
                edges.append(index)
                if after_link:
                    adjacent.append(index)
            depth += 1
        elif span.kind == "close" and token.name in LINKS and depth:
            depth -= 1
            if after_link := not depth:
                edges.append(index + 1)
        elif span.kind == "text" and not depth:
            words_outside, after_link = words_outside or LETTER.search(token.text) is not None, False
    cuts = edges if len(edges) > 2 and not words_outside else adjacent
    for first, stop in pairwise([0, *cuts, len(spans)]):
        yield spans[first:stop]


def _plain(spans: list[_Span], tokens: list[Token]) -> str:
    """Roughly as the model reads it."""
    words = [tokens[s.first].text if s.kind == "text" else "0" for s in spans if s.kind in ("text", "placeholder")]
    return " ".join(" ".join(words).split())  # some generators write each space as &nbsp;


def _trim(spans: list[_Span], tokens: list[Token]) -> list[_Span]:
    """Leave out the markup around the text. A tag whose partner is in another unit becomes an empty code."""
    partners = find_pairs((span.kind, None) for span in spans)
    spans = [
        span._replace(kind="empty") if span.kind in ("open", "close") and index not in partners else span
        for index, span in enumerate(spans)
    ]

    def text_at(index: int) -> str:
        return tokens[spans[index].first].text if spans[index].kind == "text" else ""

    first, last = 0, len(spans) - 1
    while True:
        # A placeholder that touches the first or last word is an icon or a permalink, and would be read as part of it.
        head, tail = spans[first].kind, spans[last].kind
        if head in (*WHITE_SPACE, "empty") or (head == "placeholder" and text_at(first + 1)[:1].isupper()):
            first += 1
        elif tail in (*WHITE_SPACE, "empty") or (tail == "placeholder" and WORD.match(text_at(last - 1)[-1:])):
            last -= 1
        elif partners.get(first) == last:
            first, last = first + 1, last - 1
        else:
            return spans[first : last + 1]


def _make_unit(text: str, spans: list[_Span], tokens: list[Token]) -> _Unit:
    source: TextUnit = []
    codes, after_space = [], False
    for span in spans:
        token = tokens[span.first]
        if span.kind == "text" or span.kind == "space":
            source.append(token.text if span.kind == "text" else "" if after_space else " ")
        else:
            kind = "break" if span.kind in WHITE_SPACE else span.kind
            assert kind in ("open", "close", "placeholder", "empty", "break")
            markup = f"][{token.label}]" if token.label else text[token.start : tokens[span.stop - 1].end]
            source.append(code := InlineCode(kind, markup))
            codes.append((code, span))
        if span.kind not in ("open", "close", "empty"):
            after_space = span.kind in WHITE_SPACE
    return _Unit(_collapse_spaces(source), spans[0].first, spans[-1].stop, codes)
