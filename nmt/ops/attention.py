"""Scaled dot-product attention, and rotary position embeddings (RoPE; Su et al., 2021).

Queries and results are [sentences, queries, heads, head width]. Keys and values are one tensor, `kv`:
[sentences, keys, 2, heads, head width]. In an unpadded batch, all sentences are concatenated into one.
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
    """A bias on attention scores by relative position (the key's minus the query's), as in ALiBi and T5."""

    table: Tensor  # [heads, 2 * max_distance + 1], from -max_distance up; larger distances are clamped
    queries: Tensor  # [1 or sentences, queries]: their positions
    keys_per_position: int = 1

    def dense(self, keys: int) -> Tensor:
        """[1 or sentences, heads, queries, keys]"""
        max_distance, positions = self.table.size(1) // 2, torch.arange(keys, device=self.table.device)
        distances = positions // self.keys_per_position - self.queries[:, :, None]
        return self.table[:, distances.clamp(-max_distance, max_distance) + max_distance].transpose(0, 1)


@dataclass(frozen=True)
class Mask:
    """Which keys each query sees, and their position information. All layers of a stack share one."""

    visible: Tensor | None = None  # [1 or sentences, 1 or queries, keys]; None if causal, or with `VarlenRanges`
    bias: DistanceBias | None = None  # needs `visible` or `VarlenRanges`
    layouts: LayoutPair | VarlenRanges | None = None  # for whole sentences: the same mask, as ranges of rows
    sin_cos: Tensor | None = None  # for RoPE: [1 or sentences, queries, head width]

    def __post_init__(self) -> None:
        if self.bias and self.bias.table.requires_grad and torch.is_grad_enabled():
            _ = self.dense  # if the first layer built it, activation checkpointing would recompute a different graph

    @property
    def dense(self) -> Tensor | None:
        """The mask for `F.scaled_dot_product_attention`: true where a key is visible, or else an additive bias."""
        return self._make_dense() if torch.compiler.is_compiling() else self._dense  # dynamo cannot trace its lock

    @cached_property
    def _dense(self) -> Tensor | None:
        return self._make_dense()

    def _make_dense(self) -> Tensor | None:
        if self.visible is None:
            return None
        if self.bias is None:
            return self.visible[:, None]
        return torch.where(self.visible[:, None], self.bias.dense(self.visible.size(2)), -torch.inf)


def attention(query: Tensor, kv: Tensor, mask: Mask, scale: float, dropout_rate: float = 0.0) -> Tensor:
    if not (layouts := mask.layouts):
        return _padded_attention(query, kv, mask, scale, dropout_rate)
    table = mask.bias.table if mask.bias else None
    if isinstance(layouts, VarlenRanges):
        return _padded_attention(query, kv, _block_diagonal(layouts, table), scale, dropout_rate)
    if (table is None or not table.requires_grad) and (kernels := training_kernels(query, kv)):
        return attend_in_kernel(kernels, query, kv, layouts, scale, dropout_rate, table)
    query, kv = layouts.queries.pad(query), layouts.keys.pad(kv)
    return layouts.queries.unpad(_padded_attention(query, kv, mask, scale, dropout_rate))


def _block_diagonal(ranges: VarlenRanges, table: Tensor | None) -> Mask:
    """Only self-attention has a bias, and there the distance within the batch equals that within the sentence."""
    keys = torch.arange(len(ranges.query_starts), device=ranges.starts.device)[None]
    visible = (ranges.starts[:, None] <= keys) & (keys < ranges.ends[:, None])
    return Mask(visible[None], None if table is None else DistanceBias(table, keys))


def _padded_attention(query: Tensor, kv: Tensor, mask: Mask, scale: float, dropout_rate: float) -> Tensor:
    # torch's fused CPU kernel has no dropout, and in bf16 its backward pass is several times slower than plain GEMMs.
    if query.is_cpu and (dropout_rate > 0 or (query.requires_grad and query.dtype == torch.bfloat16)):
        return attention_reference(query, kv, mask, scale, dropout_rate)
    query, key, value, dense = _heads_first(query, kv, mask)
    context = F.scaled_dot_product_attention(query, key, value, dense, dropout_rate, dense is None, scale=scale)
    return context.transpose(1, 2)


def attention_reference(query: Tensor, kv: Tensor, mask: Mask, scale: float, dropout_rate: float = 0.0) -> Tensor:
    query, key, value, dense = _heads_first(query, kv, mask)
    return (dropout(_softmax_scores(query, key, dense, scale), dropout_rate).to(value.dtype) @ value).transpose(1, 2)


def attention_weights(query: Tensor, kv: Tensor, mask: Mask, scale: float) -> Tensor:
    """[sentences, heads, queries, keys]"""
    query, key, _, dense = _heads_first(query, kv, mask)
    return _softmax_scores(query, key, dense, scale)


def _softmax_scores(query: Tensor, key: Tensor, dense: Tensor | None, scale: float) -> Tensor:
    if dense is None:
        dense = torch.ones(query.size(2), key.size(2), dtype=torch.bool, device=query.device).tril()
    scores = query.contiguous() @ key.contiguous().mT * scale
    return (scores + (dense if dense.is_floating_point() else torch.where(dense, 0.0, -torch.inf))).softmax(-1)


def _heads_first(query: Tensor, kv: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the query, key and value as [sentences, heads, length, _] in the query's dtype, and the dense mask."""
    key, value = (part.transpose(1, 2) for part in kv.to(query.dtype).unbind(2))
    dense = mask.dense
    if dense is not None and dense.is_floating_point():
        dense = dense.to(query.dtype)
    return query.transpose(1, 2), key, value, dense


def apply_rope(x: Tensor, sin_cos: Tensor) -> Tensor:
    """Rotate queries, or the keys in a key-value tensor. `sin_cos` is [1 or sentences, length, head width].

    Element i of a head is paired with element i of its second half.
    """
    kernels = training_kernels(x)
    return rope_in_kernel(kernels, x, sin_cos) if kernels else rope_reference(x, sin_cos)


def rope_in_kernel(kernels: Kernels, x: Tensor, sin_cos: Tensor) -> Tensor:
    return _RoPE.apply(x, sin_cos.float().expand(*x.shape[:2], x.size(-1)).contiguous(), 1.0, kernels)


def rope_reference(x: Tensor, sin_cos: Tensor) -> Tensor:
    if x.dim() == 5:
        return torch.stack([rope_reference(x[:, :, 0], sin_cos), x[:, :, 1]], dim=2)
    (first, second), (sines, cosines) = x.chunk(2, dim=3), sin_cos[:, :, None].chunk(2, dim=3)
    return torch.cat([first * cosines - second * sines, first * sines + second * cosines], dim=3).to(x.dtype)


class _RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sin_cos: Tensor, direction: float, kernels: Kernels) -> Tensor:
        ctx.inverse, y = (sin_cos, -direction, kernels), x.clone(memory_format=torch.contiguous_format)
        kernels("apply_rope", y, x.shape[:2].numel(), x.shape[2:].numel(), *x.shape[-2:], sin_cos.data_ptr(), direction)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _RoPE.apply(gradient, *ctx.inverse), None, None, None
