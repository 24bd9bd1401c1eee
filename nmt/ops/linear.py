"""A linear layer with what follows it: dropout(activation(x @ weight.T + bias)) + residual.

int8 arithmetic. Each output's weights have a step of their own, and so has each row of the input.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.activation import ACTIVATIONS, activate, dropout
from nmt.ops.autograd import compute_dtype, first_order_only
from nmt.ops.cpu.epilogue import Draw, Epilogue
from nmt.ops.cpu.gemm import as_matrix, sparse_product, weight_gradient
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
    """`is_sparse` says that about half of x or more is zeros, as after a ReLU. It changes only the speed."""
    if not (kernels := training_kernels(x, weight)):
        return linear_reference(x, weight, bias, activation, residual, rate)
    if activation is None or (activation == "relu" and residual is None):
        return _Linear.apply(x, weight, bias, residual, activation == "relu", is_sparse, Draw.at(rate), kernels)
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
        draw: Draw,
        kernels: Kernels,
    ) -> Tensor:
        ctx.kernels, ctx.draw, ctx.input_type, dtype = kernels, draw, x.dtype, compute_dtype(weight)
        x, residual = x.to(dtype), None if residual is None else residual.contiguous()
        y = x.new_empty(*x.shape[:-1], len(weight), dtype=dtype if residual is None else residual.dtype)
        finish = Epilogue(y, bias, has_relu, draw, residual)
        ctx.is_sparse = is_sparse and dtype == torch.float32  # in bf16, whole products cost less
        if ctx.is_sparse:
            sparse_product(kernels, x.reshape(-1, x.size(-1)), weight.T, finish)
        else:
            as_matrix(kernels, weight, dtype, is_transposed=True).gemm(x, finish)
        ctx.save_for_backward(x, weight, y if has_relu else None)
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, y), kernels, needs = ctx.saved_tensors, ctx.kernels, ctx.needs_input_grad
        inner = gradient = gradient.contiguous()  # inner is the gradient at the product
        if y is not None:
            kernels("relu_gradient", gradient, y, y.numel(), ctx.draw.scale, inner := torch.empty_like(y))
        elif ctx.draw.threshold or gradient.dtype != x.dtype:
            inner = Epilogue(torch.empty_like(gradient, dtype=x.dtype), draw=ctx.draw)(kernels, gradient)
        inner, of_x, of_weight = inner.view(-1, len(weight)), None, None
        rows, is_inner_sparse = x.reshape(len(inner), -1), y is not None and x.dtype == torch.float32
        if needs[0]:
            of_x = x.new_empty(x.shape, dtype=ctx.input_type)
            if is_inner_sparse:
                sparse_product(kernels, inner, weight, Epilogue(of_x))
            else:
                as_matrix(kernels, weight, x.dtype, is_transposed=False).gemm(inner, Epilogue(of_x))
        if needs[1] and is_inner_sparse:
            of_weight = sparse_product(kernels, inner.T, rows, Epilogue(x.new_empty(weight.shape)))
        elif needs[1] and ctx.is_sparse:
            of_weight = sparse_product(kernels, rows.T, inner, Epilogue(x.new_empty(weight.T.shape))).T
        elif needs[1]:
            of_weight = weight_gradient(kernels, inner, rows)
        of_bias = inner.sum(0, dtype=torch.float32) if needs[2] else None
        return of_x, of_weight, of_bias, gradient if needs[3] else None, None, None, None, None
