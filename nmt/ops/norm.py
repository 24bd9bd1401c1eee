"""Layer norm and RMS norm, over the last dimension."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.autograd import cast_once, compute_dtype, first_order_only
from nmt.ops.cpu.native import Kernels, training_kernels

_PARTS = 32  # rows are summed in this many parts, so that the gain's gradient does not depend on the thread count


def normalize(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """Layer norm, or RMS norm if there is no bias."""
    if _kernel_supports(x, gain) and (kernels := training_kernels(x)):
        return _Normalize.apply(x.contiguous(), gain.contiguous(), bias, epsilon, x.dtype, kernels)[0]
    return normalize_reference(x, gain, bias, epsilon)


def normalize_with_residual(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the normalized x, cast for GEMMs, and x for the residual. One backward pass adds their gradients."""
    if _kernel_supports(x, gain) and (kernels := training_kernels(x)):
        return _Normalize.apply(x.contiguous(), gain.contiguous(), bias, epsilon, compute_dtype(gain), kernels)
    return cast_once(normalize(x, gain, bias, epsilon)), x


def _kernel_supports(x: Tensor, gain: Tensor) -> bool:
    return x.dtype == gain.dtype == torch.float32 and x.shape[-1:] == gain.shape


def normalize_reference(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    if bias is None:
        return F.rms_norm(x, gain.shape, gain, epsilon)
    return F.layer_norm(x, gain.shape, gain, bias, epsilon)


def normalize_in_kernel(
    kernels: Kernels, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float, dtype: torch.dtype
) -> Tensor:
    y, size, bias = torch.empty_like(x, dtype=dtype), len(gain), None if bias is None else bias.float().contiguous()
    bias_address = None if bias is None else bias.data_ptr()
    kernels("normalize", x.data_ptr(), x.numel() // size, size, gain.data_ptr(), bias_address, epsilon, y)
    return y


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float, dtype: torch.dtype, kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.kernels, ctx.is_centered, ctx.epsilon = kernels, bias is not None, epsilon
        ctx.save_for_backward(x, gain)
        return normalize_in_kernel(kernels, x, gain, bias, epsilon, dtype), x

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor | None, d_residual: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return d_residual, *[None] * 5
        x, gain = ctx.saved_tensors
        d_x, sums, size = torch.empty_like(x), x.new_zeros(_PARTS, 2, len(gain)), len(gain)
        inputs = x.data_ptr(), x.numel() // size, size, gain.data_ptr(), ctx.is_centered, ctx.epsilon
        gradients = gradient.contiguous(), None if d_residual is None else d_residual.contiguous()
        ctx.kernels("normalize_backward", *inputs, *gradients, d_x.data_ptr(), _PARTS, sums.data_ptr())
        d_gain, d_bias = sums.sum(0)
        return d_x, d_gain, d_bias if ctx.is_centered else None, None, None, None
