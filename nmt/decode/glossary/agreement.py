"""Agreement: the forms of a new term, and of the word before it, among which the model chooses by forced decoding."""

from collections import defaultdict
from functools import lru_cache
from itertools import islice

import regex
from rapidfuzz.distance import Prefix

from nmt.data.tokenizers.token_bytes import token_bytes
from nmt.data.tokenizers.tokenizer import Tokenizer
from nmt.decode.glossary.replacement import Placement
from nmt.text.sentences import Range

LOOKAHEAD = 2  # tokens to score after a change
_PREVIOUS_WORD = regex.compile(r"(?<![\w'’-])\p{L}{2,20}(?= $)")
_TRIPLED = regex.compile(r"(.)\1\1")
_MAX_FORMS, _MAX_CHANGED, _SHORT = 5, 2, 3


def previous_word_variants(text: str, earliest: int, start: int, tokenizer: Tokenizer) -> tuple[Range, list[str]]:
    """The range of the word before the term that ends the text, and its other forms, such as an article's genders.

    The model can tell only if it knows the term's first word, which then has few tokens.
    """
    if not (earliest < start and (word := _PREVIOUS_WORD.search(text, earliest, start))):
        return (start, start), []
    alone, with_term = tokenizer.encode([word[0], f"{word[0]} {text[start:].split()[0]}"])
    return word.span(), _forms(word[0], tokenizer) if len(with_term) - len(alone) <= LOOKAHEAD else []


def ending_variants(placement: Placement, own_word: str, tokenizer: Tokenizer) -> list[str]:
    """The term with common endings, and those of the model's word. One in lower case may also lose its own."""
    text, own = placement.text, own_word.lower()
    if not (placement.term.is_inflected and text[-1].islower()):
        return []
    may_shorten = placement.term.target.split()[-1].islower()
    stems = [
        text[: len(text) - cut]
        for cut in range(_MAX_CHANGED + 1)
        if not cut or (may_shorten and len(text) > cut + _SHORT)
    ]
    endings = [ending for ending in (own[-1:], own[-2:], *_common_endings(tokenizer)) if ending.isalpha()]
    return [
        one
        for one in dict.fromkeys(stem + ending for stem in stems for ending in endings)
        if one != text and not _TRIPLED.search(one[-4:])
    ]


@lru_cache(maxsize=4096)
def _forms(word: str, tokenizer: Tokenizer) -> list[str]:
    """The most frequent words that differ from this one only in their last two letters."""

    def is_form(other: str) -> bool:
        return other != word and Prefix.similarity(word, other) >= max(len(word), len(other)) - _MAX_CHANGED

    return [*filter(is_form, _words_by_stem(tokenizer).get(_stem(word), ()))][:_MAX_FORMS]


def _stem(word: str) -> str:
    return word[0] if len(word) <= _SHORT else word[:2]


@lru_cache(maxsize=2)
def _common_endings(tokenizer: Tokenizer) -> list[str]:
    texts = (token.decode(errors="replace") for token in token_bytes(tokenizer, None))
    endings = (text for text in texts if len(text) <= _MAX_CHANGED and text.isalpha() and text.islower())
    return list(islice(endings, _MAX_FORMS))


@lru_cache(maxsize=2)
def _words_by_stem(tokenizer: Tokenizer) -> dict[str, list[str]]:
    """The tokens that are whole words. Their ids are in the order of frequency."""
    words = defaultdict(list)
    for token in token_bytes(tokenizer, None):
        if token[:1] == b" " and len(word := token[1:].decode(errors="replace")) > 1 and word.isalpha():
            for stem in {word[0] * (len(word) <= _SHORT + _MAX_CHANGED), word[:2]}:
                words[stem].append(word)
    return words
