"""gettext catalogues and templates. Each empty msgstr is filled, and its entry is marked fuzzy."""

import re
from collections import Counter
from gettext import c2py
from typing import NamedTuple

import polib
from babel.core import UnknownLocaleError
from babel.messages.plurals import get_plural

from nmt.documents.formats.common import combine, language_warnings, line_ending, line_number
from nmt.documents.formats.messages.accelerators import accelerator_marks, parse_label
from nmt.documents.formats.messages.syntax import GETTEXT_FORMATS, Syntax, union
from nmt.documents.formats.po.entries import Entry, read_entries
from nmt.documents.units import Document, ParseError, splice
from nmt.text.languages import base_language

_Change = tuple[int, int, str]
_PLURAL_FORMS = re.compile(r"nplurals\s*=\s*([1-9]\d?)\s*;\s*plural\s*=([^;]+)")
_ENGLISH_PLURALS = "nplurals=2; plural=(n != 1);"


class _Plurals(NamedTuple):
    forms: int
    singular: int  # the form that n=1 takes
    is_only_for_one: bool  # in Russian, that form serves 21 too


def parse(text: str, target_lang: str | None) -> Document:
    entries, newline = read_entries(text), line_ending(text)
    old_header = next((entry for entry in entries if entry.is_header), None)
    untranslated = [entry for entry in entries if entry.sources[0] and not all(entry.targets)]
    needs_plurals = any(len(entry.sources) > 1 for entry in entries)
    header = _complete_header(old_header.targets[0] if old_header else "", target_lang, needs_plurals)
    try:
        plurals = _read_plurals(_get(header, "Plural-Forms") if needs_plurals else _ENGLISH_PLURALS)
    except (ValueError, ArithmeticError):
        line = line_number(text, text.find("Plural-Forms"))
        raise ParseError(line, f"Plural-Forms is not valid; it should read like {_ENGLISH_PLURALS}") from None
    marks = accelerator_marks(entry.sources[0] for entry in entries)

    def assemble(outputs: list[str]) -> str:
        rest, changes = iter(outputs), list[_Change]()
        for entry in untranslated:
            changes += _mark_fuzzy(entry, newline)
            targets = _fill(entry, [next(rest) for _ in entry.sources], plurals)
            changes.append((*entry.target_range, _format(targets, newline, wraps="no-wrap" not in entry.flags)))
        field = _format(header, newline, wraps=False)
        if old_header and [header] != old_header.targets:
            changes.append((*old_header.target_range, field))
        return f'msgid ""{newline}{field}{newline * 2}' * bool(entries and not old_header) + splice(text, changes)

    messages = [parse_label(one, _syntax(entry), marks) for entry in untranslated for one in entry.sources]
    return combine(messages, assemble, language_warnings(_get(header, "Language"), target_lang))


def _syntax(entry: Entry) -> Syntax | None:
    names = (flag.removeprefix("possible-").removesuffix("-format") for flag in entry.flags if flag.endswith("-format"))
    syntaxes = [GETTEXT_FORMATS[name] for name in names if name in GETTEXT_FORMATS]
    return union(syntaxes) if syntaxes else None


def _mark_fuzzy(entry: Entry, newline: str) -> list[_Change]:
    if "fuzzy" in entry.flags:
        return []
    if entry.flag_line.text.startswith("#,"):
        return [(entry.flag_line.start + 2, entry.flag_line.start + 2, " fuzzy,")]
    return [(entry.flag_line.start, entry.flag_line.start, f"#, fuzzy{newline}")]


def _fill(entry: Entry, translations: list[str], plurals: _Plurals) -> str | dict[int, str]:
    """The msgstr, or each plural form. Those that have text keep it."""
    if len(translations) == 1:
        return translations[0]
    written = {form: text for form, text in enumerate(entry.targets) if text}
    forms = dict.fromkeys(range(max([plurals.forms - 1, *written]) + 1), translations[1])
    if _singular_fits(entry, plurals):
        forms[plurals.singular] = translations[0]
    return forms | written


def _format(targets: str | dict[int, str], newline: str, wraps: bool) -> str:
    entry = polib.POEntry(msgstr=targets) if isinstance(targets, str) else polib.POEntry(msgstr_plural=targets)
    _, *lines, _ = entry.__unicode__(wrapwidth=78 if wraps else 0).split("\n")  # after the msgid
    return newline.join(lines).replace("\a", r"\a")


def _singular_fits(entry: Entry, plurals: _Plurals) -> bool:
    """`One file` cannot stand for `%d files` in a form that serves 21 too, nor where Python's % wants the number."""
    if not (syntax := _syntax(entry)):
        return True
    numbered = [syntax.number(source) for source in entry.sources]
    singular, plural = ({found[0] for found in syntax.directives(text)} for text, _ in numbered)
    may_omit = plurals.is_only_for_one and (syntax.allows_numbers or not numbered[1][1])
    return singular == plural or (may_omit and singular < plural)


def _read_plurals(rule: str) -> _Plurals:
    if not (found := _PLURAL_FORMS.search(rule)):
        raise ValueError(rule)
    form_of = c2py(found[2].strip())
    uses = Counter(map(form_of, range(1000)))
    if not uses.keys() <= set(range(int(found[1]))):
        raise ValueError(rule)
    return _Plurals(int(found[1]), form_of(1), uses[form_of(1)] == 1)


def _complete_header(header: str, target_lang: str | None, needs_plurals: bool) -> str:
    """Fill in what a template leaves open, and make the charset true. The rest stays."""
    if not re.search(r"charset=utf-8\b", _get(header, "Content-Type"), re.IGNORECASE):
        header = _set(header, "Content-Type", "text/plain; charset=UTF-8")
    if _get(header, "Content-Transfer-Encoding") == "ENCODING":
        header = _set(header, "Content-Transfer-Encoding", "8bit")
    if target_lang and not _get(header, "Language"):
        header = _set(header, "Language", target_lang.replace("-", "_"))
    rule = _get(header, "Plural-Forms")
    if "INTEGER" in rule or "EXPRESSION" in rule or (needs_plurals and not rule):
        header = _set(header, "Plural-Forms", _plural_rule(target_lang or _get(header, "Language")))
    return header


def _plural_rule(language: str) -> str:
    for code in (language.replace("-", "_"), base_language(language) or ""):
        try:
            return get_plural(code or "en").plural_forms
        except (UnknownLocaleError, ValueError):
            continue
    return _ENGLISH_PLURALS


def _get(header: str, name: str) -> str:
    return found[1].strip() if (found := re.search(rf"(?im)^{name}:(.*)", header)) else ""


def _set(header: str, name: str, value: str) -> str:
    changed, count = re.subn(rf"(?im)^{name}:.*", f"{name}: {value}", header)
    return changed if count else (header and header.removesuffix("\n") + "\n") + f"{name}: {value}\n"
