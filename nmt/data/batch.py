"""Tokenized sentence pairs, and their collation into the tensors that a model takes."""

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
    """A training batch. A varlen batch concatenates all sentences in one row, and its masks hold sentence indices."""

    source: Tensor  # [sentences, source length]: tokens, EOS, padding
    source_mask: Tensor  # true at real tokens
    target: Tensor  # [sentences, target length]: the decoder's input, which is BOS, tokens, padding
    target_mask: Tensor
    label_positions: Tensor  # [target tokens]: non-padding indices in the flat target, so no host sync is needed
    labels: Tensor  # [target tokens]: the token that follows each of them
    source_tokens: int
    loss_weights: Tensor | None = None  # [target tokens]; None means all 1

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
        return self._map(Tensor.pin_memory)

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        fields: dict[str, Any] = {name: function(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **fields)


@dataclass(frozen=True)
class TokenPairs:
    source: Sentences
    target: Sentences

    def __len__(self) -> int:
        return len(self.source)

    def widths(self, rows: np.ndarray) -> np.ndarray:
        """The length of the longer side of each pair, which is what counts against `max_tokens`."""
        return np.maximum(self.source.lengths(rows), self.target.lengths(rows))

    def batch(self, rows: np.ndarray, device: torch.device, edit_weight: float = 1.0, is_varlen: bool = False) -> Batch:
        """Collate `rows`. `edit_weight` is the loss weight of target tokens that a diff does not find in the source."""
        source, source_mask = self.source.padded(rows)
        labels, target_mask = self.target.padded(rows)
        target = np.roll(labels, 1, axis=1)
        vocabulary, last = self.target.vocabulary, labels[np.arange(len(rows)), target_mask.sum(1) - 1]
        target[:, 0] = last if vocabulary.ends_with_language else vocabulary.bos
        target[~target_mask] = vocabulary.pad
        source_tokens = int(source_mask.sum())
        labels, label_positions = labels[target_mask], np.flatnonzero(target_mask)
        if is_varlen:
            source, source_mask = _to_varlen(source, source_mask)
            target, target_mask = _to_varlen(target, target_mask)
            label_positions = np.arange(len(labels))
        return Batch(
            source=torch.from_numpy(source),
            source_mask=torch.from_numpy(source_mask),
            target=torch.from_numpy(target),
            target_mask=torch.from_numpy(target_mask),
            label_positions=torch.from_numpy(label_positions),
            labels=torch.from_numpy(labels),
            source_tokens=source_tokens,
            loss_weights=None if edit_weight == 1 else torch.from_numpy(self._edit_weights(rows, edit_weight)),
        ).to(device)

    def _edit_weights(self, rows: np.ndarray, edit_weight: float) -> np.ndarray:
        weights, start = np.ones(self.target.lengths(rows).sum(), dtype=np.float32), 0
        shift = int(self.target.vocabulary.ends_with_language)
        for source, target in zip(self.source.lists(rows), self.target.lists(rows), strict=True):
            for edit in LCSseq.editops(source, target):
                if edit.tag == "insert":
                    weights[start + (edit.dest_pos - shift) % (len(target) + 1)] = edit_weight
            start += len(target) + 1
        return weights


class DataShard(NamedTuple):
    """The unit of work for noise and subword regularization. Its own seed makes it the same in any process."""

    rows: np.ndarray  # each pair's stored row (its original's, if augmented), which identifies its corpus
    pairs: TokenPairs
    seed: str

    def corpus_indices(self, corpus: range) -> np.ndarray:
        """The indices in this shard of the pairs from the corpus that is stored at the rows `corpus`."""
        return np.flatnonzero((corpus.start <= self.rows) & (self.rows < corpus.stop))


def _to_varlen(tokens: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return tokens[mask][None], np.repeat(np.arange(len(mask)), mask.sum(1))[None]
