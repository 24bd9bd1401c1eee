"""Drawing each token at random."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nmt.decode.beams import Beams
from nmt.decode.steps import GreedyStep
from nmt.ops.topk import top_k

_USUAL_NUCLEUS = 128  # tokens


def draw_chances(seeds: Sequence[Sequence[int]], steps: int, samples: int, device: torch.device) -> Tensor:
    """[sentences, steps, samples] in [0, 1). Each sentence has its own stream, so its batch makes no difference."""
    rows = [np.random.default_rng(seed).random((steps, samples), dtype=np.float32) for seed in seeds]
    return torch.from_numpy(np.stack(rows)).to(device)


@dataclass(frozen=True)
class SamplingStep(GreedyStep):
    """The temperature applies first, then top-k, then top-p. Scores stay the model's own."""

    chances: Tensor
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def _choose(self, beams: Beams) -> tuple[Tensor, Tensor]:
        log_probs = beams.next_log_probs()
        step = beams.length.clamp(max=self.chances.size(1) - 1)  # a stride may run past the last limit
        chances = self.chances[beams.sentences, step].view(-1, 1)
        tokens = self.draw(log_probs.flatten(0, 1), chances).view(*log_probs.shape[:2], 1)
        return log_probs.gather(2, tokens), tokens

    def draw(self, log_probs: Tensor, chances: Tensor) -> Tensor:
        """The token [rows, 1] at which each row of [rows, vocabulary] adds up to its chance."""
        if self.top_k:
            log_probs, tokens = top_k(log_probs, min(self.top_k, log_probs.size(1)))
            return tokens.gather(1, _invert(self._nucleus(self._heated(log_probs)), chances))
        probs = self._heated(log_probs)
        if self.top_p == 1:
            return _invert(probs, chances)
        if not probs.is_cpu or probs.size(1) <= _USUAL_NUCLEUS:
            return self._draw_ranked(*probs.sort(descending=True), chances)
        # A CPU takes longer to sort the vocabulary than to run the model, and few rows need it.
        best, tokens = top_k(probs, _USUAL_NUCLEUS)
        drawn, is_wide = self._draw_ranked(best, tokens, chances), best.sum(1) < self.top_p
        drawn[is_wide] = self._draw_ranked(*probs[is_wide].sort(descending=True), chances[is_wide])
        return drawn

    def _heated(self, log_probs: Tensor) -> Tensor:
        return (log_probs if self.temperature == 1 else log_probs / self.temperature).softmax(1)

    def _draw_ranked(self, probs: Tensor, tokens: Tensor, chances: Tensor) -> Tensor:
        return tokens.gather(1, _invert(self._nucleus(probs), chances))

    def _nucleus(self, ranked: Tensor) -> Tensor:
        """Keeps the fewest that add up to `top_p`."""
        return ranked if self.top_p == 1 else ranked.masked_fill(ranked.cumsum(1) - ranked >= self.top_p, 0)


def _invert(probs: Tensor, chances: Tensor) -> Tensor:
    """Never a place without probability: the sum has to grow there."""
    sums = probs.cumsum(1)
    return torch.searchsorted(sums, (1 - chances) * sums[:, -1:]).clamp(max=probs.size(1) - 1)
