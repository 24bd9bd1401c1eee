"""Text to words' ids, in one pass and in bounded memory.

The text is read in spans, each with ids of its own for as many distinct words as memory holds. The spans' words go to
disk in order of spelling, so that merging them gives exact counts.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, count, groupby, islice
from operator import itemgetter
from pathlib import Path

import numpy as np
from tqdm import tqdm

from nmt.embed.config import EmbedConfig
from nmt.embed.vocabulary import BREAK, LINE_END, UNKNOWN, Splitter, Words, empty_corpus
from nmt.io.lines import display_name, read_lines

_BYTES_FOR_A_WORD = 400  # in a dict, and as it is sorted
_TOKENS_AT_A_TIME = 2**20


class Span:
    def __init__(self, stem: Path) -> None:
        self._tokens, self._words, self.size = stem.with_suffix(".tokens"), stem.with_suffix(".words"), 0

    def fill(self, batches: Iterator[list[str]], memory: float) -> None:
        ids: dict[str, int] = defaultdict(count(1).__next__, {LINE_END: 0})
        with self._tokens.open("wb") as file:
            for words in batches:
                known = len(ids)
                file.write(np.fromiter(map(ids.__getitem__, words), np.int32, len(words)).data)
                memory -= sum(_BYTES_FOR_A_WORD + 2 * len(word) for word in islice(reversed(ids), len(ids) - known))
                if memory < 0:
                    break
        del ids[LINE_END]
        self.size, counts = len(ids), np.zeros(len(ids) + 1, np.int64)
        for tokens in self._own_tokens():
            counts += np.bincount(tokens, minlength=len(counts))
        with self._words.open("wb") as file:
            file.writelines(f"{word} {counts[ids[word]]} {ids[word]}\n".encode() for word in sorted(ids))

    def entries(self) -> Iterator[list[str]]:
        """Each word, its count and its id. No file stays open, since any number of spans are read side by side."""
        offset = 0
        while True:
            with self._words.open("rb") as file:
                file.seek(offset)
                lines, offset = file.readlines(2**15), file.tell()
            if not lines:
                return
            yield from (line.decode().split() for line in lines)

    def tokens(self, words: Words) -> Iterator[np.ndarray]:
        """The kept words' ids. It can be read once."""
        table = np.full(self.size + 1, BREAK, np.int32)
        table[[int(own) for _, _, own in self.entries()]] = words.ids(word for word, _, _ in self.entries())
        for own in self._own_tokens():
            yield (tokens := table[own])[tokens != UNKNOWN]
        self._tokens.unlink()

    def _own_tokens(self) -> Iterator[np.ndarray]:
        with self._tokens.open("rb") as file:
            while content := file.read(4 * _TOKENS_AT_A_TIME):
                yield np.frombuffer(content, np.int32)


def read_text(config: EmbedConfig, splitter: Splitter, scratch: Path) -> tuple[Words, Iterator[np.ndarray]]:
    """The kept words, and the text as their ids, with BREAK after each line. Other words leave no gap."""
    paths, spans = config.input or [], list[Span]()
    lines = chain.from_iterable(read_lines(path, config.encoding) for path in paths)
    with tqdm(lines, "Reading", unit=" lines", leave=False, delay=1, disable=None) as shown:
        batches = splitter.batches(shown)
        for first in batches:
            spans.append(Span(scratch / f"span-{len(spans)}"))
            spans[-1].fill(chain([first], batches), config.memory_mb * 2**20)
    if not any(span.size for span in spans):
        raise empty_corpus(map(display_name, paths))
    merged = groupby(heapq.merge(*(span.entries() for span in spans)), itemgetter(0))
    counted = ((word, sum(int(entry[1]) for entry in entries)) for word, entries in merged)
    words = Words.choose(counted, config.min_count, config.max_words)
    return words, chain.from_iterable(span.tokens(words) for span in spans)
