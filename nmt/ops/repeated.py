"""A matrix that a loop applies once at every time step. The reference is `x @ weight.mT + bias`.

Left to itself, autograd makes a whole weight gradient at each step from a handful of rows, and adds them up. Here the
steps only pass the gradient on, and one product over all their rows gives the weight's.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nmt.ops.precision import compute_dtype


class RepeatedLinear:
    """Lives for one pass. `weight` is [outputs, inputs], or one for each sentence: [sentences, outputs, inputs]."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        dtype = compute_dtype(weight)
        self._weight, self._bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        self._tape = _Tape(self._weight.detach())
        learns = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
        # Every step takes this as an input, so autograd comes to it only after the last of them.
        self._anchor = _AllSteps.apply(self._weight, self._bias, self._tape) if learns else None

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, inputs] to [rows, outputs], or the same for each sentence."""
        x = x.to(self._weight.dtype)
        if self._anchor is None:
            return _product(x, self._weight, self._bias)
        return _OneStep.apply(x, self._anchor, self._bias, self._tape)


@dataclass
class _Tape:
    weight: Tensor
    # Each step's input and output gradient, by backward pass: a pass that asks for no weight leaves its own behind.
    steps: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)

    @cached_property
    def transposed(self) -> Tensor:
        return self.weight.mT.contiguous() if _prefers_weight_first(self.weight) else self.weight.mT


def _prefers_weight_first(weight: Tensor) -> bool:
    """With few rows, a CPU's BLAS is faster when the large matrix is the left one."""
    return weight.dim() == 2 and weight.device.type == "cpu"


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _prefers_weight_first(weight):
        product = (weight @ x.T).T
        return product if bias is None else product + bias
    return x @ weight.mT if bias is None else torch.addmm(bias, x, weight.T)


class _OneStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, bias: Tensor | None, tape: _Tape) -> Tensor:
        ctx.save_for_backward(x)
        ctx.tape = tape
        return _product(x, tape.weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.tape.steps.setdefault(torch._C._current_graph_task_id(), []).append((*ctx.saved_tensors, gradient))
        return _product(gradient, ctx.tape.transposed) if ctx.needs_input_grad[0] else None, None, None, None


class _AllSteps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, tape: _Tape) -> Tensor:
        ctx.tape = tape
        return weight.new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        steps = ctx.tape.steps.pop(torch._C._current_graph_task_id())
        inputs, gradients = (torch.cat(parts, dim=-2) for parts in zip(*steps, strict=True))
        return gradients.mT @ inputs, gradients.sum(0) if ctx.needs_input_grad[1] else None, None
