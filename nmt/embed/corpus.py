"""Reading a corpus into a vocabulary and token ids, in one pass and in bounded memory.

This is an external merge sort. The text is read in runs, each with local ids for as many distinct words as fit in
memory. Each run writes its words to disk in sorted order, and merging them gives exact counts.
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
from nmt.embed.vocabulary import EOL, EOL_ID, UNK_ID, WordSplitter, WordVocab, empty_corpus_error
from nmt.io.lines import display_name, read_lines

_BYTES_PER_WORD = 400  # in a dict, and during sorting
_TOKENS_PER_READ = 2**20


class _Run:
    def __init__(self, stem: Path) -> None:
        self._tokens, self._words, self.size = stem.with_suffix(".tokens"), stem.with_suffix(".words"), 0

    def fill(self, batches: Iterator[list[str]], memory: float) -> None:
        ids: dict[str, int] = defaultdict(count(1).__next__, {EOL: 0})
        with self._tokens.open("wb") as file:
            for words in batches:
                known = len(ids)
                file.write(np.fromiter(map(ids.__getitem__, words), np.int32, len(words)).data)
                memory -= sum(_BYTES_PER_WORD + 2 * len(word) for word in islice(reversed(ids), len(ids) - known))
                if memory < 0:
                    break
        del ids[EOL]
        self.size, counts = len(ids), np.zeros(len(ids) + 1, np.int64)
        for tokens in self._local_tokens():
            counts += np.bincount(tokens, minlength=len(counts))
        with self._words.open("wb") as file:
            file.writelines(f"{word} {counts[ids[word]]} {ids[word]}\n".encode() for word in sorted(ids))

    def entries(self) -> Iterator[list[str]]:
        """Yield each word, its count and its id. No file stays open, because any number of runs merge at once."""
        offset = 0
        while True:
            with self._words.open("rb") as file:
                file.seek(offset)
                lines, offset = file.readlines(2**15), file.tell()
            if not lines:
                return
            yield from (line.decode().split() for line in lines)

    def tokens(self, words: WordVocab) -> Iterator[np.ndarray]:
        """Yield the run's text as vocabulary ids, and delete its file."""
        table = np.full(self.size + 1, EOL_ID, np.int32)
        table[[int(local) for _, _, local in self.entries()]] = words.ids(word for word, _, _ in self.entries())
        for local_ids in self._local_tokens():
            yield (tokens := table[local_ids])[tokens != UNK_ID]
        self._tokens.unlink()

    def _local_tokens(self) -> Iterator[np.ndarray]:
        with self._tokens.open("rb") as file:
            while content := file.read(4 * _TOKENS_PER_READ):
                yield np.frombuffer(content, np.int32)


def read_text(config: EmbedConfig, splitter: WordSplitter, scratch: Path) -> tuple[WordVocab, Iterator[np.ndarray]]:
    """Return the vocabulary, and the text as ids with EOL_ID after each line. Unknown words are dropped."""
    paths, runs = config.input or [], list[_Run]()
    lines = chain.from_iterable(read_lines(path, config.encoding) for path in paths)
    with tqdm(lines, "Reading", unit=" lines", leave=False, delay=1, disable=None) as progress:
        batches = splitter.batches(progress)
        for first in batches:
            runs.append(_Run(scratch / f"text-{len(runs)}"))
            runs[-1].fill(chain([first], batches), config.memory_mb * 2**20)
    if not any(run.size for run in runs):
        raise empty_corpus_error(map(display_name, paths))
    merged = groupby(heapq.merge(*(run.entries() for run in runs)), itemgetter(0))
    counted = ((word, sum(int(entry[1]) for entry in entries)) for word, entries in merged)
    words = WordVocab.from_counts(counted, config.min_count, config.max_words)
    return words, chain.from_iterable(run.tokens(words) for run in runs)
