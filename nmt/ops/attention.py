"""Scaled dot-product attention. Queries, keys and values are [batch, heads, length, head width]."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.dropout import dropout


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False, dropout_rate: float = 0.0
) -> Tensor:
    """`mask` broadcasts to [batch, heads, queries, keys]. Give it or `causal`.

    It is true where a query may look or, if it holds floats, is added to the scores.
    """
    # The fused CPU kernel has no dropout, and in bf16 its backward pass takes several times as long as plain products.
    if query.device.type == "cpu" and (dropout_rate > 0 or (query.requires_grad and query.dtype == torch.bfloat16)):
        return attention_reference(query, key, value, mask, causal, dropout_rate)
    return F.scaled_dot_product_attention(query, key, value, mask, dropout_rate, is_causal=causal)


def attention_reference(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False, dropout_rate: float = 0.0
) -> Tensor:
    if causal:
        mask = torch.ones(query.size(2), key.size(2), dtype=torch.bool, device=query.device).tril()
    scores = query.contiguous() @ key.contiguous().mT * query.size(-1) ** -0.5
    if mask is not None:
        scores = scores + (mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf))
    return dropout(scores.softmax(-1), dropout_rate).to(value.dtype) @ value
