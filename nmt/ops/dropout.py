"""Dropout, alone and fused with its neighbours. The reference is `F.dropout`, which a GPU runs as it is.

On a CPU, `F.dropout` draws one random number for each element. Here each 64-bit draw serves four.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_LEVELS = 2**16


def dropout(x: Tensor, rate: float) -> Tensor:
    if not _is_cheap(x, rate):
        return F.dropout(x, rate) if rate else x
    keep, scale = _draw_mask(x, rate)
    return (x * keep).mul_(scale)


def add_dropout(residual: Tensor, x: Tensor, rate: float) -> Tensor:
    """residual + dropout(x)"""
    if not _is_cheap(x, rate):
        return residual + F.dropout(x, rate)
    keep, scale = _draw_mask(x, rate)
    return torch.addcmul(residual, x, keep, value=scale)


def relu_dropout(x: Tensor, rate: float) -> Tensor:
    """dropout(relu(x))"""
    if not _is_cheap(x, rate):
        return F.dropout(x.relu(), rate)
    return _ReluDropout.apply(x, rate)


def _is_cheap(x: Tensor, rate: float) -> bool:
    return rate > 0 and x.device.type == "cpu"


def _draw_mask(x: Tensor, rate: float) -> tuple[Tensor, float]:
    """Ones and zeros in the shape and type of `x`, and the scale that keeps its mean."""
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape)
    # Comparing straight into floats is vectorised; going by way of bool is not.
    keep = torch.ge(draws, dropped - _LEVELS // 2, out=x.new_empty(x.shape))
    return keep, _LEVELS / (_LEVELS - dropped)


class _ReluDropout(torch.autograd.Function):
    """Saves no mask: the gradient passes exactly where the output is positive."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        keep, ctx.scale = _draw_mask(x, rate)
        output = keep.mul_(x).relu_().mul_(ctx.scale)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (output,) = ctx.saved_tensors
        return torch.ops.aten.threshold_backward(gradient, output, 0).mul_(ctx.scale), None
