"""A matrix that a loop applies once at every time step. The reference is `x @ weight.mT + bias`.

Left to itself, autograd makes a whole weight gradient at each step from a handful of rows, and adds them up. Here the
steps only pass the gradient on, and one product over all their rows gives the weight's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.autograd import compute_dtype, first_order_only
from nmt.ops.cpu.epilogue import Epilogue
from nmt.ops.cpu.gemm import as_matrix, weight_gradient
from nmt.ops.cpu.native import Kernels, training_kernels


class RepeatedLinear:
    """Lives for one pass. `weight` is [outputs, inputs], or one for each sentence: [sentences, outputs, inputs]."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._dtype, kernels = compute_dtype(weight), training_kernels(weight)
        if kernels and weight.dim() == 3:  # so little arithmetic gains nothing from bf16, and oneDNN would plan for it
            self._dtype, kernels = torch.float32, None
        if not kernels:
            weight, bias = weight.to(self._dtype), None if bias is None else bias.to(self._dtype)
        self._tape = _Tape(weight, bias, self._dtype, kernels)
        learns = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
        # Every step takes this as an input, so autograd comes to it only after the last of them.
        self._anchor = _AllSteps.apply(weight, bias, self._tape) if learns else None

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, inputs] to [rows, outputs], or the same for each sentence."""
        x = x.to(self._dtype)
        return _OneStep.apply(x, self._anchor, self._tape) if torch.is_grad_enabled() else self._tape.onward(x)


@dataclass
class _Tape:
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    kernels: Kernels | None
    # Each step's input and output gradient, by backward pass: a pass that asks for no weight leaves its own behind.
    steps: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)

    @cached_property
    def onward(self) -> Callable[[Tensor], Tensor]:
        return self._product(self.bias, is_transposed=True)

    @cached_property
    def back(self) -> Callable[[Tensor], Tensor]:
        return self._product(None, is_transposed=False)

    def _product(self, bias: Tensor | None, is_transposed: bool) -> Callable[[Tensor], Tensor]:
        if self.kernels:
            packed = as_matrix(self.kernels, self.weight, self.dtype, is_transposed)
            return lambda x: packed.gemm(x, Epilogue(x.new_empty(len(x), packed.columns), bias))
        weight = self.weight if is_transposed else self.weight.mT
        if weight.dim() == 3:
            return partial(_for_each_sentence, weight.mT)
        if weight.is_cpu:  # with few rows, its BLAS is faster with the large matrix on the left
            left = weight.contiguous()
            return lambda x: (left @ x.T).T if bias is None else (left @ x.T).T + bias
        return partial(F.linear, weight=weight, bias=bias)


def _for_each_sentence(matrices: Tensor, x: Tensor) -> Tensor:
    return torch.bmm(x, matrices, out=x.new_empty(*x.shape[:2], matrices.size(2)))  # autocast passes over `out`


class _OneStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor | None, tape: _Tape) -> Tensor:
        ctx.save_for_backward(x)
        ctx.tape = tape
        return tape.onward(x)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[1]:
            ctx.tape.steps.setdefault(torch._C._current_graph_task_id(), []).append((*ctx.saved_tensors, gradient))
        return ctx.tape.back(gradient) if ctx.needs_input_grad[0] else None, None, None


class _AllSteps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, tape: _Tape) -> Tensor:
        ctx.tape = tape
        return weight.new_empty(())

    @staticmethod
    @first_order_only
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        steps, kernels = ctx.tape.steps.pop(torch._C._current_graph_task_id()), ctx.tape.kernels
        inputs, gradients = (torch.cat(parts, dim=-2) for parts in zip(*steps, strict=True))
        of_weight = weight_gradient(kernels, gradients, inputs) if kernels else gradients.mT @ inputs
        return of_weight, gradients.sum(0) if ctx.needs_input_grad[1] else None, None
