"""Cutting text of any language into words and punctuation marks, without losing a character."""

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"  # a character counts as a word
_LETTERS = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+"
# An apostrophe may start a word, as in tokenised "we 'll".
_WORD = regex.compile(rf"\s*(?:['’]?{_LETTERS}(?:['’-]{_LETTERS})*|\S\p{{M}}*)|\s+", regex.V1)


def split_words(text: str) -> list[str]:
    """Each word or mark, with the white space before it. Joined, they give the text."""
    return _WORD.findall(text)
