"""Normalizing and splitting a whole block of texts at once, as an array of code points."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from nmt.text.words import is_inside_a_word

_OTHER, _LETTER, _WORD, _NEWLINE = range(4)  # in a script without spaces, each character is a word
_STEM_LENGTH = 5
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Words(NamedTuple):
    """The words of `size` texts, in order."""

    stems: np.ndarray  # a hash of each word's first letters
    rows: np.ndarray  # the text that each word is in
    size: int

    def per_text(self, values: np.ndarray | None = None) -> np.ndarray:
        """Sum the words' values, or else count the words."""
        return np.bincount(self.rows, values, self.size)


def normalize(texts: Sequence[str]) -> list[str]:
    """The form in which texts are compared: their letters and digits, in lower case."""
    codes, kinds = _characters(texts)
    is_digit = (codes >= ord("0")) & (codes <= ord("9"))
    is_in_number = np.roll(is_digit, 1) & np.roll(is_digit, -1) & ((codes == ord(".")) | (codes == ord(",")))  # 1.5, 15
    letters = codes[(kinds != _OTHER) | is_in_number].tobytes().decode("utf-32-le").split("\n")
    return [one or text for one, text in zip(letters, texts, strict=False)]


def split_into_words(texts: Sequence[str]) -> Words:
    codes, kinds = _characters(texts)
    is_letter = kinds == _LETTER
    starts = np.flatnonzero((kinds == _WORD) | (is_letter & ~np.roll(is_letter, 1)))
    stems, goes_on = codes[starts].astype(np.uint64), is_letter[starts]
    for offset in range(1, _STEM_LENGTH):
        goes_on &= is_letter[starts + offset]
        stems = stems * _MULTIPLIER + codes[starts + offset] * goes_on
    counts = np.diff(np.searchsorted(starts, np.flatnonzero(kinds == _NEWLINE)[: len(texts)]), prepend=0)
    return Words(stems, np.repeat(np.arange(len(texts)), counts), len(texts))


def _characters(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The code points, with a newline after each text, and the kind of each."""
    folded = [text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold() for text in texts]
    codes = np.frombuffer(("\n".join(folded) + "\n" * _STEM_LENGTH).encode("utf-32-le"), np.uint32)
    kinds = np.zeros(codes.max() + 1, np.uint8)
    kinds[codes] = 1
    present = np.flatnonzero(kinds)
    kinds[present] = [_kind(code) for code in present.tolist()]
    return codes, kinds.take(codes)


@cache
def _kind(code: int) -> int:
    if is_inside_a_word(character := chr(code)):
        return _LETTER
    return _WORD if character.isalnum() else _NEWLINE if character == "\n" else _OTHER
