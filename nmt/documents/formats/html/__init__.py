"""HTML pages and fragments, and XHTML. Translations are spliced into the file's own text."""

from collections.abc import Sequence

from nmt.documents.formats.common import line_number
from nmt.documents.formats.html.elements import Run
from nmt.documents.formats.html.segmentation import build_document
from nmt.documents.formats.html.tokenizer import UNCLOSED, tokenize
from nmt.documents.formats.html.writer import fit_charset, write
from nmt.documents.units import Document, ParseError, TextUnit


def parse(text: str, target_lang: str | None) -> Document:
    tokens = tokenize(text, 0, len(text))
    if tokens and tokens[-1].name == UNCLOSED:
        start = tokens[-1].start
        raise ParseError(line_number(text, start), f"{text[start : start + 20].split()[0]} is never closed")
    document = build_document(text, [Run(tokens, write)])

    def render(translations: Sequence[TextUnit]) -> str:
        return fit_charset(document.render(translations), was_ascii=text.isascii())

    return Document(document.units, render)
