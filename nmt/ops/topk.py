"""The few largest scores in each long row. The reference is `torch.topk`."""

import torch
from torch import Tensor

from nmt.ops.native import kernels_for

_BLOCK = 64
_MOST_FOR_THE_KERNEL = 128  # it sorts by insertion


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Values and indices of the `k` largest in each row of [rows, size], largest first."""
    rows, size = scores.shape
    kernels = kernels_for(scores)
    if not (kernels and scores.dtype == torch.float32 and 0 < k <= min(size, _MOST_FOR_THE_KERNEL)):
        return _top_k_by_blocks(scores, k)
    scores = scores.contiguous()
    values, indices = scores.new_empty(rows, k), scores.new_empty(rows, k, dtype=torch.long)
    kernels("top_k", scores.data_ptr(), rows, size, k, values.data_ptr(), indices.data_ptr())
    return values, indices


def _top_k_by_blocks(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """On a CPU, torch finds maxima with vector instructions but selects without them.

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
