"""The syntax of template languages, such as Jinja, Handlebars, ERB and PHP, which no HTML parser knows."""

import re

from nmt.documents.formats.html.elements import Kind, Token

_DELIMITERS = [("{{{", "}}}"), ("{{", "}}"), ("{%", "%}"), ("{#", "#}"), ("${", "}"), ("<%", "%>"), ("<?", "?>")]
# A search ends at the next opening delimiter, which keeps the time linear, and at the end of a quoted code sample.
TEMPLATE = "|".join(
    rf"{re.escape(opening)}(?s:(?!{re.escape(opening)}|</(?:code|pre|tt)>).)*?{re.escape(closing)}"
    for opening, closing in _DELIMITERS
)
STATEMENT = re.compile(r"\{%|<%(?![=-])|<\?(?!=)|\{\{[-~\s]*(?:[#/^<%]|(?:if|else|end|range|with)\b)")

OUTSIDE_SCRIPTS = re.compile(
    rf"(?is:<!--.*?(?:-->|$)|<(script|style)\b[^<>]*+(?<!/)>.*?(?:</\1|$))|(?P<template>{TEMPLATE})"
)


def mask_templates(text: str) -> str:
    """Put filler of the same length in place of template syntax, whose quotes and brackets would end a tag."""

    def filler(match: re.Match[str]) -> str:
        if not match["template"]:
            return match[0]
        is_value = not STATEMENT.match(match[0]) or text.endswith("=", 0, match.start())
        return ("x" if is_value else " ") * len(match[0])

    return OUTSIDE_SCRIPTS.sub(filler, text)


def template_token(match: re.Match[str], offset: int = 0) -> Token:
    """An expression is read as a word. A statement ends the unit, so that no word moves to another branch."""
    kind: Kind = "block" if STATEMENT.match(match[0]) else "empty" if match[0].startswith("{#") else "placeholder"
    return Token(kind, offset + match.start(), offset + match.end())
