"""HTML pages and fragments, and XHTML.

The tokenizer follows the HTML standard's, and is our own because splicing needs the offsets of attribute values,
and templates put their syntax inside tags. lxml, lexbor and html.parser give neither.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from html import unescape

from nmt.documents.formats.html_elements import VOID, Kind, Run, Token
from nmt.documents.formats.html_units import build_document
from nmt.documents.units import Document, ParseError, TextUnit, splice

_DELIMITERS = [("{{{", "}}}"), ("{{", "}}"), ("{%", "%}"), ("{#", "#}"), ("${", "}"), ("<%", "%>"), ("<?", "?>")]
# A search ends at the next opening delimiter, which keeps the time linear, and at the end of a quoted code sample.
TEMPLATE = "|".join(
    rf"{re.escape(opening)}(?s:(?!{re.escape(opening)}|</(?:code|pre|tt)>).)*?{re.escape(closing)}"
    for opening, closing in _DELIMITERS
)
STATEMENT = re.compile(r"\{%|<%(?![=-])|<\?(?!=)|\{\{[-~\s]*(?:[#/^<%]|(?:if|else|end|range|with)\b)")

_S = r" \t\n\r\f"
_VALUE = rf""""(?:{TEMPLATE}|[^"])*+"|'(?:{TEMPLATE}|[^'])*+'|(?!["'])(?:{TEMPLATE}|[^{_S}>])*+"""
ATTRIBUTE = re.compile(rf"{TEMPLATE}|(?P<key>[^{_S}/>][^{_S}/>={{<]*+)(?:[{_S}]*+=[{_S}]*+(?P<value>{_VALUE}))?")
_TAG_BODY = rf"""(?:=[{_S}]*+(?:"[^"{{<]*+"|{_VALUE})|[^>={{<]++|{TEMPLATE}|[{{<])*+"""
TEXT = re.compile(rf"(?P<template>{TEMPLATE})|(?P<space>[{_S}]+)|(?:[^{_S}<{{$]+| (?=[^{_S}<{{$]))++|.")
TOKEN = re.compile(
    rf"<(?P<slash>/?)(?P<name>[a-zA-Z][^{_S}/>{{]*+)(?P<tag>{_TAG_BODY})>"
    r"|(?P<comment><!--(?:-?>|(?s:.*?)--!?>)|<!\[CDATA\[(?s:.*?)]]>|<(?:!(?!--|\[CDATA\[)|/(?![a-zA-Z]))[^>]*+>)"
    rf"|(?P<unclosed><(?:!|/?[a-zA-Z])(?s:.*))|{TEXT.pattern}"
)
RAW_TEXT_END = {
    name: re.compile(rf"</{name}(?:[{_S}/][^>]*)?>", re.I)
    for name in ("script", "style", "textarea", "title", "iframe", "xmp")
}
MAY_MATTER = re.compile("alt|title|translate", re.I)
CHARSET = re.compile(
    r"""<!--.*?-->|(?:<meta\b[^<>]*?\bcharset|<\?xml\b[^<>]*?\bencoding)\s*=\s*["']?([\w.:-]+)""", re.I | re.S
)
STARTS_TEMPLATE = re.compile(r"\{(?=[{%#]|$)|(?<=\$)\{|^\{")


def parse(text: str, target_lang: str | None) -> Document:
    tokens = list(tokenize(text, 0, len(text)))
    if tokens and tokens[-1].name == "#unclosed":
        start = tokens[-1].start
        opening = text[start : start + 20].split()[0]
        raise ParseError(text.count("\n", 0, start) + 1, f"{opening} is never closed")
    document = build_document(text, [Run(tokens, write)])

    def render(translations: Sequence[TextUnit]) -> str:
        return _fit_charset(document.render(translations), was_ascii=text.isascii())

    return Document(document.units, render)


def tokenize(text: str, position: int, end: int, *, raw_text: bool = True) -> Iterator[Token]:
    while match := TOKEN.match(text, position, end):
        start, position = match.span()
        if match.lastgroup == "comment":
            yield Token("empty", start, position)
        elif match.lastgroup == "unclosed":
            yield Token("block", start, position, "#unclosed")
        elif match.lastgroup != "tag":
            yield _text_token(match)
        elif match["slash"]:
            yield Token("end", start, position, match["name"].lower())
        else:
            token = Token("start", start, position, match["name"].lower())
            closed = match["tag"].endswith("/") and _closes_itself(match["tag"])
            if MAY_MATTER.search(match["tag"]):
                _read_attributes(token, text, *match.span("tag"))
            if raw_text and token.name in RAW_TEXT_END and not closed:
                position = _read_raw_text(token, text, end)
            yield token
            if closed and token.name not in VOID:
                yield Token("end", position, position, token.name)


def template_token(match: re.Match[str], offset: int = 0) -> Token:
    """An expression is read as a word. A statement ends the unit, so that no word moves to another branch."""
    kind: Kind = "block" if STATEMENT.match(match[0]) else "empty" if match[0].startswith("{#") else "placeholder"
    return Token(kind, offset + match.start(), offset + match.end())


def _text_token(match: re.Match[str], decode: Callable[[str], str] = unescape) -> Token:
    if match.lastgroup == "template":
        return template_token(match)
    if match.lastgroup == "space":
        return Token("space", *match.span())
    return Token("text", *match.span(), text=decode(match[0]))


def text_tokens(text: str, start: int, end: int, decode: Callable[[str], str] = unescape) -> list[Token]:
    """The tokens of text in which `<` starts no tag."""
    return [_text_token(match, decode) for match in TEXT.finditer(text, start, end)]


def _closes_itself(tag: str) -> bool:
    """In `<a href=/docs/>`, the slash is part of the value."""
    return not any(attribute.end() == len(tag) for attribute in ATTRIBUTE.finditer(tag))


def _read_attributes(token: Token, text: str, start: int, end: int) -> None:
    for attribute in ATTRIBUTE.finditer(text, start, end):
        key, value = (attribute["key"] or "").lower(), attribute["value"] or ""
        quote = value[0] if value.startswith(('"', "'")) else ""
        value = value.strip(quote).lower()
        if key == "translate" and value in ("yes", "no", "") and token.translate is None:
            token.translate = value != "no"
        elif key == "class" and "notranslate" in value.split():
            token.translate = False
        elif key in ("alt", "title") and value and token.name not in ("link", "style"):  # theirs names a style sheet
            tokens = text_tokens(text, attribute.start("value") + len(quote), attribute.end() - len(quote))
            for each in tokens:
                if each.kind == "space" and "\n" in text[each.start : each.end]:
                    each.kind = "wrap"  # a tooltip shows it
            token.attributes += (Run(tokens, partial(_write_attribute, quote)),)


def _read_raw_text(token: Token, text: str, end: int) -> int:
    """Extend a start tag over its element, in which `<` starts no tag."""
    if not (closing := RAW_TEXT_END[token.name].search(text, token.end, end)):
        token.kind, token.name, token.end, token.attributes = "block", "#unclosed", end, ()
        return end
    if token.name == "title":
        token.attributes += (Run(text_tokens(text, token.end, closing.start()), write),)
    token.kind = "block" if token.name == "xmp" else "placeholder" if token.name in ("textarea", "iframe") else "empty"
    token.end = closing.end()
    return token.end


def write(parts: list[str | Token], special: str = "") -> str:
    return "".join(_escape(part, special) if isinstance(part, str) else part.markup for part in parts)


def _write_attribute(quote: str, parts: list[str | Token]) -> str:
    value = write(parts, (quote or '"') + "|")  # the tag may be in a cell of a Markdown table
    return value if quote else f'"{value}"'


def _escape(text: str, special: str) -> str:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    for character in special:
        text = text.replace(character, "&quot;" if character == '"' else f"&#{ord(character)};")
    return STARTS_TEMPLATE.sub("&#123;", text)


def _fit_charset(page: str, was_ascii: bool) -> str:
    """Pages are written as UTF-8, whatever charset they declare."""
    if page.isascii():
        return page
    others = [match for match in CHARSET.finditer(page) if match[1] and match[1].lower() not in ("utf-8", "utf8")]
    if others and was_ascii:
        return page.encode("ascii", "xmlcharrefreplace").decode()
    # Character references would not do: scripts and style sheets do not decode them.
    return splice(page, [(*match.span(1), "utf-8") for match in others])
