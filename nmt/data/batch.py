"""Pairs of token ids as the tensors that a model takes.

Grouping sentences of like length into batches with a token budget.

The unit in which noise is made and subwords are sampled.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from rapidfuzz.distance import LCSseq
from torch import Tensor

from nmt.data.store import Sentences


@dataclass(frozen=True)
class Batch:
    """A variable-length one has a single row, with all sentences end to end, and their segment ids for masks."""

    source: Tensor  # [sentences, source length]: tokens, EOS, padding
    source_mask: Tensor  # true at real tokens
    target: Tensor  # [sentences, target length]: the decoder's input, which is BOS, tokens, padding
    target_mask: Tensor
    label_positions: Tensor  # [target tokens]: the real positions of the flattened target, found without a device sync
    labels: Tensor  # [target tokens]: the token that follows each of them
    source_tokens: int
    loss_weights: Tensor | None = None  # [target tokens]: how much each counts in the loss, if not 1

    @property
    def target_tokens(self) -> int:
        return len(self.labels)

    @property
    def padded_tokens(self) -> int:
        return self.source.numel() + self.target.numel()

    @property
    def is_varlen(self) -> bool:
        return self.source_mask.dtype != torch.bool

    def pin_memory(self) -> "Batch":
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

    def batch(self, rows: np.ndarray, device: torch.device, edit_weight: float = 1.0, is_varlen: bool = False) -> Batch:
        """`edit_weight` is the cost of each target token that a diff does not find in the source."""
        source, source_mask = self.source.padded(rows)
        labels, target_mask = self.target.padded(rows)
        target = np.roll(labels, 1, axis=1)
        target[:, 0] = self.target.vocabulary.bos
        target[~target_mask] = self.target.vocabulary.pad
        source_tokens, labels, label_positions = (
            int(source_mask.sum()),
            labels[target_mask],
            np.flatnonzero(target_mask),
        )
        if is_varlen:
            (source, source_mask), (target, target_mask) = map(
                _end_to_end, (source, target), (source_mask, target_mask)
            )
            label_positions = np.arange(len(labels))
        return Batch(
            source=torch.from_numpy(source),
            source_mask=torch.from_numpy(source_mask),
            target=torch.from_numpy(target),
            target_mask=torch.from_numpy(target_mask),
            label_positions=torch.from_numpy(label_positions),
            labels=torch.from_numpy(labels),
            source_tokens=source_tokens,
            loss_weights=None if edit_weight == 1 else torch.from_numpy(self._costs(rows, edit_weight)),
        ).to(device)

    def _costs(self, rows: np.ndarray, edit_weight: float) -> np.ndarray:
        costs, start = np.ones(self.target.lengths(rows).sum(), dtype=np.float32), 0
        for source, target in zip(self.source.lists(rows), self.target.lists(rows), strict=True):
            for edit in LCSseq.editops(source, target):
                if edit.tag == "insert":
                    costs[start + edit.dest_pos] = edit_weight
            start += len(target) + 1
        return costs


def _end_to_end(tokens: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return tokens[mask][None], np.repeat(np.arange(len(mask)), mask.sum(1))[None]


class DataShard(NamedTuple):
    """Work that gives the same result in any process."""

    rows: np.ndarray  # where the pairs are stored, or their originals, which tells their corpora
    pairs: TokenPairs
    seed: str

    def places(self, corpus: range) -> np.ndarray:
        """Where the pairs of the corpus with these rows stand in the chunk."""
        return np.flatnonzero((corpus.start <= self.rows) & (self.rows < corpus.stop))
