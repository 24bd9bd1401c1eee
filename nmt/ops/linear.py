"""A linear layer with its epilogue: dropout(activation(x @ weight.T + bias)) + residual."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.activation import ACTIVATIONS, activate, dropout
from nmt.ops.autograd import compute_dtype, first_order_only
from nmt.ops.cpu.epilogue import DropoutMask, Epilogue
from nmt.ops.cpu.gemm import prepack_weight, sparse_gemm, weight_gradient
from nmt.ops.cpu.native import Kernels, training_kernels


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    rate: float = 0.0,
    is_sparse: bool = False,
) -> Tensor:
    """`is_sparse` is a hint that about half of x or more is zeros, as after a ReLU. It changes only the speed."""
    if not (kernels := training_kernels(x, weight)):
        return linear_reference(x, weight, bias, activation, residual, rate)
    if activation is None or (activation == "relu" and residual is None):
        mask = DropoutMask.sample(rate)
        return _Linear.apply(x, weight, bias, residual, activation == "relu", is_sparse, mask, kernels)
    y = activate(linear(x, weight, bias), activation, rate)
    return y if residual is None else residual + y


def linear_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None = None,
    residual: Tensor | None = None,
    rate: float = 0.0,
) -> Tensor:
    y = dropout(ACTIVATIONS[activation](F.linear(x, weight, bias)), rate)
    return y if residual is None else residual + y


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        has_relu: bool,
        is_sparse: bool,
        mask: DropoutMask,
        kernels: Kernels,
    ) -> Tensor:
        ctx.kernels, ctx.mask, ctx.input_dtype, dtype = kernels, mask, x.dtype, compute_dtype(weight)
        x, residual = x.to(dtype), None if residual is None else residual.contiguous()
        y = x.new_empty(*x.shape[:-1], len(weight), dtype=dtype if residual is None else residual.dtype)
        epilogue = Epilogue(y, bias, has_relu, mask, residual)
        ctx.is_sparse = is_sparse and dtype == torch.float32  # in bf16 the dense GEMM is faster
        if ctx.is_sparse:
            sparse_gemm(kernels, x.reshape(-1, x.size(-1)), weight.T, epilogue)
        else:
            prepack_weight(kernels, weight, dtype, is_transposed=True).gemm(x, epilogue)
        ctx.save_for_backward(x, weight, y if has_relu else None)
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, y), kernels, needs = ctx.saved_tensors, ctx.kernels, ctx.needs_input_grad
        d_gemm = gradient = gradient.contiguous()  # d_gemm becomes the gradient at the GEMM's output
        if y is not None:
            kernels("relu_backward", gradient, y, y.numel(), ctx.mask.scale, d_gemm := torch.empty_like(y))
        elif ctx.mask.threshold or gradient.dtype != x.dtype:
            d_gemm = Epilogue(torch.empty_like(gradient, dtype=x.dtype), mask=ctx.mask)(kernels, gradient)
        d_gemm, d_x, d_weight = d_gemm.view(-1, len(weight)), None, None
        rows, is_gradient_sparse = x.reshape(len(d_gemm), -1), y is not None and x.dtype == torch.float32
        if needs[0]:
            d_x = x.new_empty(x.shape, dtype=ctx.input_dtype)
            if is_gradient_sparse:
                sparse_gemm(kernels, d_gemm, weight, Epilogue(d_x))
            else:
                prepack_weight(kernels, weight, x.dtype, is_transposed=False).gemm(d_gemm, Epilogue(d_x))
        if needs[1] and is_gradient_sparse:
            d_weight = sparse_gemm(kernels, d_gemm.T, rows, Epilogue(x.new_empty(weight.shape)))
        elif needs[1] and ctx.is_sparse:
            d_weight = sparse_gemm(kernels, rows.T, d_gemm, Epilogue(x.new_empty(weight.T.shape))).T
        elif needs[1]:
            d_weight = weight_gradient(kernels, d_gemm, rows)
        d_bias = d_gemm.sum(0, dtype=torch.float32) if needs[2] else None
        return d_x, d_weight, d_bias, gradient if needs[3] else None, None, None, None, None
