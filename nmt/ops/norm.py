"""Normalising the last dimension."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.autograd import cast_once, compute_dtype, first_order_only
from nmt.ops.cpu.native import Kernels, training_kernels

_PARTS = 32  # of the rows, each with its own sums for the gain, so that the result does not depend on the threads


def normalize(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """A layer norm, or without a bias, an RMS norm."""
    if _suits_the_kernel(x, gain) and (kernels := training_kernels(x)):
        return _Normalise.apply(x.contiguous(), gain.contiguous(), bias, epsilon, x.dtype, kernels)[0]
    return normalize_reference(x, gain, bias, epsilon)


def normalize_with_residual(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor]:
    """The norm of x, for products to read, and x, for a residual connection. One pass adds their gradients."""
    if _suits_the_kernel(x, gain) and (kernels := training_kernels(x)):
        return _Normalise.apply(x.contiguous(), gain.contiguous(), bias, epsilon, compute_dtype(gain), kernels)
    return cast_once(normalize(x, gain, bias, epsilon)), x


def _suits_the_kernel(x: Tensor, gain: Tensor) -> bool:
    return x.dtype == gain.dtype == torch.float32 and x.shape[-1:] == gain.shape


def normalize_reference(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    if bias is None:
        return F.rms_norm(x, gain.shape, gain, epsilon)
    return F.layer_norm(x, gain.shape, gain, bias, epsilon)


def normalize_in_kernel(
    kernels: Kernels, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float, dtype: torch.dtype
) -> Tensor:
    y, size, bias = torch.empty_like(x, dtype=dtype), len(gain), None if bias is None else bias.float().contiguous()
    shift = None if bias is None else bias.data_ptr()
    kernels("normalise", x.data_ptr(), x.numel() // size, size, gain.data_ptr(), shift, epsilon, y)
    return y


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float, dtype: torch.dtype, kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.kernels, ctx.is_centred, ctx.epsilon = kernels, bias is not None, epsilon
        ctx.save_for_backward(x, gain)
        return normalize_in_kernel(kernels, x, gain, bias, epsilon, dtype), x

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor | None, bypassed: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return bypassed, *[None] * 5
        x, gain = ctx.saved_tensors
        of_x, sums, size = torch.empty_like(x), x.new_zeros(_PARTS, 2, len(gain)), len(gain)
        inputs = x.data_ptr(), x.numel() // size, size, gain.data_ptr(), ctx.is_centred, ctx.epsilon
        given = gradient.contiguous(), None if bypassed is None else bypassed.contiguous()
        ctx.kernels("normalise_gradients", *inputs, *given, of_x.data_ptr(), _PARTS, sums.data_ptr())
        of_gain, of_bias = sums.sum(0)
        return of_x, of_gain, of_bias if ctx.is_centred else None, None, None, None
