"""An activation with what follows it: dropout(activation(x) * other)."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.dropout import dropout
from nmt.ops.finish import Draw
from nmt.ops.gradients import first_order_only
from nmt.ops.native import Kernels, training_kernels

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
