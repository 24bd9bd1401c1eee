"""Dropout. The reference is `F.dropout`, which on a CPU draws a random number for each element, one at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.finish import Draw, Finish
from nmt.ops.native import Kernels, training_kernels

_LEVELS = 2**16


def dropout(x: Tensor, rate: float) -> Tensor:
    if not rate:
        return x
    if kernels := training_kernels(x):
        return _Dropout.apply(x, Draw.at(rate), kernels)
    return _four_to_a_word(x, rate) if x.is_cpu and not torch.compiler.is_compiling() else F.dropout(x, rate)


def _four_to_a_word(x: Tensor, rate: float) -> Tensor:
    """For a CPU without the kernels. Each 64-bit draw serves four elements."""
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape)
    # Comparing straight into floats is vectorised; going by way of bool is not.
    keep = torch.ge(draws, dropped - _LEVELS // 2, out=x.new_empty(x.shape))
    return (x * keep).mul_(_LEVELS / (_LEVELS - dropped))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, draw: Draw, kernels: Kernels) -> Tensor:
        ctx.draw, ctx.kernels = draw, kernels
        return Finish(x.new_empty(x.shape), draw=draw)(kernels, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(gradient, ctx.draw, ctx.kernels), None, None
