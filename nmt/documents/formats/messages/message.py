"""One message as a document of its own. It renders plain text, which the file's format then escapes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, get_args

from nmt.documents.formats.common import UNPRINTABLE, combine, find_pairs, printable, verbatim
from nmt.documents.formats.messages.layout import split_layout
from nmt.documents.formats.messages.syntax import BRACES, ICU, ICU_BRANCH, ICU_CHOICE, PLAIN, Syntax
from nmt.documents.units import Document, InlineCode, TextUnit, splice
from nmt.text.protected import TAG, find_spans

Kind = Literal["open", "close", "placeholder", "empty", "break"]
_KINDS: tuple[Kind, ...] = get_args(Kind)

_HALF_OF_A_PAIR = re.compile(r"(\W++\w+)_(?:START|(END))\W++", re.IGNORECASE)  # $LINK_START$ and $LINK_END$
_TAG_IN_TEXT = re.compile(
    r"<(?:[/!?]|[^\W\d]|\d++/?>)(?:(?<=>)|[^<>]*+>|\w*+)"
)  # of one that is not closed, only the name
MARKER = re.compile(r"\uffff(\d)(\d++)\uffff")
# The last two keep what nmt would drop as it normalizes text: terminal colours and control characters.
_NOT_TEXT = re.compile(
    rf"(?P<break>(?:(?<!\s)\s++)?\uffff4\d++\uffff\s*+)|\uffff(?P<kind>[0-3])\d++\uffff|\x1b\[[\d;]*+m|[{UNPRINTABLE}]"
)


def marker(kind: Kind, number: int) -> str:
    """Stands in a message's text for an inline code of the file's format. No XML text can have these characters."""
    return f"\uffff{_KINDS.index(kind)}{number}\uffff"


def parse_message(
    text: str, syntax: Syntax | None = None, *, ignores_indentation: bool = False, followed_by: str = ""
) -> Document:
    """The directives of `syntax` become codes. Without a syntax, nmt's protected spans are enough, except for ICU."""
    rules = syntax or (ICU if ICU_CHOICE.search(text) else PLAIN)
    is_icu = rules in (ICU, ICU_BRANCH)
    if is_icu and ICU_CHOICE.search(text) and any(found[0] in ("{", "}") for found in rules.directives(text)):
        return verbatim(
            text, f"the braces of an ICU message do not match, so it is copied: {MARKER.sub('', text)[:60]!r}"
        )
    numbered, originals = rules.number(text)
    pieces = split_layout(_tokenize(numbered, rules), ignores_indentation)
    parts = [verbatim(piece) if isinstance(piece, str) else _sentences(piece, rules, followed_by) for piece in pieces]
    choices = {
        found[0]: _parse_choice(found[0], rules)
        for found in (BRACES.finditer(text) if is_icu else ())
        if ICU_CHOICE.match(found[0])
    }

    def assemble(outputs: list[str]) -> str:
        message = "".join(outputs[: len(parts)])
        if choices:
            translated = dict(zip(choices, outputs[len(parts) :], strict=True))
            message = BRACES.sub(lambda found: translated.get(found[0], found[0]), message)
        return rules.unnumber(message, originals) if originals else message

    return combine([*parts, *choices.values()], assemble)


def _parse_choice(text: str, outer: Syntax) -> Document:
    """Each branch of ICU's `{n, plural, one {...} other {...}}` is a message."""
    syntax = outer if re.match(r"[^,]*+,\s*+select\s*+,", text) else ICU_BRANCH
    ranges = [(found.start() + 1, found.end() - 1) for found in BRACES.finditer(text, 1)]

    def assemble(outputs: list[str]) -> str:
        return splice(text, ((*where, output) for where, output in zip(ranges, outputs, strict=True)))

    return combine([parse_message(text[start:end], syntax, followed_by="}") for start, end in ranges], assemble)


def _sentences(source: TextUnit, syntax: Syntax, followed_by: str) -> Document:
    unit = [syntax.unescape(part) if isinstance(part, str) else part for part in source]

    def render(translations: Sequence[TextUnit]) -> str:
        if translations[0] == unit:
            return "".join(part if isinstance(part, str) else part.markup for part in source)
        parts = _without_blank_lines(_without_new_tags(printable(translations[0]), unit))
        texts = [syntax.escape(part) if isinstance(part, str) else part.markup for part in parts]
        for index, (part, text, after) in enumerate(zip(parts, texts, [*texts[1:], followed_by], strict=False)):
            if isinstance(part, str):
                if syntax in (ICU, ICU_BRANCH) and text.endswith("'") and re.match(r"\{(?!\{)|[#}]", after):
                    texts[index] = text[:-1] + "’"  # in l'{name}, ICU would take the apostrophe for a quote
            elif after[:1].isalnum() and syntax.pattern.fullmatch(text + after[0]):
                texts[index] += " "  # or $NAME and the next word would be another variable
        return "".join(texts)

    return Document([unit], render)


def _without_new_tags(translation: TextUnit, source: TextUnit) -> TextUnit:
    """A program may show a message as HTML or as plain text, so no escape is safe, and brackets become similar ones."""
    unused = Counter(tag.lower() for part in source if isinstance(part, str) for tag in _TAG_IN_TEXT.findall(part))

    def replace(tag: re.Match[str]) -> str:
        unused[tag[0].lower()] -= 1
        return tag[0] if unused[tag[0].lower()] >= 0 else tag[0].replace("<", "‹").replace(">", "›")

    return [_TAG_IN_TEXT.sub(replace, part) if isinstance(part, str) else part for part in translation]


def _without_blank_lines(unit: TextUnit) -> TextUnit:
    """A short translation needs fewer lines, and msgfmt rejects a newline at an end where the source has none."""
    runs = groupby(filter(None, unit), lambda part: isinstance(part, InlineCode) and part.markup.isspace())
    result: TextUnit = []
    gap: TextUnit = []
    for is_gap, run in runs:
        if is_gap:
            gap = [next(run)] if result else []
        else:
            result += [*gap, *run]
    return result


def _tokenize(text: str, syntax: Syntax) -> TextUnit:
    """Strings keep their escapes here."""
    unit: TextUnit = []
    position = 0
    codes = list(_codes(text, syntax))
    partners = find_pairs((kind, name) for _, _, kind, name in codes)
    for index, (start, end, kind, name) in enumerate(codes):
        if kind in ("open", "close") and index not in partners:
            kind = "placeholder" if name else "empty"
        unit += [text[position:start], InlineCode(kind, text[start:end])]
        position = end
    return [*unit, text[position:]]


def _codes(text: str, syntax: Syntax) -> Iterator[tuple[int, int, Kind, str]]:
    """Yield each code's range, kind and tag name.

    A tag or URL with a directive in it is one code, since nmt would not recognize its halves. So is a wrapped tag.
    """
    directives = [found.span() for found in syntax.directives(text)]
    codes: list[tuple[int, int, Kind, str]] = []
    for start, end in directives:
        half = _HALF_OF_A_PAIR.fullmatch(text, start, end)
        codes.append((start, end, ("close" if half[2] else "open") if half else "placeholder", half[1] if half else ""))
    for found in _NOT_TEXT.finditer(text):
        codes.append((*found.span(), "break" if found["break"] else _KINDS[int(found["kind"] or 3)], ""))
    starts, opened = {start for start, _ in directives}, Counter[str]()
    for start, end, kind in find_spans(text) if directives or "\n" in text else ():
        tag = TAG.match(text, start) if kind == "markup" else None
        if tag and tag[1] and opened[tag[2]]:
            opened[tag[2]] -= 1
            codes.append((start, end, "close", tag[2]))
        elif not starts.isdisjoint(range(start + 1, end)) or (tag and "\n" in text[start:end]):
            opened.update([tag[2]] if tag else [])
            codes.append((start, end, "open", tag[2]) if tag else (start, end, "placeholder", ""))
    codes.sort(key=lambda code: (code[0], -code[1]))
    held = None
    for code in codes:
        if held and code[0] < held[1]:
            held = (held[0], max(held[1], code[1]), *held[2:])
            continue
        yield from [held] if held else []
        held = code
    yield from [held] if held else []
