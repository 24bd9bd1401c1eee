"""The best next tokens of each hypothesis, among those that it may take. These are the references."""

from typing import NamedTuple

import torch
from torch import Tensor

# What a row may take next, where no token is forced. kernels/search.h has them too.
ANY, NO_EOS, NONE = -1, -2, -3
_BLOCK = 64


class Allowed(NamedTuple):
    """The tokens that each row may take. The others get -inf, and nothing is renormalised."""

    forced: Tensor  # [rows]: the one token that it may take, even a suppressed one; or else ANY, NO_EOS or NONE
    suppressed: Tensor  # [any]: tokens that no row takes
    is_suppressed: Tensor  # [vocabulary]: the same, as a mask
    eos: int

    def check(self, scores: Tensor) -> None:
        """For kernels, which would read past the end."""
        if scores.shape != (*self.forced.shape, *self.is_suppressed.shape):
            raise RuntimeError(f"the head gives scores of {[*scores.shape]}, which do not fit the vocabulary")

    def apply(self, log_probs: Tensor) -> Tensor:
        """In place, on [rows, vocabulary]."""
        forced = self.forced[:, None]
        tokens, is_forced = forced.clamp(min=0), forced >= 0
        kept = log_probs.gather(1, tokens)
        log_probs.index_fill_(1, self.suppressed, -torch.inf)
        log_probs[:, self.eos].masked_fill_(self.forced == NO_EOS, -torch.inf)
        log_probs.add_(torch.zeros_like(kept).masked_fill_(is_forced | (forced == NONE), -torch.inf))
        return log_probs.scatter_(1, tokens, kept.where(is_forced, log_probs.gather(1, tokens)))


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`torch.topk` of [rows, size]. On a CPU, torch finds maxima with vector instructions but selects without them.

    The top k lie in the k blocks with the largest maxima, or in the ragged end, so only those are searched.
    """
    rows, size = scores.shape
    if scores.device.type != "cpu" or size < 8 * k * _BLOCK:
        return scores.topk(k)
    whole = size - size % _BLOCK
    blocks = scores[:, :whole].view(rows, -1, _BLOCK).amax(2).topk(k, sorted=False).indices
    columns = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    if whole < size:
        columns = torch.cat([columns, torch.arange(whole, size).expand(rows, -1)], dim=1)
    values, picks = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, picks)
