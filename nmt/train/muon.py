"""Muon (Jordan et al., 2024): momentum that is made orthogonal, so that a matrix moves as far in every direction."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

# A quintic that takes every singular value to about 1 in a few rounds, though never exactly.
_ROUNDS, _LINEAR, _CUBIC, _QUINTIC = 5, 3.4445, -4.7750, 2.0315
_ADAMS_SIZE = 0.2  # the root mean square of Adam's usual update, so that one rate suits both (Liu et al., 2025)
_MOST_NUMBERS_AT_A_TIME = 2**22


def orthogonalised(x: Tensor) -> Tensor:
    """For wide matrices [count, rows, columns] with a norm of at most 1."""
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x


class Muon(AdamW):
    """Groups with a `momentum` take Muon's step, with products in their `dtype`, and the others take AdamW's.

    torch's own Muon takes one matrix at a time, always in bf16, and cannot skip a step without waiting for the device.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"] if "momentum" in group else ():
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                count = max(_MOST_NUMBERS_AT_A_TIME // shape.numel(), 1)
                for start in range(0, len(weights), count):
                    self._move(weights[start : start + count], group)
        return super().step(closure)

    def _move(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        (rows, columns), device = weights[0].shape, weights[0].device
        taken = 1 - getattr(self, "found_inf", torch.zeros((), device=device))  # 0 if the step is to be skipped
        directions = weights[0].new_empty(len(weights), rows, columns, dtype=group["dtype"])
        for weight, direction in zip(weights, directions, strict=True):
            assert weight.grad is not None
            gradient, weight.grad = weight.grad.nan_to_num_(0, 0, 0), None  # so that AdamW leaves it alone
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            mean = self.state[weight]["momentum_buffer"].lerp_(gradient, taken * (1 - group["momentum"]))
            ahead = gradient.lerp_(mean, group["momentum"])  # Nesterov's
            direction.copy_(ahead.mul_(taken / ahead.norm().clamp(min=1e-12)))
        directions = orthogonalised(directions) if rows <= columns else orthogonalised(directions.mT).mT
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - taken * group["lr"] * group["weight_decay"])
        for weight, direction in zip(weights, directions, strict=True):
            weight.add_(direction, alpha=-group["lr"] * _ADAMS_SIZE * max(rows, columns) ** 0.5)
