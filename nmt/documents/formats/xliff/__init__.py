"""XLIFF 1.x and 2.x. Targets that are missing, empty or untranslated copies are filled, and marked for review.

No other text is replaced, whatever its state: translators often write a target and leave its state as "new".
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nmt.documents.formats.common import combine, language_warnings, line_ending, line_number
from nmt.documents.formats.xliff.inline import CONTAINERS, InlineReader, is_translatable
from nmt.documents.formats.xliff.tree import ATTRIBUTE, Element, parse_xml, with_attributes
from nmt.documents.units import Document, ParseError, splice

_REVIEW_1 = {"state": "needs-review-translation", "state-qualifier": "mt-suggestion"}  # on the target
_REVIEW_2 = {"state": "translated", "subState": "nmt:needs-review"}  # on the segment; "reviewed" comes next
_UNTRANSLATED = ("new", "needs-translation", "initial")
_FINISHED = ("final", "signed-off", "reviewed")  # then an empty target is meant to be empty
_XML_SPACE = "http://www.w3.org/XML/1998/namespace space"
_OTHER_ENCODING = re.compile(r"""<\?xml[^>]*?encoding\s*=\s*["'](?!utf-8["'])([^"']*)""", re.IGNORECASE)

_Change = tuple[int, int, str]
_Test = Callable[[Element], bool]


class _Scope(NamedTuple):
    """What an element inherits."""

    translate: bool = True
    preserves_space: bool = False

    def within(self, element: Element) -> "_Scope":
        space = element.attributes.get(_XML_SPACE)
        return _Scope(is_translatable(element, self.translate), space == "preserve" if space else self.preserves_space)


class _Job(NamedTuple):
    sources: list[Document]
    changes: Callable[[list[str]], list[_Change]]  # given what each source renders


def parse(text: str, target_lang: str | None) -> Document:
    root, newline = parse_xml(text), line_ending(text)
    if root.name != "xliff":
        raise ParseError(line_number(text, root.start), f"this is not XLIFF, since its root is <{root.written_name}>")
    units = list(_units(root, _Scope()))
    holders = [one for unit, _ in units for one in unit.children("segment") or [unit]]
    translated = [one for one in holders if _has_target(one) and not _is_copy(one)]

    def is_open(holder: Element) -> bool:
        """In a file with translations, a copy that has no state may be one too, as "OK" often is."""
        state = _state(holder)
        is_untranslated = state in _UNTRANSLATED if state else not translated
        return not _has_target(holder) or (is_untranslated and _is_copy(holder))

    jobs = [
        job
        for unit, scope in units
        for job in (_jobs_2 if unit.name == "unit" else _jobs_1)(
            text, unit, scope, InlineReader(text, newline), is_open
        )
    ]

    is_version_2 = "srcLang" in root.attributes or root.attributes.get("version", "").startswith("2")
    name = "trgLang" if is_version_2 else "target-language"
    declared = {one: one.attributes.get(name) for one in ([root] if is_version_2 else root.children("file"))}
    undeclared = [element for element, language in declared.items() if jobs and not language]
    warnings = [one for code in dict.fromkeys(declared.values()) for one in language_warnings(code, target_lang)]
    if is_version_2 and undeclared and not target_lang:
        warnings.append("XLIFF 2 requires trgLang, which is missing; give target_lang")
    if count := sum(_state(one) in _UNTRANSLATED for one in translated):
        warnings.append(f"targets that are marked as untranslated but have text of their own stay: {count}")

    def assemble(outputs: list[str]) -> str:
        rest = iter(outputs)
        changes = [change for job in jobs for change in job.changes([next(rest) for _ in job.sources])]
        changes += [_set(element, {name: target_lang}) for element in undeclared if target_lang]
        if encoding := _OTHER_ENCODING.match(text):  # output is always UTF-8
            changes.append((*encoding.span(1), "UTF-8"))
        return splice(text, changes)

    return combine([source for job in jobs for source in job.sources], assemble, warnings)


def _units(element: Element, scope: _Scope) -> Iterator[tuple[Element, _Scope]]:
    scope = scope.within(element)
    if element.name not in ("trans-unit", "unit"):
        for child in element.children("file", "body", "group", "trans-unit", "unit"):
            yield from _units(child, scope)
    elif element.attributes.get("restype") != "x-gettext-domain-header":
        yield element, scope


def _jobs_1(text: str, unit: Element, scope: _Scope, reader: InlineReader, is_open: _Test) -> Iterator[_Job]:
    source, target = unit.child("seg-source") or _source(text, unit), unit.child("target")
    scope, state = scope.within(_source(text, unit)), _state(unit)
    if not scope.translate or _is_blank(source) or state in _FINISHED or unit.attributes.get("approved") == "yes":
        return
    segments = {one.attributes.get("mid"): one for one in _segments(source)}
    if not target or is_open(unit):
        parts, start = _segments(source) or [source], source.content_start

        def fill(outputs: list[str]) -> list[_Change]:
            changes = (
                (one.content_start - start, one.content_end - start, new)
                for one, new in zip(parts, outputs, strict=True)
            )
            return [_write_target(text, source, target, splice(text[start : source.content_end], changes), _REVIEW_1)]

        yield _Job([reader.read(one, *scope.within(one)) for one in parts], fill)
    elif gaps := [one for one in _segments(target) if _is_blank(one) and one.attributes.get("mid") in segments]:
        yield _Job(
            [reader.read(segments[one.attributes.get("mid")], *scope) for one in gaps],
            lambda outputs: [_set(target, _REVIEW_1), *map(_replace_content, gaps, outputs)],
        )


def _jobs_2(text: str, unit: Element, scope: _Scope, reader: InlineReader, is_open: _Test) -> Iterator[_Job]:
    def job(segment: Element, source: Element, message: Document) -> _Job:
        target = segment.child("target")
        return _Job([message], lambda new: [_set(segment, _REVIEW_2), _write_target(text, source, target, new[0], {})])

    for segment in unit.children("segment", "ignorable"):
        source = _source(text, segment)
        message = reader.read(source, *scope.within(source))
        is_wanted = segment.name == "segment" and not _is_blank(source) and (scope.translate or message.units)
        if is_wanted and _state(segment) not in _FINISHED and is_open(segment):
            yield job(segment, source, message)


def _source(text: str, parent: Element) -> Element:
    if not (source := parent.child("source")):
        raise ParseError(line_number(text, parent.start), f"<{parent.written_name}> has no <source>")
    return source


def _state(holder: Element) -> str | None:
    """A holder is the parent of a source and its target: a <trans-unit>, or a <segment> in version 2."""
    return (holder.child("target") or holder).attributes.get("state", holder.attributes.get("state"))


def _has_target(holder: Element) -> bool:
    return not all(map(_is_blank, holder.children("target")))


def _is_copy(holder: Element) -> bool:
    return len({tuple(side.text.split()) for side in holder.children("source", "target")}) == 1


def _segments(element: Element) -> list[Element]:
    """Version 1.2 marks them in <seg-source> and <target>."""
    return [
        segment
        for child in element.children(*CONTAINERS)
        for segment in ([child] if child.attributes.get("mtype") == "seg" else _segments(child))
    ]


def _is_blank(element: Element) -> bool:
    return all(
        not one.strip() if isinstance(one, str) else one.name in CONTAINERS and _is_blank(one)
        for one in element.content
    )


def _set(element: Element, attributes: dict[str, str]) -> _Change:
    return element.start, element.content_start, with_attributes(element.start_tag, attributes)


def _replace_content(element: Element, content: str, attributes: dict[str, str] | None = None) -> _Change:
    start_tag = with_attributes(element.start_tag, attributes or {})[:-1].removesuffix("/").rstrip()
    return element.start, element.end, f"{start_tag}>{content}</{element.written_name}>"


def _write_target(text: str, source: Element, target: Element | None, content: str, marks: dict[str, str]) -> _Change:
    """The target gets the source's xml:space, and the namespaces that its codes may use."""
    shared = (one for one in ATTRIBUTE.finditer(source.start_tag) if one[1].startswith(("xmlns", "xml:space")))
    attributes = {one[1]: one[2][1:-1].replace('"', "&quot;") for one in shared} | marks
    if target:
        return _replace_content(target, content, attributes)
    name = re.sub("[^:]*$", "target", source.written_name, count=1)
    before = text[max(source.start - 200, 0) : source.start]
    indent = before[len(before.rstrip()) :]
    return source.end, source.end, f"{indent}{with_attributes(f'<{name}>', attributes)}{content}</{name}>"
