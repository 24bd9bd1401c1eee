"""An activation with what follows it: dropout(activation(x) * other).

Dropout. The reference is `F.dropout`, which on a CPU draws a random number for each element, one at a time.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.autograd import first_order_only
from nmt.ops.cpu.epilogue import Draw, Epilogue
from nmt.ops.cpu.native import Kernels, training_kernels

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
        return Epilogue(x.new_empty(x.shape), draw=draw)(kernels, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(gradient, ctx.draw, ctx.kernels), None, None


# In the order of `Activation` in kernels/activation.h.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "swish": F.silu,
}
ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


def activate(x: Tensor, activation: str, rate: float, other: Tensor | None = None) -> Tensor:
    kernels = training_kernels(x)
    if not kernels or (other is not None and (other.shape, other.dtype) != (x.shape, x.dtype)):
        return activate_reference(x, activation, rate, other)
    other = None if other is None else other.contiguous()
    return _Activate.apply(x.contiguous(), other, ACTIVATION_CODES[activation], Draw.at(rate), kernels)


def activate_reference(x: Tensor, activation: str, rate: float, other: Tensor | None = None) -> Tensor:
    y = ACTIVATIONS[activation](x)
    return dropout(y if other is None else y * other, rate)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor | None, code: int, draw: Draw, kernels: Kernels) -> Tensor:
        ctx.kernels, ctx.arguments = kernels, (x.numel(), code, ctypes.byref(draw))
        ctx.save_for_backward(x, other)
        kernels("gate", x, other, *ctx.arguments, y := torch.empty_like(x))
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [None if one is None else torch.empty_like(one) for one in inputs]
        ctx.kernels("gate_gradients", *inputs, *ctx.arguments, gradient.contiguous(), *gradients)
        return *gradients, None, None, None
