"""What the cells of a header call the source and the target."""

import re
from collections.abc import Iterable, Sequence

_USUAL = (("src", "tgt"), ("source", "target"))
_QUALIFIER = re.compile(r"([ _-]?(term|text|word|phrase|sentence)s?)?( \(.*\))?$")
_ROLES = dict.fromkeys(["source", "src", "term", "terms", "original"], "source")
_ROLES |= dict.fromkeys(["target", "tgt", "trg", "translation", "translations"], "target")
# Each word is the names of one language.
_LANGUAGES = """ar/arabic cs/czech da/danish de/german/deutsch el/greek en/english/englisch/anglais es/spanish/español
    fi/finnish fr/french/français he/hebrew hi/hindi hu/hungarian it/italian/italiano ja/japanese ko/korean nl/dutch
    pl/polish pt/portuguese ro/romanian ru/russian sv/swedish tr/turkish uk/ukrainian vi/vietnamese zh/chinese"""
_LANGUAGE_OF = {name: names for names in _LANGUAGES.split() for name in names.split("/")}
_CODE = re.compile(r"[a-z]{2}([-_]\w\w)?", re.IGNORECASE)
_CODES_THAT_ARE_WORDS = {"da", "el", "es", "he", "hi", "it", "ja"}


def find_names(cells: Iterable[str], names: Sequence[str] | None) -> list[int] | None:
    """Where `names`, or else the usual ones, stand."""
    folded = [cell.strip().casefold() for cell in cells]
    for pair in [[name.casefold() for name in names]] if names else _USUAL:
        if all(name in folded for name in pair):
            return [folded.index(name) for name in pair]
    return None


def headings(cells: Sequence[str]) -> dict[str, int]:
    """Each role and each language that the cells name, with the first column that does."""
    found: dict[str, int] = {}
    for column, cell in enumerate(cells):
        if len(text := cell.strip().casefold()) < 100:
            stem = _QUALIFIER.sub("", text, count=1) or text
            if heading := _ROLES.get(stem) or _LANGUAGE_OF.get(re.sub(r"[-_]\w\w$", "", stem)):
                found.setdefault(heading, column)
    return found


def named_columns(cells: Sequence[str]) -> list[int]:
    """Those of source and target, or else those of two or more languages. Empty if the cells are no header."""
    found = headings(cells)
    if "source" in found and "target" in found:
        return [found["source"], found["target"]]
    languages = [column for heading, column in found.items() if heading not in ("source", "target")]
    names = [cells[column].strip() for column in languages]
    are_words = all(name.lower() in _CODES_THAT_ARE_WORDS and not name.isupper() for name in names)
    return languages if len(languages) > 1 and not (are_words and cells[0].strip() == names[0]) else []


def without_codes(cells: list[str], below: Sequence[list[str]]) -> list[str]:
    """A wide table may give its languages in every row, and then those of the first row are no headings."""
    if len(cells) < 3 or not below:
        return cells
    columns = (["".join(row[index : index + 1]).strip() for row in below] for index in range(len(cells)))
    are_codes = (all(_CODE.fullmatch(one) or headings([one]) for one in column) for column in columns)
    return ["" if is_code else cell for cell, is_code in zip(cells, are_codes, strict=True)]
