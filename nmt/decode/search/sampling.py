"""Sampling with temperature, top-k and top-p (nucleus). Each sample has its own slot."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from nmt.decode.replica import Replica
from nmt.decode.request import PoolKey, Segment
from nmt.decode.search.beam import BeamSearch
from nmt.models.state import DecodeState, Memory
from nmt.ops.backend import Backend
from nmt.ops.cached_attention import ActiveSlots

_TYPICAL_NUCLEUS = 128  # tokens


class Sampling(BeamSearch):
    """The temperature applies first, then top-k, then top-p. None of them changes the reported scores."""

    def __init__(self, replica: Replica, key: PoolKey, slots: int) -> None:
        super().__init__(replica, key, slots)
        self._uniforms = torch.zeros(slots, key.capacity, dtype=torch.float32, device=replica.device)
        self._temperatures = self._uniforms.new_ones(slots, 1)

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        super().admit(slots, segments)
        configs, upload = [one.options.config for one in segments], self._replica.upload
        streams = (_uniforms(one.seed, self._key.capacity, one.options.config.nbest) for one in segments)
        columns = [stream[:, one.sample] for stream, one in zip(streams, segments, strict=True)]
        self._uniforms[slots] = upload(np.stack(columns))
        self._temperatures[slots] = upload(np.array([[config.temperature] for config in configs], dtype=np.float32))

    def _rewind(
        self, slots: ActiveSlots, rewinds: Sequence[tuple[int, int, float]], decoder: DecodeState | None
    ) -> None:
        """Draw new random numbers, since the old ones are known to lead to the rejected tokens."""
        super()._rewind(slots, rewinds, decoder)
        for row, length, _ in rewinds:
            uniforms = self._uniforms[int(slots.ids[row]), length:]
            rng = np.random.default_rng(uniforms[:2].cpu().numpy().view(np.uint32))
            uniforms.copy_(self._replica.upload(rng.random(len(uniforms), dtype=np.float32)))

    def _candidates(self, hidden: Tensor, memory: Memory, slots: ActiveSlots) -> tuple[Tensor, Tensor]:
        key, arguments = self._key, (hidden, memory, self._context(slots))
        uniforms, temperatures = self._uniforms[slots.ids, slots.positions][:, None], self._temperatures[slots.ids]
        if key.top_k:
            log_probs, tokens = self._scorer.top_k(*arguments, key.top_k)
            probs = (log_probs[:, 0] / temperatures).softmax(1)
            indices = _inverse_cdf(_nucleus(probs, key.top_p), uniforms)[:, None]
            return log_probs.gather(2, indices), tokens.gather(2, indices)
        log_probs = self._scorer.log_probs(*arguments)
        probs = (log_probs[:, 0] / temperatures).softmax(1)
        tokens = sample_tokens(probs, key.top_p, uniforms, self._replica.backend)[:, None]
        return log_probs.gather(2, tokens), tokens


@lru_cache(maxsize=4)  # a line's samples come one after another
def _uniforms(seed: tuple[int, ...], steps: int, samples: int) -> np.ndarray:
    """Return [steps, samples] in [0, 1). Each sentence has its own RNG, so batching does not change its samples."""
    return np.random.default_rng(seed).random((steps, samples), dtype=np.float32)


def sample_tokens(probs: Tensor, top_p: float, uniforms: Tensor, backend: Backend) -> Tensor:
    """Sample a token [rows, 1] from the nucleus of each row of `probs` [rows, vocabulary], given `uniforms`."""

    def sample_sorted(ranked: Tensor, tokens: Tensor, uniforms: Tensor) -> Tensor:
        return tokens.gather(1, _inverse_cdf(_nucleus(ranked, top_p), uniforms))

    if top_p == 1:
        return _inverse_cdf(probs, uniforms)
    if not probs.is_cpu or probs.size(1) <= _TYPICAL_NUCLEUS:
        return sample_sorted(*probs.sort(descending=True), uniforms)
    # A CPU takes longer to sort the vocabulary than to run the model, and few rows need it.
    best, tokens = backend.top_k(probs, _TYPICAL_NUCLEUS)
    sampled, is_wide = sample_sorted(best, tokens, uniforms), best.sum(1) < top_p
    sampled[is_wide] = sample_sorted(*probs[is_wide].sort(descending=True), uniforms[is_wide])
    return sampled


def _nucleus(ranked: Tensor, top_p: float) -> Tensor:
    """Keep the smallest prefix of the sorted probabilities that adds up to `top_p`."""
    return ranked if top_p == 1 else ranked.masked_fill(ranked.cumsum(1) - ranked >= top_p, 0)


def _inverse_cdf(probs: Tensor, uniforms: Tensor) -> Tensor:
    """It never returns an index of probability 0, since the cumulative sum must increase there."""
    sums = probs.cumsum(1)
    return torch.searchsorted(sums, (1 - uniforms) * sums[:, -1:]).clamp(max=probs.size(1) - 1)
