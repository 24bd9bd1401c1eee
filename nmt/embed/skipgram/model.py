"""Skip-gram with negative sampling.

The text is cut into chunks, which each epoch takes in another order. A chunk's draws depend only on its turn, so any
thread of any rank may take it. Threads share one table without locks, and ranks merge theirs as they go.
"""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nmt.embed.config import EmbedConfig
from nmt.embed.loop import Round, rate_factor, shuffled
from nmt.embed.skipgram.replicas import Replicas
from nmt.embed.skipgram.sampling import PairDrawer, noise_slots
from nmt.embed.skipgram.tokens import Tokens
from nmt.ops.cpu.allocator import zero_pages
from nmt.ops.cpu.skipgram import WIDTH_MULTIPLE, Pairs, has_kernel, mean_loss, sgd_step
from nmt.parallel.ranks import Ranks

_CHUNK_TOKENS = 8192
_FEWEST_CHUNKS = 64  # in an epoch, so that the rate falls smoothly even over a small text
_CHUNKS_IN_A_ROUND = 128  # for each rank. After a round, all words are merged.
_CHUNKS_IN_A_STRETCH, _FREQUENT_WORDS = 16, 2048  # after a stretch, only these are
_FEWEST_ROUNDS = 17
_PAIRS_FOR_THE_LOSS = 1024
_DIVERGED = 5  # the loss of a score, which starts at log 2
_TABLE = "vectors"


class SkipGram:
    unit, saved_tables = "words", 2

    def __init__(self, config: EmbedConfig, folder: Path, ranks: Ranks) -> None:
        assert config.window and config.epochs and config.lr
        self._config, self._rate, self._ranks, self._tokens = config, config.lr, ranks, Tokens(folder)
        self._drawer = PairDrawer(self._tokens.counts, config.window, config.skipgram)
        table = _first_table(len(self._tokens.counts), config).to(ranks.device)
        self._replicas = Replicas(table, self._drawer.uses, ranks)
        self._length = min(max(len(self._tokens) // _FEWEST_CHUNKS, 256), _CHUNK_TOKENS)
        self._chunks = -(-len(self._tokens) // self._length)
        self._turns, self._done = self._chunks * config.epochs, 0
        self._threads, self._drawn = torch.get_num_threads(), dict[int, Pairs]()

    @staticmethod
    def numbers_held(folder: Path, dim: int, ranks: int) -> int:
        counts = Tokens(folder).counts
        return 2 * len(counts) * dim * min(ranks, 2) + round(noise_slots(counts))

    @staticmethod
    def vectors(saved: dict[str, Tensor], words: int, folder: Path) -> Iterator[Tensor]:
        for start in range(0, words, 2**14):
            yield saved[_TABLE][start : min(start + 2**14, words)]

    @property
    def spent(self) -> float:
        return self._done / self._turns

    def describe(self) -> str:
        return f"An epoch has {self._tokens.counts.sum():,} words."

    def advance(self) -> Round:
        ranks, first = self._ranks, self._done
        # At first all vectors move the same way, and fast, so rounds and stretches start short.
        longest = min(_CHUNKS_IN_A_ROUND, self._turns // (_FEWEST_ROUNDS * ranks.world_size) + 1)
        end = min(
            first + min(max(first // ranks.world_size, _CHUNKS_IN_A_STRETCH), longest) * ranks.world_size, self._turns
        )
        while self._done < end:
            turns = self._stretch(end)
            loss, self._done = self._learn(turns[ranks.rank :: ranks.world_size]), turns.stop
            ahead = self._stretch(self._turns)[ranks.rank :: ranks.world_size]
            ranks.barrier(partial(self._draw_ahead, turn) for turn in ahead)
            rate_sum = sum(map(self._rate_at, turns)) * self._length / ranks.world_size
            self._replicas.merge(rate_sum, _FREQUENT_WORDS if self._done < end else None)
        if loss > _DIVERGED * (1 + self._config.skipgram.negatives):
            loss = math.inf
        return Round(loss, round((self._done - first) * int(self._tokens.counts.sum()) / self._chunks))

    def position(self) -> dict[str, Any]:
        return {"done": self._done}

    def tensors(self) -> dict[str, Tensor]:
        return {_TABLE: self._replicas.table} if self._ranks.is_main else {}

    def restore(self, position: dict[str, Any], saved: dict[str, Tensor]) -> None:
        self._done = position["done"]
        self._replicas.load(saved[_TABLE])

    def _stretch(self, end: int) -> range:
        """All ranks' turns until the next merge."""
        count = self._ranks.world_size
        share = max(min(_CHUNKS_IN_A_STRETCH, self._done // (2 * count)), 1)
        return range(self._done, min(self._done + share * count, end) if count > 1 else end)

    def _learn(self, turns: range) -> float:
        """Returns the loss before the first turn."""
        table, losses = self._replicas.table, [0.0]

        def step(turn: int, pairs: Pairs) -> None:
            if turn == turns[0] and len(pairs.centers):
                losses.append(mean_loss(table, pairs.first(_PAIRS_FOR_THE_LOSS)))
            sgd_step(table, self._replicas.touched, pairs, self._rate_at(turn))

        with ThreadPoolExecutor(self._threads) as pool:
            each: Any = pool.map if self._threads > 1 else map
            if has_kernel(table):
                list(each(lambda turn: step(turn, self._draw(turn)), turns))
            else:  # the threads only draw
                for turn, pairs in zip(turns, each(self._draw, turns), strict=True):
                    step(turn, pairs)
        return losses[-1]

    def _rate_at(self, turn: int) -> float:
        return self._rate * rate_factor(turn / self._turns)

    def _draw_ahead(self, turn: int) -> None:
        self._drawn[turn] = self._draw(turn)

    def _draw(self, turn: int) -> Pairs:
        if turn in self._drawn:
            return self._drawn.pop(turn)
        epoch, place = divmod(turn, self._chunks)
        start = int(shuffled(self._chunks, self._config.seed, 2, epoch)[place]) * self._length
        random = np.random.default_rng([self._config.seed, 1, turn])
        return self._drawer.draw(self._tokens.read(start, self._length), random)


def _first_table(words: int, config: EmbedConfig) -> Tensor:
    table = zero_pages((2 * words, config.dim + -config.dim % WIDTH_MULTIPLE), torch.float32)
    generator = torch.Generator().manual_seed(config.seed)
    table[:words, : config.dim].uniform_(-0.5 / config.dim, 0.5 / config.dim, generator=generator)
    return table
