"""Activations and dropout, also fused as dropout(activation(x) * other)."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.autograd import first_order_only
from nmt.ops.cpu.epilogue import DropoutMask, Epilogue
from nmt.ops.cpu.native import Kernels, training_kernels

# In the order of `Activation` in cpu/kernels/activation.h.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "swish": F.silu,
}
ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
_LEVELS = 2**16  # of a 16-bit random number


def dropout(x: Tensor, rate: float) -> Tensor:
    if not rate:
        return x
    if kernels := training_kernels(x):
        return _Dropout.apply(x, DropoutMask.sample(rate), kernels)
    return _dropout_without_kernels(x, rate) if x.is_cpu and not torch.compiler.is_compiling() else F.dropout(x, rate)


def _dropout_without_kernels(x: Tensor, rate: float) -> Tensor:
    """On a CPU, `F.dropout` draws one random number per element. Here each 64-bit draw serves four elements."""
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape)
    # A comparison that writes floats is vectorized, and a cast from bool is not.
    keep = torch.ge(draws, dropped - _LEVELS // 2, out=x.new_empty(x.shape))
    return (x * keep).mul_(_LEVELS / (_LEVELS - dropped))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: DropoutMask, kernels: Kernels) -> Tensor:
        ctx.mask, ctx.kernels = mask, kernels
        return Epilogue(x.new_empty(x.shape), mask=mask)(kernels, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(gradient, ctx.mask, ctx.kernels), None, None


def activate(x: Tensor, activation: str, rate: float, other: Tensor | None = None) -> Tensor:
    kernels = training_kernels(x)
    if not kernels or (other is not None and (other.shape, other.dtype) != (x.shape, x.dtype)):
        return activate_reference(x, activation, rate, other)
    other = None if other is None else other.contiguous()
    return _Activate.apply(x.contiguous(), other, ACTIVATION_CODES[activation], DropoutMask.sample(rate), kernels)


def activate_reference(x: Tensor, activation: str, rate: float, other: Tensor | None = None) -> Tensor:
    y = ACTIVATIONS[activation](x)
    return dropout(y if other is None else y * other, rate)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor | None, code: int, mask: DropoutMask, kernels: Kernels) -> Tensor:
        ctx.kernels, ctx.arguments = kernels, (x.numel(), code, ctypes.byref(mask))
        ctx.save_for_backward(x, other)
        kernels("gated_activation", x, other, *ctx.arguments, y := torch.empty_like(x))
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [None if tensor is None else torch.empty_like(tensor) for tensor in inputs]
        ctx.kernels("gated_activation_backward", *inputs, *ctx.arguments, gradient.contiguous(), *gradients)
        return *gradients, None, None, None
