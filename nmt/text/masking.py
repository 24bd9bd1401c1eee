"""A sentence as the model reads it: with stand-ins for its protected spans, and in ordinary letter case.

Putting protected spans back into a model's output: once each, whatever it wrote.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from rapidfuzz import fuzz

from nmt.text.alphabet import Alphabet
from nmt.text.normalization import truecase
from nmt.text.protected import (
    STAND_IN,
    TAG,
    WRITTEN_NUMBER,
    Span,
    digits_of,
    find_copies,
    is_a_word,
    is_checked,
    stand_in,
)
from nmt.text.sentences import Range
from nmt.text.words import RUN, is_inside_a_word, is_unspaced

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


_WORD = re.compile(r"\w+")
_UP_TO_A_WORDS_END = re.compile(r"(?<!\S)\S*\w")
_NEXT_WORD = re.compile(r"\w[\w-]*")
_ANY_STAND_IN = re.compile(r"(?:X(?<![A-Za-z].)|x(?<!\w.)) ?\d+")  # also where it was miscopied
_UNNAMED = re.compile(r"%[-+#0-9.*']*[a-zA-Z@]|\{(?:[:!][^{}]*)?\}")  # a program fills these in by their order
_COMPOUND = re.compile(r"-?[a-zA-ZÄÖÜ]")
_DETACHED_MARK = re.compile(r" [.,](?!\S)")
_LEAST_LIKENESS = 60  # of a rare word and the model's try at it, out of 100


def unmask(masked: Masked, output: str, needs_all: bool = True) -> tuple[str, list[str]]:
    """The text, and any warnings. A summary may leave out what it likes, so it never `needs_all`."""
    places, strays = _places(masked, output)
    missing = [span for span in masked.spans if span not in places] if needs_all else []
    if not (missing or masked.stand_ins):
        return output, []
    for span in missing:
        places[span] = _place_for(masked, span, output, places, strays)
    written = [span for span in places if span in missing or not is_checked(span)]
    written.sort(key=lambda span: (places[span], span))
    ordered = _with_tags_nested(masked, written)
    unnamed = [span for span in ordered if span.kind == "word" and _UNNAMED.search(masked.text_of(span))]
    warnings = ["span_inserted"] * bool(missing) + ["placeholders_reordered"] * (unnamed != sorted(unnamed))
    changes = [*zip(map(places.get, written), ordered, strict=True), *((stray, None) for stray in strays)]
    return _spliced(masked, output, sorted(changes, key=lambda change: change[0] or ())), warnings  # type: ignore[arg-type]


def _places(masked: Masked, output: str) -> tuple[dict[Span, Range], list[Range]]:
    """Where each span is, and the stand-ins that are repeated or miscopied."""
    places = find_copies(masked.plain, masked.spans, output)
    numbers, strays = list(places.values()), []
    for match in _ANY_STAND_IN.finditer(output) if masked.stand_ins else ():
        if (span := masked.stand_ins.get(match[0])) and span not in places:
            places[span] = match.span()
        elif span or (_is_free(match.span(), numbers) and match[0] not in masked.text):
            strays.append(match.span())
    return places, strays


def _is_free(place: Range, taken: Iterable[Range]) -> bool:
    return all(place[1] <= start or end <= place[0] for start, end in taken)


def _place_for(masked: Masked, span: Span, output: str, places: dict[Span, Range], strays: list[Range]) -> Range:
    """The model's failed try at a span, or else an empty range between two words."""
    if strays and not is_checked(span) and span not in masked.omitted:
        return strays.pop(0)
    taken = [*places.values(), *strays]
    is_a_number = span.kind in ("number", "amount")
    if is_a_number or is_checked(span):
        own = {*map(digits_of, WRITTEN_NUMBER.findall(masked.plain)), *_WORD.findall(masked.plain)}
        tries = [
            (fuzz.ratio(masked.text_of(span), one[0]), one.span())
            for one in (WRITTEN_NUMBER if is_a_number else _WORD).finditer(output)
            if _is_free(one.span(), taken) and own.isdisjoint((one[0], digits_of(one[0])))
        ]
        if tries and (is_a_number or max(tries)[0] >= _LEAST_LIKENESS):
            return max(tries)[1]
    at = _in_order(masked, span, output, places, _likely_offset(masked, span, output))
    at = next((end for start, end in taken if start < at < end), at)
    return at, at


def _likely_offset(masked: Masked, span: Span, output: str) -> int:
    """Beside a mark or a name that it touches in the source, or else as far through the words as it is there."""
    before, after = _runs(masked, 0, span.start), _runs(masked, span.end, len(masked.plain))
    if not before or not after:
        return len(output) if before else 0
    runs = list(RUN.finditer(output))
    for neighbour, side in ((after[0], 0), (before[-1], 1)):
        same = [run for run in runs if run[0] == neighbour]
        if len(same) == (before + after).count(neighbour) and not neighbour.islower():
            return same[before.count(neighbour) - side].span()[side]
    ends = [0, *(word.end() for word in (_UP_TO_A_WORDS_END.finditer(output) if " " in output else runs))]
    earlier, later = (sum(run[0].isalnum() for run in part) for part in (before, after))
    return ends[int((len(ends) - 1) * earlier / max(earlier + later, 1) + 0.5)]


def _in_order(masked: Masked, span: Span, output: str, places: dict[Span, Range], at: int) -> int:
    """The offset, moved so that the span keeps its neighbours, and a word after the one before if it had any."""
    earlier = max((other for other in places if other < span), default=None)
    later = min((other for other in places if other > span), default=None)
    if earlier and at <= (end := places[earlier][1]):
        word = _NEXT_WORD.search(output, end) if _WORD.search(masked.plain, earlier.end, span.start) else None
        at = word.end() if word else end
    if later and at > (start := places[later][0]):
        at = max(output.rfind(" ", 0, start), places[earlier][1] if earlier else 0)
    return at


def _runs(masked: Masked, start: int, end: int) -> list[str]:
    """The words and marks in a part of the source, but for its spans."""
    edges = [start, *(edge for span in masked.spans if start <= span.start < end for edge in span[:2]), end]
    return RUN.findall(" ".join(masked.plain[left:right] for left, right in zip(edges[::2], edges[1::2], strict=True)))


def _with_tags_nested(masked: Masked, spans: list[Span]) -> list[Span]:
    """If the model has crossed two tags, all tags take their places in the source's order."""

    def unmatched(order: Iterable[Span]) -> list[tuple[str, str]]:
        tags = [tag for span in order for tag in TAG.findall(masked.text_of(span))]
        stack: list[tuple[str, str]] = []
        for slash, name in (tag for tag in tags if ("/", tag[1]) in tags):
            stack.pop() if slash and stack[-1:] == [("", name)] else stack.append((slash, name))
        return stack

    tagged = [span for span in spans if TAG.search(masked.text_of(span))]
    if tagged == sorted(tagged) or unmatched(tagged) == unmatched(sorted(tagged)):
        return spans
    in_order = iter(sorted(tagged))
    return [next(in_order) if span in tagged else span for span in spans]


def _spliced(masked: Masked, output: str, changes: Sequence[tuple[Range, Span | None]]) -> str:
    """Each range is replaced by its span, or by nothing."""
    starts = [*(start for (start, _), _ in changes), len(output)]
    text = output[: starts[0]]
    for ((start, end), span), following in zip(changes, starts[1:], strict=True):
        after = output[end:following]
        if span is None:
            text = (text if after[:1].isalnum() else text.removesuffix(" ")) + after
            continue
        left, right = masked.touches(span)
        if start == end:
            text, after = _spaced(text, after)
        elif _COMPOUND.match(after) and not masked.plain.startswith("-", span.end):
            # Models take a stand-in for a noun, as in X1-Seite. That would lengthen an address, and a tag is no noun.
            is_no_noun = not is_a_word(span) and (right or text.rstrip().rpartition(" ")[2].islower())
            after = " " + after.removeprefix("-") if span.kind == "address" or is_no_noun else after
        if _DETACHED_MARK.match(after) and not _DETACHED_MARK.search(masked.plain):  # T5 often writes "X1 ."
            after = after[1:]
        if left and (not is_a_word(span) or RUN.findall(text)[-1:] == RUN.findall(masked.plain[: span.start])[-1:]):
            text = text.rstrip(" ")
        if right and (not is_a_word(span) or RUN.findall(after)[:1] == RUN.findall(masked.plain[span.end :])[:1]):
            after = after.lstrip(" ")
        text += masked.text_of(span) + after
    return text.strip(" ")


def _spaced(before: str, after: str) -> tuple[str, str]:
    """The text on each side of an inserted span."""
    if before and before[-1] not in " ([„" and not is_unspaced(before[-1]):
        before += " "
    if after and after[0] not in " .,:;!?)]" and not is_unspaced(after[0]):
        after = " " + after
    return before, after
