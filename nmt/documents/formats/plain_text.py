"""Plain text, as in a folder's .txt files. Each line is a text unit."""

from nmt.documents.units import Document, to_markup


def parse(text: str, target_lang: str | None) -> Document:
    return Document([[line] for line in text.split("\n")], lambda units: "\n".join(map(to_markup, units)))
