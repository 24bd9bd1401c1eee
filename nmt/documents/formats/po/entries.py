"""The entries of a gettext catalogue as polib reads them, with their offsets, since polib rewraps all that it saves."""

import codecs
import re
from itertools import pairwise, zip_longest
from types import SimpleNamespace
from typing import Any, NamedTuple

import polib

from nmt.documents.formats.common import Line, split_lines
from nmt.documents.units import ParseError

# polib takes a string's quotes on trust, and would read msgstr "a as empty.
_STRING_LINE = re.compile(r'(?:msg[^"]++)?"(?:[^"\\]++|\\[abfnrtv"\\0-7]|\\x[0-9a-fA-F]{2})*+"')
_RARE_ESCAPES = re.compile(r"\\\\|((?:\\(?:a|[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2}))++)")  # which polib leaves as they are
_EXPECTED = 'expected an entry such as msgid "Open" and then msgstr "", with \\" for a quote and \\\\ for a backslash'


class Entry(NamedTuple):
    sources: list[str]  # the singular, and any plural
    targets: list[str]
    target_range: tuple[int, int]
    flags: list[str]
    flag_line: Line  # or the line before which one belongs
    is_header: bool


class _Catalogue(polib.POFile):
    def find(self, *args: Any, **options: Any) -> None:
        """polib takes out the header that it finds. Here that stays an entry, with a line number."""


def read_entries(text: str) -> list[Entry]:
    """Obsolete entries are left out."""
    lines = split_lines(text)
    # A last entry marks the end, and shows if the one before it is cut short.
    cleaned = [*map(_for_polib, lines), 'msgid ""', 'msgstr ""']
    keywords = [(number, line) for number, line in enumerate(cleaned, 1) if line.startswith("msg")]
    for (number, line), (_, following) in pairwise(keywords):  # polib would name the next entry's line
        if line.startswith("msgid") and re.match(r"msg(?:id|ctxt)\b", following):
            raise ParseError(number, 'this entry has no msgstr; add msgstr ""')
    # Given a string, polib would open any file of that name, and end a line at U+2028 too.
    content: Any = SimpleNamespace(splitlines=lambda: cleaned)
    try:
        catalogue = polib.pofile(content, encoding="utf-8", klass=_Catalogue)
    except OSError as error:
        raise ParseError(min(int(re.findall(r"\d+", str(error))[0]), len(lines)), _EXPECTED) from None
    return [
        _locate(entry, lines[max(entry.linenum or 0, 1) - 1 : (following.linenum or 0) - 1])
        for entry, following in pairwise(catalogue)
        if not entry.obsolete
    ]


def _for_polib(line: Line) -> str:
    """Comments are left out, since polib rejects some that gettext allows. Flags and obsolete entries stay."""
    if re.match(r'#,|#~\s*+[m"]', line.text):
        return f"{line.text[:2]} {line.text[2:]}"
    if not line.text or line.text[0] == "#":
        return "#" * line.text.startswith("#|")  # which must be within its entry's lines
    if not _STRING_LINE.fullmatch(line.text):
        raise ParseError(line.number, _EXPECTED)
    return _RARE_ESCAPES.sub(lambda found: polib.escape(_decode(found[1])) if found[1] else found[0], line.text)


def _decode(escapes: str) -> str:
    latin = codecs.decode(escapes, "unicode_escape")
    return latin if "\ufffd" in (decoded := latin.encode("latin-1").decode(errors="replace")) else decoded


def _locate(entry: polib.POEntry, lines: list[Line]) -> Entry:
    sources = [entry.msgid, entry.msgid_plural] if entry.msgstr_plural else [entry.msgid]
    targets = list(entry.msgstr_plural.values()) or [entry.msgstr]
    keywords = [line for line in lines if line.text.startswith(("msgid", "msgstr"))]
    plural = ["msgid_plural", *(f"msgstr[{form}]" for form in range(len(targets)))]
    for line, keyword in zip_longest(keywords, ["msgid", *(plural if entry.msgstr_plural else ["msgstr"])]):
        if not line or line.text.partition('"')[0].strip() != keyword:  # polib lets a repeat replace the first
            raise ParseError((line or lines[0]).number, _EXPECTED)
    end = next(line.end for line in reversed(lines) if line.text.startswith(("msg", '"')))
    flag_lines = [line for line in lines if line.text.startswith("#,")]  # gettext may read only the last
    flag_line = flag_lines[-1] if flag_lines else next(line for line in lines if line.text.startswith(("#|", "msg")))
    flags, is_header = " ".join(entry.flags).split(), sources == [""] and entry.msgctxt is None
    return Entry(sources, targets, (keywords[len(sources)].start, end), flags, flag_line, is_header)
