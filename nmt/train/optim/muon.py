"""Muon (Jordan et al., 2024): momentum that is made orthogonal, so that a matrix moves as far in every direction."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

# A quintic that takes every singular value to about 1 in a few rounds, though never exactly.
_ROUNDS, _LINEAR, _CUBIC, _QUINTIC = 5, 3.4445, -4.7750, 2.0315
_ADAMS_SIZE = 0.2  # the root mean square of Adam's usual update, so that one rate suits both (Liu et al., 2025)
_MOST_NUMBERS_AT_A_TIME = {"cpu": 2**21, "cuda": 2**24}


def orthogonalize(x: Tensor) -> Tensor:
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
                count = max(_MOST_NUMBERS_AT_A_TIME[weights[0].device.type] // shape.numel(), 1)
                for start in range(0, len(weights), count):
                    self._move(weights[start : start + count], group)
        return super().step(closure)

    def _move(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        (rows, columns), device = weights[0].shape, weights[0].device
        taken = 1 - getattr(self, "found_inf", torch.zeros((), device=device))  # 0 if the step is to be skipped
        gradients, kept = self._take_gradients(weights), [self.state[weight]["momentum_buffer"] for weight in weights]
        means = torch.stack(kept).lerp_(gradients, taken * (1 - group["momentum"]))
        torch._foreach_copy_(kept, means.unbind())
        ahead = gradients.lerp_(means, group["momentum"])  # Nesterov's
        norms = torch.linalg.vector_norm(ahead, dim=(1, 2), keepdim=True)
        directions = ahead.mul_(taken / norms.clamp(min=1e-12)).to(group["dtype"])
        ahead.copy_(orthogonalize(directions) if rows <= columns else orthogonalize(directions.mT).mT)
        ahead.mul_(group["lr"] * (_ADAMS_SIZE * max(rows, columns) ** 0.5))  # the rate may be a tensor
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - taken * group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, ahead.unbind())

    def _take_gradients(self, weights: list[Tensor]) -> Tensor:
        """As one finite tensor. AdamW leaves weights alone that have none."""
        gradients = torch.stack([weight.grad for weight in weights if weight.grad is not None])
        for weight in weights:
            weight.grad = None
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return gradients.nan_to_num_(0, 0, 0)
