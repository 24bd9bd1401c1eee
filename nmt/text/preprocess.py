"""Preprocess a line: split it into masked sentences for the model, and gaps that are copied to the output."""

import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import regex

from nmt.text.alphabet import Alphabet
from nmt.text.markup.extraction import BLOCK_NAMES, Markup, find_tags, take_out
from nmt.text.masking import MaskedSentence
from nmt.text.normalization import INVISIBLE, find_words_in_capitals, is_in_capitals, normalize, truecased_phrases
from nmt.text.protected import PLACEHOLDER, TAG, Span, find_numbers, find_spans, join_spans, merge_spans, words_around
from nmt.text.sentences import Range, find_run_on, run_on_ranges, sentence_ranges
from nmt.text.tags import Tags, is_summary_prefix

# The splitter sees an outline of the line, with the same offsets. In it, a word-like span is a run of a caseless
# letter, and tags and emoji are spaces, so that those at a sentence's edge fall into a gap.
_BLANK_LETTER, _BREAK = "\N{LATIN LETTER ALVEOLAR CLICK}", "\N{PARAGRAPH SEPARATOR}"
_BLOCK_TAG = regex.compile(
    rf"(?i:</?(?:{BLOCK_NAMES})\b)"
    r"|(?i:<br ?/?>)(?= ?\p{Lu})"  # otherwise it is a soft wrap
)
_LIST_MARK = r"(?:[-*+>#•·‣◦–—]++|\(?\d{1,2}[.)]|\[[ xX]\])\s"
_LIST_MARKS = re.compile(rf"\s*+(?:{_LIST_MARK}\s*+)*+")
# A single newline is a soft wrap, unless a list item follows it, or a capital letter after a short line.
_BREAKS = regex.compile(
    rf"{_BREAK}|\n(?:[ \t\r]*+(?:\n|(?={_LIST_MARK}))|(?<=^.{{0,40}}\n)(?=[ \t]*+\p{{Lu}}))", regex.MULTILINE
)
_OUTSIDE_A_WORD = regex.compile(
    rf"(?<![\p{{L}}\p{{M}}])(?:{INVISIBLE.pattern})|(?:{INVISIBLE.pattern})(?!\w)", regex.V1
)
_LETTER = re.compile(r"[^\W\d_]")
_WORD = re.compile(r"[^\W\d_]{2}|[^\W\d_\0-\u2fff]")  # not the x of x < 5, but a single Chinese character
_SPACE = re.compile(r"\s")
_CHARACTER = regex.compile(rf"{_BLANK_LETTER}+|.\p{{M}}{{0,3}}", regex.DOTALL)

Fits = Callable[[str, str], bool]  # whether the model can take this prefix and text


class Sentence(NamedTuple):
    start: int  # in its line
    end: int
    masked: MaskedSentence
    markup: Markup | None = None  # if it has inline tags, which the model does not see
    restyled: str = ""  # what was masked, if a corrector gets the sentence tokenized or detokenized


class PreprocessedLine(NamedTuple):
    original: str
    prefix: str  # goes before each sentence
    sentences: list[Sentence]
    gaps: list[str]  # before, between and after the sentences
    text: str  # the line without its tag
    protected: Sequence[Range] = ()  # in the line, without the tags
    is_summary: bool = False
    is_unreadable: bool = False  # a sentence is copied, because the vocabulary covers none of its words
    is_tokenized: bool = False  # set only for a corrector

    def plain(self, sentence: Sentence) -> str:
        """The sentence as it was written, without its tags."""
        return sentence.markup.plain if sentence.markup else self.original[sentence.start : sentence.end]


@dataclass
class Preprocessor:
    alphabet: Alphabet
    tags: Tags
    language: str | None
    splits: bool  # into sentences
    splits_summaries: bool
    summarizes: bool
    corrects: bool  # then invisible characters and all-caps phrases stay, and the model fixes a missing full stop
    user_pattern: regex.Pattern[str] | None

    def is_plain(self, line: str) -> bool:
        """A fast check that the line is one sentence and needs no preprocessing. It has false negatives."""
        return (
            (line[:1].isalpha() or (line[:1] in '"“„' and line[1:2].isalpha()))
            and not self.alphabet.find_unusual(line)
            and not (line[-1] == " " or "  " in line or "--" in line or line[1:8].isupper() or line.isupper())
            and unicodedata.is_normalized("NFC", line)
            and not (find_run_on(line) or find_words_in_capitals(line) or ("X" in line and PLACEHOLDER.search(line)))
            and not self.tags.may_have_tag(line)
            and not (self.user_pattern and self.user_pattern.search(line))
        )

    def preprocess(self, line: str, terms: Sequence[Range] = (), fits: Fits | None = None) -> PreprocessedLine:
        """A sentence with glossary `terms` is never just copied. With `fits`, one that is too long is split further."""
        if fits or not self.is_plain(line):
            return self._preprocess_fully(line, terms, fits)
        prefix, masked = self.tags.default or "", MaskedSentence(line, self.alphabet, list(find_numbers(line)))
        sentences = [Sentence(0, len(line), masked)]
        return PreprocessedLine(line, prefix, sentences, ["", ""], line, (), self._is_summary(prefix))

    def _preprocess_fully(self, line: str, terms: Sequence[Range], fits: Fits | None) -> PreprocessedLine:
        prefix, start = self.tags.split(line)
        is_summary = self._is_summary(prefix or "")
        spans = [one for one in find_spans(line, self.user_pattern) if one.start >= start]
        splitter = _Splitter(line, spans, terms, self)
        ranges = splitter.ranges(start, self.splits_summaries if is_summary else self.splits)
        if fits:
            ranges = [part for one in ranges for part in splitter.split_to_fit(one, prefix or "", fits)]
        sentences = [sentence for one in ranges if (sentence := splitter.sentence(*one))]
        if sentences and prefix is None:
            raise self.tags.missing()
        edges = [start, *(edge for sentence in sentences for edge in sentence[:2]), len(line)]
        gap = splitter.visible if sentences and not self.corrects else lambda left, right: line[left:right]
        gaps = list(map(gap, edges[::2], edges[1::2]))
        copied = set(ranges).difference(one[:2] for one in sentences) if len(sentences) < len(ranges) else ()
        protected, is_unreadable = [span[:2] for span in splitter.protected], any(map(splitter.has_words, copied))
        return PreprocessedLine(line, prefix or "", sentences, gaps, line[start:], protected, is_summary, is_unreadable)

    def mask(self, sentence: str) -> MaskedSentence | None:
        """Normalize and mask a text as one sentence. Returns None if it has no words."""
        return self.mask_spans(sentence, find_spans(sentence, self.user_pattern), False)

    def mask_spans(self, sentence: str, spans: Sequence[Span], has_terms: bool) -> MaskedSentence | None:
        alphabet, parts, shifted, position, length = self.alphabet, [], [], 0, 0
        for start, end, kind in spans:
            parts += [alphabet.fold_punctuation(normalize(sentence[position:start])), sentence[start:end]]
            length, position = length + len(parts[-2]) + len(parts[-1]), end
            shifted.append(Span(length - len(parts[-1]), length, kind))
        normalized = "".join(parts) + alphabet.fold_punctuation(normalize(sentence[position:]))
        unprotected = _blank_out(normalized, shifted) if shifted else normalized
        in_capitals = is_in_capitals(unprotected)
        more = [*find_numbers(unprotected), *words_around(unprotected, alphabet.uncovered(unprotected, in_capitals))]
        if shifted or more:
            lookalikes = (Span(*one.span(), "word") for one in PLACEHOLDER.finditer(unprotected))
            shifted = join_spans(normalized, [*shifted, *more, *lookalikes])
            unprotected = _blank_out(normalized, shifted)
        if not (in_capitals or self.corrects):
            for at, phrase in truecased_phrases(unprotected, alphabet.usual_case, alphabet.is_one_token):
                normalized = normalized[:at] + phrase + normalized[at + len(phrase) :]
        has_words = has_terms or (_WORD if shifted else _LETTER).search(unprotected)
        return MaskedSentence(normalized, alphabet, shifted, in_capitals) if has_words else None

    def _is_summary(self, prefix: str) -> bool:
        return self.summarizes or is_summary_prefix(prefix)


class _Splitter:
    """Splits one line into sentences, and masks each."""

    def __init__(self, line: str, spans: list[Span], terms: Sequence[Range], options: Preprocessor) -> None:
        self._line, self._terms = line, terms
        self._mask, self._language, self._corrects = options.mask_spans, options.language, options.corrects
        self._tags = {tag.offset: tag for tag in find_tags(line, spans)}
        tags = [Span(start, start + len(tag.text), "markup") for start, tag in self._tags.items()]
        self._spans = spans = merge_spans([*spans, *tags]) if tags else spans  # a footnote's mark has several
        self.protected = [span for span in spans if span.start not in self._tags]
        outline = _blank_out(line, spans, self._blank_for) if spans else line
        self._outline = outline if outline.isprintable() else _OUTSIDE_A_WORD.sub(" ", outline)

    def _blank_for(self, span: Span) -> str:
        return _BLANK_LETTER if span.is_word_like else _BREAK if _BLOCK_TAG.match(self._line, span.start) else " "

    def _spans_in(self, start: int, end: int) -> list[Span]:
        return self._spans and self._spans[bisect_left(self._spans, (start,)) : bisect_left(self._spans, (end,))]

    def ranges(self, start: int, splits: bool) -> list[Range]:
        outline, language, ranges = self._outline, self._language, []
        may_have_breaks = splits and not outline.isprintable()
        breaks = [one.start() for one in _BREAKS.finditer(outline, start)] if may_have_breaks else []
        for left, right in zip([start, *breaks], [*breaks, len(outline)], strict=True):
            left = _LIST_MARKS.match(outline, left, right).end()  # type: ignore[union-attr]
            block = outline[left:right].rstrip()
            inside = sentence_ranges(block, language) if splits else [(0, len(block))] * bool(block)
            ranges += [(left + first, left + last) for first, last in inside]
        if splits and not self._corrects and (language or "en").lower().startswith("en"):
            ranges = [part for whole in ranges for part in run_on_ranges(outline, whole)]
        return list(self._with_paired_tags(ranges)) if self._spans else ranges

    def _with_paired_tags(self, ranges: list[Range]) -> Iterator[Range]:
        """Extend each sentence over an adjacent tag whose partner is inside it, so that both can move."""
        earliest = 0
        for (start, end), (latest, _) in zip(ranges, [*ranges[1:], (len(self._line), 0)], strict=False):
            tags = Counter(tag for span in self._spans_in(start, end) for tag in TAG.findall(self._line, *span[:2]))
            for span in (*self._spans_in(earliest, start), *self._spans_in(end, latest)) if tags else ():
                if span.kind == "markup" and (tag := TAG.match(self._line, span.start)):
                    surplus = tags["", tag[2]] - tags["/", tag[2]]
                    if span.start >= end and tag[1] and surplus > 0:
                        end = span.end
                    elif span.start < start and not tag[1] and surplus < 0:
                        start = span.start
            yield start, (earliest := end)

    def split_to_fit(self, whole: Range, prefix: str, fits: Fits) -> list[Range]:
        def is_short(start: int, end: int) -> bool:
            return not (sentence := self.sentence(start, end)) or fits(prefix, sentence.masked.text)

        return split_to_fit(self._outline, whole, is_short, self._language)

    def sentence(self, start: int, end: int) -> Sentence | None:
        """Take a sentence's tags out, and normalize and mask the rest. Returns None if it has nothing to translate."""
        spans, has_terms = self._spans_in(start, end), any(first < end and start < last for first, last in self._terms)
        if not (tags := [self._tags[span.start] for span in spans if span.start in self._tags]):
            spans = [Span(first - start, last - start, kind) for first, last, kind in spans]
            masked = self._mask(self._line[start:end], spans, has_terms)
            return Sentence(start, end, masked) if masked else None
        markup = take_out(self._line, tags, start, end)
        indent = len(markup.plain) - len(markup.plain.lstrip())
        spans = [
            Span(at := markup.plain_offset(first - start) - indent, at + last - first, kind)
            for first, last, kind in spans
            if first not in self._tags
        ]
        masked = self._mask(markup.plain.strip(), spans, has_terms)
        return Sentence(start, end, masked, markup) if masked else None

    def has_words(self, part: Range) -> bool:
        return bool(_WORD.search(self._outline[slice(*part)].replace(_BLANK_LETTER, " ")))

    def visible(self, start: int, end: int) -> str:
        if (text := self._line[start:end]).isprintable() and text.isascii():
            return text
        edges = [start, *(edge for span in self._spans_in(start, end) for edge in span[:2]), end]
        parts = [self._line[left:right] for left, right in pairwise(edges)]
        parts[::2] = (INVISIBLE.sub("", part) for part in parts[::2])
        return "".join(parts)


def split_to_fit(
    outline: str, whole: Range, fits: Callable[[int, int], bool], language: str | None = None
) -> list[Range]:
    """Halve a range until each part fits: between sentences, or else at a space, or else between characters."""
    if fits(*whole):
        return [whole]
    text = outline[slice(*whole)]
    start, text = whole[1] - len(text.lstrip()), text.strip()
    boundaries = (
        [first for first, _ in sentence_ranges(text, language)[1:]]
        or [space.start() for space in _SPACE.finditer(text)]
        or [character.start() for character in _CHARACTER.finditer(text)][1:]
    )
    end = start + len(text)
    if not boundaries:
        return [(start, end)]
    boundary = min(boundaries, key=lambda at: abs(2 * at - len(text)))
    halves = (start, start + len(text[:boundary].rstrip())), (end - len(text[boundary:].lstrip()), end)
    return [part for half in halves for part in split_to_fit(outline, half, fits, language)]


def _blank_out(text: str, spans: Sequence[Span], blank_for: Callable[[Span], str] = lambda _: "\t") -> str:
    parts, position = [], 0
    for span in spans:
        parts += [text[position : span.start], blank_for(span) * (span.end - span.start)]
        position = span.end
    return "".join(parts) + text[position:]
