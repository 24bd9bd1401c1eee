"""Copy augmentation: the same stand-ins and long numbers on both sides of a pair, so that a model learns to copy them.

The augmented pairs are made once and stored after the corpora. An epoch only picks which of them take the place of
their originals, so training spends no time on them.

Word alignment by the Dice coefficient and competitive linking (Melamed 2000). It finds only the surest links.

Characters that a corpus may lack. A corrector that has met none loses its place at the first accent or emoji.
"""

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import NamedTuple

import numpy as np
import regex

from nmt.io.pairs import Pair
from nmt.text.protected import stand_in

Span = tuple[int, int]  # a start and an end, in characters
Link = tuple[Span, Span]  # in the source and in the target

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[[\p{{L}}\p{{M}}\d]--[{_UNSPACED}]]+"
_WORD = regex.compile(rf"(?V1){_LETTERS}(?:[-.,]{_LETTERS})*|(?P<unspaced>[{_UNSPACED}]+)")
_LONGEST_UNSPACED_WORD = 3
_MOST_COOCCURRENCES = 10_000_000  # that are counted, which bounds the time and the memory
_LEAST_DICE, _LEAST_COUNT = 0.3, 3
_FUNCTION_WORD_SHARE = 0.4  # the most frequent words that make up this much of a text


class WordAligner:
    def __init__(self, pairs: Iterable[Pair]) -> None:
        sources, targets, size = [], [], 0
        for source, target in pairs:
            sources.append([*_words(source)])
            targets.append([*_words(target)])
            if (size := size + len(sources[-1]) * len(targets[-1])) > _MOST_COOCCURRENCES:
                break
        self._translations = _translations(sources, targets)
        self._function_words = _most_frequent(Counter(chain.from_iterable(sources)))

    def __call__(self, source: str, target: str) -> list[Link]:
        """Links between content words that stand once on each side, in the source's order. None overlaps another."""
        ours, theirs = _words(source), _words(target)
        candidates = [  # among equals, a word's own copy wins, and then the longer run
            (dice, word == translation, len(word) + len(translation), word, span, other)
            for word, span in ours.items()
            for translation, dice in (*self._translations.get(word, ()), (word, _LEAST_DICE))  # names stay as they are
            if span and (other := theirs.get(translation))
        ]
        links: dict[str, Link] = {}
        for *_, word, span, other in sorted(candidates, reverse=True):
            if not any(_overlap(span, one) or _overlap(other, two) for one, two in links.values()):
                links[word] = span, other
        # Where two words claim one translation, as in "wet suit" and "Neoprenanzug", a link would hold half a phrase.
        spans = [link[0] for link in links.values()]
        shared = {other for *_, span, other in candidates if not any(_overlap(span, one) for one in spans)}
        return sorted(
            link for word, link in links.items() if word not in self._function_words and link[1] not in shared
        )


def _overlap(one: Span, other: Span) -> bool:
    return one[0] < other[1] and other[0] < one[1]


def _words(text: str) -> dict[str, Span | None]:
    """Each word with its place, or None if it has several. In a script without spaces, any short run may be a word."""
    words: dict[str, Span | None] = {}
    for match in _WORD.finditer(text):
        spans = [match.span()]
        if match.lastgroup:
            starts, lengths = range(*match.span()), range(1, _LONGEST_UNSPACED_WORD + 1)
            spans = [(start, start + length) for start in starts for length in lengths if start + length <= match.end()]
        for start, end in spans:
            word = text[start:end].lower()
            words[word] = None if word in words else (start, end)
    return words


def _most_frequent(counts: Counter[str]) -> set[str]:
    words, left = set(), _FUNCTION_WORD_SHARE * counts.total()
    for word, frequency in counts.most_common():
        if (left := left - frequency) < 0:
            break
        words.add(word)
    return words


def _translations(sources: Sequence[list[str]], targets: Sequence[list[str]]) -> dict[str, list[tuple[str, float]]]:
    """For each source word, the target words that mostly come with it, and their Dice coefficients."""
    words = list(dict.fromkeys(chain(*sources, *targets)))
    ids, size = {word: index for index, word in enumerate(words)}, len(words)
    ours, theirs = ([np.array([ids[word] for word in one], np.int64) for one in side] for side in (sources, targets))
    if not size:
        return {}
    cells = np.concatenate([np.add.outer(size * one, other).ravel() for one, other in zip(ours, theirs, strict=True)])
    cells, counts = np.unique(cells, return_counts=True)
    rows, columns = np.divmod(cells, size)
    source_counts, target_counts = (np.bincount(np.concatenate(side), minlength=size) for side in (ours, theirs))
    dice = 2 * counts / (source_counts[rows] + target_counts[columns])
    kept = (dice >= _LEAST_DICE) & (counts >= _LEAST_COUNT)
    translations: dict[str, list[tuple[str, float]]] = {}
    for row, column, score in zip(rows[kept].tolist(), columns[kept].tolist(), dice[kept].tolist(), strict=True):
        translations.setdefault(words[row], []).append((words[column], score))
    return translations


STAND_INS = [stand_in(number) for number in range(1, 10)]
_STAND_IN = re.compile("|".join(STAND_INS))
ALPHABET = [*'X0123456789"():,']  # all that the templates below add
_FEWEST_PAIRS = 1000  # a smaller corpus would give too few examples to learn from
_MOST_STORED = 100_000
_STORED_EPOCHS = 4  # so that a model does not meet the same examples in every epoch

# What takes the place of a pair of aligned words, or of the whole pair. {0} is the text that was there.
_FOR_A_WORD = {"{X}": 55, "{X} {0} {X}": 12, "{0} {X}": 8, "{X} {0}": 5, "{X} {X}": 3, '"{X}"': 3, "({X})": 1}
_FOR_A_WORD |= {"{0} ({X})": 2, "{X}, {X}": 1, "{N}": 7, "{0} {N}": 5, "{N} {0}": 3}
_FOR_A_LINE = {"{0} {X}": 5, "{X} {0}": 3, "{X} {0} {X}": 2, "{X}: {0}": 1, "{0} {X} {X}": 1}
_FOR_A_FINAL_STOP = {" {X}{0}": 2, ": {X}": 1, " {X}": 1}
_WORDS_CHANGED = (0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 6)
_LINE_CHANCE = 0.15
_SHIFT_CHANCE = (
    0.2  # that the numbering starts above 1, so that the high numbers are met too, and are read, not counted
)
_SLOT = re.compile(r"(\{[XN]\})")


def stored_fraction(rate: float, pairs: int) -> float:
    """How much of a run's `pairs` gets an augmented form, if `rate` of them are to be augmented in an epoch."""
    return min(_STORED_EPOCHS * rate, _MOST_STORED / pairs, 1) if pairs >= _FEWEST_PAIRS else 0


def find_placeholders(text: str) -> list[str]:
    return _STAND_IN.findall(text)


@dataclass(frozen=True)
class AugmentedPairs:
    """Where the augmented pairs are stored, and how often they are used."""

    first_row: int
    originals: np.ndarray  # the row that each was made of, ascending
    rate: float

    def swapped_in(self, rows: np.ndarray, seed: Sequence[int]) -> np.ndarray:
        places = np.searchsorted(self.originals, rows).clip(max=len(self.originals) - 1)
        is_drawn = np.random.default_rng(seed).random(len(rows)) < self.rate * self.first_row / len(self.originals)
        return np.where(is_drawn & (self.originals[places] == rows), self.first_row + places, rows)

    def original_rows(self, rows: np.ndarray) -> np.ndarray:
        places = rows.astype(np.int64) - self.first_row
        return np.where(places < 0, rows, self.originals[places.clip(min=0)])


class _Edit(NamedTuple):
    source: Span
    target: Span
    template: str


def augment(pair: Pair, links: Sequence[Link], rng: random.Random) -> Pair | None:
    """None if the pair has something like a stand-in already."""
    if any(map(find_placeholders, pair)):
        return None
    chosen = rng.sample(links, min(rng.choice(_WORDS_CHANGED), len(links)))
    edits = [_Edit(*link, _draw(_FOR_A_WORD, rng)) for link in chosen]
    if not edits or rng.random() < _LINE_CHANCE:
        edits += _at_the_ends(pair, rng)
    edits.sort(key=lambda edit: edit.source)
    if (spare := len(STAND_INS) - sum(edit.template.count("{X}") for edit in edits)) < 0:
        return None
    numbers = count(1 + (rng.randint(0, spare) if rng.random() < _SHIFT_CHANCE else 0))

    def fill(slot: re.Match[str]) -> str:
        return stand_in(next(numbers)) if slot[0] == "{X}" else _long_number(rng)

    filled = [_SLOT.sub(fill, edit.template) for edit in edits]
    source = _apply(pair[0], [(edit.source, text) for edit, text in zip(edits, filled, strict=True)])
    return source, _apply(pair[1], [(edit.target, text) for edit, text in zip(edits, filled, strict=True)])


def _draw(templates: dict[str, int], rng: random.Random) -> str:
    return rng.choices(list(templates), list(templates.values()))[0]


def _at_the_ends(pair: Pair, rng: random.Random) -> list[_Edit]:
    source, target = map(len, pair)
    if all(re.search(r"\w[.!?。！？]$", text[-2:]) for text in pair) and rng.random() < 0.3:
        return [_Edit((source - 1, source), (target - 1, target), _draw(_FOR_A_FINAL_STOP, rng))]
    before, after = _draw(_FOR_A_LINE, rng).split("{0}")
    return [_Edit((0, 0), (0, 0), before), _Edit((source, source), (target, target), after)]


def _long_number(rng: random.Random) -> str:
    digits = rng.choice((4, 4, 4, 5, 5, 6, 7))
    return str(rng.randrange(10 ** (digits - 1), 10**digits))


def _apply(text: str, edits: list[tuple[Span, str]]) -> str:
    for (start, end), template in sorted(edits, reverse=True):
        text = text[:start] + template.format(text[start:end]) + text[end:]
    return text
