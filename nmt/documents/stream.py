"""Translating documents as one stream of lines, so that they share batches."""

import re
import textwrap
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from nmt.decode.processing.hypotheses import Hypothesis
from nmt.decode.translator import Translator
from nmt.documents.formats import parse_document
from nmt.documents.minimal_edits import render_corrections
from nmt.documents.tagged_line import TaggedLine
from nmt.documents.units import ParseError
from nmt.errors import UserError
from nmt.io.lines import MAX_LINE_BYTES
from nmt.log import log

Search = Callable[[Iterator[str]], Iterable[Hypothesis]]  # from lines to the best hypothesis of each

_GROUP_CHARACTERS = 8_000_000  # documents of this total size share their equal lines, which bounds the memory
_LINE_NUMBER = re.compile(r"line (\d+)(?: of the input)?")
# The options that only make sense line by line, and the value with which each is off.
_LINE_OPTIONS: dict[str, Any] = {"nbest": 1, "format": "text", "raw": False, "alignments": False, "target_prefix": ""}
_LINE_OPTIONS |= dict.fromkeys(("target", "target_prefixes", "factors", "columns"))


def line_option(options: Mapping[str, Any]) -> str | None:
    """The first option in use, if any, that a document cannot take."""
    return next((name for name, off in _LINE_OPTIONS.items() if options.get(name, off) != off), None)


def split_target_lang(translator: object, target_lang: str | None) -> tuple[str | None, str | None]:
    """The documents' language, and the search's `target_lang`. A model may know its language, or take none."""
    if not isinstance(translator, Translator):
        return target_lang, target_lang
    spec = translator.spec
    return target_lang or spec.usage.target_lang, target_lang if spec.takes_target_lang else None


class Source:
    """A parsed document, with a line for each of its text units."""

    def __init__(self, name: str, text: str, format: str, target_lang: str | None) -> None:
        try:
            self.document = parse_document(text, format, target_lang)
        except ParseError as error:
            raise UserError(f"{name}, {error}") from error
        self.name, self.text, self.format = name, text, format
        self.lines = list(map(TaggedLine, self.document.units))
        for line in self.lines:
            if len(line.text.encode(errors="replace")) > MAX_LINE_BYTES:
                raise UserError(f"{_place(name, line.text)} is over 1 MB; split it into paragraphs")


class DocumentStream:
    def __init__(self, search: Search) -> None:
        self._search, self._warnings, self._first_places = search, Counter[str](), dict[str, str]()

    def translate(self, sources: Iterable[Source]) -> Generator[str, None, None]:
        """Yield each document's translation, in order. The sources are read lazily."""
        remaining = iter(sources)
        for first in remaining:
            yield from self._translate_group(_group(chain([first], remaining)))

    def log_warnings(self) -> None:
        if counts := self._warnings.most_common():
            parts = (f"{name} in {total:,} (first in {self._first_places[name]})" for name, total in counts)
            log.warning(f"Some text units have warnings: {', '.join(parts)}.")

    def _translate_group(self, sources: Iterator[Source]) -> Iterator[str]:
        sent: list[tuple[str, str]] = []  # each distinct line, after the name of its first document
        results: dict[str, Hypothesis] = {}
        waiting = deque[tuple[Source, int]]()  # with the number of results that each waits for

        def lines() -> Iterator[str]:
            seen = {""}
            for source in sources:
                new = [text for text in dict.fromkeys(line.text for line in source.lines) if text not in seen]
                seen.update(new)
                sent.extend((source.name, text) for text in new)
                waiting.append((source, len(sent)))
                yield from new

        def finished() -> Iterator[str]:
            while waiting and waiting[0][1] <= len(results):
                yield self._render(waiting.popleft()[0], results)

        try:
            for number, best in enumerate(self._search(lines())):
                results[sent[number][1]] = best
                yield from finished()
        except UserError as error:
            if not (found := _LINE_NUMBER.match(str(error))):
                raise
            raise UserError(_place(*sent[int(found[1]) - 1]) + str(error)[found.end() :]) from None
        yield from finished()

    def _render(self, source: Source, results: Mapping[str, Hypothesis]) -> str:
        for warning in source.document.warnings:
            log.warning(f"{source.name}: {warning}.")
        translations = []
        for unit, line in zip(source.document.units, source.lines, strict=True):
            best = results[line.text] if line.text else None
            restored = line.restore(best.text) if best else unit
            translations.append(unit if restored is None else restored)
            for warning in ["untranslated"] if restored is None else best.warnings if best else ():
                self._warnings[warning] += 1
                if warning not in self._first_places:
                    self._first_places[warning] = _place(source.name, line.text)
        if results and next(iter(results.values())).known_edits is not None:  # they are a corrector's
            return render_corrections(source.document, translations, source.format)
        return source.document.render(translations)


def _group(sources: Iterator[Source]) -> Iterator[Source]:
    size = 0
    for source in sources:
        yield source
        if (size := size + len(source.text)) >= _GROUP_CHARACTERS:
            return


def _place(name: str, line: str) -> str:
    """A unit has no line number, so its first words say where it is."""
    words = " ".join(re.sub(r"</?\d+/?>|\u200b", "", line[:200]).split())
    return f"{name}, at {textwrap.wrap(words, 40)[0] if words else words!r}"
