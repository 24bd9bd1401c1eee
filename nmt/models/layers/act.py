"""Adaptive computation time (Graves, 2016): each position chooses how many steps make up its output."""

import torch
from torch import Tensor

_THRESHOLD = 0.99


class ACTState:
    """The accounts of one pass over hidden states [sentences, length, width]. Padding has halted from the start."""

    def __init__(self, hidden: Tensor, mask: Tensor | None) -> None:
        self.output = torch.zeros_like(hidden)
        # In fp32, since bf16 can hardly tell the threshold from 1.
        self._spent = self._steps = self._remainder = torch.zeros_like(hidden[:, :, :1], dtype=torch.float32)
        self.running = torch.ones_like(self._spent, dtype=torch.bool) if mask is None else mask[:, :, None]

    def add(self, hidden: Tensor, logits: Tensor, is_last: bool) -> None:
        """Blend in one step's result. A position that halts, by choice or at the last step, spends what it has left."""
        probability, left = logits.float().sigmoid(), 1 - self._spent
        halts = self.running if is_last else self.running & (self._spent + probability > _THRESHOLD)
        share = torch.where(halts, left, probability * self.running)
        self.output = self.output.lerp(hidden, share.to(hidden.dtype))
        self._spent, self._steps = self._spent + share, self._steps + self.running
        self._remainder = torch.where(halts, left, self._remainder)
        self.running = self.running & ~halts

    def totals(self) -> Tensor:
        """[sentences, 2]: the steps taken, and the ponder cost, which adds the remainders and has their gradient."""
        return torch.cat([self._steps, self._steps + self._remainder], dim=2).sum(1)
