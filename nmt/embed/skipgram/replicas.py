"""Data-parallel skip-gram: every rank trains a copy of the embedding table, and only changed rows are exchanged.

Summing the ranks' deltas diverges for a frequent word, which each rank has already moved to its optimum. Averaging them
slows down a rare word. So the sum is scaled to what one rank would have done with all the steps: where the loss has
curvature c, steps whose learning rates add up to r go 1 - exp(-c r) of the way to the minimum.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nmt.ops.cpu.allocator import zero_pages
from nmt.parallel.ranks import Ranks

_FLOATS_PER_BATCH = 2**20
_SIGMOID_SLOPE = 0.05  # a typical value; times the second moment of the other side's vectors, it is the curvature
_TOP_DIRECTIONS = 8  # these get their own curvature, and all other directions use the next largest
_SAMPLED_ROWS = 512
_MAX_SLICE_RATIO = 1.25


class ReplicatedTable:
    def __init__(self, table: Tensor, uses: np.ndarray, ranks: Ranks) -> None:
        """`uses` [2, words] is the number of dot products per text token of each center and each context vector."""
        self.table, self.touched = table, table.new_zeros(len(table), dtype=torch.uint8)
        self._ranks, self._synced = ranks, table
        if ranks.world_size > 1:
            self._synced = zero_pages(table.shape, table.dtype).copy_(table) if table.is_cpu else table.clone()
        self._uses = torch.tensor(uses, dtype=torch.float32, device=table.device)
        self._lr_sums = torch.zeros_like(self._uses)  # for each row, on one rank, since its last merge
        quantiles = (np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS
        sample_rows = [side.cumsum().searchsorted(quantiles * side.sum()) for side in uses]
        self._sample_rows = torch.tensor(np.array(sample_rows))

    def load(self, values: Tensor) -> None:
        self._synced.copy_(self.table.copy_(values))

    def merge(self, lr_sum: float, words: int | None = None) -> None:
        """`lr_sum` is summed over one rank's tokens since the last call. `words` limits the merge to the first rows."""
        if self._ranks.world_size == 1:
            return
        self._lr_sums.add_(self._uses, alpha=lr_sum)
        tables, synced, touched = (part.unflatten(0, (2, -1)) for part in (self.table, self._synced, self.touched))
        changed, moments = touched[:, :words].clone(), self._second_moments(tables)
        dist.all_reduce(changed, dist.ReduceOp.MAX, self._ranks.device_group)
        for side in range(2):
            for rows in _batches(changed[side], max(_FLOATS_PER_BATCH // tables.size(2), 1)):
                merged, deltas = synced[side, rows], tables[side, rows]
                dist.all_reduce(deltas.sub_(merged), group=self._ranks.device_group)
                self._add_deltas(merged, deltas, self._lr_sums[side, rows], moments[1 - side])
                tables[side, rows] = synced[side, rows] = merged
        touched[:, :words], self._lr_sums[:, :words] = 0, 0

    def _second_moments(self, tables: Tensor) -> Tensor:
        """Return each side's largest second moments and their directions, from rank 0: [2, directions, 1 + width]."""
        sample = torch.stack([table[rows].cpu() for table, rows in zip(tables, self._sample_rows, strict=True)])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _, singular, directions = torch.svd_lowrank(sample.nan_to_num_().clamp_(-1e6, 1e6), _TOP_DIRECTIONS + 1)
        moments = torch.cat([singular[..., None] ** 2 / _SAMPLED_ROWS, directions.mT], 2).to(tables.device)
        dist.broadcast(moments, group=self._ranks.device_group, group_src=0)
        return moments

    def _add_deltas(self, vectors: Tensor, deltas: Tensor, lr_sums: Tensor, moments: Tensor) -> None:
        world_size = self._ranks.world_size
        curvatures = _SIGMOID_SLOPE * (1 - 1 / world_size) * moments[:, 0]  # few ranks overshoot less
        exponents = (lr_sums[:, None] * curvatures).clamp_(1e-6, 30)
        factors = torch.expm1(-world_size * exponents) / (world_size * torch.expm1(-exponents))
        top, rest = moments[:-1, 1:], factors[:, -1:]
        vectors.addcmul_(deltas, rest).addmm_((deltas @ top.T).mul_(factors[:, :-1] - rest), top)


def _batches(changed: Tensor, size: int) -> Iterator[Tensor | slice]:
    """Yield the changed rows. Where they are dense, yield a slice that covers them, which needs no copy."""
    for rows in changed.nonzero()[:, 0].split(size):
        if len(rows):
            first, end = int(rows[0]), int(rows[-1]) + 1
            yield slice(first, end) if end - first < _MAX_SLICE_RATIO * len(rows) else rows
