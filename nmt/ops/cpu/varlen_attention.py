"""Attention for training in the C++ kernel, which needs no padding. Shapes are as in ops/attention.py."""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from nmt.ops.autograd import first_order_only
from nmt.ops.cpu.epilogue import DropoutMask
from nmt.ops.cpu.native import Kernels, TensorArgument
from nmt.ops.varlen import LayoutPair

_TENSORS = ("query", "kv", "context", "context_gradient", "query_gradient", "kv_gradient")


class _Call(ctypes.Structure):
    """`VarlenAttention` in kernels/varlen_attention.h."""

    _fields_ = (
        *((name, c_int64) for name in ("sentences", "heads", "head_width", "max_keys", "is_causal")),
        *((name, c_void_p) for name in ("query_offsets", "query_lengths", "key_offsets", "key_lengths")),
        *((name, TensorArgument) for name in _TENSORS),
        *(("scale", c_double), ("dropout", DropoutMask), ("table", c_void_p), ("max_distance", c_int64)),
    )


def attend_in_kernel(
    kernels: Kernels, query: Tensor, kv: Tensor, layouts: LayoutPair, scale: float, rate: float, table: Tensor | None
) -> Tensor:
    """`table` is a `DistanceBias` table, and gets no gradient. Padding queries get a context of zeros."""
    heads, (sentences, max_keys) = query.shape[2:], layouts.keys.mask.shape
    rows = [tensor.shape[:2].numel() for tensor in (query, kv)]
    if rows != [int(layout.offsets[sentences]) for layout in layouts[:2]] or kv.shape[2:] != (2, *heads):
        raise RuntimeError(f"{[*query.shape]} and {[*kv.shape]} do not fit their sentences")
    pointers = [tensor.data_ptr() for layout in layouts[:2] for tensor in (layout.offsets, layout.lengths)]
    call = _Call(sentences, *heads, max_keys, layouts.is_causal, *pointers)
    call.scale, call.dropout = scale, DropoutMask.sample(rate)
    if table is not None:
        table = table.float().expand(heads[0], -1).contiguous()
        call.table, call.max_distance = table.data_ptr(), table.size(1) // 2
    call.keep_alive = layouts, table
    return _Attend.apply(query.contiguous(), kv.contiguous(), call, kernels)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, kv: Tensor, call: _Call, kernels: Kernels) -> Tensor:
        ctx.call, ctx.kernels = call, kernels
        ctx.save_for_backward(query, kv)
        _run(ctx, query, kv, context := torch.empty_like(query))
        return context

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [torch.empty_like(tensor) for tensor in inputs]
        _run(ctx, *inputs, None, gradient.contiguous(), *gradients)
        return *gradients, None, None


def _run(ctx: Any, *tensors: Tensor | None) -> None:
    for name, tensor in zip(_TENSORS, tensors, strict=False):
        setattr(ctx.call, name, TensorArgument.from_param(tensor))
    ctx.kernels("varlen_attention", ctypes.byref(ctx.call))
