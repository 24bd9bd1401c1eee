"""Adaptive computation time (ACT; Graves, 2016): each position decides after how many steps it halts."""

import torch
from torch import Tensor

_THRESHOLD = 0.99


class ACTState:
    """The halting state of one pass over hidden states [sentences, length, width]. Padding starts as halted."""

    def __init__(self, hidden: Tensor, mask: Tensor | None) -> None:
        self.output = torch.zeros_like(hidden)
        # In fp32, because bf16 is too coarse near the threshold.
        self._cumulative = self._steps = self._remainder = torch.zeros_like(hidden[:, :, :1], dtype=torch.float32)
        self.running = torch.ones_like(self._cumulative, dtype=torch.bool) if mask is None else mask[:, :, None]

    def add(self, hidden: Tensor, logits: Tensor, is_last: bool) -> None:
        """Mix in one step's output. A position that halts, at the threshold or the last step, uses its remainder."""
        probability, remaining = logits.float().sigmoid(), 1 - self._cumulative
        halts = self.running if is_last else self.running & (self._cumulative + probability > _THRESHOLD)
        weight = torch.where(halts, remaining, probability * self.running)
        self.output = self.output.lerp(hidden, weight.to(hidden.dtype))
        self._cumulative, self._steps = self._cumulative + weight, self._steps + self.running
        self._remainder = torch.where(halts, remaining, self._remainder)
        self.running = self.running & ~halts

    def totals(self) -> Tensor:
        """[sentences, 2]: the steps taken, and the ponder cost (steps plus remainders), which is differentiable."""
        return torch.cat([self._steps, self._steps + self._remainder], dim=2).sum(1)
