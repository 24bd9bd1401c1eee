"""Word alignment by the Dice coefficient and competitive linking (Melamed 2000). It finds only the surest links."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import regex

from nmt.data.corpus import Pair

Span = tuple[int, int]  # a start and an end, in characters
Link = tuple[Span, Span]  # in the source and in the target

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[[\p{{L}}\p{{M}}\d]--[{_UNSPACED}]]+"
_WORD = regex.compile(rf"(?V1){_LETTERS}(?:[-.,]{_LETTERS})*|(?P<unspaced>[{_UNSPACED}]+)")
_LONGEST_UNSPACED_WORD = 3
_MOST_COOCCURRENCES = 10_000_000  # that are counted, which bounds the time and the memory
_LEAST_DICE, _LEAST_COUNT = 0.3, 3
_FUNCTION_WORD_SHARE = 0.4  # the most frequent words that make up this much of a text


class Aligner:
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
    for word, count in counts.most_common():
        if (left := left - count) < 0:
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
