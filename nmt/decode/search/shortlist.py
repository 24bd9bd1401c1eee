"""Output heads whose softmax is over each slot's shortlist: the pool's shared tokens, and its segment's own."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from nmt.data.store import ranges
from nmt.decode.replica import Replica
from nmt.decode.request import PoolKey, Segment
from nmt.models.state import Memory
from nmt.ops.cpu.backend import MAX_K
from nmt.ops.cpu.shortlist import ShortlistLinear
from nmt.ops.search import AllowedTokens


class MaskedHead:
    """The reference. It computes the whole vocabulary, so it suits any head and device, but saves no time."""

    def __init__(self, replica: Replica, shared: Tensor, slots: int, capacity: int) -> None:
        self._replica = replica
        self._mask = torch.full((replica.target.size,), -torch.inf, device=shared.device).index_fill_(0, shared, 0)
        self._tokens = shared.new_full((slots, capacity), replica.target.eos)  # EOS is shared, so it can pad

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        rows, columns, tokens = self._replica.upload(_own_tokens(segments))
        self._tokens.index_fill_(0, slots, self._replica.target.eos)[slots[rows], columns] = tokens

    def log_probs(self, hidden: Tensor, memory: Memory, slots: Tensor) -> Tensor:
        """Map [rows, beams, width] to [rows, beams, vocabulary]."""
        whole = self._replica.model.head.log_probs(hidden, memory)
        tokens = self._tokens[slots, None].expand(-1, whole.size(1), -1)
        own = whole.gather(2, tokens)
        return self._replica.backend.log_softmax(whole.add_(self._mask).scatter_(2, tokens, own))

    def top_k(
        self, hidden: Tensor, memory: Memory, slots: Tensor, k: int, allowed: AllowedTokens
    ) -> tuple[Tensor, Tensor]:
        return self._replica.backend.top_k(self.log_probs(hidden, memory, slots).flatten(0, 1), k, allowed)


class ShortlistHead(MaskedHead):
    """Computes only the shortlist's logits, in the CPU kernels."""

    def __init__(self, replica: Replica, shared: Tensor, slots: int, capacity: int) -> None:
        self._replica = replica
        output = replica.model.head.kernel_output
        assert output
        whole, self._scales = output
        self._layer = ShortlistLinear(whole, shared, slots, capacity)

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        self._layer.assign(slots, *torch.from_numpy(_own_tokens(segments)))

    def log_probs(self, hidden: Tensor, memory: Memory, slots: Tensor) -> Tensor:
        log_probs = self._replica.backend.log_softmax(self._layer(self._scaled(hidden), slots))
        whole = log_probs.new_full((*hidden.shape[:2], self._replica.target.size), -torch.inf)
        return whole.scatter_reduce_(2, self._layer.tokens[slots, None].expand_as(log_probs), log_probs, "amax")

    def top_k(
        self, hidden: Tensor, memory: Memory, slots: Tensor, k: int, allowed: AllowedTokens
    ) -> tuple[Tensor, Tensor]:
        if k > MAX_K:
            return super().top_k(hidden, memory, slots, k, allowed)
        return self._layer.top_k(self._scaled(hidden), slots, k, allowed)

    def _scaled(self, hidden: Tensor) -> Tensor:
        return hidden if self._scales is None else hidden * self._scales


def _own_tokens(segments: Sequence[Segment]) -> np.ndarray:
    """Return [3, tokens]: each token's segment, its place in that segment's shortlist, and its id."""
    lists = [cast(np.ndarray, segment.shortlist) for segment in segments]
    return np.stack([*ranges(np.fromiter(map(len, lists), np.int64)), np.concatenate(lists)])


def shortlist_head(replica: Replica, key: PoolKey, slots: int) -> MaskedHead | None:
    if key.shortlist is None:
        return None
    shared = replica.upload(np.frombuffer(key.shortlist, np.int64).copy())
    return (ShortlistHead if replica.model.head.kernel_output else MaskedHead)(replica, shared, slots, key.capacity)
