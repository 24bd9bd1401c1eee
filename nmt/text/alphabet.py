"""Which characters a model's source vocabulary covers, and the usual case of its words."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_letters
from typing import Literal, Protocol

from nmt.text.normalization import ASCII_PUNCTUATION, INVISIBLE

# A lost character becomes <unk>. A rare one needs byte fallback, so the model has hardly seen it.
Coverage = Literal["known", "rare", "lost"]

_ALWAYS_ORDINARY = ascii_letters + " ,'\"():;-‘’“”„«»–—£€°¿¡，、：；（）「」《》"  # where the model knows them
_NO_SENTENCE_END = r"(?<=\d\.)\d|(?<=\b(?:Mr|Ms|Dr)\.) |(?<=\b[A-Z]\.)(?:[A-Z]\.| [a-z]|,)"  # after a full stop
_CACHE_SIZE = 100_000


class Tokenizer(Protocol):
    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]: ...

    def id_to_token(self) -> dict[int, str]: ...


class Alphabet:
    def __init__(self, tokenizers: Sequence[Tokenizer]) -> None:
        """An ensemble can have several tokenizers."""
        self._tokenizers = tokenizers
        pieces = [set(one.id_to_token().values()) for one in tokenizers]
        own = [set("".join(one for one in some if not (one[:1] == "<" and one[-1] == ">"))) for some in pieces]
        self._with_bytes = [characters for characters, some in zip(own, pieces, strict=True) if "<0x41>" in some]
        self._reads_wide_letters = any(_is_wide(one) and one.isalpha() for one in own[0])
        self.coverage = lru_cache(_CACHE_SIZE)(self._coverage)
        self.usual_case = lru_cache(_CACHE_SIZE)(self._usual_case)
        uncovered = [mark for mark in ASCII_PUNCTUATION if not self._has_piece(mark) or self._is_lost(mark)]
        self._folded_punctuation = re.compile(f"[{''.join(uncovered)}]" if uncovered else "(?!)")
        letters = {one for one in set.intersection(*own) if _is_plain_letter(one)}
        ordinary = re.escape("".join(sorted(letters.union(self._known(_ALWAYS_ORDINARY)).difference(uncovered))))
        stops, digits = self._known(".!?。！？"), self._known("0123456789")
        self._unusual_character = re.compile(f"[^{ordinary}{stops}{digits}]")
        # The pattern starts with one character class, which `re` scans for much faster than for alternatives.
        self.find_unusual = re.compile(
            rf"""[^{ordinary}{digits}](?!(?<=[{stops} ])["”“’')]?\Z|{_NO_SENTENCE_END})"""
        ).search

    def fold_punctuation(self, text: str) -> str:
        return text if text.isascii() else self._folded_punctuation.sub(lambda mark: ASCII_PUNCTUATION[mark[0]], text)

    def uncovered(self, text: str, is_in_capitals: bool) -> list[tuple[int, Coverage]]:
        """The offset and coverage of each character that is rare or lost."""
        matches = self._unusual_character.finditer(text)
        found = ((match.start(), match[0].lower()[0] if is_in_capitals else match[0]) for match in matches)
        return [(at, coverage) for at, character in found if (coverage := self.coverage(character)) != "known"]

    def is_one_token(self, word: str) -> bool:
        empty, ids = self._tokenizers[0].encode(["", word])
        return len(ids) == len(empty) + 1

    def _known(self, characters: str) -> str:
        return "".join(one for one in characters if self.coverage(one) == "known")

    def _coverage(self, character: str) -> Coverage:
        category = unicodedata.category(character)
        if character.isspace() or category == "Cf":
            return "known"
        if self._is_lost(character) or character == "\ufffd":
            return "lost"
        if self._has_piece(character) or self._has_piece(character.swapcase()):
            return "known"
        if character.isalpha() and (character.isascii() or (self._reads_wide_letters and _is_wide(character))):
            return "known"  # a rare Chinese character is still to be translated
        return "known" if category[0] == "P" or category == "Nd" else "rare"

    def _has_piece(self, character: str) -> bool:
        return all(character in characters for characters in self._with_bytes)

    def _is_lost(self, character: str) -> bool:
        """A tokenizer may also turn a sign into other text, as T5's does with the ² of 10²."""
        must_stay = unicodedata.category(character) in ("No", "So", "Sm", "Sc")
        seen = (one.decode(one.encode([character]))[0].strip() for one in self._tokenizers)
        return any(text in ("", "⁇") or (must_stay and text != character) for text in seen)

    def _usual_case(self, word: str) -> str:
        """Truecase a lowercase word: its usual spelling is the one with the fewest and most frequent pieces."""
        tokenizer, spellings = self._tokenizers[0], [word, word.capitalize(), word.upper()]
        spellings = [one for one in spellings if one == word or "lost" not in map(self.coverage, one)]
        start = len(tokenizer.encode(["a"])[0])
        costs = [(len(ids), sum(ids[start:])) for ids in tokenizer.encode([f"a {one}" for one in spellings])]
        return spellings[costs.index(min(costs))]


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) in "WF"


def _is_plain_letter(character: str) -> bool:
    is_odd = unicodedata.normalize("NFKC", character) != character or INVISIBLE.match(character)
    return unicodedata.category(character)[0] in "LM" and not is_odd
