"""Splitting text into words or subwords, and the vocabulary, sorted by descending count and then by spelling."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from typing import Self

import numpy as np

from nmt.data.tokenizers.tokenizer import Tokenizer
from nmt.errors import UserError
from nmt.log import log
from nmt.text.words import split_words

VOCABULARY_FILE = "words.txt"
EOL = "\n"  # the end-of-line token; no word contains whitespace
EOL_ID, UNK_ID = -1, -2
_MAX_WORDS = 100_000_000  # so that two ids and a distance fit in 63 bits
_BATCH_CHARS = 2**18


@dataclass(frozen=True)
class WordSplitter:
    split: str
    lowercase: bool
    tokenizer: Tokenizer | None

    def batches(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Yield the words of a few lines at a time, with EOL after each line."""
        batch, size = [], 0
        for line in lines:
            line = line.replace("\ufeff", "")  # a vectors file cannot store a word that starts with a BOM
            batch.append(line.lower() if self.lowercase else line)
            if (size := size + len(line) + 1) >= _BATCH_CHARS:
                yield self._words(batch)
                batch, size = [], 0
        if batch:
            yield self._words(batch)

    def _words(self, lines: list[str]) -> list[str]:
        split_lines: Iterable[Iterable[str]]
        if self.tokenizer:
            split_lines = (filter(None, map(self._subwords.get, ids)) for ids in self.tokenizer.encode(lines))
        elif self.split == "words":
            split_lines = (" ".join(split_words(line)).split() for line in lines)
        else:
            split_lines = map(str.split, lines)
        words: list[str] = []
        for line in split_lines:
            words += line
            words.append(EOL)
        return words

    @cached_property
    def _subwords(self) -> dict[int, str]:
        """Leave out subwords with whitespace, which a vectors file cannot store."""
        assert self.tokenizer
        return {index: token for index, token in self.tokenizer.id_to_token().items() if token.split() == [token]}


@dataclass(frozen=True)
class WordVocab:
    words: list[str]
    counts: np.ndarray

    @classmethod
    def from_counts(cls, counted: Iterable[tuple[str, int]], min_count: int, max_words: int | None) -> Self:
        frequent = (entry for entry in counted if entry[1] >= min_count)
        if max_words:
            kept = heapq.nsmallest(max_words, frequent, key=lambda entry: (-entry[1], entry[0]))
        else:
            kept = sorted(frequent, key=itemgetter(0))
            kept.sort(key=itemgetter(1), reverse=True)
        if len(kept) < 2:
            raise UserError(f"fewer than two words occur min_count={min_count} times; give more text, or lower it")
        if len(kept) > _MAX_WORDS:
            raise UserError(f"{len(kept):,} words are over the limit of {_MAX_WORDS:,}; set max_words")
        vocabulary = cls([word for word, _ in kept], np.array([count for _, count in kept], np.int64))
        log.info(f"Kept {len(kept):,} words, which occur {vocabulary.counts.sum():,} times.")
        return vocabulary

    @classmethod
    def load(cls, folder: Path) -> Self:
        words, counts = [], []
        with (folder / VOCABULARY_FILE).open(encoding="utf-8", newline="\n") as file:
            for line in file:
                word, _, count = line.rpartition(" ")
                words.append(word)
                counts.append(int(count))
        return cls(words, np.array(counts, np.int64))

    def __len__(self) -> int:
        return len(self.words)

    def serialize(self) -> Iterator[bytes]:
        """Yield the lines of VOCABULARY_FILE, which has GloVe's format."""
        return (f"{word} {count}\n".encode() for word, count in zip(self.words, self.counts.tolist(), strict=True))

    def ids(self, words: Iterable[str]) -> np.ndarray:
        return np.fromiter(map(self._ids.get, words, repeat(UNK_ID)), np.int32)

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids = {word: token for token, word in enumerate(self.words)}
        ids[EOL] = EOL_ID
        return ids


def empty_corpus_error(paths: Iterable[str]) -> UserError:
    return UserError(f"there are no words in {', '.join(paths)}; give a file of plain text")
