"""A corpus that is read once, as a pipe must be, and gone through several times."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import IO

import numpy as np

from nmt.data.corpus import Pair, checksum_bytes

_BLOCK_CHARACTERS = 2_000_000


class Spool:
    """Copies the pairs that have text on both sides into a scratch file, a block of them to a line."""

    def __init__(self, pairs: Iterable[Sequence[str]], scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self.size = self.empty = self.characters = 0
        content = hashlib.sha256()
        for block in self._gather((source, target) for source, *targets in pairs for target in targets):
            content.update(checksum_bytes(block))
            scratch.write(json.dumps(block, ensure_ascii=False).encode() + b"\n")
            self.size += len(block)
        self.digest = content.hexdigest()[:16]
        self.training = np.ones(self.size, dtype=bool)  # false where a pair is held out

    def _gather(self, pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
        block: list[Pair] = []
        block_end = _BLOCK_CHARACTERS
        for source, target in pairs:
            if not (source and target):
                self.empty += 1
                continue
            block.append((source, target))
            self.characters += len(source) + len(target)
            if self.characters >= block_end:
                yield block
                block, block_end = [], self.characters + _BLOCK_CHARACTERS
        if block:
            yield block

    def blocks(self, chosen: np.ndarray) -> Iterator[list[Pair]]:
        """The pairs that the mask `chosen` marks, in order."""
        self._scratch.seek(0)
        start = 0
        for line in self._scratch:
            block = json.loads(line)
            yield [tuple(block[index]) for index in np.flatnonzero(chosen[start : start + len(block)]).tolist()]
            start += len(block)

    def pairs(self, chosen: np.ndarray) -> list[Pair]:
        return [pair for block in self.blocks(chosen) for pair in block]

    def find(self, test: Callable[[str, str], bool]) -> dict[int, Pair]:
        """The pairs whose source and target pass it, by their rows."""
        self._scratch.seek(0)
        pairs = chain.from_iterable(map(json.loads, self._scratch))
        return {row: (source, target) for row, (source, target) in enumerate(pairs) if test(source, target)}

    def draw(self, count: int) -> np.ndarray:
        """A mask of `count` random pairs. It ignores the run's seed, so that all seeds train on the same data."""
        chosen = np.zeros(self.size, dtype=bool)
        chosen[np.random.default_rng(count).choice(self.size, min(count, self.size), replace=False)] = True
        return chosen
