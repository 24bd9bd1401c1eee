"""Rotary positions (Su et al., 2021): a head's two halves turn together, by angles that grow with the position."""

from typing import Any

import torch
from torch import Tensor

from nmt.ops.cpu.native import Kernels, training_kernels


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
