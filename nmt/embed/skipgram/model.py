"""Skip-gram with negative sampling.

The text is split into chunks, which are shuffled each epoch. A step trains on one chunk, and its random numbers depend
only on the step's number, so any thread of any rank may run it. Threads share one embedding table without locks
(Hogwild), and ranks merge their tables periodically.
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
from nmt.embed.loop import RoundResult, lr_factor, permutation
from nmt.embed.skipgram.replicas import ReplicatedTable
from nmt.embed.skipgram.sampling import PairSampler, unigram_table_size
from nmt.embed.skipgram.tokens import TokenFile
from nmt.ops.cpu.allocator import zero_pages
from nmt.ops.cpu.skipgram import WIDTH_MULTIPLE, Pairs, has_kernel, mean_loss, sgd_step
from nmt.parallel.ranks import Ranks

_CHUNK_TOKENS = 8192
_MIN_CHUNKS = 64  # per epoch, so that the learning rate decays smoothly even on a small text
_CHUNKS_PER_ROUND = 128  # per rank; all words are merged after a round
_CHUNKS_PER_SYNC, _FREQUENT_WORDS = 16, 2048  # a sync within a round merges only the most frequent words
_MIN_ROUNDS = 17
_LOSS_PAIRS = 1024
_DIVERGED_LOSS = 5  # per dot product, whose loss starts at log 2
_TABLE = "vectors"


class SkipGram:
    unit, saved_tables = "words", 2

    def __init__(self, config: EmbedConfig, folder: Path, ranks: Ranks) -> None:
        assert config.window and config.epochs and config.lr
        self._config, self._lr, self._ranks, self._tokens = config, config.lr, ranks, TokenFile(folder)
        self._sampler = PairSampler(self._tokens.counts, config.window, config.skipgram)
        table = _init_table(len(self._tokens.counts), config).to(ranks.device)
        self._replicas = ReplicatedTable(table, self._sampler.uses, ranks)
        self._chunk_tokens = min(max(len(self._tokens) // _MIN_CHUNKS, 256), _CHUNK_TOKENS)
        self._chunks = -(-len(self._tokens) // self._chunk_tokens)
        self._total_steps, self._step = self._chunks * config.epochs, 0
        self._threads, self._prefetched = torch.get_num_threads(), dict[int, Pairs]()

    @staticmethod
    def floats_per_rank(folder: Path, dim: int, ranks: int) -> int:
        counts = TokenFile(folder).counts
        return 2 * len(counts) * dim * min(ranks, 2) + round(unigram_table_size(counts))

    @staticmethod
    def vectors(saved: dict[str, Tensor], words: int, folder: Path) -> Iterator[Tensor]:
        yield from saved[_TABLE][:words].split(2**14)

    @property
    def progress(self) -> float:
        return self._step / self._total_steps

    def describe(self) -> str:
        return f"An epoch has {self._tokens.counts.sum():,} words."

    def train_round(self) -> RoundResult:
        ranks, first = self._ranks, self._step
        # At first all vectors move the same way, and fast, so rounds and sync intervals start short.
        max_chunks = min(_CHUNKS_PER_ROUND, self._total_steps // (_MIN_ROUNDS * ranks.world_size) + 1)
        chunks = min(max(first // ranks.world_size, _CHUNKS_PER_SYNC), max_chunks)
        end = min(first + chunks * ranks.world_size, self._total_steps)
        while self._step < end:
            steps = self._next_steps(end)
            loss, self._step = self._train(steps[ranks.rank :: ranks.world_size]), steps.stop
            upcoming = self._next_steps(self._total_steps)[ranks.rank :: ranks.world_size]
            ranks.barrier(partial(self._prefetch, step) for step in upcoming)
            lr_sum = sum(map(self._lr_at, steps)) * self._chunk_tokens / ranks.world_size
            self._replicas.merge(lr_sum, _FREQUENT_WORDS if self._step < end else None)
        if loss > _DIVERGED_LOSS * (1 + self._config.skipgram.negatives):
            loss = math.inf
        return RoundResult(loss, round((self._step - first) * int(self._tokens.counts.sum()) / self._chunks))

    def position(self) -> dict[str, Any]:
        return {"done": self._step}

    def tensors(self) -> dict[str, Tensor]:
        return {_TABLE: self._replicas.table} if self._ranks.is_main else {}

    def restore(self, position: dict[str, Any], saved: dict[str, Tensor]) -> None:
        self._step = position["done"]
        self._replicas.load(saved[_TABLE])

    def _next_steps(self, end: int) -> range:
        """Return all ranks' steps until the next merge."""
        world_size = self._ranks.world_size
        per_rank = max(min(_CHUNKS_PER_SYNC, self._step // (2 * world_size)), 1)
        return range(self._step, min(self._step + per_rank * world_size, end) if world_size > 1 else end)

    def _train(self, steps: range) -> float:
        """Return the loss before the first step."""
        table, losses = self._replicas.table, [0.0]

        def update(step: int, pairs: Pairs) -> None:
            if step == steps[0] and len(pairs.centers):
                losses.append(mean_loss(table, pairs.first(_LOSS_PAIRS)))
            sgd_step(table, self._replicas.touched, pairs, self._lr_at(step))

        with ThreadPoolExecutor(self._threads) as pool:
            map_steps: Any = pool.map if self._threads > 1 else map
            if has_kernel(table):
                list(map_steps(lambda step: update(step, self._sample(step)), steps))
            else:  # the threads only sample
                for step, pairs in zip(steps, map_steps(self._sample, steps), strict=True):
                    update(step, pairs)
        return losses[-1]

    def _lr_at(self, step: int) -> float:
        return self._lr * lr_factor(step / self._total_steps)

    def _prefetch(self, step: int) -> None:
        self._prefetched[step] = self._sample(step)

    def _sample(self, step: int) -> Pairs:
        if step in self._prefetched:
            return self._prefetched.pop(step)
        epoch, index = divmod(step, self._chunks)
        start = int(permutation(self._chunks, self._config.seed, 2, epoch)[index]) * self._chunk_tokens
        rng = np.random.default_rng([self._config.seed, 1, step])
        return self._sampler.sample(self._tokens.read(start, self._chunk_tokens), rng)


def _init_table(words: int, config: EmbedConfig) -> Tensor:
    table = zero_pages((2 * words, config.dim + -config.dim % WIDTH_MULTIPLE), torch.float32)
    generator = torch.Generator().manual_seed(config.seed)
    table[:words, : config.dim].uniform_(-0.5 / config.dim, 0.5 / config.dim, generator=generator)
    return table
