"""Escapes a translation for HTML, and keeps the page's charset true."""

import re

from nmt.documents.formats.html.elements import Token
from nmt.documents.units import splice

CHARSET = re.compile(
    r"""<!--.*?(?:-->|$)|(?:<meta\b[^<>]*?\bcharset|<\?xml\b[^<>]*?\bencoding)\s*=\s*["']?([\w.:-]+)""", re.I | re.S
)
STARTS_TEMPLATE = re.compile(r"\{(?=[{%#]|$)|(?<=\$)\{|^\{")


def write(parts: list[str | Token], special: str = "") -> str:
    return "".join(_escape(part, special) if isinstance(part, str) else part.markup for part in parts)


def write_attribute(quote: str, parts: list[str | Token]) -> str:
    value = write(parts, (quote or '"') + "|")  # the tag may be in a cell of a Markdown table
    return value if quote else f'"{value}"'


def _escape(text: str, special: str) -> str:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    for character in special:
        text = text.replace(character, "&quot;" if character == '"' else f"&#{ord(character)};")
    return STARTS_TEMPLATE.sub("&#123;", text)


def fit_charset(page: str, was_ascii: bool) -> str:
    """Pages are written as UTF-8, whatever charset they declare."""
    if page.isascii():
        return page
    others = [match for match in CHARSET.finditer(page) if match[1] and match[1].lower() not in ("utf-8", "utf8")]
    if others and was_ascii:
        return page.encode("ascii", "xmlcharrefreplace").decode()
    # Character references would not do: scripts and style sheets do not decode them.
    return splice(page, [(*match.span(1), "utf-8") for match in others])
