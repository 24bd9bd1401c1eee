"""The few largest scores in each long row. The reference is `torch.topk`."""

import torch
from torch import Tensor

_BLOCK = 64


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Values and indices of the `k` largest in each row of [rows, size], largest first.

    A CPU finds maxima with vector instructions but selects without them. The top k lie in the k blocks with the
    largest maxima, or in the ragged end, so only those are searched.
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
