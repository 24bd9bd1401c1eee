"""Soft word alignments: which words of a source sentence each word of its translation stands for."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import regex
from rapidfuzz.distance import Indel

from nmt.text.markup.extraction import Markup
from nmt.text.normalization import INVISIBLE
from nmt.text.sentences import Range
from nmt.text.words import WORD_OR_MARK

_INSIDE_A_WORD = regex.compile(rf"(?<=\p{{L}})(?:{INVISIBLE.pattern})++(?=\p{{L}})", regex.V1)  # such as a soft hyphen
_MIN_LINK = 0.2
_SAME_WORD = 1.0  # the bonus for a word that is copied, such as a name, against attention weights that add up to 1
_ACROSS_KINDS = 0.05  # a word is seldom the translation of a punctuation mark, or the reverse
_DIAGONAL_WIDTH = 0.15
_SINKHORN_STEPS = 3
_EVIDENCE, _CLEAR_DROP = 3.0, 3.0  # the weight for a word whose log-probability drops most, and by that many nats


class Link(NamedTuple):
    """A source word and a target word that translate each other. Offsets count characters, and ends are exclusive."""

    source_start: int
    source_end: int
    target_start: int
    target_end: int

    def shifted(self, source: int, target: int) -> "Link":
        return Link(self[0] + source, self[1] + source, self[2] + target, self[3] + target)

    def with_tags(self, source: Markup, target: Markup) -> "Link":
        """From offsets in the plain texts to those in the texts with their tags."""
        return Link(*source.tagged_range(*self[:2]), *target.tagged_range(*self[2:]))


class TokenAttention(NamedTuple):
    """A sentence pair as the model read and wrote it."""

    source: Sequence[str]  # the text that each token adds
    target: Sequence[str]
    weights: np.ndarray  # [target, source]
    is_shifted: bool = True  # as in SourceAttention


class WordAlignment:
    def __init__(
        self, source: str, target: str, attention: TokenAttention | None, known: Sequence[tuple[Range, Range]] = ()
    ) -> None:
        """The texts may differ from the tokens in case, spacing and the like. Without attention, position decides.

        Each `known` pair of ranges, such as a protected span and its copy, counts as one word on each side.
        """
        self.source, self.target = source, target
        sides = _Words(source, [pair[0] for pair in known]), _Words(target, [pair[1] for pair in known])
        self.source_words, self.target_words = sides[0].ranges, sides[1].ranges
        self.is_source_word, self.is_target_word = sides[0].is_word, sides[1].is_word  # as opposed to a mark
        self.whole_targets, self._target_side = [copy for _, copy in known], sides[1]
        self._target_tokens = attention.target if attention else ()
        if attention:
            self._token_weights = _balanced(attention.weights) @ sides[0].shares(attention.source).T
            weights = sides[1].shares(attention.target) @ self._token_weights
        else:
            rows, columns = ((np.arange(len(side.ranges)) + 0.5) / max(len(side.ranges), 1) for side in sides[::-1])
            weights = np.exp(-np.abs(rows[:, None] - columns) / _DIAGONAL_WIDTH)
        source_texts, target_texts = (np.array(side.texts, dtype=object) for side in sides)
        # A mean over heads is diffuse. Squared, most words give over half their weight to their own source.
        weights = _normalized(weights**2 * np.where(sides[1].is_word[:, None] == sides[0].is_word, 1, _ACROSS_KINDS))
        weights += _SAME_WORD * _normalized((weights + 1e-6) * (target_texts[:, None] == source_texts))
        pairs = [(self.target_words.index(copy), self.source_words.index(span)) for span, copy in known]
        for row, column in pairs:
            weights[row], weights[:, column] = 0, 0
        for row, column in pairs:
            weights[row, column] = 1
        self.weights = _normalized(weights)  # [target words, source words]; each row adds up to 1, or is 0

    def add_evidence(self, words: range, tokens: Sequence[str], drops: np.ndarray) -> None:
        """`drops` is how far each target token's log-probability falls without these source words."""
        by_word = (self._target_side.shares(tokens) @ drops).clip(min=0) * self.is_target_word
        evidence = _EVIDENCE * (by_word / by_word.max(initial=_CLEAR_DROP)) ** 2
        self.weights[:, words.start : words.stop] += evidence[:, None] / max(len(words), 1)
        self.weights = _normalized(self.weights)

    def links(self) -> list[Link]:
        """Each target word's best source word. There are several if one token holds them, as in Chinese."""
        best = self.weights.max(1, keepdims=True, initial=_MIN_LINK)
        rows, columns = np.nonzero(self.weights >= best - 1e-6)
        return [Link(*self.source_words[j], *self.target_words[i]) for i, j in zip(rows, columns, strict=True)]

    def source_indices(self, start: int, end: int) -> range:
        return _overlapping(self.source_words, start, end)

    def target_indices(self, start: int, end: int) -> range:
        return _overlapping(self.target_words, start, end)

    def shares(self, words: range) -> np.ndarray:
        """How much of each target word comes from these source words, from 0 to 1."""
        return self.weights[:, words.start : words.stop].sum(1)

    def character_shares(self, words: range, start: int, end: int) -> np.ndarray:
        """The same for each character in a range of the target, by its token. That shows the parts of a compound."""
        if not (spelled := "".join(self._target_tokens)):
            return np.zeros(end - start)
        offsets = map_offsets(_lower(self.target), _lower(spelled))[start:end].clip(0, len(spelled) - 1)
        return self._token_weights[_owners(self._target_tokens)[offsets], words.start : words.stop].sum(1)


def best_run(shares: np.ndarray, is_free: np.ndarray) -> range:
    """The adjacent free words that belong most to a source span, by their `shares`. Empty only if none is free."""
    if not is_free.any():
        return range(0)
    # Where no word belongs to it clearly, the best one still wins.
    gains = np.where(is_free, shares - min(0.5, 0.75 * shares[is_free].max()) + 1e-9, -len(shares))
    totals = np.concatenate([[0], gains.cumsum()])
    end = int((totals - np.minimum.accumulate(totals)).argmax())
    return range(int(totals[:end].argmin()), end)


class _Words:
    """One side's words and punctuation marks."""

    def __init__(self, text: str, whole: Iterable[Range]) -> None:
        whole = sorted(set(whole))
        for start, end in whole:
            text = text[:start] + "\t" * (end - start) + text[end:]
        visible = (
            text if text.isprintable() else INVISIBLE.sub(" ", _INSIDE_A_WORD.sub(lambda run: "a" * len(run[0]), text))
        )
        self._text, self.ranges = text, sorted([*whole, *(word.span() for word in WORD_OR_MARK.finditer(visible))])
        self.texts = [text[start:end].casefold() for start, end in self.ranges]
        self.is_word = np.array([word[0].isalnum() or word[0] == "\t" for word in self.texts], dtype=bool)

    def shares(self, tokens: Sequence[str]) -> np.ndarray:
        """[words, tokens]: how much of each token is in each word. The space before a word belongs to it."""
        counts = np.zeros((len(self.ranges) + 1, len(tokens)))
        offsets = map_offsets(_lower("".join(tokens)), " " + _lower(self._text)) - 1
        np.add.at(counts, (np.searchsorted([end for _, end in self.ranges], offsets, "right"), _owners(tokens)), 1)
        return _normalized(counts[:-1].T).T


def map_offsets(text: str, other: str) -> np.ndarray:
    """For each character of `text`, the offset of the same one in `other`. Those that differ are spread evenly."""
    if text == other:
        return np.arange(len(text))
    points = [(-1, -1)]
    for block in Indel.editops(text, other).as_matching_blocks():
        points += [(block.a, block.b), (block.a + block.size - 1, block.b + block.size - 1)][: block.size or 1]
    known, mapped = zip(*points, strict=True)
    return np.interp(np.arange(len(text)), known, mapped).round().astype(np.int64)


def _owners(tokens: Sequence[str]) -> np.ndarray:
    """The token of each character."""
    return np.repeat(np.arange(len(tokens)), np.array([len(token) for token in tokens], dtype=np.int64))


def _overlapping(words: Sequence[Range], start: int, end: int) -> range:
    first = bisect_right(words, start, key=lambda word: word[1])
    return range(first, max(bisect_left(words, end, key=lambda word: word[0]), first))


def _lower(text: str) -> str:
    return text.replace("İ", "I").lower()  # only İ would change the length


def _balanced(weights: np.ndarray) -> np.ndarray:
    """Sinkhorn's normalization, so that a source token that draws attention from everywhere counts for less."""
    for _ in range(_SINKHORN_STEPS):
        weights = _normalized(_normalized(weights).T).T
    return _normalized(weights)


def _normalized(weights: np.ndarray) -> np.ndarray:
    return weights / np.maximum(weights.sum(1, keepdims=True), 1e-30)
