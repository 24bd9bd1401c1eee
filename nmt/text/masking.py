"""A sentence as the model reads it: with stand-ins for its protected spans, and in ordinary letter case."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from nmt.text.alphabet import Alphabet
from nmt.text.normalisation import truecase
from nmt.text.protected import STAND_IN, Span, find_copies, is_a_word, is_checked, stand_in
from nmt.text.words import is_inside_a_word

_OPENERS, _CLOSERS = "\"'“„‘«([", "\"'”“’»)]"
_LEFT_BY_AN_OMISSION = re.compile(r" (?=[.,:;!?])|^[ .,:;]+")


class Masked:
    __slots__ = ("_alphabet", "is_in_capitals", "omitted", "plain", "spans", "stand_ins", "text")

    def __init__(
        self,
        plain: str,
        alphabet: Alphabet,
        spans: Sequence[Span] = (),
        is_in_capitals: bool = False,
        omitted: Collection[Span] = (),
    ) -> None:
        """`plain` is the normalised sentence. `text` is what the model reads, which lacks the `omitted` spans."""
        self.plain, self.spans, self.omitted = plain, spans, omitted
        self._alphabet, self.is_in_capitals = alphabet, is_in_capitals
        hidden = [span for span in spans if not is_checked(span) and span not in omitted]
        self.stand_ins = {stand_in(number): span for number, span in enumerate(hidden, 1)}
        self.text = self._masked() if hidden or omitted or is_in_capitals else plain

    def _masked(self) -> str:
        names, parts, position = {span: name for name, span in self.stand_ins.items()}, [], 0
        for span in self.spans:
            left, right = (False, False) if is_checked(span) else self.touches(span)
            shown = self.text_of(span) if is_checked(span) else names.get(span, "")
            parts += [self._in_ordinary_case(position, span.start), " " * left, shown, " " * right]
            position = span.end
        text = " ".join("".join([*parts, self._in_ordinary_case(position, len(self.plain))]).split())
        return _LEFT_BY_AN_OMISSION.sub("", text) if self.omitted else text

    def _in_ordinary_case(self, start: int, end: int) -> str:
        text = self.plain[start:end]
        return truecase(text, self._alphabet.usual_case, start == 0) if self.is_in_capitals else text

    def text_of(self, span: Span) -> str:
        return self.plain[span.start : span.end]

    def touches(self, span: Span) -> tuple[bool, bool]:
        """On each side, whether its stand-in needs a space that the source lacks."""
        before, after = self.plain[span.start - 1] if span.start else " ", self.plain[span.end : span.end + 1] or " "
        return is_inside_a_word(before) or (before in ".,:;!?" and not is_a_word(span)), is_inside_a_word(after)

    def with_stand_ins(self, target: str) -> str:
        """For the start of a translation that a user gives."""
        parts = []
        for name, span in self.stand_ins.items():
            before, found, after = target.partition(self.text_of(span))
            if found:
                left, right = self.touches(span)
                parts += [before, " " * left, name, " " * right]
                target = after
        return " ".join("".join([*parts, target]).split()) if parts else target

    def missing(self, output: str) -> list[Span]:
        """The spans that the model was given, in either form, and has not written."""
        written = STAND_IN.findall(output) if self.stand_ins else ()
        lost = [span for name, span in self.stand_ins.items() if name not in written]
        copies = find_copies(self.plain, self.spans, output)
        return lost + [span for span in self.spans if is_checked(span) and span not in copies]

    def for_a_retry(self, missing: Sequence[Span]) -> "Masked | None":
        """A number or a rare word gets a stand-in. A stand-in that failed is left out, as it may mislead the model."""
        if all(span.kind == "amount" for span in missing):
            return None
        spans: list[Span] = []
        omitted, starts = set(self.omitted), {span.start for span in self.spans}
        for span in self.spans:
            start, end, kind = span
            before = self.plain[start - 1] if start > (spans[-1].end if spans else 0) else " "
            after = self.plain[end] if end < len(self.plain) and end not in starts else " "
            if span in missing and kind == "number":  # with its currency sign, which models drop from a stand-in
                span = Span(start - (unicodedata.category(before) == "Sc"), end, "amount")
            elif span in missing and kind == "rare":
                span = Span(start, end, "word")
            elif span in missing and kind != "amount":  # without that, a model makes one up
                is_quoted = before in _OPENERS and after in _CLOSERS
                omitted.add(span := Span(start - is_quoted, end + is_quoted, kind))
            spans.append(span)
        return Masked(self.plain, self._alphabet, spans, self.is_in_capitals, omitted)
