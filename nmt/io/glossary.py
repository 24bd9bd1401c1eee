"""Reading a glossary from a TSV or CSV file, or from a mapping."""

import unicodedata
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from nmt.errors import UserError
from nmt.io.lines import display_name, read_lines
from nmt.io.tables import QUOTED, Table
from nmt.log import log

_MAX_TERM_LENGTH = 200
_MAX_LINES = 1_000_000


class GlossaryEntry(NamedTuple):
    source: str
    target: str
    place: str  # file and line, for error messages


def normalize_term(text: str) -> str:
    """Collapse whitespace and apply NFC."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def glossary_from_mapping(terms: Mapping[str, str]) -> list[GlossaryEntry]:
    if invalid := [pair for pair in terms.items() if not all(isinstance(term, str) for term in pair)]:
        raise UserError(f"a glossary maps text to text, not {invalid[0][0]!r} to {invalid[0][1]!r}")
    return [
        _checked_entry(normalize_term(source), normalize_term(target), f"the glossary, at {source[:40]!r}")
        for source, target in terms.items()
    ]


def read_glossary(path: str) -> list[GlossaryEntry]:
    """Read a UTF-8 file. The `encoding` option does not apply: a spreadsheet's encoding is seldom the input's."""
    name, lines = display_name(path), list(islice(read_lines(path, has_encoding_option=False), _MAX_LINES + 1))
    if len(lines) > _MAX_LINES:
        raise UserError(f"{name} has over {_MAX_LINES:,} lines, which is too many for a glossary")
    table = Table(("" if line.startswith("# ") else line.rstrip(" ") for line in lines), name)
    if not table.sample:
        raise UserError(f"{name} has a header and no terms" if table.header else f"{name} has no row of two terms")
    entries, separator = [], table.separator
    for number, source, target, has_stray_tab in table.pairs():
        place, terms = f"{name}, line {number}", (source.strip(), target.strip())
        if any("\n" in term and separator in term for term in (source, target)):
            raise UserError(f'{place} opens a quote that runs into the next row; write a lone quote as """"')
        if separator == "\t":  # unquote a term even if the other rows have no quoting
            terms = (_unquote(terms[0]), _unquote(terms[1]))
        elif _has_bare_separator(lines[number - 1], separator):
            raise UserError(f"{place} may have {separator!r} within a term; put such a term in quotes")
        if has_stray_tab:
            log.warning(f"{place} has more columns than the others, and is read as {terms[0]!r} and {terms[1]!r}.")
        entries.append(_checked_entry(normalize_term(terms[0]), normalize_term(terms[1]), place))
    return entries


def _unquote(term: str) -> str:
    return term[1:-1].replace('""', '"') if len(term) > 2 and QUOTED.fullmatch(term) else term


def _has_bare_separator(line: str, separator: str) -> bool:
    """Detect an unquoted separator, as in `Smith, John,Schmidt`, where only one comma has a space after it."""
    return len({cell[0] == " " for cell in QUOTED.sub("x", line).split(separator)[1:3] if cell.strip()}) > 1


def _checked_entry(source: str, target: str, place: str) -> GlossaryEntry:
    if not (source and target):
        raise UserError(f"{place} has no {'target' if source else 'source'} term; add it, or remove the entry")
    if max(len(source), len(target)) > _MAX_TERM_LENGTH:
        raise UserError(f"{place} has a term of over {_MAX_TERM_LENGTH} characters; shorten it, or close its quotes")
    if controls := [char for char in source + target if unicodedata.category(char) in ("Cc", "Cs")]:
        raise UserError(f"{place} holds the character {controls[0]!r}; remove it, or save the file as UTF-8")
    return GlossaryEntry(source, target, place)
