"""The kept words: by falling count, and then by spelling."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from operator import itemgetter
from pathlib import Path

import numpy as np

from nmt.embed.splitting import LINE_END
from nmt.errors import UserError
from nmt.log import log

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
