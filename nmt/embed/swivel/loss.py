"""Swivel's loss on one shard, and its gradients.

A cell's error is e = u·v + log(row total + 1) + log(column total + 1) - log(total + 1) - log(count). A cell with a
count costs weight e² / 2. An empty one has 1 for its count, and costs softplus(e).
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_CELLS_AT_A_TIME = {"cpu": 2**19, "cuda": 2**26}  # a CPU's cache holds them


class Side(NamedTuple):
    vectors: Tensor  # [words, dim]
    biases: Tensor  # [words]; a row's and a column's make up the totals' part of the error


class Cells(NamedTuple):
    """Those that have a count, in order of row."""

    rows: Tensor
    columns: Tensor
    logs: Tensor  # of the counts
    weights: Tensor


class Gradients(NamedTuple):
    rows: Tensor
    columns: Tensor
    loss: Tensor  # of the cells that have a count


def exact_gradients(rows: Side, columns: Side, cells: Cells) -> Gradients:
    """Three products, on a few rows at a time."""
    row_gradients, column_gradients = torch.empty_like(rows.vectors), torch.zeros_like(columns.vectors)
    # Two more dimensions let the first product add the biases.
    left = torch.column_stack([rows.vectors, rows.biases, torch.ones_like(rows.biases)])
    right = torch.column_stack([columns.vectors, torch.ones_like(columns.biases), columns.biases])
    height, loss = max(_CELLS_AT_A_TIME[left.device.type] // len(right), 1), left.new_zeros(())
    starts = range(0, len(left), height)
    bounds = torch.searchsorted(cells.rows, torch.arange(0, len(left) + height, height, device=left.device)).tolist()
    places = cells.rows % height * len(right) + cells.columns
    for start, first, end in zip(starts, bounds, bounds[1:], strict=False):
        band, own = slice(start, start + height), slice(first, end)
        slopes = left[band] @ right.T
        errors = slopes.take(places[own]) - cells.logs[own]
        slopes.sigmoid_().put_(places[own], weighted := errors * cells.weights[own])
        torch.mm(slopes, columns.vectors, out=row_gradients[band])
        column_gradients.addmm_(slopes.T, rows.vectors[band])
        loss += errors @ weighted / 2
    return Gradients(row_gradients, column_gradients, loss)


def sampled_gradients(rows: Side, columns: Side, cells: Cells, samples: int, generator: torch.Generator) -> Gradients:
    """The same on average. Rows and columns are dealt into groups of `samples`, and meet only within a group."""
    groups = -(-max(len(rows.vectors), len(columns.vectors)) // samples)
    row_seats, column_seats = (
        torch.randperm(groups * samples, generator=generator)[: len(side.vectors)].to(side.vectors.device)
        for side in (rows, columns)
    )
    left, right = _seated(rows, row_seats, groups, samples), _seated(columns, column_seats, groups, samples)
    slopes = torch.baddbmm(left.biases[:, :, None] + right.biases[:, None], left.vectors, right.vectors.mT).sigmoid_()
    row_seat, column_seat = row_seats[cells.rows], column_seats[cells.columns]
    slopes.view(-1)[(row_seat * samples + column_seat % samples)[row_seat // samples == column_seat // samples]] = 0
    slopes *= groups  # each cell is met once in that many draws
    row_gradients, column_gradients, loss = _counted_gradients(rows, columns, cells)
    row_gradients += (slopes @ right.vectors).flatten(0, 1).index_select(0, row_seats)
    column_gradients += (slopes.mT @ left.vectors).flatten(0, 1).index_select(0, column_seats)
    return Gradients(row_gradients, column_gradients, loss)


def _seated(side: Side, seats: Tensor, groups: int, samples: int) -> Side:
    """[groups, samples, ...]. A free seat has a vector of zeros, which adds to no gradient."""
    seated = (part.new_zeros(groups * samples, *part.shape[1:]).index_copy_(0, seats, part) for part in side)
    return Side(*(part.unflatten(0, (groups, samples)) for part in seated))


def _counted_gradients(rows: Side, columns: Side, cells: Cells) -> Gradients:
    errors = rows.biases[cells.rows] + columns.biases[cells.columns] - cells.logs
    size = max(_CELLS_AT_A_TIME[errors.device.type] // (2 * rows.vectors.size(1)), 1)
    for part, row, column in zip(*(ids.split(size) for ids in (errors, cells.rows, cells.columns)), strict=True):
        part += rows.vectors.index_select(0, row).mul_(columns.vectors.index_select(0, column)).sum(1)
    slopes, (by_column, order) = errors * cells.weights, cells.columns.sort(stable=True)
    return Gradients(
        _sums(len(rows.vectors), cells.rows, columns.vectors, cells.columns, slopes),
        _sums(len(columns.vectors), by_column, rows.vectors, cells.rows[order], slopes[order]),
        errors @ slopes / 2,
    )


def _sums(count: int, owners: Tensor, vectors: Tensor, picks: Tensor, factors: Tensor) -> Tensor:
    """For each of `count` owners, which are in order, the sum of its factors times its picks of `vectors`."""
    starts = torch.searchsorted(owners, torch.arange(count, device=owners.device))
    return F.embedding_bag(picks, vectors, starts, mode="sum", per_sample_weights=factors)
