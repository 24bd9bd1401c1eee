"""Split text of any language into words and punctuation, without losing a character."""

import unicodedata
from functools import cache

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"  # a character counts as a word
_WORD_CHARACTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"
_LETTERS = f"{_WORD_CHARACTER}+"
# An apostrophe may start a word, as in tokenized "we 'll".
_WORD = regex.compile(rf"\s*(?:['’]?{_LETTERS}(?:['’-]{_LETTERS})*|\S\p{{M}}*)|\s+", regex.V1)
WORD_OR_MARK = regex.compile(rf"{_LETTERS}|\S\p{{M}}*", regex.V1)  # unlike a word, it ends at a hyphen or an apostrophe
_LETTER = regex.compile(_LETTERS, regex.V1)


def split_words(text: str) -> list[str]:
    """Each word or mark, with the white space before it. Joined, they give the text."""
    return _WORD.findall(text)


def is_punctuation(word: str) -> bool:
    """Whether it has no letter or digit."""
    return not any(map(str.isalnum, word))


@cache
def is_inside_a_word(character: str) -> bool:
    """Whether a letter beside it would belong to the same word."""
    return bool(_LETTER.match(character))


def is_unspaced(character: str) -> bool:
    """Whether it is Chinese or Japanese, which have no spaces between words or sentences."""
    is_wide = unicodedata.east_asian_width(character) in ("W", "F") and unicodedata.category(character) != "So"
    return is_wide and not unicodedata.name(character, "").startswith("HANGUL")


def as_whole_words(text: str, ignores_case: bool = False) -> regex.Pattern[str]:
    """A pattern that matches the text, except inside a longer word."""
    before = f"(?<!{_WORD_CHARACTER})" * is_inside_a_word(text[0])
    after = f"(?!{_WORD_CHARACTER})" * is_inside_a_word(text[-1])
    return regex.compile(before + regex.escape(text) + after, regex.V1 | regex.IGNORECASE * ignores_case)
