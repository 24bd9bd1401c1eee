"""Pairs of token ids as the tensors that a model takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nmt.data.store import Sentences


@dataclass(frozen=True)
class Batch:
    source: Tensor  # [sentences, source length]: tokens, EOS, padding
    source_mask: Tensor  # true at real tokens
    target: Tensor  # [sentences, target length]: the decoder's input, which is BOS, tokens, padding
    target_mask: Tensor
    label_positions: Tensor  # [target tokens]: the real positions of the flattened target, found without a device sync
    labels: Tensor  # [target tokens]: the token that follows each of them
    source_tokens: int

    @property
    def target_tokens(self) -> int:
        return len(self.labels)

    @property
    def padded_tokens(self) -> int:
        return self.source.numel() + self.target.numel()

    def pinned(self) -> "Batch":
        """In memory that a GPU can copy from while the host goes on."""
        return self._map(Tensor.pin_memory)

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        tensors: dict[str, Any] = {name: change(one) for name, one in vars(self).items() if isinstance(one, Tensor)}
        return replace(self, **tensors)


@dataclass(frozen=True)
class TokenPairs:
    source: Sentences
    target: Sentences

    def __len__(self) -> int:
        return len(self.source)

    def widths(self, rows: np.ndarray) -> np.ndarray:
        """The longer side of each pair, which is what counts against a token budget."""
        return np.maximum(self.source.lengths(rows), self.target.lengths(rows))

    def batch(self, rows: np.ndarray, device: torch.device) -> Batch:
        source, source_mask = self.source.padded(rows)
        labels, target_mask = self.target.padded(rows)
        target = np.roll(labels, 1, axis=1)
        target[:, 0] = self.target.vocabulary.bos
        target[~target_mask] = self.target.vocabulary.pad
        return Batch(
            source=torch.from_numpy(source),
            source_mask=torch.from_numpy(source_mask),
            target=torch.from_numpy(target),
            target_mask=torch.from_numpy(target_mask),
            label_positions=torch.from_numpy(np.flatnonzero(target_mask)),
            labels=torch.from_numpy(labels[target_mask]),
            source_tokens=int(source_mask.sum()),
        ).to(device)
