"""The kept words: by falling count, and then by spelling.

Lines of text to words, or to a model's pieces.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from operator import itemgetter
from pathlib import Path

import numpy as np

from nmt.data.tokenizers.tokenizer import Tokenizer
from nmt.errors import UserError
from nmt.log import log
from nmt.text.words import split_words

LINE_END = "\n"  # stands among the words, none of which holds white space
_BATCH_CHARACTERS = 2**18


@dataclass(frozen=True)
class Splitter:
    split: str
    lowercase: bool
    tokenizer: Tokenizer | None

    def batches(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """The words of a few lines at a time, with LINE_END after each line."""
        batch, size = [], 0
        for line in lines:
            line = line.replace("\ufeff", "")  # no file could keep it at the start of a word
            batch.append(line.lower() if self.lowercase else line)
            if (size := size + len(line) + 1) >= _BATCH_CHARACTERS:
                yield self._words(batch)
                batch, size = [], 0
        if batch:
            yield self._words(batch)

    def _words(self, lines: list[str]) -> list[str]:
        cut: Iterable[Iterable[str]]
        if self.tokenizer:
            cut = (filter(None, map(self._pieces.get, ids)) for ids in self.tokenizer.encode(lines))
        elif self.split == "words":
            cut = (" ".join(split_words(line)).split() for line in lines)
        else:
            cut = map(str.split, lines)
        words: list[str] = []
        for line in cut:
            words += line
            words.append(LINE_END)
        return words

    @cached_property
    def _pieces(self) -> dict[int, str]:
        """A file of vectors has no way to write one that holds white space."""
        assert self.tokenizer
        return {token: piece for token, piece in self.tokenizer.id_to_token().items() if piece.split() == [piece]}


BREAK, UNKNOWN = -1, -2  # the ids of a line's end, and of a word that is not kept
_MOST_WORDS = 100_000_000  # so that two ids and a distance fit in 63 bits
FILE = "words.txt"


@dataclass(frozen=True)
class Words:
    names: list[str]
    counts: np.ndarray

    @classmethod
    def choose(cls, counted: Iterable[tuple[str, int]], min_count: int, max_words: int | None) -> "Words":
        frequent = (entry for entry in counted if entry[1] >= min_count)
        if max_words:
            kept = heapq.nsmallest(max_words, frequent, key=lambda entry: (-entry[1], entry[0]))
        else:
            kept = sorted(frequent, key=itemgetter(0))
            kept.sort(key=itemgetter(1), reverse=True)
        if len(kept) < 2:
            raise UserError(f"fewer than two words occur min_count={min_count} times; give more text, or lower it")
        if len(kept) > _MOST_WORDS:
            raise UserError(f"{len(kept):,} words are over the limit of {_MOST_WORDS:,}; set max_words")
        words = cls([name for name, _ in kept], np.array([count for _, count in kept], np.int64))
        log.info(f"Kept {len(kept):,} words, which occur {words.counts.sum():,} times.")
        return words

    @classmethod
    def load(cls, folder: Path) -> "Words":
        names, counts = [], []
        with (folder / FILE).open(encoding="utf-8", newline="\n") as file:
            for line in file:
                name, _, count = line.rpartition(" ")
                names.append(name)
                counts.append(int(count))
        return cls(names, np.array(counts, np.int64))

    def __len__(self) -> int:
        return len(self.names)

    def lines(self) -> Iterator[bytes]:
        """The content of FILE, which is also the form of GloVe's vocabulary."""
        return (f"{name} {count}\n".encode() for name, count in zip(self.names, self.counts.tolist(), strict=True))

    def ids(self, words: Iterable[str]) -> np.ndarray:
        return np.fromiter(map(self._ids.get, words, repeat(UNKNOWN)), np.int32)

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids = {name: token for token, name in enumerate(self.names)}
        ids[LINE_END] = BREAK
        return ids


def empty_corpus(paths: Iterable[str]) -> UserError:
    return UserError(f"there are no words in {', '.join(paths)}; give a file of plain text")
