"""Drawing each token at random. Each sample has a slot of its own."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from nmt.decode.replica import Replica
from nmt.decode.request import PoolKey, Segment
from nmt.decode.search.beam import BeamSearch
from nmt.models.state import Memory
from nmt.ops.backend import Backend
from nmt.ops.cached_attention import ActiveSlots

_USUAL_NUCLEUS = 128  # tokens


class Sampling(BeamSearch):
    """The temperature applies first, then top-k, then top-p. Scores stay the model's own."""

    def __init__(self, replica: Replica, kind: PoolKey, slots: int) -> None:
        super().__init__(replica, kind, slots)
        self._chances = torch.zeros(slots, kind.capacity, dtype=torch.float32, device=replica.device)
        self._temperatures = self._chances.new_ones(slots, 1)

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        super().admit(slots, segments)
        configs, upload = [one.options.config for one in segments], self._replica.upload
        streams = (_chances(one.seed, self._kind.capacity, one.options.config.nbest) for one in segments)
        self._chances[slots] = upload(
            np.stack([all[:, one.sample] for all, one in zip(streams, segments, strict=True)])
        )
        self._temperatures[slots] = upload(np.array([[config.temperature] for config in configs], dtype=np.float32))

    def _candidates(self, hidden: Tensor, memory: Memory, slots: ActiveSlots) -> tuple[Tensor, Tensor]:
        kind, arguments = self._kind, (hidden, memory, self._progress(slots), slots.is_live)
        chances, temperatures = self._chances[slots.ids, slots.positions][:, None], self._temperatures[slots.ids]
        if kind.top_k:
            log_probs, tokens = self._scorer.top_k(*arguments, kind.top_k)
            places = _invert(_nucleus((log_probs[:, 0] / temperatures).softmax(1), kind.top_p), chances)[:, None]
            return log_probs.gather(2, places), tokens.gather(2, places)
        log_probs = self._scorer.log_probs(*arguments)
        tokens = draw((log_probs[:, 0] / temperatures).softmax(1), kind.top_p, chances, self._replica.backend)[:, None]
        return log_probs.gather(2, tokens), tokens


@lru_cache(maxsize=4)  # a line's samples come one after another
def _chances(seed: tuple[int, ...], steps: int, samples: int) -> np.ndarray:
    """[steps, samples] in [0, 1). Each sentence has its own stream, so its company makes no difference."""
    return np.random.default_rng(seed).random((steps, samples), dtype=np.float32)


def draw(probs: Tensor, top_p: float, chances: Tensor, backend: Backend) -> Tensor:
    """The token [rows, 1] at which the nucleus of each row of [rows, vocabulary] adds up to its chance."""

    def among(ranked: Tensor, tokens: Tensor, chances: Tensor) -> Tensor:
        return tokens.gather(1, _invert(_nucleus(ranked, top_p), chances))

    if top_p == 1:
        return _invert(probs, chances)
    if not probs.is_cpu or probs.size(1) <= _USUAL_NUCLEUS:
        return among(*probs.sort(descending=True), chances)
    # A CPU takes longer to sort the vocabulary than to run the model, and few rows need it.
    best, tokens = backend.top_k(probs, _USUAL_NUCLEUS)
    drawn, is_wide = among(best, tokens, chances), best.sum(1) < top_p
    drawn[is_wide] = among(*probs[is_wide].sort(descending=True), chances[is_wide])
    return drawn


def _nucleus(ranked: Tensor, top_p: float) -> Tensor:
    """Keeps the fewest that add up to `top_p`."""
    return ranked if top_p == 1 else ranked.masked_fill(ranked.cumsum(1) - ranked >= top_p, 0)


def _invert(probs: Tensor, chances: Tensor) -> Tensor:
    """Never a place without probability: the sum has to grow there."""
    sums = probs.cumsum(1)
    return torch.searchsorted(sums, (1 - chances) * sums[:, -1:]).clamp(max=probs.size(1) - 1)
