"""The entries of a gettext catalogue, with their offsets. polib gives none, and rewraps all that it saves."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from nmt.documents.formats.common import line_number
from nmt.documents.units import ParseError

_STRING = r'"((?:[^"\\\r\n]++|\\[^\r\n])*+)"'
_TOKEN = re.compile(
    rf"[\s\ufeff]*+(?:(?P<comment>#[^\r\n]*+)|domain\s*+{_STRING}|\Z|"
    rf"(?P<field>(?P<keyword>msgctxt|msgid_plural|msgid|msgstr(?:\s*+\[\s*+\d++\s*+\])?)(?:\s*+{_STRING})+))"
)
_ESCAPES = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True))
_ESCAPED = str.maketrans({character: f"\\{letter}" for letter, character in _ESCAPES.items()})
_ESCAPE = re.compile(r"(?P<bytes>(?:\\[0-7]{1,3}|\\x[0-9a-fA-F]{1,2})+)|\\(?P<letter>.)")


class Field(NamedTuple):
    text: str
    start: int  # of its keyword
    end: int


class Entry(NamedTuple):
    comments: list[Field]
    fields: dict[str, Field]  # by keyword

    @property
    def sources(self) -> list[str]:
        return [self.fields[keyword].text for keyword in ("msgid", "msgid_plural") if keyword in self.fields]

    @property
    def targets(self) -> list[Field]:
        return [field for keyword, field in self.fields.items() if keyword.startswith("msgstr")]

    @property
    def flags(self) -> list[str]:
        return [flag for one in self.comments if one.text[:2] == "#," for flag in re.split(r"[,\s]+", one.text[2:])]

    @property
    def is_header(self) -> bool:
        return self.sources == [""] and "msgctxt" not in self.fields


def read_entries(text: str) -> Iterator[Entry]:
    """Obsolete entries are left out."""
    entry, position = Entry([], {}), 0
    while True:
        if not (token := _TOKEN.match(text, position)):
            line = line_number(text, len(text) - len(text[position:].lstrip()))
            raise ParseError(line, 'expected a comment, or a keyword and a string in quotes, as in msgid "Open"')
        keyword, is_end = "".join((token["keyword"] or "").split()), not token.lastindex
        if keyword not in _next_keywords(entry):
            if entry.targets:
                yield entry
                entry = Entry([], {})
            if (keyword or entry.fields) and keyword not in (expected := _next_keywords(entry)):
                raise ParseError(line_number(text, token.end() - len(token[0].lstrip())), f"expected {expected[0]}")
        if is_end:
            return
        if keyword:
            entry.fields[keyword] = Field(_unquote(text, token), *token.span("field"))
        elif (token["comment"] or "").startswith("#~"):
            entry.comments.clear()
        elif token["comment"]:
            entry.comments.append(Field(token["comment"], *token.span("comment")))
        position = token.end()


def format_field(keyword: str, text: str, newline: str) -> str:
    lines = [line.translate(_ESCAPED) for line in re.findall(r"[^\n]*\n|[^\n]+", text)]
    return f"{keyword} " + newline.join(f'"{line}"' for line in (lines if len(lines) == 1 else ["", *lines]))


def _next_keywords(entry: Entry) -> tuple[str, ...]:
    if "msgid" not in entry.fields:
        return ("msgid",) if entry.fields else ("msgid", "msgctxt")
    if "msgid_plural" in entry.fields:
        return (f"msgstr[{len(entry.fields) - 2 - ('msgctxt' in entry.fields)}]",)
    return () if "msgstr" in entry.fields else ("msgstr", "msgid_plural")


def _unquote(text: str, token: re.Match[str]) -> str:
    def unescape(escape: re.Match[str]) -> str:
        if escape["bytes"]:
            codes = escape[0].split("\\")[1:]
            data = bytes((int(code[1:], 16) if code[0] == "x" else int(code, 8)) % 256 for code in codes)
            return data.decode("latin-1") if "\ufffd" in (decoded := data.decode(errors="replace")) else decoded
        if escape["letter"] not in _ESCAPES:
            line = line_number(text, text.index(escape[0], token.start("field")))
            raise ParseError(line, f"{escape[0]} is not an escape sequence; write a backslash as \\\\")
        return _ESCAPES[escape["letter"]]

    return "".join(_ESCAPE.sub(unescape, string) for string in re.findall(_STRING, token["field"]))
