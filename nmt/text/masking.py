"""Mask a sentence's protected spans with placeholders, and put each span back into the output exactly once."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from rapidfuzz import fuzz

from nmt.text.alphabet import Alphabet
from nmt.text.normalization import truecase
from nmt.text.protected import PLACEHOLDER, WRITTEN_NUMBER, Span, digits_of, find_copies, placeholder
from nmt.text.sentences import Range
from nmt.text.word_alignment import map_offsets
from nmt.text.words import WORD_OR_MARK, is_inside_a_word, is_unspaced

_OPENERS, _CLOSERS = "\"'“„‘«([", "\"'”“’»)]"
_OMISSION_RESIDUE = re.compile(r" (?=[.,:;!?])|^[ .,:;]+")
_WORD = re.compile(r"\w+")
_NO_SPACES = re.compile(r"\S+")
_WORD_END = re.compile(r"(?<!\S)\S*\w")
_NEXT_WORD = re.compile(r"\w[\w-]*")
_LOOSE_PLACEHOLDER = re.compile(r"(?:X(?<![A-Za-z].)|x(?<!\w.)) ?\d+")  # also where it was miscopied
_POSITIONAL_FIELD = re.compile(r"%[-+#0-9.*']*[a-zA-Z@]|\{(?:[:!][^{}]*)?\}")  # a program fills these in by their order
_COMPOUND = re.compile(r"-?[a-zA-ZÄÖÜ]")
_DETACHED_MARK = re.compile(r" [.,](?!\S)")
_MIN_SIMILARITY = 60  # percent, between a rare word and the model's attempt at it
_split = WORD_OR_MARK.findall


@dataclass(slots=True, eq=False)
class MaskedSentence:
    """A sentence as the model reads it: truecased, and with placeholders for its protected spans."""

    normalized: str  # the sentence before masking
    alphabet: Alphabet
    spans: Sequence[Span] = ()
    is_in_capitals: bool = False
    omitted: Collection[Span] = ()  # spans that the model does not see at all
    placeholders: dict[str, Span] = field(init=False)
    text: str = field(init=False)  # what the model reads

    def __post_init__(self) -> None:
        hidden = [span for span in self.spans if not span.is_verbatim and span not in self.omitted]
        self.placeholders = {placeholder(number): span for number, span in enumerate(hidden, 1)}
        self.text = self._masked() if hidden or self.omitted or self.is_in_capitals else self.normalized

    def _masked(self) -> str:
        names, parts, position = {span: name for name, span in self.placeholders.items()}, [], 0
        for span in self.spans:
            left, right = (False, False) if span.is_verbatim else self.needs_spaces(span)
            shown = self.text_of(span) if span.is_verbatim else names.get(span, "")
            parts += [self._truecased(position, span.start), " " * left, shown, " " * right]
            position = span.end
        text = " ".join("".join([*parts, self._truecased(position, len(self.normalized))]).split())
        return _OMISSION_RESIDUE.sub("", text) if self.omitted else text

    def _truecased(self, start: int, end: int) -> str:
        text = self.normalized[start:end]
        return truecase(text, self.alphabet.usual_case, start == 0) if self.is_in_capitals else text

    def text_of(self, span: Span) -> str:
        return self.normalized[span.start : span.end]

    def needs_spaces(self, span: Span) -> tuple[bool, bool]:
        """Whether the span's placeholder needs an extra space on its left, and on its right."""
        before = self.normalized[span.start - 1] if span.start else " "
        after = self.normalized[span.end : span.end + 1] or " "
        return is_inside_a_word(before) or (before in ".,:;!?" and not span.is_word_like), is_inside_a_word(after)

    def mask_target(self, target: str) -> str:
        """Mask the same spans in a target, such as a user's prefix."""
        parts = []
        for name, span in self.placeholders.items():
            before, found, after = target.partition(self.text_of(span))
            if found:
                left, right = self.needs_spaces(span)
                parts += [before, " " * left, name, " " * right]
                target = after
        return " ".join("".join([*parts, target]).split()) if parts else target

    def locate_copies(
        self, source: str, target: str, taken: Sequence[tuple[Range, Range]], cuts: Sequence[int]
    ) -> list[tuple[Range, Range]]:
        """Find each masked span in the sentence as it was written, and in its restored translation, outside `taken`.

        A span is split at any `cuts`, which are offsets in the source.
        """
        if not (spans := [span for span in self.spans if not span.is_verbatim]):
            return []
        parts, offsets = (
            list[tuple[Range, str]](),
            map_offsets(self.normalized, source).clip(0, len(source) - 1).tolist(),
        )
        for span in spans:
            start, end = offsets[span.start], offsets[span.end - 1] + 1
            if inner := [cut for cut in cuts if start < cut < end]:
                pieces = (
                    one for piece in pairwise([start, *inner, end]) for one in _NO_SPACES.finditer(source, *piece)
                )
                parts += [(piece.span(), piece[0]) for piece in pieces]
            else:
                parts.append(((start, end), self.text_of(span)))
        found = list[tuple[Range, Range]]()
        for _, (start, end) in taken:
            target = target[:start] + "\0" * (end - start) + target[end:]
        for own, text in sorted(parts, key=lambda part: -len(part[1])):
            if (at := target.find(text)) >= 0 and _is_free(own, (other for other, _ in (*taken, *found))):
                found.append((own, (at, at + len(text))))
                target = target[:at] + "\0" * len(text) + target[at + len(text) :]
        return found

    def missing(self, output: str) -> list[Span]:
        """The spans that the output lacks, whether the model saw them masked or verbatim."""
        written = PLACEHOLDER.findall(output) if self.placeholders else ()
        lost = [span for name, span in self.placeholders.items() if name not in written]
        copies = find_copies(self.normalized, self.spans, output)
        return lost + [span for span in self.spans if span.is_verbatim and span not in copies]

    def for_retry(self, missing: Sequence[Span]) -> "MaskedSentence | None":
        """Mask the numbers and rare words that were lost, and omit lost placeholders, which may mislead the model."""
        if all(span.kind == "amount" for span in missing):
            return None
        spans: list[Span] = []
        omitted, starts = set(self.omitted), {span.start for span in self.spans}
        for span in self.spans:
            start, end, kind = span
            before = self.normalized[start - 1] if start > (spans[-1].end if spans else 0) else " "
            after = self.normalized[end] if end < len(self.normalized) and end not in starts else " "
            if span in missing and kind == "number":  # with its currency sign, which models drop from a placeholder
                span = Span(start - (unicodedata.category(before) == "Sc"), end, "amount")
            elif span in missing and kind == "rare":
                span = Span(start, end, "word")
            elif span in missing and kind != "amount":  # a model would invent an omitted amount
                is_quoted = before in _OPENERS and after in _CLOSERS
                omitted.add(span := Span(start - is_quoted, end + is_quoted, kind))
            spans.append(span)
        return replace(self, spans=spans, omitted=omitted)


def unmask(masked: MaskedSentence, output: str, needs_all: bool = True) -> tuple[str, list[str]]:
    """Restore the spans, and return the text and warnings. With `needs_all`, missing spans are inserted."""
    positions, strays = _locate_spans(masked, output)
    missing = [span for span in masked.spans if span not in positions] if needs_all else []
    if not (missing or masked.placeholders):
        return output, []
    for span in missing:
        positions[span] = _insertion_point(masked, span, output, positions, strays)
    written = [span for span in positions if span in missing or not span.is_verbatim]
    written.sort(key=lambda span: (positions[span], span))
    positional = [span for span in written if span.kind == "word" and _POSITIONAL_FIELD.search(masked.text_of(span))]
    warnings = ["span_inserted"] * bool(missing) + ["placeholders_reordered"] * (positional != sorted(positional))
    changes: list[tuple[Range, Span | None]] = [
        *((positions[span], span) for span in written),
        *((stray, None) for stray in strays),
    ]
    return _splice(masked, output, sorted(changes, key=lambda change: change[0])), warnings


def _locate_spans(masked: MaskedSentence, output: str) -> tuple[dict[Span, Range], list[Range]]:
    """Find each span in the output, and the placeholders that are repeated or miscopied."""
    positions = find_copies(masked.normalized, masked.spans, output)
    numbers, strays = list(positions.values()), []
    for match in _LOOSE_PLACEHOLDER.finditer(output) if masked.placeholders else ():
        if (span := masked.placeholders.get(match[0])) and span not in positions:
            positions[span] = match.span()
        elif span or (_is_free(match.span(), numbers) and match[0] not in masked.text):
            strays.append(match.span())
    return positions, strays


def _is_free(position: Range, taken: Iterable[Range]) -> bool:
    return all(position[1] <= start or end <= position[0] for start, end in taken)


def _insertion_point(
    masked: MaskedSentence, span: Span, output: str, positions: dict[Span, Range], strays: list[Range]
) -> Range:
    """Where a missing span goes: over the model's failed attempt at it, or else between two words."""
    if strays and not span.is_verbatim and span not in masked.omitted:
        return strays.pop(0)
    taken = [*positions.values(), *strays]
    is_number = span.kind in ("number", "amount")
    if is_number or span.is_verbatim:
        in_source = {*map(digits_of, WRITTEN_NUMBER.findall(masked.normalized)), *_WORD.findall(masked.normalized)}
        attempts = [
            (fuzz.ratio(masked.text_of(span), one[0]), one.span())
            for one in (WRITTEN_NUMBER if is_number else _WORD).finditer(output)
            if _is_free(one.span(), taken) and in_source.isdisjoint((one[0], digits_of(one[0])))
        ]
        if attempts and (is_number or max(attempts)[0] >= _MIN_SIMILARITY):
            return max(attempts)[1]
    at = _keep_order(masked, span, output, positions, _likely_offset(masked, span, output))
    at = next((end for start, end in taken if start < at < end), at)
    return at, at


def _likely_offset(masked: MaskedSentence, span: Span, output: str) -> int:
    """Next to the punctuation or name that it touches in the source, or else at the same relative position."""
    before, after = _words_between(masked, 0, span.start), _words_between(masked, span.end, len(masked.normalized))
    if not before or not after:
        return len(output) if before else 0
    words = list(WORD_OR_MARK.finditer(output))
    for neighbor, side in ((after[0], 0), (before[-1], 1)):
        same = [word for word in words if word[0] == neighbor]
        if len(same) == (before + after).count(neighbor) and not neighbor.islower():
            return same[before.count(neighbor) - side].span()[side]
    ends = [0, *(word.end() for word in (_WORD_END.finditer(output) if " " in output else words))]
    earlier, later = (sum(word[0].isalnum() for word in part) for part in (before, after))
    return ends[int((len(ends) - 1) * earlier / max(earlier + later, 1) + 0.5)]


def _keep_order(masked: MaskedSentence, span: Span, output: str, positions: dict[Span, Range], at: int) -> int:
    """Move `at` to keep the spans in source order, and apart if words separate them in the source."""
    earlier = max((other for other in positions if other < span), default=None)
    later = min((other for other in positions if other > span), default=None)
    if earlier and at <= (end := positions[earlier][1]):
        word = _NEXT_WORD.search(output, end) if _WORD.search(masked.normalized, earlier.end, span.start) else None
        at = word.end() if word else end
    if later and at > (start := positions[later][0]):
        at = max(output.rfind(" ", 0, start), positions[earlier][1] if earlier else 0)
    return at


def _words_between(masked: MaskedSentence, start: int, end: int) -> list[str]:
    """The words and punctuation in a part of the source, without its spans."""
    edges = [start, *(edge for span in masked.spans if start <= span.start < end for edge in span[:2]), end]
    return _split(" ".join(masked.normalized[left:right] for left, right in zip(edges[::2], edges[1::2], strict=True)))


def _splice(masked: MaskedSentence, output: str, changes: Sequence[tuple[Range, Span | None]]) -> str:
    """Replace each range by its span, or delete it."""
    starts = [*(start for (start, _), _ in changes), len(output)]
    text = output[: starts[0]]
    for ((start, end), span), following in zip(changes, starts[1:], strict=True):
        after = output[end:following]
        if span is None:
            text = (text if after[:1].isalnum() else text.removesuffix(" ")) + after
            continue
        left, right = masked.needs_spaces(span)
        if start == end:
            text, after = _add_spaces(text, after)
        elif _COMPOUND.match(after) and not masked.normalized.startswith("-", span.end):
            # Models treat a placeholder as a noun, as in X1-Seite, which would corrupt an address or a tag.
            is_not_noun = not span.is_word_like and (right or text.rstrip().rpartition(" ")[2].islower())
            after = " " + after.removeprefix("-") if span.kind == "address" or is_not_noun else after
        if _DETACHED_MARK.match(after) and not _DETACHED_MARK.search(masked.normalized):  # T5 often writes "X1 ."
            after = after[1:]
        if left and (not span.is_word_like or _split(text)[-1:] == _split(masked.normalized[: span.start])[-1:]):
            text = text.rstrip(" ")
        if right and (not span.is_word_like or _split(after)[:1] == _split(masked.normalized[span.end :])[:1]):
            after = after.lstrip(" ")
        text += masked.text_of(span) + after
    return text.strip(" ")


def _add_spaces(before: str, after: str) -> tuple[str, str]:
    """Add the spaces that an inserted span needs on each side."""
    if before and before[-1] not in " ([„" and not is_unspaced(before[-1]):
        before += " "
    if after and after[0] not in " .,:;!?)]" and not is_unspaced(after[0]):
        after = " " + after
    return before, after
