"""Filling batches up to a few fixed shapes, since a CUDA graph serves only one."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.data.batch import Batch

_FEWEST_UNITS = 8  # in a padded size, so padding adds under an eighth to it
_FEWEST_VARLEN_UNITS = 22  # in the larger of a variable-length batch's token counts, so filler averages under 3%
_LENGTH_RATIOS = 4  # the shorter side is padded to whole quarters of the longer
_FIRST_FILLER_ID = 2**30


class Shape(NamedTuple):
    sentences: int
    source_length: int
    target_length: int

    @property
    def positions(self) -> int:
        return self.sentences * (self.source_length + self.target_length)

    @classmethod
    def around(cls, batch: Batch) -> "Shape":
        lengths = batch.source.size(1), batch.target.size(1)
        if batch.is_varlen:
            unit = _unit(max(lengths), _FEWEST_VARLEN_UNITS)
            return cls(1, *(one + -one % unit for one in lengths))
        part = _rounded_up(max(lengths)) / _LENGTH_RATIOS
        return cls(_rounded_up(len(batch.source)), *(math.ceil(math.ceil(one / part) * part) for one in lengths))


def _rounded_up(size: int) -> int:
    return size + -size % _unit(size, _FEWEST_UNITS)


def _unit(size: int, fewest: int) -> int:
    """The largest power of two that goes into `size` that many times."""
    return 1 << max((size // fewest).bit_length() - 1, 0)


def padded(batch: Batch, shape: Shape) -> Batch:
    """It has the same loss. An added sentence has one source token, and every added label costs nothing.

    A variable-length batch gets sentences of one token, and those of the target need no source.
    """
    rows, length = batch.target.shape

    def grown(tensor: Tensor, columns: int) -> Tensor:
        return F.pad(tensor, (0, columns - tensor.size(1), 0, shape.sentences - rows))

    def lengthened(tensor: Tensor) -> Tensor:
        return F.pad(tensor, (0, shape.sentences * shape.target_length - len(tensor)))

    def filled(ids: Tensor, columns: int) -> Tensor:
        added = torch.arange(_FIRST_FILLER_ID, _FIRST_FILLER_ID + columns - ids.size(1), device=ids.device)
        return torch.cat([ids, added[None]], dim=1)

    masked, places = filled if batch.is_varlen else grown, batch.label_positions
    source_mask = masked(batch.source_mask, shape.source_length)
    if not batch.is_varlen:
        source_mask[:, 0].fill_(True)
    return replace(
        batch,
        source=grown(batch.source, shape.source_length),
        source_mask=source_mask,
        target=grown(batch.target, shape.target_length),
        target_mask=masked(batch.target_mask, shape.target_length),
        label_positions=lengthened(places.add(places // length, alpha=shape.target_length - length)),
        labels=lengthened(batch.labels),
        costs=lengthened(torch.ones_like(places, dtype=torch.float32) if batch.costs is None else batch.costs),
    )
