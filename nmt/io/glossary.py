"""A glossary's entries, from a TSV or CSV file or from a mapping."""

import unicodedata
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from nmt.errors import UserError
from nmt.io.lines import display_name, read_lines
from nmt.io.tables import QUOTED, Table
from nmt.log import log

_LONGEST_TERM = 200  # characters
_MOST_LINES = 1_000_000


class GlossaryEntry(NamedTuple):
    source: str
    target: str
    place: str  # for messages


def normalize_term(text: str) -> str:
    """With single spaces and composed accents."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def glossary_from_mapping(terms: Mapping[str, str]) -> list[GlossaryEntry]:
    if strange := [pair for pair in terms.items() if not all(isinstance(term, str) for term in pair)]:
        raise UserError(f"a glossary maps text to text, not {strange[0][0]!r} to {strange[0][1]!r}")
    return [
        _entry(normalize_term(source), normalize_term(target), f"the glossary, at {source[:40]!r}")
        for source, target in terms.items()
    ]


def read_glossary(path: str) -> list[GlossaryEntry]:
    """Always UTF-8: a spreadsheet's encoding is seldom the input's."""
    name, lines = display_name(path), list(islice(read_lines(path, has_encoding_key=False), _MOST_LINES + 1))
    if len(lines) > _MOST_LINES:
        raise UserError(f"{name} has over {_MOST_LINES:,} lines, which is too many for a glossary")
    table = Table(("" if line.startswith("# ") else line.rstrip(" ") for line in lines), name)
    if not table.sample:
        raise UserError(f"{name} has a header and no terms" if table.header else f"{name} has no row of two terms")
    entries, separator = [], table.separator
    for number, source, target, has_stray_tab in table.pairs():
        place, terms = f"{name}, line {number}", (source.strip(), target.strip())
        if any("\n" in term and separator in term for term in (source, target)):
            raise UserError(f'{place} opens a quote that runs into the next row; write a lone quote as """"')
        if separator == "\t":  # a term in quotes is meant without them, whatever the other rows do
            terms = (_unquoted(terms[0]), _unquoted(terms[1]))
        elif _has_bare_separator(lines[number - 1], separator):
            raise UserError(f"{place} may have {separator!r} within a term; put such a term in quotes")
        if has_stray_tab:
            log.warning(f"{place} has more columns than the others, and is read as {terms[0]!r} and {terms[1]!r}.")
        entries.append(_entry(normalize_term(terms[0]), normalize_term(terms[1]), place))
    return entries


def _unquoted(term: str) -> str:
    return term[1:-1].replace('""', '"') if len(term) > 2 and QUOTED.fullmatch(term) else term


def _has_bare_separator(line: str, separator: str) -> bool:
    """As in `Smith, John,Schmidt`, where one comma has a space after it and the other none."""
    return len({cell[0] == " " for cell in QUOTED.sub("x", line).split(separator)[1:3] if cell.strip()}) > 1


def _entry(source: str, target: str, place: str) -> GlossaryEntry:
    if not (source and target):
        raise UserError(f"{place} has no {'target' if source else 'source'} term; add it, or take the entry out")
    if max(len(source), len(target)) > _LONGEST_TERM:
        raise UserError(f"{place} has a term of over {_LONGEST_TERM} characters; shorten it, or close its quotes")
    if odd := [one for one in source + target if unicodedata.category(one) in ("Cc", "Cs")]:
        raise UserError(f"{place} holds the character {odd[0]!r}; take it out, or save the file as UTF-8")
    return GlossaryEntry(source, target, place)
