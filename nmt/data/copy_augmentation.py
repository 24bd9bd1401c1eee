"""Copy augmentation: the same placeholders and long numbers on both sides of a pair teach a model to copy them.

The augmented pairs are made once and stored after the corpora. An epoch only chooses which of them replace their
originals, so they cost no training time.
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
from nmt.text.protected import placeholder

Span = tuple[int, int]  # a start and an end, in characters
Link = tuple[Span, Span]  # in the source and in the target

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[[\p{{L}}\p{{M}}\d]--[{_UNSPACED}]]+"
_WORD = regex.compile(rf"(?V1){_LETTERS}(?:[-.,]{_LETTERS})*|(?P<unspaced>[{_UNSPACED}]+)")
_MAX_UNSPACED_WORD_LENGTH = 3
_MAX_COOCCURRENCES = 10_000_000  # bounds time and memory
_MIN_DICE, _MIN_COUNT = 0.3, 3
_FUNCTION_WORD_FRACTION = 0.4  # function words are the most frequent ones, up to this fraction of the text

_PLACEHOLDERS = [placeholder(number) for number in range(1, 10)]
_PLACEHOLDER = re.compile("|".join(_PLACEHOLDERS))
ALPHABET = [*'X0123456789"():,']  # every character that the templates below add
_MIN_PAIRS = 1000  # a smaller corpus would give too few examples to learn from
_MAX_STORED_PAIRS = 100_000
_STORED_EPOCHS = 4  # so that the examples differ between epochs

# Templates and their weights. {0} is the original word or line, {X} a placeholder, and {N} a long number.
_WORD_TEMPLATES = {"{X}": 55, "{X} {0} {X}": 12, "{0} {X}": 8, "{X} {0}": 5, "{X} {X}": 3, '"{X}"': 3, "({X})": 1}
_WORD_TEMPLATES |= {"{0} ({X})": 2, "{X}, {X}": 1, "{N}": 7, "{0} {N}": 5, "{N} {0}": 3}
_LINE_TEMPLATES = {"{0} {X}": 5, "{X} {0}": 3, "{X} {0} {X}": 2, "{X}: {0}": 1, "{0} {X} {X}": 1}
_FINAL_STOP_TEMPLATES = {" {X}{0}": 2, ": {X}": 1, " {X}": 1}
_WORDS_CHANGED = (0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 6)
_LINE_EDIT_PROBABILITY = 0.15
_SHIFT_PROBABILITY = 0.2  # of numbering from above 1, so that the model learns to copy the numbers, not to count
_FIELD = re.compile(r"(\{[XN]\})")


class WordAligner:
    """High-precision word alignment, by the Dice coefficient and competitive linking (Melamed 2000)."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        sources, targets, size = [], [], 0
        for source, target in pairs:
            sources.append([*_word_spans(source)])
            targets.append([*_word_spans(target)])
            if (size := size + len(sources[-1]) * len(targets[-1])) > _MAX_COOCCURRENCES:
                break
        self._translations = _translations(sources, targets)
        self._function_words = _most_frequent(Counter(chain.from_iterable(sources)))

    def __call__(self, source: str, target: str) -> list[Link]:
        """Link content words that occur once on each side. The links are in source order, and do not overlap."""
        source_words, target_words = _word_spans(source), _word_spans(target)
        candidates = [  # ties go to an identical word, and then to the longer one
            (dice, word == translation, len(word) + len(translation), word, span, target_span)
            for word, span in source_words.items()
            for translation, dice in (*self._translations.get(word, ()), (word, _MIN_DICE))  # names are copied
            if span and (target_span := target_words.get(translation))
        ]
        links: dict[str, Link] = {}
        for *_, word, span, target_span in sorted(candidates, reverse=True):
            if not any(_overlap(span, link[0]) or _overlap(target_span, link[1]) for link in links.values()):
                links[word] = span, target_span
        # Where two words claim one translation, as in "wet suit" and "Neoprenanzug", a link would hold half a phrase.
        linked = [link[0] for link in links.values()]
        contested = {target_span for *_, span, target_span in candidates if not any(_overlap(span, s) for s in linked)}
        return sorted(
            link for word, link in links.items() if word not in self._function_words and link[1] not in contested
        )


@dataclass(frozen=True)
class AugmentedPairs:
    first_row: int  # they are stored after the corpora
    originals: np.ndarray  # the row of each one's original, ascending
    rate: float  # the fraction of an epoch that is augmented

    def swap_in(self, rows: np.ndarray, seed: Sequence[int]) -> np.ndarray:
        indices = np.searchsorted(self.originals, rows).clip(max=len(self.originals) - 1)
        is_drawn = np.random.default_rng(seed).random(len(rows)) < self.rate * self.first_row / len(self.originals)
        return np.where(is_drawn & (self.originals[indices] == rows), self.first_row + indices, rows)

    def original_rows(self, rows: np.ndarray) -> np.ndarray:
        indices = rows.astype(np.int64) - self.first_row
        return np.where(indices < 0, rows, self.originals[indices.clip(min=0)])


def stored_fraction(rate: float, pairs: int) -> float:
    """The fraction of `pairs` to store an augmented copy of, so that each epoch can augment `rate` of them."""
    return min(_STORED_EPOCHS * rate, _MAX_STORED_PAIRS / pairs, 1) if pairs >= _MIN_PAIRS else 0


def find_placeholders(text: str) -> list[str]:
    return _PLACEHOLDER.findall(text)


def augment(pair: Pair, links: Sequence[Link], rng: random.Random) -> Pair | None:
    """Insert placeholders and numbers on both sides. None if the pair has a placeholder already, or needs too many."""
    if any(map(find_placeholders, pair)):
        return None
    chosen = rng.sample(links, min(rng.choice(_WORDS_CHANGED), len(links)))
    edits = [_Edit(*link, _choose_template(_WORD_TEMPLATES, rng)) for link in chosen]
    if not edits or rng.random() < _LINE_EDIT_PROBABILITY:
        edits += _line_edits(pair, rng)
    edits.sort(key=lambda edit: edit.source)
    if (spare := len(_PLACEHOLDERS) - sum(edit.template.count("{X}") for edit in edits)) < 0:
        return None
    numbers = count(1 + (rng.randint(0, spare) if rng.random() < _SHIFT_PROBABILITY else 0))

    def fill(field: re.Match[str]) -> str:
        return placeholder(next(numbers)) if field[0] == "{X}" else _long_number(rng)

    filled = [_FIELD.sub(fill, edit.template) for edit in edits]
    source = _apply_edits(pair[0], [(edit.source, text) for edit, text in zip(edits, filled, strict=True)])
    return source, _apply_edits(pair[1], [(edit.target, text) for edit, text in zip(edits, filled, strict=True)])


class _Edit(NamedTuple):
    source: Span
    target: Span
    template: str


def _choose_template(templates: dict[str, int], rng: random.Random) -> str:
    return rng.choices(list(templates), list(templates.values()))[0]


def _line_edits(pair: Pair, rng: random.Random) -> list[_Edit]:
    source, target = map(len, pair)
    if all(re.search(r"\w[.!?。！？]$", text[-2:]) for text in pair) and rng.random() < 0.3:
        return [_Edit((source - 1, source), (target - 1, target), _choose_template(_FINAL_STOP_TEMPLATES, rng))]
    before, after = _choose_template(_LINE_TEMPLATES, rng).split("{0}")
    return [_Edit((0, 0), (0, 0), before), _Edit((source, source), (target, target), after)]


def _long_number(rng: random.Random) -> str:
    digits = rng.choice((4, 4, 4, 5, 5, 6, 7))
    return str(rng.randrange(10 ** (digits - 1), 10**digits))


def _apply_edits(text: str, edits: list[tuple[Span, str]]) -> str:
    for (start, end), template in sorted(edits, reverse=True):
        text = text[:start] + template.format(text[start:end]) + text[end:]
    return text


def _overlap(a: Span, b: Span) -> bool:
    return a[0] < b[1] and b[0] < a[1]


def _word_spans(text: str) -> dict[str, Span | None]:
    """Map each word to its span, or to None if it repeats. In a script without spaces, any short run is a word."""
    words: dict[str, Span | None] = {}
    for match in _WORD.finditer(text):
        spans = [match.span()]
        if match.lastgroup:
            starts, lengths = range(*match.span()), range(1, _MAX_UNSPACED_WORD_LENGTH + 1)
            spans = [(start, start + length) for start in starts for length in lengths if start + length <= match.end()]
        for start, end in spans:
            word = text[start:end].lower()
            words[word] = None if word in words else (start, end)
    return words


def _most_frequent(counts: Counter[str]) -> set[str]:
    words, remaining = set(), _FUNCTION_WORD_FRACTION * counts.total()
    for word, frequency in counts.most_common():
        if (remaining := remaining - frequency) < 0:
            break
        words.add(word)
    return words


def _translations(sources: Sequence[list[str]], targets: Sequence[list[str]]) -> dict[str, list[tuple[str, float]]]:
    """Map each source word to the target words that often co-occur with it, and their Dice coefficients."""
    words = list(dict.fromkeys(chain(*sources, *targets)))
    ids, size = {word: index for index, word in enumerate(words)}, len(words)
    if not size:
        return {}
    sides = [[np.array([ids[word] for word in line], np.int64) for line in side] for side in (sources, targets)]
    cells = np.concatenate([np.add.outer(size * source, target).ravel() for source, target in zip(*sides, strict=True)])
    cells, counts = np.unique(cells, return_counts=True)
    rows, columns = np.divmod(cells, size)
    source_counts, target_counts = (np.bincount(np.concatenate(side), minlength=size) for side in sides)
    dice = 2 * counts / (source_counts[rows] + target_counts[columns])
    kept = (dice >= _MIN_DICE) & (counts >= _MIN_COUNT)
    translations: dict[str, list[tuple[str, float]]] = {}
    for row, column, score in zip(rows[kept].tolist(), columns[kept].tolist(), dice[kept].tolist(), strict=True):
        translations.setdefault(words[row], []).append((words[column], score))
    return translations
