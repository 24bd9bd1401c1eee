"""Sampling skip-gram's training pairs: subsampling of frequent words, dynamic windows, and negatives."""

import numpy as np
import torch

from nmt.embed.config import SkipGramConfig
from nmt.embed.vocabulary import EOL_ID
from nmt.ops.cpu.skipgram import Pairs

_NOISE_POWER = 0.75
_ENTRIES_FOR_RAREST, _MAX_TABLE_SIZE = 4, 10**8


def unigram_table_size(counts: np.ndarray) -> float:
    """Return the size of the unigram table, in which each word has entries in proportion to count^0.75."""
    weights = counts**_NOISE_POWER
    return min(max(_ENTRIES_FOR_RAREST * weights.sum() / weights.min(), 2**16), _MAX_TABLE_SIZE)


class PairSampler:
    """Several threads may sample at once, each with its own generator."""

    def __init__(self, counts: np.ndarray, window: int, config: SkipGramConfig) -> None:
        self._window, self._config = window, config
        ratios = config.subsample * counts.sum() / counts if config.subsample else np.ones(len(counts))
        self._keep_probs = np.append(np.sqrt(ratios) + ratios, 1).astype(np.float32)  # the last is EOL_ID's
        weights = counts**_NOISE_POWER
        ends = np.rint(weights.cumsum() * (unigram_table_size(counts) / weights.sum())).astype(np.int64)
        self._unigram_table = np.arange(len(counts), dtype=np.int32).repeat(np.diff(ends, prepend=0))
        kept = counts * self._keep_probs[:-1].clip(max=1)
        pairs, noise = kept * (window + 1) / counts.sum(), kept if config.noise == "batch" else weights
        negatives = config.negatives * pairs.sum() * noise / noise.sum()
        self.uses = np.stack([pairs * (1 + config.negatives), pairs + negatives])  # for ReplicatedTable

    def sample(self, tokens: np.ndarray, rng: np.random.Generator) -> Pairs:
        tokens = tokens[rng.random(len(tokens), np.float32) < self._keep_probs.take(tokens)]
        centers, contexts = self._windows(tokens, rng)
        if self._config.noise == "shared":  # otherwise a word gets the same few negatives in all its pairs
            order = rng.permutation(len(centers))
            centers, contexts = centers.take(order), contexts.take(order)
        negatives, sharing = self._negatives(contexts, rng)
        return Pairs(torch.from_numpy(centers), torch.from_numpy(contexts), torch.from_numpy(negatives), sharing)

    def _windows(self, tokens: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        is_eol = tokens == EOL_ID
        positions, edges = np.flatnonzero(~is_eol), np.concatenate([[-1], np.flatnonzero(is_eol), [len(tokens)]])
        lines = positions - np.arange(len(positions))  # the line number of each word
        radii = rng.integers(1, self._window + 1, len(positions))
        before = np.minimum(radii, positions - edges[lines] - 1)
        after = np.minimum(radii, edges[lines + 1] - positions - 1)
        # Each word has two runs of contexts, one on each side of it.
        starts = np.column_stack([positions - before, positions + 1]).ravel()
        lengths = np.column_stack([before, after]).ravel()
        contexts = (starts - lengths.cumsum() + lengths).repeat(lengths)
        contexts += np.arange(len(contexts))
        return tokens[positions].repeat(before + after), tokens.take(contexts)

    def _negatives(self, contexts: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, int]:
        count, batch_size = self._config.negatives, self._config.batch_size or 1
        if self._config.noise != "batch":
            shape = (-(-len(contexts) // batch_size), count)
            return self._unigram_table.take(rng.integers(len(self._unigram_table), size=shape)), batch_size
        negatives = contexts[:, None].repeat(count, 1)
        for start in range(0, len(contexts), batch_size):
            rng.permuted(batch := negatives[start : start + batch_size], axis=0, out=batch)
        return negatives, 1
