"""Skip-gram's draws: which words stay, how far each one looks, and what it is set against."""

import numpy as np
import torch

from nmt.embed.config import SkipGramConfig
from nmt.embed.vocabulary import BREAK
from nmt.ops.cpu.skipgram import Pairs

_NOISE_POWER = 0.75
_SLOTS_OF_THE_RAREST, _MOST_SLOTS = 4, 10**8


def noise_slots(counts: np.ndarray) -> float:
    """The size of the table that negatives are drawn from."""
    weights = counts**_NOISE_POWER
    return min(max(_SLOTS_OF_THE_RAREST * weights.sum() / weights.min(), 2**16), _MOST_SLOTS)


class PairDrawer:
    """Several threads may draw at once, each with a generator of its own."""

    def __init__(self, counts: np.ndarray, window: int, config: SkipGramConfig) -> None:
        self._window, self._config = window, config
        ratios = config.subsample * counts.sum() / counts if config.subsample else np.ones(len(counts))
        self._chances = np.append(np.sqrt(ratios) + ratios, 1).astype(np.float32)  # the last one is BREAK's
        weights = counts**_NOISE_POWER
        ends = np.rint(weights.cumsum() * (noise_slots(counts) / weights.sum())).astype(np.int64)
        self._slots = np.arange(len(counts), dtype=np.int32).repeat(np.diff(ends, prepend=0))
        kept = counts * self._chances[:-1].clip(max=1)
        pairs, noise = kept * (window + 1) / counts.sum(), kept if config.noise == "batch" else weights
        negatives = config.negatives * pairs.sum() * noise / noise.sum()
        self.uses = np.stack([pairs * (1 + config.negatives), pairs + negatives])  # as `Replicas` takes them

    def draw(self, tokens: np.ndarray, random: np.random.Generator) -> Pairs:
        tokens = tokens[random.random(len(tokens), np.float32) < self._chances.take(tokens)]
        centres, contexts = self._windows(tokens, random)
        if self._config.noise == "shared":  # else a word would meet the same few negatives in all its pairs
            order = random.permutation(len(centres))
            centres, contexts = centres.take(order), contexts.take(order)
        negatives, sharing = self._negatives(contexts, random)
        return Pairs(torch.from_numpy(centres), torch.from_numpy(contexts), torch.from_numpy(negatives), sharing)

    def _windows(self, tokens: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        is_break = tokens == BREAK
        places, edges = np.flatnonzero(~is_break), np.concatenate([[-1], np.flatnonzero(is_break), [len(tokens)]])
        lines = places - np.arange(len(places))  # how many breaks come before each word
        radii = random.integers(1, self._window + 1, len(places))
        before, after = np.minimum(radii, places - edges[lines] - 1), np.minimum(radii, edges[lines + 1] - places - 1)
        # Each word has two runs of contexts, one on each side of it.
        firsts = np.column_stack([places - before, places + 1]).ravel()
        lengths = np.column_stack([before, after]).ravel()
        contexts = (firsts - lengths.cumsum() + lengths).repeat(lengths)
        contexts += np.arange(len(contexts))
        return tokens[places].repeat(before + after), tokens.take(contexts)

    def _negatives(self, contexts: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, int]:
        count, batch_size = self._config.negatives, self._config.batch_size or 1
        if self._config.noise != "batch":
            shape = (-(-len(contexts) // batch_size), count)
            return self._slots.take(random.integers(len(self._slots), size=shape)), batch_size
        negatives = contexts[:, None].repeat(count, 1)
        for start in range(0, len(contexts), batch_size):
            random.permuted(batch := negatives[start : start + batch_size], axis=0, out=batch)
        return negatives, 1
