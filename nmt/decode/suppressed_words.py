"""Finding `suppress_words` in token ids. It matches text, so it holds for every tokenization.

Text is compared in a canonical form, with a space on both sides of every word and punctuation mark: " e - mail ". A
whole word is then a plain substring. Its last space comes from the token after it, so a token that makes a longer
word stays possible.
"""

import codecs
import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache, reduce
from operator import getitem
from typing import Any

import numpy as np

from nmt.data.tokenizers.token_bytes import TokenBytes, token_bytes
from nmt.data.tokenizers.tokenizer import Tokenizer
from nmt.text.normalization import ASCII_PUNCTUATION, normalize
from nmt.text.words import is_inside_a_word

_SPACES = re.compile("  +")


class SuppressedWords:
    """An automaton over token ids. Its states are built as searches reach them."""

    def __init__(self, words: tuple[str, ...], tokens: TokenBytes) -> None:
        self._words, self._tokens = words, tokens
        # As in glossaries, a word in capitals matches only capitals, so that "US" leaves "us" alone.
        groups = {folds: [word for word in words if word.isupper() != folds] for folds in (True, False)}
        self._matchers = [_Matcher(group, tokens, folds) for folds, group in groups.items() if group]
        self._states: dict[tuple[tuple[str, ...], bytes, bool], _State] = {}
        self._start = self._state((" ",) * len(self._matchers), b"", False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _cached, (self._words, self._tokens)

    def find(self, text: str) -> str | None:
        """Return a word that occurs in this complete text, if any does."""
        found = (matcher.find(_canonical(f" {text} ", matcher.folds)) for matcher in self._matchers)
        return next(filter(None, found), None)

    def spell(self, tokens: Sequence[int]) -> str:
        return _decode(b"".join(self._tokens[token] for token in tokens))[0].strip()

    def next_tokens(self, output: Sequence[int], is_last: bool) -> list[np.ndarray]:
        """Return the tokens that may not follow `output`. With `is_last`, EOS will be forced after them."""
        state: _State = reduce(getitem, output, self._start)
        if (tokens := state.suppressed.get(is_last)) is None:
            pairs = zip(self._matchers, state.tails, strict=True)
            tokens = [ids for matcher, tail in pairs for ids in matcher.completions(tail, state.pending, is_last)]
            state.suppressed[is_last] = tokens
        return tokens

    def last_match(self, output: Sequence[int]) -> int | None:
        """If the last token shows that a word has ended, return the index of the token in which that word starts."""

        def is_match(start: int) -> bool:
            state: _State = reduce(getitem, output[start:], self._start)
            return state.is_match

        return next(filter(is_match, reversed(range(len(output))))) if is_match(0) else None

    def after(self, state: "_State", token: int) -> "_State":
        text, pending = _decode(state.pending + self._tokens[token])
        texts = {one: _canonical(tail + text, one.folds) for one, tail in zip(self._matchers, state.tails, strict=True)}
        is_match = any(matcher.find(text) for matcher, text in texts.items())
        return self._state(tuple(matcher.tail(text) for matcher, text in texts.items()), pending, is_match)

    def _state(self, tails: tuple[str, ...], pending: bytes, is_match: bool) -> "_State":
        return self._states.setdefault((tails, pending, is_match), _State(self, tails, pending, is_match))


@lru_cache(maxsize=4)  # a server passes the same words with every call
def _cached(words: tuple[str, ...], tokens: TokenBytes) -> SuppressedWords:
    return SuppressedWords(words, tokens)


def compile_words(words: Iterable[str], tokenizer: Tokenizer, subwords: str | None = None) -> SuppressedWords | None:
    """`subwords` is as in `Usage`. Blank words are ignored, and None means that no others are left."""
    kept = tuple(filter(None, (normalize(word).strip() for word in words)))
    return _cached(kept, token_bytes(tokenizer, subwords)) if kept else None


class _State(dict[int, "_State"]):
    """Maps a token to the next state. As a dict, it lets a whole output be followed without running any Python."""

    def __init__(self, words: SuppressedWords, tails: tuple[str, ...], pending: bytes, is_match: bool) -> None:
        self._words, self.tails = words, tails  # a tail for each matcher
        self.pending, self.is_match = pending, is_match  # an incomplete character; whether a word has just ended
        self.suppressed: dict[bool, list[np.ndarray]] = {}

    def __missing__(self, token: int) -> "_State":
        return self.setdefault(token, self._words.after(self, token))


class _Matcher:
    """Matches words with or without case folding. A text's tail is its longest suffix that a word starts with."""

    def __init__(self, words: Sequence[str], tokens: TokenBytes, folds: bool) -> None:
        self.folds, self._index = folds, _token_index(tokens, folds)
        self._words = {_canonical(f" {word} ", folds): word for word in words}
        self._sorted, self._lengths = sorted(self._words), sorted({len(word.split()) for word in self._words})
        self._completions: dict[tuple[str, bool], np.ndarray] = {}

    def find(self, canonical: str) -> str | None:
        parts = canonical.split(" ")[1:-1]
        runs = (" ".join(["", *parts[i : i + length], ""]) for length in self._lengths for i in range(len(parts)))
        return next(filter(None, map(self._words.get, runs)), None)

    def tail(self, canonical: str) -> str:
        return next((one for one in _suffixes(canonical) if _starting_with(self._sorted, one)), "")

    def completions(self, tail: str, pending: bytes, is_last: bool) -> Iterator[np.ndarray]:
        for start in ("", *_suffixes(tail)):
            if (tokens := self._completions.get((start, is_last))) is None:
                tokens = self._completions[start, is_last] = self._completions_of(start, is_last)
            yield tokens
        for text, tokens in self._index.partial_tokens(pending).items():
            if self.find(_canonical(tail + text + " " * is_last, self.folds)):
                yield tokens

    def _completions_of(self, start: str, is_last: bool) -> np.ndarray:
        """Return the tokens that finish a word that begins with `start`, or without that, contain a whole one."""
        rests = [self._sorted[i][len(start) :] for i in _starting_with(self._sorted, start)]
        if start.endswith(" "):  # two spaces count as one
            rests += [f" {rest}" for rest in rests if rest]
        texts, tokens = self._index.texts if start else self._index.suffixes
        spans = (_starting_with(texts, rest, is_last) for rest in rests if rest)
        return np.concatenate([tokens[:0], *(tokens[span.start : span.stop] for span in spans if span)])


class _TokenIndex:
    """Tokens in the order of their canonical texts, so that those with the same start are a range."""

    def __init__(self, tokens: TokenBytes, folds: bool) -> None:
        self._partial = {token: data for token, data in enumerate(tokens) if _decode(data)[0].encode() != data}
        texts = [(_canonical(data.decode(), folds), i) for i, data in enumerate(tokens) if i not in self._partial]
        self.texts = _sort(texts)
        self.suffixes = _sort([(suffix, token) for text, token in texts for suffix in _suffixes(text)])
        self._by_text: dict[bytes, dict[str, np.ndarray]] = {}

    def partial_tokens(self, pending: bytes) -> dict[str, np.ndarray]:
        """Group the tokens that hold part of a character by the text that they add after these bytes."""
        if pending not in self._by_text:
            groups = defaultdict(list)
            for token, data in self._partial.items():
                groups[_decode(pending + data)[0]].append(token)
            self._by_text[pending] = {text: np.array(group, dtype=np.int64) for text, group in groups.items()}
        return self._by_text[pending]


_token_index = lru_cache(maxsize=4)(_TokenIndex)


def _decode(data: bytes) -> tuple[str, bytes]:
    """Return the text, and any incomplete character at its end. Like post-processing, it drops invalid bytes."""
    text, used = codecs.utf_8_decode(data, "ignore")
    return text, data[used:]


def _canonical(text: str, folds: bool) -> str:
    return _SPACES.sub(" ", "".join([_canonical_character(one, folds) for one in text]))


@cache
def _canonical_character(character: str, folds: bool) -> str:
    if is_inside_a_word(character):
        letters = unicodedata.normalize("NFKD", character)
        return letters.casefold() if folds else letters
    if character == "\ufffd":
        return ""
    return f" {' '.join(ASCII_PUNCTUATION.get(character, character))} " if character.isprintable() else " "


def _suffixes(canonical: str) -> list[str]:
    """Those that start at a space, longest first."""
    return [canonical[i:] for i, character in enumerate(canonical) if character == " "]


def _starting_with(texts: Sequence[str], start: str, or_unspaced: bool = False) -> range:
    """The indices of sorted texts. With `or_unspaced`, they include `start` without its last space, which is next."""
    return range(bisect_left(texts, start[:-1] if or_unspaced else start), bisect_left(texts, start + "\U0010ffff"))


def _sort(pairs: list[tuple[str, int]]) -> tuple[list[str], np.ndarray]:
    pairs = sorted(pairs)
    return [text for text, _ in pairs], np.array([token for _, token in pairs], dtype=np.int64)
