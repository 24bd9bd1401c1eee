"""Skip-gram's table, of which every rank trains a copy. Only the rows that have changed travel.

Summing the ranks' changes overshoots for a frequent word, which each rank has moved all the way by itself, and
diverges. Their mean slows down a rare word. So the sum is scaled to what one rank would have done with all the steps:
where the loss has curvature c, steps whose rates add up to r go 1 - exp(-c r) of the way to its minimum.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nmt.ops.cpu.allocator import zero_pages
from nmt.parallel.ranks import Ranks

_NUMBERS_AT_A_TIME = 2**20
_SIGMOID_SLOPE = 0.05  # a typical one. Times the second moment of the other side's vectors, it is the curvature.
_STEEP_DIRECTIONS = 8  # each has a curvature of its own. All others take the next largest.
_SAMPLED_ROWS = 512
_DENSE = 1.25


class Replicas:
    def __init__(self, table: Tensor, uses: np.ndarray, ranks: Ranks) -> None:
        """`uses` [2, words] is how many scores each centre's and each context's vector is in, for a token of text."""
        self.table, self.touched = table, table.new_zeros(len(table), dtype=torch.uint8)
        self._ranks, self._agreed = ranks, table
        if ranks.world_size > 1:
            self._agreed = zero_pages(table.shape, table.dtype).copy_(table) if table.is_cpu else table.clone()
        self._uses = torch.tensor(uses, dtype=torch.float32, device=table.device)
        self._rates = torch.zeros_like(self._uses)  # the sum of a row's on one rank, since it was last merged
        shares = (np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS
        self._typical = torch.tensor(np.array([side.cumsum().searchsorted(shares * side.sum()) for side in uses]))

    def load(self, values: Tensor) -> None:
        self._agreed.copy_(self.table.copy_(values))

    def merge(self, rate_sum: float, words: int | None = None) -> None:
        """`rate_sum` is over one rank's tokens since the last call. With `words`, only that many first ones merge."""
        if self._ranks.world_size == 1:
            return
        self._rates.add_(self._uses, alpha=rate_sum)
        tables, agreed, touched = (part.unflatten(0, (2, -1)) for part in (self.table, self._agreed, self.touched))
        changed, shapes = touched[:, :words].clone(), self._measure(tables)
        dist.all_reduce(changed, dist.ReduceOp.MAX, self._ranks.device_group)
        for side in range(2):
            for rows in _batches(changed[side], max(_NUMBERS_AT_A_TIME // tables.size(2), 1)):
                merged, changes = agreed[side, rows], tables[side, rows]
                dist.all_reduce(changes.sub_(merged), group=self._ranks.device_group)
                self._add(merged, changes, self._rates[side, rows], shapes[1 - side])
                tables[side, rows] = agreed[side, rows] = merged
        touched[:, :words], self._rates[:, :words] = 0, 0

    def _measure(self, tables: Tensor) -> Tensor:
        """[2, directions, 1 + width]: each side's largest second moments, with their directions, on the first rank."""
        sample = torch.stack([table[rows].cpu() for table, rows in zip(tables, self._typical, strict=True)])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _, lengths, directions = torch.svd_lowrank(sample.nan_to_num_().clamp_(-1e6, 1e6), _STEEP_DIRECTIONS + 1)
        shapes = torch.cat([lengths[..., None] ** 2 / _SAMPLED_ROWS, directions.mT], 2).to(tables.device)
        dist.broadcast(shapes, group=self._ranks.device_group, group_src=0)
        return shapes

    def _add(self, vectors: Tensor, changes: Tensor, rates: Tensor, shape: Tensor) -> None:
        count = self._ranks.world_size
        curvatures = _SIGMOID_SLOPE * (1 - 1 / count) * shape[:, 0]  # few ranks cannot overshoot far, so they may dare
        pulls = (rates[:, None] * curvatures).clamp_(1e-6, 30)
        factors = torch.expm1(-count * pulls) / (count * torch.expm1(-pulls))
        steep, rest = shape[:-1, 1:], factors[:, -1:]
        vectors.addcmul_(changes, rest).addmm_((changes @ steep.T).mul_(factors[:, :-1] - rest), steep)


def _batches(changed: Tensor, size: int) -> Iterator[Tensor | slice]:
    """Where most rows have changed, a slice takes the few others along, and so needs no copies."""
    for rows in changed.nonzero()[:, 0].split(size):
        if len(rows):
            first, end = int(rows[0]), int(rows[-1]) + 1
            yield slice(first, end) if end - first < _DENSE * len(rows) else rows
