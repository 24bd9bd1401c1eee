"""Swivel's loss on one shard, and its gradients.

A cell's error is e = u·v + log(row total + 1) + log(column total + 1) - log(total + 1) - log(count). An observed
cell costs weight e² / 2. An unobserved one takes a count of 1, and costs softplus(e), a soft hinge.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_CELLS_PER_BATCH = {"cpu": 2**19, "cuda": 2**26}  # sized for a CPU's cache


class Block(NamedTuple):
    vectors: Tensor  # [words, dim]
    biases: Tensor  # [words]; a row's plus a column's is the totals' term of the error


class Cells(NamedTuple):
    """The observed cells, sorted by row."""

    rows: Tensor
    columns: Tensor
    log_counts: Tensor
    weights: Tensor


class Gradients(NamedTuple):
    rows: Tensor
    columns: Tensor
    loss: Tensor  # of the observed cells


def exact_gradients(rows: Block, columns: Block, cells: Cells) -> Gradients:
    """Compute the gradients with three GEMMs, on a few rows at a time."""
    row_gradients, column_gradients = torch.empty_like(rows.vectors), torch.zeros_like(columns.vectors)
    # Two extra dimensions let the first GEMM add the biases.
    left = torch.column_stack([rows.vectors, rows.biases, torch.ones_like(rows.biases)])
    right = torch.column_stack([columns.vectors, torch.ones_like(columns.biases), columns.biases])
    height, loss = max(_CELLS_PER_BATCH[left.device.type] // len(right), 1), left.new_zeros(())
    starts = range(0, len(left), height)
    bounds = torch.searchsorted(cells.rows, torch.arange(0, len(left) + height, height, device=left.device)).tolist()
    indices = cells.rows % height * len(right) + cells.columns
    for start, first, end in zip(starts, bounds, bounds[1:], strict=False):
        batch, observed = slice(start, start + height), slice(first, end)
        grads = left[batch] @ right.T
        errors = grads.take(indices[observed]) - cells.log_counts[observed]
        grads.sigmoid_().put_(indices[observed], weighted := errors * cells.weights[observed])
        torch.mm(grads, columns.vectors, out=row_gradients[batch])
        column_gradients.addmm_(grads.T, rows.vectors[batch])
        loss += errors @ weighted / 2
    return Gradients(row_gradients, column_gradients, loss)


def sampled_gradients(rows: Block, columns: Block, cells: Cells, samples: int, generator: torch.Generator) -> Gradients:
    """Estimate without bias: shuffle rows and columns into groups, and use only the unobserved cells within each."""
    groups = -(-max(len(rows.vectors), len(columns.vectors)) // samples)
    row_order, column_order = (
        torch.randperm(groups * samples, generator=generator)[: len(side.vectors)].to(side.vectors.device)
        for side in (rows, columns)
    )
    left, right = _group(rows, row_order, groups, samples), _group(columns, column_order, groups, samples)
    grads = torch.baddbmm(left.biases[:, :, None] + right.biases[:, None], left.vectors, right.vectors.mT).sigmoid_()
    row_index, column_index = row_order[cells.rows], column_order[cells.columns]
    grads.view(-1)[(row_index * samples + column_index % samples)[row_index // samples == column_index // samples]] = 0
    grads *= groups  # a cell is sampled with probability 1 / groups
    row_gradients, column_gradients, loss = _observed_gradients(rows, columns, cells)
    row_gradients += (grads @ right.vectors).flatten(0, 1).index_select(0, row_order)
    column_gradients += (grads.mT @ left.vectors).flatten(0, 1).index_select(0, column_order)
    return Gradients(row_gradients, column_gradients, loss)


def _group(side: Block, order: Tensor, groups: int, samples: int) -> Block:
    """Scatter into [groups, samples, ...]. The padding is zero vectors, which add nothing to any gradient."""
    grouped = (part.new_zeros(groups * samples, *part.shape[1:]).index_copy_(0, order, part) for part in side)
    return Block(*(part.unflatten(0, (groups, samples)) for part in grouped))


def _observed_gradients(rows: Block, columns: Block, cells: Cells) -> Gradients:
    errors = rows.biases[cells.rows] + columns.biases[cells.columns] - cells.log_counts
    size = max(_CELLS_PER_BATCH[errors.device.type] // (2 * rows.vectors.size(1)), 1)
    for part, row, column in zip(*(ids.split(size) for ids in (errors, cells.rows, cells.columns)), strict=True):
        part += rows.vectors.index_select(0, row).mul_(columns.vectors.index_select(0, column)).sum(1)
    grads, (by_column, order) = errors * cells.weights, cells.columns.sort(stable=True)
    return Gradients(
        _segment_sum(len(rows.vectors), cells.rows, columns.vectors, cells.columns, grads),
        _segment_sum(len(columns.vectors), by_column, rows.vectors, cells.rows[order], grads[order]),
        errors @ grads / 2,
    )


def _segment_sum(count: int, segments: Tensor, vectors: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Sum `weights * vectors[indices]` within each of `count` segments. `segments` is sorted."""
    starts = torch.searchsorted(segments, torch.arange(count, device=segments.device))
    return F.embedding_bag(indices, vectors, starts, mode="sum", per_sample_weights=weights)
