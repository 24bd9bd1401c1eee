"""Dot-product attention.

Queries are [sentences, queries, heads, head width], and so is the result. Keys and values travel as one tensor,
[sentences, keys, 2, heads, head width]. In a packed layout, all sentences lie end to end as one.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.activation import dropout
from nmt.ops.cpu.native import Kernels, training_kernels
from nmt.ops.cpu.varlen_attention import attend_in_kernel
from nmt.ops.varlen import LayoutPair, VarlenRanges


class DistanceBias(NamedTuple):
    """What each head adds to a score, by the key's position minus the query's."""

    table: Tensor  # [heads, 2 * reach + 1], from -reach up; greater distances count as the reach
    queries: Tensor  # [1 or sentences, queries]: their positions
    keys_per_position: int = 1

    def spread(self, keys: int) -> Tensor:
        """[1 or sentences, heads, queries, keys]"""
        reach, positions = self.table.size(1) // 2, torch.arange(keys, device=self.table.device)
        distances = positions // self.keys_per_position - self.queries[:, :, None]
        return self.table[:, distances.clamp(-reach, reach) + reach].transpose(0, 1)


@dataclass(frozen=True)
class Mask:
    """Where queries may look. All the layers of a stack share one."""

    visible: Tensor | None = (
        None  # [1 or sentences, 1 or queries, keys]; without it or `VarlenRanges`, attention is causal
    )
    bias: DistanceBias | None = None  # needs `visible` or `VarlenRanges`
    layouts: LayoutPair | VarlenRanges | None = (
        None  # for whole sentences: the same mask in other words, and where their rows lie
    )
    sin_cos: Tensor | None = None  # for rotary positions: [1 or sentences, queries, head width]

    def __post_init__(self) -> None:
        if self.bias and self.bias.table.requires_grad and torch.is_grad_enabled():
            _ = self.dense  # not in the first layer, which would then differ when it is recomputed

    @property
    def dense(self) -> Tensor | None:
        """As torch takes it: true where a query may look, or else scores to add."""
        return self._make_dense() if torch.compiler.is_compiling() else self._dense  # it cannot trace a cache's lock

    @cached_property
    def _dense(self) -> Tensor | None:
        return self._make_dense()

    def _make_dense(self) -> Tensor | None:
        if self.visible is None:
            return None
        if self.bias is None:
            return self.visible[:, None]
        return torch.where(self.visible[:, None], self.bias.spread(self.visible.size(2)), -torch.inf)


def attention(query: Tensor, keys_and_values: Tensor, mask: Mask, scale: float, dropout_rate: float = 0.0) -> Tensor:
    if not (layouts := mask.layouts):
        return _padded_attention(query, keys_and_values, mask, scale, dropout_rate)
    table = mask.bias.table if mask.bias else None
    if isinstance(layouts, VarlenRanges):
        return _padded_attention(query, keys_and_values, _block_diagonal(layouts, table), scale, dropout_rate)
    if (table is None or not table.requires_grad) and (kernels := training_kernels(query, keys_and_values)):
        return attend_in_kernel(kernels, query, keys_and_values, layouts, scale, dropout_rate, table)
    query, keys_and_values = layouts.queries.pad(query), layouts.keys.pad(keys_and_values)
    return layouts.queries.unpad(_padded_attention(query, keys_and_values, mask, scale, dropout_rate))


def _block_diagonal(spans: VarlenRanges, table: Tensor | None) -> Mask:
    """Scores by distance are for self-attention, where the distance in the batch is that in the sentence."""
    keys = torch.arange(len(spans.query_starts), device=spans.starts.device)[None]
    visible = (spans.starts[:, None] <= keys) & (keys < spans.ends[:, None])
    return Mask(visible[None], None if table is None else DistanceBias(table, keys))


def _padded_attention(query: Tensor, keys_and_values: Tensor, mask: Mask, scale: float, dropout_rate: float) -> Tensor:
    # torch's fused CPU kernel has no dropout, and in bf16 its backward pass is several times slower than products.
    if query.is_cpu and (dropout_rate > 0 or (query.requires_grad and query.dtype == torch.bfloat16)):
        return attention_reference(query, keys_and_values, mask, scale, dropout_rate)
    query, key, value, dense = _by_head(query, keys_and_values, mask)
    context = F.scaled_dot_product_attention(query, key, value, dense, dropout_rate, dense is None, scale=scale)
    return context.transpose(1, 2)


def attention_reference(
    query: Tensor, keys_and_values: Tensor, mask: Mask, scale: float, dropout_rate: float = 0.0
) -> Tensor:
    query, key, value, dense = _by_head(query, keys_and_values, mask)
    if dense is None:
        dense = torch.ones(query.size(2), key.size(2), dtype=torch.bool, device=query.device).tril()
    scores = query.contiguous() @ key.contiguous().mT * scale
    scores = scores + (dense if dense.is_floating_point() else torch.where(dense, 0.0, -torch.inf))
    return (dropout(scores.softmax(-1), dropout_rate).to(value.dtype) @ value).transpose(1, 2)


def _by_head(query: Tensor, keys_and_values: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """All as [sentences, heads, length, _], in the query's type."""
    key, value = (part.transpose(1, 2) for part in keys_and_values.to(query.dtype).unbind(2))
    dense = mask.dense
    if dense is not None and dense.is_floating_point():
        dense = dense.to(query.dtype)
    return query.transpose(1, 2), key, value, dense


def apply_rope(x: Tensor, sin_cos: Tensor) -> Tensor:
    """Rotate queries, or the keys in a key-value tensor. `sin_cos` is [1 or sentences, length, head width]."""
    kernels = training_kernels(x)
    return rotate_in_kernel(kernels, x, sin_cos) if kernels else rotate_reference(x, sin_cos)


def rotate_in_kernel(kernels: Kernels, x: Tensor, sin_cos: Tensor) -> Tensor:
    return _Rotate.apply(x, sin_cos.float().expand(*x.shape[:2], x.size(-1)).contiguous(), 1.0, kernels)


def rotate_reference(x: Tensor, sin_cos: Tensor) -> Tensor:
    if x.dim() == 5:
        return torch.stack([rotate_reference(x[:, :, 0], sin_cos), x[:, :, 1]], dim=2)
    (first, second), (sines, cosines) = x.chunk(2, dim=3), sin_cos[:, :, None].chunk(2, dim=3)
    return torch.cat([first * cosines - second * sines, first * sines + second * cosines], dim=3).to(x.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sin_cos: Tensor, direction: float, kernels: Kernels) -> Tensor:
        ctx.back, y = (sin_cos, -direction, kernels), x.clone(memory_format=torch.contiguous_format)
        kernels("rotate", y, x.shape[:2].numel(), x.shape[2:].numel(), *x.shape[-2:], sin_cos.data_ptr(), direction)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(gradient, *ctx.back), None, None, None
