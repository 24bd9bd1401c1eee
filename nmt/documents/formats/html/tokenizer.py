"""HTML as tokens with offsets, from the standard library's parser.

lxml and lexbor give no offsets. tree-sitter-html rejects many real pages, and takes quadratic time on deep ones.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from html import unescape
from html.parser import HTMLParser
from itertools import pairwise

from nmt.documents.formats.html.elements import VOID, Kind, Run, Token
from nmt.documents.formats.html.templates import TEMPLATE, mask_templates, template_token
from nmt.documents.formats.html.writer import write, write_attribute

Attributes = list[tuple[str, str | None]]

UNCLOSED = "#unclosed"
# The elements in which `<` starts no tag. Each is one token.
RAW_TEXT: dict[str, Kind] = {
    **dict.fromkeys(("script", "style", "title"), "empty"),
    **dict.fromkeys(("textarea", "iframe"), "placeholder"),
    "xmp": "block",
}
# Older versions of html.parser end odd comments where a browser does not. All read these spellings alike.
RESPELLINGS = [
    (re.compile(r"</(?![a-zA-Z])|<!(?!--(?!-?>)|\[CDATA\[)"), "<?"),
    (re.compile(r"--!>"), "--->"),
    (re.compile(r"--\s(?=\s*>)"), "--_"),
]
# html.parser gives an attribute's value, but not its offset.
ATTRIBUTE = re.compile(r"""([^\s/>=]+)(?:\s*=\s*(["']?)((?<=")[^"]*|(?<=')[^']*|[^\s>]*)\2)?""", re.A)
_S = r" \t\n\r\f"
TEXT = re.compile(rf"(?P<template>{TEMPLATE})|(?P<space>[{_S}]+)|(?:[^{_S}<{{$]+| (?=[^{_S}<{{$]))++|.")


class _Parser(HTMLParser):
    """Notes where each token starts. It reads one line, so a column is an offset."""

    CDATA_CONTENT_ELEMENTS = tuple(RAW_TEXT)  # type: ignore[misc]

    def __init__(self, text: str, offset: int) -> None:
        super().__init__()
        self._text, self._offset = text, offset
        self.tokens: list[Token] = []
        self.in_raw_text = False

    def position(self) -> int:
        return self._offset + self.getpos()[1]

    def handle_starttag(self, tag: str, attrs: Attributes) -> None:
        start, source = self.position(), self.get_starttag_text() or ""
        token, values = Token("start", start, start + len(source), tag), dict(reversed(attrs))
        if "translate" in values:
            token.translate = {"yes": True, "": True, "no": False}.get((values["translate"] or "").lower())
        if "notranslate" in (values.get("class") or "").lower().split():
            token.translate = False
        if (values.get("alt") or values.get("title")) and tag not in ("link", "style"):  # theirs names a style sheet
            token.attributes = tuple(_attributes(self._text, start, source))
        self.tokens.append(token)
        self.in_raw_text = tag in RAW_TEXT

    def handle_startendtag(self, tag: str, attrs: Attributes) -> None:
        self.handle_starttag(tag, attrs)
        self.in_raw_text, end = False, self.tokens[-1].end
        if tag not in VOID:
            self.tokens.append(Token("end", end, end, tag))

    def handle_endtag(self, tag: str) -> None:
        if not self.in_raw_text:
            self._add("end", tag)
            return
        self.in_raw_text, token = False, self.tokens[-1]
        token.kind = RAW_TEXT[tag]
        if tag == "title":
            token.attributes += (Run(text_tokens(self._text, token.end, self.position()), write),)

    def handle_data(self, data: str) -> None:
        if not self.in_raw_text and not (self.tokens and self.tokens[-1].kind == "text"):
            self._add("text")

    def handle_comment(self, data: str) -> None:
        self._add("empty")

    handle_pi = unknown_decl = handle_comment

    def _add(self, kind: Kind, name: str = "") -> None:
        self.tokens.append(Token(kind, start := self.position(), start, name))


def tokenize(text: str, start: int, end: int) -> list[Token]:
    """If a tag, comment or script is never closed, the last token has the name UNCLOSED."""
    line = mask_templates(text[start:end]).replace("\n", " ")
    for pattern, spelling in RESPELLINGS:
        line = pattern.sub(spelling, line)
    parser = _Parser(text, start)
    # close() would make what is unclosed into text, in some versions in quadratic time. The space ends the last text.
    parser.feed(line + " ")
    found = parser.tokens
    if (stop := parser.position()) < end:
        found.append(Token("block", found.pop().start if parser.in_raw_text else stop, end, UNCLOSED))
    tokens = []
    for token, following in pairwise([*found, Token("empty", end, end)]):
        token.end = following.start
        tokens += text_tokens(text, token.start, token.end) if token.kind == "text" else [token]
    return tokens


def text_tokens(text: str, start: int, end: int, decode: Callable[[str], str] = unescape) -> list[Token]:
    """The words, white space and template syntax of text with no tags."""
    tokens = []
    for match in TEXT.finditer(text, start, end):
        if match.lastgroup == "template":
            tokens.append(template_token(match))
        elif match.lastgroup == "space":
            tokens.append(Token("space", *match.span()))
        else:
            tokens.append(Token("text", *match.span(), text=decode(match[0])))
    return tokens


def _attributes(text: str, offset: int, tag: str) -> Iterator[Run]:
    for match in ATTRIBUTE.finditer(tag):
        if match[1].lower() in ("alt", "title") and match[3]:
            tokens = text_tokens(text, offset + match.start(3), offset + match.end(3))
            for token in tokens:
                if token.kind == "space" and "\n" in text[token.start : token.end]:
                    token.kind = "wrap"  # a tooltip shows it
            yield Run(tokens, partial(write_attribute, match[2]))
