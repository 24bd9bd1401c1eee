"""A linear layer that an RNN applies at every time step. The reference is `x @ weight.mT + bias`.

Autograd would compute and sum a full weight gradient at each step, from a few rows. Here one GEMM over all steps' rows
computes it. That helps a CPU, but a GPU gains nothing at 32 sentences a batch.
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
from nmt.ops.cpu.gemm import prepack_weight, weight_gradient
from nmt.ops.cpu.native import Kernels, training_kernels


class RepeatedLinear:
    """Make one for each forward pass. `weight` is [outputs, inputs], or [sentences, outputs, inputs]."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._dtype, kernels = compute_dtype(weight), training_kernels(weight)
        if kernels and weight.dim() == 3:  # too small to gain from bf16, and oneDNN would compile for each shape
            self._dtype, kernels = torch.float32, None
        if not kernels:
            weight, bias = weight.to(self._dtype), None if bias is None else bias.to(self._dtype)
        self._tape = _Tape(weight, bias, self._dtype, kernels)
        needs_gradient = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
        # Every step takes this as an input, so its backward runs only after all of theirs.
        self._anchor = _AllSteps.apply(weight, bias, self._tape) if needs_gradient else None

    def __call__(self, x: Tensor) -> Tensor:
        """Map [rows, inputs] to [rows, outputs], with a leading dimension of sentences if the weight has one."""
        x = x.to(self._dtype)
        return _OneStep.apply(x, self._anchor, self._tape) if torch.is_grad_enabled() else self._tape.forward(x)


@dataclass
class _Tape:
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    kernels: Kernels | None
    # Each step's input and output gradient, per backward pass: one that skips the weight leaves its entries behind.
    steps: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)

    @cached_property
    def forward(self) -> Callable[[Tensor], Tensor]:
        return self._gemm(self.bias, is_transposed=True)

    @cached_property
    def backward(self) -> Callable[[Tensor], Tensor]:
        return self._gemm(None, is_transposed=False)

    def _gemm(self, bias: Tensor | None, is_transposed: bool) -> Callable[[Tensor], Tensor]:
        if self.kernels:
            prepacked = prepack_weight(self.kernels, self.weight, self.dtype, is_transposed)
            return lambda x: prepacked.gemm(x, Epilogue(x.new_empty(len(x), prepacked.columns), bias))
        weight = self.weight if is_transposed else self.weight.mT
        if weight.dim() == 3:
            return partial(_batched_gemm, weight.mT)
        if weight.is_cpu:  # with few rows, its BLAS is faster with the large matrix on the left
            left = weight.contiguous()
            return lambda x: (left @ x.T).T if bias is None else (left @ x.T).T + bias
        return partial(F.linear, weight=weight, bias=bias)


def _batched_gemm(matrices: Tensor, x: Tensor) -> Tensor:
    return torch.bmm(x, matrices, out=x.new_empty(*x.shape[:2], matrices.size(2)))  # `out` disables autocast


class _OneStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor | None, tape: _Tape) -> Tensor:
        ctx.save_for_backward(x)
        ctx.tape = tape
        return tape.forward(x)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[1]:
            ctx.tape.steps.setdefault(torch._C._current_graph_task_id(), []).append((*ctx.saved_tensors, gradient))
        return ctx.tape.backward(gradient) if ctx.needs_input_grad[0] else None, None, None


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
        d_weight = weight_gradient(kernels, gradients, inputs) if kernels else gradients.mT @ inputs
        return d_weight, gradients.sum(0) if ctx.needs_input_grad[1] else None, None
