"""Where each glossary term goes in a translation: over the words that are aligned with its source term."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import regex

from nmt.decode.glossary.matching import TermMatch
from nmt.text.sentences import Range
from nmt.text.word_alignment import WordAlignment
from nmt.text.words import as_whole_words, is_inside_a_word, is_unspaced

# Each is a share of a target word's alignment weights.
_ELSEWHERE, _CLEAR, _OMITTED, _HYPHENATED = 0.05, 0.5, 0.15, 0.3
_SHORT, _DOUBT = 4, 0.8  # a short word, or the best translation of another, is less likely to be the one
_MIN_PART = 4  # letters in a part of a compound
_MAX_ENDING, _MIN_STEM = 4, 3
_FIRST_WORD = regex.compile(r"\p{Ll}+\b")


class Placement(NamedTuple):
    """`text` replaces a range of the translation. `before` and `after` are any spaces that it needs."""

    start: int
    end: int
    text: str  # the term
    term: TermMatch
    before: str = ""
    after: str = ""
    is_new: bool = True  # the model wrote something else


def place_terms(terms: Sequence[TermMatch], alignment: WordAlignment, kept: Sequence[Range]) -> list[Placement]:
    """Return the placements in the order of the translation, whose `kept` ranges stay as they are."""
    placer = _Placer(alignment, kept)
    # The terms that the model has written go first, so that no other replaces them.
    written = {term: placement for term in terms if (placement := placer.find_written(term))}
    missing = sorted(
        (term for term in terms if term not in written), key=lambda term: -placer.shares(term).max(initial=0)
    )
    placements = [*written.values(), *(placer.replace(term) for term in missing if not placer.is_verb(term))]
    return [_with_capital(one, alignment) for one in sorted(placements, key=lambda one: (one.start, one.end, one.term))]


def is_written(term: TermMatch, text: str) -> bool:
    return term.target.casefold() in text.casefold()


def apply_placements(text: str, placements: Sequence[Placement]) -> tuple[str, list[Range]]:
    """Return the new text, and each term's range in it. In a compound, a hyphen sets the term apart."""
    starts = [*(one.start for one in placements), len(text)]
    result, ranges = text[: starts[0]], []
    for one, following in zip(placements, starts[1:], strict=True):
        result += one.before * (not result.endswith(" ")) or "-" * _would_join(result, one.text)
        ranges.append((len(result), len(result) + len(one.text)))
        rest = one.after + text[one.end : following]
        if _would_join(one.text, rest):  # the rest of a compound, which has a capital if the compound had
            rest = "-" + (rest[0].upper() if text[one.start].isupper() else rest[0]) + rest[1:]
        result += one.text + rest
    return result, ranges


def _would_join(left: str, right: str) -> bool:
    return bool(left and right) and is_inside_a_word(left[-1]) and is_inside_a_word(right[0])


class _Placer:
    def __init__(self, alignment: WordAlignment, kept: Sequence[Range]) -> None:
        self._alignment, self._text, self._words = alignment, alignment.target, alignment.target_words
        self._is_unused = np.ones(len(self._text), dtype=bool)  # by another term; for each character
        self._may_change = np.ones(len(self._text), dtype=bool)
        for start, end in kept:
            self._may_change[start:end] = False

    def shares(self, term: TermMatch) -> np.ndarray:
        """Each target word's share in the source term, or 0 if it cannot be replaced, or is a mark and the term not."""
        shares, best = self._free_shares(term), self._alignment.weights.max(1, initial=0)
        is_anothers = (shares < 2 * _OMITTED) & (2 * shares < best + _ELSEWHERE)
        is_mark = not any(map(str.isalnum, self._alignment.source[term.start : term.end]))
        return shares * ((self._alignment.is_target_word | is_mark) & ~is_anothers)

    def is_verb(self, term: TermMatch) -> bool:
        """Whether a form such as ships was taken for a noun, though the model has written a word in lower case."""
        shares = self.shares(term)
        return term.may_be_verb and bool(shares.any()) and self._text[self._words[int(shares.argmax())][0]].islower()

    def _free_shares(self, term: TermMatch) -> np.ndarray:
        is_free = self._is_unused & self._may_change
        return self._alignment.shares(self._source(term)) * [is_free[start:end].all() for start, end in self._words]

    def find_written(self, term: TermMatch) -> Placement | None:
        """The model's own copy of the term, unless that clearly translates another word."""
        shares, found = self._alignment.shares(self._source(term)), []
        for start, end in self._copies(term):
            if self._is_unused[start:end].all():
                found.append((max(shares[self._alignment.target_indices(start, end)], default=0), -start, end))
        share, start, end = max(found, default=(-1, 0, 0))
        if share < 0 or (share < _ELSEWHERE and self.shares(term).max() > _CLEAR):
            return None
        stays = term.is_inflected or not self._may_change[-start:end].all()
        return self._take(Placement(-start, end, self._text[-start:end] if stays else term.target, term, is_new=False))

    def replace(self, term: TermMatch) -> Placement:
        shares = self.shares(term)
        if part := self._in_anothers_word(term, max(shares.max(initial=0), _ELSEWHERE)):
            return self._take(part)
        if shares.max(initial=0) < _OMITTED:
            return self._take(self._insertion(term))
        run = self._run(term, shares)
        start, end = self._words[run[0]][0], self._words[run[-1]][1]
        first, last = (self._in_compound(term, *self._words[index]) for index in (run[0], run[-1]))
        if len(run) == 1 and first:
            return self._take(first)
        return self._take(Placement(first.start if first else start, last.end if last else end, term.target, term))

    def _copies(self, term: TermMatch) -> Iterator[Range]:
        """The term in any case, and for an inflected source term, in any form."""
        if is_written(term, self._text):
            yield from (copy.span() for copy in as_whole_words(term.target, ignores_case=True).finditer(self._text))
        if term.is_inflected:
            listed = term.target.split()
            for first, last in zip(self._words, self._words[len(listed) - 1 :], strict=False):
                written = self._text[first[0] : last[1]].split()
                if len(written) == len(listed) and all(map(_is_form_of, written, listed)):
                    yield first[0], last[1]

    def _run(self, term: TermMatch, shares: np.ndarray) -> range:
        """The best word, and its neighbors that belong to this term and are no other source word's best translation."""
        weights, source, words = self._alignment.weights, self._source(term), self._words
        best_of = np.delete(weights, source, axis=1).argmax(0)[np.delete(self._alignment.is_source_word, source)]
        is_own, is_word = ~np.isin(np.arange(len(words)), best_of), self._alignment.is_target_word
        is_short = np.array([end - start <= _SHORT and not is_unspaced(self._text[start]) for start, end in words])
        start = end = best = int((shares * np.where(is_own, 1, _DOUBT) * np.where(is_short, _DOUBT, 1)).argmax())

        def reach(index: int, step: int) -> int:
            """How many words further the run goes. It crosses marks that join two words, as in U-Bahn and AT&T."""
            far = index + step
            while 0 <= far < len(words) and not is_word[far] and self._touch(far - step, far):
                far += step
            if not 0 <= far < len(words):
                return 0
            if far != index + step:
                return (far - index) * int(self._touch(far - step, far) and shares[far] > _HYPHENATED)
            return step * int(shares[far] > _CLEAR and is_own[far])

        while step := reach(start, -1):
            start += step
        while step := reach(end, 1):
            end += step
        # An article or a pronoun that goes with the model's word goes with the term too.
        while end - start >= len(source) and start < best and is_short[start] and not self._touch(start, start + 1):
            start += 1
        while end - start >= len(source) and end > best and is_short[end] and not self._touch(end - 1, end):
            end -= 1
        marks = self._free_shares(term) * ~is_word  # of the term itself, as in C++
        while start and marks[start - 1] > _CLEAR and self._touch(start - 1, start):
            start -= 1
        while end + 1 < len(words) and marks[end + 1] > _CLEAR and self._touch(end, end + 1):
            end += 1
        return range(start, end + 1)

    def _touch(self, one: int, other: int) -> bool:
        return self._words[min(one, other)][1] == self._words[max(one, other)][0]

    def _in_compound(self, term: TermMatch, start: int, end: int) -> Placement | None:
        """If the word also translates the source term's neighbor, replace only its part: Datei|name, Dokument-Name."""
        source, alignment, word = self._source(term), self._alignment, self._alignment.target_indices(start, end)[0]
        folded, size = self._text[start:end].lower(), len(term.target)
        if end - start >= size + _MIN_PART and term.target.lower() in (folded[:size], folded[-size:]):
            start = start if folded.startswith(term.target.lower()) else end - size
            return Placement(start, start + size, term.target, term, is_new=False)
        others = np.delete(alignment.weights, word, axis=0).max(0, initial=0)
        neighbors = [
            index
            for index in (source.start - 1, source.stop)
            if 0 <= index < len(others) and alignment.is_source_word[index]
            if len(range(*alignment.source_words[index])) >= _MIN_PART and others[index] < _CLEAR
        ]
        if not neighbors or end - start < _MIN_PART + _MIN_STEM or is_unspaced(term.target[0]):
            return None
        gains = alignment.character_shares(source, start, end)
        gains -= np.max([alignment.character_shares(range(i, i + 1), start, end) for i in neighbors], axis=0)
        totals = np.concatenate([[0], gains.cumsum()])
        first, last = int(totals.argmax()), int(totals.argmin())  # where the term's part would end, or start
        if _MIN_STEM <= first <= len(gains) - _MIN_PART and gains[first:].mean() < -_HYPHENATED:
            return Placement(start, start + first, term.target, term)
        if _MIN_PART <= last <= len(gains) - _MIN_STEM and gains[:last].mean() < -_HYPHENATED:
            return Placement(start + last, end, term.target, term)
        return None

    def _in_anothers_word(self, term: TermMatch, min_share: float) -> Placement | None:
        """The term's part of a compound that mostly translates another word, or that another term has a part of."""
        shares = self._alignment.shares(self._source(term)) * self._alignment.is_target_word
        if shares.max(initial=0) <= min_share:
            return None
        start, end = self._words[int(shares.argmax())]
        (rest,) = start + np.array((self._is_unused & self._may_change)[start:end].nonzero())
        if len(rest) == end - start:
            return self._in_compound(term, start, end)
        is_one_part = len(rest) and np.ptp(rest) < len(rest)
        return Placement(int(rest[0]), int(rest[-1]) + 1, term.target, term) if is_one_part else None

    def _insertion(self, term: TermMatch) -> Placement:
        """The model has left the source term out, so the term goes after the translation of what precedes it."""
        preceding = self._alignment.shares(range(self._source(term).start))
        at = int(np.concatenate([[0], (1 - 2 * preceding).cumsum()]).argmin())
        at = max(at, bool(self._source(term).start and self._words))  # the first word has the sentence's capital
        is_fixed = ~(self._is_unused & self._may_change)
        offset = self._words[at - 1][1] if at else 0
        while offset < len(self._text) and (is_fixed[offset] or (offset and self._text[offset] in "-'’")):
            offset = next((end for _, end in self._words if end > offset + (not is_fixed[offset])), len(self._text))
        left, right = self._text[offset - 1 : offset], self._text[offset : offset + 1]
        before, after = (" " * bool(side.strip() and not is_unspaced(side)) for side in (left, right * right.isalnum()))
        return Placement(offset, offset, term.target, term, before, after)

    def _source(self, term: TermMatch) -> range:
        return self._alignment.source_indices(term.start, term.end)

    def _take(self, placement: Placement) -> Placement:
        """Where the term would touch a neighbor that is a word of its own, as 20 is in 20°C, it gets a space."""
        (start, end, text, *_), edges = placement, {edge for word in self._words for edge in word}
        self._is_unused[start:end] = False
        before = " " * (start in edges and _would_join(self._text[:start], text))
        after = " " * (end in edges and _would_join(text, self._text[end:]))
        return placement._replace(before=placement.before or before, after=placement.after or after)


def _with_capital(placement: Placement, alignment: WordAlignment) -> Placement:
    """A term in lower case gets a capital at the start of a sentence."""
    before, rest = alignment.target[: placement.start], alignment.target[placement.start :]
    if any(map(str.isalnum, before)) or not rest[:1].isupper() or not _FIRST_WORD.match(placement.text):
        return placement
    return placement._replace(text=placement.text[0].upper() + placement.text[1:])


def _is_form_of(word: str, listed: str) -> bool:
    """Whether it has the listed word's stem, apart from case and accents, as Männer has Mann, and gelöscht löschen."""
    word, listed = (unicodedata.normalize("NFD", one.casefold()) for one in (word, listed))
    word, listed = ("".join(letter for letter in one if not unicodedata.combining(letter)) for one in (word, listed))
    stem = listed[: max(len(listed) - 2, _MIN_STEM + 1)]
    return 0 <= word.find(stem) <= 2 and len(word) <= len(listed) + _MAX_ENDING
