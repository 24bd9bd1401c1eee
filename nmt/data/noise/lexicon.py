"""What a corpus tells of its language: its words, its spelling, and which words can be mistaken for each other."""

import random
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, permutations

import numpy as np

from nmt.text.words import split_words

_MOST_WORDS = 100_000
_LONGEST_WORD = 30
_FREQUENT_WORDS = 150  # roughly the function words
_CONTEXT_WORDS = 500
_SHORTEST_STEM, _LONGEST_ENDING = 3, 3
_MOST_CONFUSIONS = 5


class WeightedChoices:
    """Texts to draw from, each with its weight."""

    __slots__ = ("_bounds", "texts")

    def __init__(self, weights: Mapping[str, float]) -> None:
        self.texts, self._bounds = list(weights), list(accumulate(weights.values()))

    def draw(self, rng: random.Random) -> str:
        """Empty if there is nothing to draw."""
        return self.texts[bisect(self._bounds, rng.random() * self._bounds[-1])] if self.texts else ""


@dataclass(frozen=True)
class Lexicon:
    """Keys are in lower case."""

    frequent: dict[str, float]  # each frequent word's weight: 1 for the commonest
    fillers: WeightedChoices  # frequent words, with the space that they usually have before them
    marks: WeightedChoices  # punctuation, likewise
    letters: dict[str, WeightedChoices]  # what stands between two characters; a space is the edge of the word
    inflections: dict[str, WeightedChoices]  # the same stem with another ending
    lookalikes: dict[str, WeightedChoices]  # one slip away
    alternatives: dict[str, WeightedChoices]  # frequent words that stand in the same places

    @classmethod
    def learn(cls, texts: Iterable[str]) -> "Lexicon":
        pieces = [piece for text in texts for piece in split_words(f" {text.lower()}")]
        words = [piece.lstrip() for piece in pieces]
        word_counts = Counter(words)
        counts = {word: n for word, n in word_counts.most_common(_MOST_WORDS) if is_word(word)}
        frequent = list(counts)[:_FREQUENT_WORDS]
        piece_counts = Counter(pieces)
        marks = {piece: n**2 for piece, n in piece_counts.items() if is_punctuation(piece.lstrip())}
        return cls(
            frequent={word: (counts[word] / counts[frequent[0]]) ** 0.5 for word in frequent},
            fillers=WeightedChoices(
                {piece: n**1.5 for piece, n in piece_counts.most_common(100) if is_word(piece.lstrip())}
            ),
            marks=WeightedChoices(marks),
            letters=_letters(counts),
            inflections=_weighed(_inflections(counts), counts),
            lookalikes=_weighed(_lookalikes(counts), counts),
            alternatives=_alternatives(words, frequent, [word for word, _ in word_counts.most_common(_CONTEXT_WORDS)]),
        )


def is_word(text: str) -> bool:
    return len(text) <= _LONGEST_WORD and any(map(str.isalpha, text))


def is_punctuation(text: str) -> bool:
    return len(text) == 1 and not text.isalnum()


def _letters(words: Iterable[str]) -> dict[str, WeightedChoices]:
    """Drawn by their neighbours, wrong letters are plausible ones: a vowel for a vowel, say."""
    between: dict[str, Counter[str]] = defaultdict(Counter)
    for word in words:
        for before, letter, after in zip(f" {word}", word, f"{word[1:]} ", strict=False):
            between[before + after][letter] += 1
    return {neighbours: WeightedChoices(letters) for neighbours, letters in between.items()}


def _inflections(words: Iterable[str]) -> dict[str, dict[str, float]]:
    """Two endings are inflections where many stems take both, as with -s and -ed."""
    endings: dict[str, list[str]] = defaultdict(list)
    for word in words:
        for cut in range(max(len(word) - _LONGEST_ENDING, _SHORTEST_STEM), len(word) + 1):
            endings[word[:cut]].append(word[cut:])
    swaps = [
        (stem, one, other)
        for stem, own in endings.items()
        for one, other in permutations(own[:20], 2)
        if one[:1] != other[:1]  # else a longer stem has the same pair
    ]
    stems = Counter((one, other) for _, one, other in swaps)
    most = max(stems.values(), default=0)
    related: dict[str, dict[str, float]] = defaultdict(dict)
    for stem, one, other in swaps:
        if stems[one, other] >= max(most / 30, 2):
            related[stem + one][stem + other] = stems[one, other] / most
    return related


def _lookalikes(words: Iterable[str]) -> dict[str, dict[str, float]]:
    """Words that become the same when each loses at most one letter."""
    groups: dict[str, list[str]] = defaultdict(list)
    for word in words:
        if len(word) > 1:
            for rest in dict.fromkeys(word[:cut] + word[cut + 1 :] for cut in range(len(word) + 1)):
                groups[rest].append(word)
    related: dict[str, dict[str, float]] = defaultdict(dict)
    for group in groups.values():
        for word in group:
            for other in group[:_MOST_CONFUSIONS]:  # the most frequent
                if other != word:
                    related[word][other] = 1.0 if other[0] == word[0] else 0.1
    return related


def _weighed(related: Mapping[str, Mapping[str, float]], counts: Mapping[str, int]) -> dict[str, WeightedChoices]:
    """Writers slip into common words more often than into rare ones."""
    return {
        word: _likeliest({other: (closeness * counts[other]) ** 0.5 for other, closeness in others.items()})
        for word, others in related.items()
    }


def _likeliest(weights: dict[str, float]) -> WeightedChoices:
    return WeightedChoices(dict(sorted(weights.items(), key=lambda item: -item[1])[:_MOST_CONFUSIONS]))


def _alternatives(words: Sequence[str], frequent: Sequence[str], contexts: Sequence[str]) -> dict[str, WeightedChoices]:
    """By the overlap of the words seen to their left, times that of the words to their right."""

    def numbered(known: Sequence[str]) -> np.ndarray:
        ids = {word: index for index, word in enumerate(known)}
        return np.array([ids.get(word, len(known)) for word in words], dtype=np.int64)

    rows, columns = numbered(frequent), numbered(contexts)
    similarity = 1 - np.eye(len(frequent))
    for word_ids, context_ids in ((rows[1:], columns[:-1]), (rows[:-1], columns[1:])):
        seen = np.zeros((len(frequent) + 1, len(contexts) + 1))
        np.add.at(seen, (word_ids, context_ids), 1)
        roots = np.sqrt(seen / seen.sum(axis=1, keepdims=True).clip(min=1))[:-1]
        similarity *= roots @ roots.T
    return {
        word: _likeliest({other: overlap**8 for other, overlap in zip(frequent, row, strict=True) if overlap > 0})
        for word, row in zip(frequent, similarity.tolist(), strict=True)
    }
