"""Muon (Jordan et al., 2024): momentum, orthogonalized so that a matrix moves equally far in every direction."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

# A quintic Newton-Schulz iteration, which brings every singular value close to 1 in a few steps.
_NS_STEPS, _LINEAR, _CUBIC, _QUINTIC = 5, 3.4445, -4.7750, 2.0315
_ADAM_UPDATE_RMS = 0.2  # matching it lets Adam and Muon share a learning rate (Liu et al., 2025)
_MAX_BATCH_NUMEL = {"cpu": 2**21, "cuda": 2**24}


def orthogonalize(x: Tensor) -> Tensor:
    """For wide matrices [count, rows, columns] with a norm of at most 1."""
    for _ in range(_NS_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x


class Muon(AdamW):
    """Groups with a `momentum` take Muon's step, with GEMMs in their `dtype`. The others take AdamW's.

    torch's Muon handles one matrix at a time, always in bf16, and cannot skip a step without a device sync.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"] if "momentum" in group else ():
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                count = max(_MAX_BATCH_NUMEL[weights[0].device.type] // shape.numel(), 1)
                for start in range(0, len(weights), count):
                    self._update(weights[start : start + count], group)
        return super().step(closure)

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        (rows, columns), device = weights[0].shape, weights[0].device
        is_finite = 1 - getattr(self, "found_inf", torch.zeros((), device=device))  # 0 skips the step
        gradients, buffers = self._pop_gradients(weights), [self.state[weight]["momentum_buffer"] for weight in weights]
        momenta = torch.stack(buffers).lerp_(gradients, is_finite * (1 - group["momentum"]))
        torch._foreach_copy_(buffers, momenta.unbind())
        update = gradients.lerp_(momenta, group["momentum"])  # Nesterov momentum
        norms = torch.linalg.vector_norm(update, dim=(1, 2), keepdim=True)
        directions = update.mul_(is_finite / norms.clamp(min=1e-12)).to(group["dtype"])
        update.copy_(orthogonalize(directions) if rows <= columns else orthogonalize(directions.mT).mT)
        update.mul_(group["lr"] * (_ADAM_UPDATE_RMS * max(rows, columns) ** 0.5))  # lr may be a tensor
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - is_finite * group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, update.unbind())

    def _pop_gradients(self, weights: list[Tensor]) -> Tensor:
        """Return the gradients as one finite tensor, and clear them so that AdamW skips these weights."""
        gradients = torch.stack([weight.grad for weight in weights if weight.grad is not None])
        for weight in weights:
            weight.grad = None
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return gradients.nan_to_num_(0, 0, 0)
