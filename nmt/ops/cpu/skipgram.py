"""Sparse SGD for skip-gram. The kernel updates pair by pair, and the PyTorch path in batches of pairs."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.cpu.native import kernels

WIDTH_MULTIPLE = 16  # of a table's width. Padding columns start as zeros and stay zeros.
_BATCH_PAIRS = {"cpu": 1024, "cuda": 16_384}
_MAX_UPDATES = 32  # of one row in a batch. More are scaled down, since all use the same weights and would overshoot.


class Pairs(NamedTuple):
    """Word ids, in int32."""

    centers: Tensor  # [pairs]
    contexts: Tensor  # [pairs]
    negatives: Tensor  # [pairs / sharing, negatives], rounded up
    sharing: int  # how many consecutive pairs share their negatives

    def first(self, count: int) -> "Pairs":
        return Pairs(self.centers[:count], self.contexts[:count], self.negatives[:count], self.sharing)


def has_kernel(table: Tensor) -> bool:
    return table.is_cpu and kernels() is not None


def sgd_step(table: Tensor, touched: Tensor, pairs: Pairs, rate: float) -> None:
    """`table` [2 * words, width] has the center vectors, then the context ones. Marks changed rows in `touched`."""
    if not (table.is_cpu and (native := kernels())):
        return sgd_step_batched(table, touched, pairs, rate, _BATCH_PAIRS[table.device.type])
    centers, contexts, negatives, sharing = pairs
    assert table.dtype == torch.float32 and table.size(1) % WIDTH_MULTIPLE == 0 and len(touched) == len(table)
    assert all(ids.dtype == torch.int32 and ids.is_contiguous() for ids in (centers, contexts, negatives))
    assert len(centers) == len(contexts) <= len(negatives) * sharing
    ids = (centers.data_ptr(), contexts.data_ptr(), negatives.data_ptr())
    sizes = (len(centers), negatives.size(1), sharing)
    return native("skipgram", table.data_ptr(), touched.data_ptr(), len(table) // 2, table.size(1), *ids, *sizes, rate)


def sgd_step_batched(table: Tensor, touched: Tensor, pairs: Pairs, rate: float, batch_size: int) -> None:
    """With a batch size of 1, this is the kernel's reference."""
    all_rows = _rows(table, pairs)
    touched[all_rows.flatten()] = 1
    uses = table.new_zeros(len(table))
    for rows in all_rows.split(batch_size):
        vectors, indices = F.embedding(rows, table), rows.flatten()  # [pairs, 2 + negatives, width]
        centers, targets = vectors[:, :1], vectors[:, 1:]
        steps = -torch.sigmoid(_scores(vectors, rows))
        steps[:, 0] += 1
        uses.index_add_(0, indices, uses.new_ones(len(indices)))
        rates = rate * (_MAX_UPDATES / uses[rows]).clamp_(max=1)
        uses[indices] = 0
        table.index_add_(0, rows[:, 0], torch.bmm((steps * rates[:, :1])[:, None], targets)[:, 0])
        table.index_add_(0, rows[:, 1:].flatten(), ((steps * rates[:, 1:])[..., None] * centers).flatten(0, 1))


def mean_loss(table: Tensor, pairs: Pairs) -> float:
    rows = _rows(table, pairs)
    scores = _scores(F.embedding(rows, table), rows)
    return float((F.softplus(-scores[:, 0]) + F.softplus(scores[:, 1:]).sum(1)).mean())


def _rows(table: Tensor, pairs: Pairs) -> Tensor:
    """[pairs, 2 + negatives]: the rows of each pair's center, context and negatives."""
    centers, contexts, negatives = (ids.to(table.device).long() for ids in pairs[:3])
    negatives = negatives[torch.arange(len(centers), device=table.device) // pairs.sharing]
    words = len(table) // 2
    return torch.column_stack([centers, contexts + words, negatives + words])


def _scores(vectors: Tensor, rows: Tensor) -> Tensor:
    """[pairs, 1 + negatives]. A negative that equals the true context gets -inf, so it adds no loss."""
    scores = (vectors[:, :1] * vectors[:, 1:]).sum(2)
    scores[:, 1:].masked_fill_(rows[:, 2:] == rows[:, 1:2], -torch.inf)
    return scores
