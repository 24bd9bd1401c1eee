"""The statistics that noise learns from a corpus: frequent words, letter contexts and confusion sets."""

import random
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, permutations

import numpy as np

from nmt.text.correction.english import is_english
from nmt.text.words import split_words

_MAX_WORDS = 100_000
_MAX_WORD_LENGTH = 30
_FREQUENT_WORDS = 150  # roughly the function words
_CONTEXT_WORDS = 500
_MIN_STEM_LENGTH, _MAX_ENDING_LENGTH = 3, 3
_MAX_CONFUSIONS = 5


class WeightedChoices:
    """A weighted distribution over strings."""

    __slots__ = ("_cumulative", "texts")

    def __init__(self, weights: Mapping[str, float]) -> None:
        self.texts, self._cumulative = list(weights), list(accumulate(weights.values()))

    def sample(self, rng: random.Random) -> str:
        """Returns "" if there are no choices."""
        return self.texts[bisect(self._cumulative, rng.random() * self._cumulative[-1])] if self.texts else ""


@dataclass(frozen=True)
class Lexicon:
    """All keys are lowercase."""

    frequent: dict[str, float]  # each frequent word's weight, which is 1 for the most frequent
    insertions: WeightedChoices  # frequent words, with the space that they usually have before them
    punctuation: WeightedChoices  # likewise
    letters: dict[str, WeightedChoices]  # by the characters on either side; a space is a word boundary
    inflections: dict[str, WeightedChoices]  # the same stem with another ending
    lookalikes: dict[str, WeightedChoices]  # one typo away
    alternatives: dict[str, WeightedChoices]  # frequent words with similar contexts
    is_english: bool

    @classmethod
    def learn(cls, texts: Iterable[str]) -> "Lexicon":
        tokens = [token for text in texts for token in split_words(f" {text.lower()}")]
        words = [token.lstrip() for token in tokens]
        word_counts = Counter(words)
        counts = {word: n for word, n in word_counts.most_common(_MAX_WORDS) if is_word(word)}
        frequent = list(counts)[:_FREQUENT_WORDS]
        token_counts = Counter(tokens)
        punctuation = {token: n**2 for token, n in token_counts.items() if is_mark(token.lstrip())}
        insertions = {token: n**1.5 for token, n in token_counts.most_common(100) if is_word(token.lstrip())}
        return cls(
            frequent={word: (counts[word] / counts[frequent[0]]) ** 0.5 for word in frequent},
            insertions=WeightedChoices(insertions),
            punctuation=WeightedChoices(punctuation),
            letters=_letters(counts),
            inflections=_by_frequency(_inflections(counts), counts),
            lookalikes=_by_frequency(_lookalikes(counts), counts),
            alternatives=_alternatives(words, frequent, [word for word, _ in word_counts.most_common(_CONTEXT_WORDS)]),
            is_english=is_english(words),
        )


def is_word(text: str) -> bool:
    return len(text) <= _MAX_WORD_LENGTH and any(map(str.isalpha, text))


def is_mark(text: str) -> bool:
    return len(text) == 1 and not text.isalnum()


def _letters(words: Iterable[str]) -> dict[str, WeightedChoices]:
    """Conditioning on both neighbors makes wrong letters plausible, such as a vowel for a vowel."""
    between: dict[str, Counter[str]] = defaultdict(Counter)
    for word in words:
        for before, letter, after in zip(f" {word}", word, f"{word[1:]} ", strict=False):
            between[before + after][letter] += 1
    return {neighbors: WeightedChoices(letters) for neighbors, letters in between.items()}


def _inflections(words: Iterable[str]) -> dict[str, dict[str, float]]:
    """Two endings count as inflections if many stems take both, as with -s and -ed."""
    endings: dict[str, list[str]] = defaultdict(list)
    for word in words:
        for index in range(max(len(word) - _MAX_ENDING_LENGTH, _MIN_STEM_LENGTH), len(word) + 1):
            endings[word[:index]].append(word[index:])
    swaps = [
        (stem, ending, other)
        for stem, stem_endings in endings.items()
        for ending, other in permutations(stem_endings[:20], 2)
        if ending[:1] != other[:1]  # else a longer stem has the same pair
    ]
    stems = Counter((ending, other) for _, ending, other in swaps)
    max_stems = max(stems.values(), default=0)
    related: dict[str, dict[str, float]] = defaultdict(dict)
    for stem, ending, other in swaps:
        if stems[ending, other] >= max(max_stems / 30, 2):
            related[stem + ending][stem + other] = stems[ending, other] / max_stems
    return related


def _lookalikes(words: Iterable[str]) -> dict[str, dict[str, float]]:
    """Relate words that are equal after deleting at most one letter from each."""
    groups: dict[str, list[str]] = defaultdict(list)
    for word in words:
        if len(word) > 1:
            for rest in dict.fromkeys(word[:index] + word[index + 1 :] for index in range(len(word) + 1)):
                groups[rest].append(word)
    related: dict[str, dict[str, float]] = defaultdict(dict)
    for group in groups.values():
        for word in group:
            for other in group[:_MAX_CONFUSIONS]:  # the most frequent
                if other != word:
                    related[word][other] = 1.0 if other[0] == word[0] else 0.1
    return related


def _by_frequency(related: Mapping[str, Mapping[str, float]], counts: Mapping[str, int]) -> dict[str, WeightedChoices]:
    """Writers mistake a word for a common one more often than for a rare one."""
    return {
        word: _top_confusions({other: (closeness * counts[other]) ** 0.5 for other, closeness in others.items()})
        for word, others in related.items()
    }


def _top_confusions(weights: dict[str, float]) -> WeightedChoices:
    return WeightedChoices(dict(sorted(weights.items(), key=lambda item: -item[1])[:_MAX_CONFUSIONS]))


def _alternatives(words: Sequence[str], frequent: Sequence[str], contexts: Sequence[str]) -> dict[str, WeightedChoices]:
    """Relate frequent words by the overlap of their left contexts times that of their right contexts."""

    def to_ids(known: Sequence[str]) -> np.ndarray:
        ids = {word: index for index, word in enumerate(known)}
        return np.array([ids.get(word, len(known)) for word in words], dtype=np.int64)

    rows, columns = to_ids(frequent), to_ids(contexts)
    similarity = 1 - np.eye(len(frequent))
    for word_ids, context_ids in ((rows[1:], columns[:-1]), (rows[:-1], columns[1:])):
        seen = np.zeros((len(frequent) + 1, len(contexts) + 1))
        np.add.at(seen, (word_ids, context_ids), 1)
        roots = np.sqrt(seen / seen.sum(axis=1, keepdims=True).clip(min=1))[:-1]
        similarity *= roots @ roots.T
    return {
        word: _top_confusions({other: overlap**8 for other, overlap in zip(frequent, row, strict=True) if overlap > 0})
        for word, row in zip(frequent, similarity.tolist(), strict=True)
    }
