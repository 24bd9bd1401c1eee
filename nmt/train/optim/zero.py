"""ZeRO stage 1 (Rajbhandari et al., 2020): the ranks on a node shard the optimizer's step and state.

Sharding stays within a node, because otherwise weights would cross the network as well as gradients. torch's
`ZeroRedundancyOptimizer` shards over a whole process group, and always sends weights through its backend.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nmt.parallel.ranks import Ranks
from nmt.parallel.shared_memory import ALIGNMENT


def partition(groups: Sequence[Sequence[Tensor]], world_size: int) -> list[list[Tensor]]:
    """Assign whole weights, as Muon requires. The first group is balanced best, so it should be the costliest."""
    shards: list[list[Tensor]] = [[] for _ in range(world_size)]
    sizes = [0] * world_size
    for group in groups:
        for weight in sorted(group, key=Tensor.numel, reverse=True):
            shards[smallest := sizes.index(min(sizes))].append(weight)
            sizes[smallest] += weight.numel()
    return shards


class ZeroSharding:
    """Each weight is updated by one rank, which then sends it to the others."""

    def __init__(self, groups: Sequence[Sequence[Tensor]], ranks: Ranks) -> None:
        self._ranks, self._local_rank = ranks, ranks.local_ranks.index(ranks.rank)
        self._weights = shards = partition(groups, len(ranks.local_ranks))
        self.remote_weights = {weight for group in groups for weight in group} - set(shards[self._local_rank])
        sizes = [sum(map(_aligned, shard)) for shard in shards]
        self._shared_memory = ranks.shared_memory if ranks.device.type == "cpu" else None
        if self._shared_memory:
            memory = self._shared_memory.allocate(sum(sizes))
        else:
            memory = torch.empty(sum(sizes), dtype=torch.uint8, device=ranks.device)
        self._buffers = memory.split(sizes)
        self._copies = list(map(_views, self._buffers, shards))

    @torch.no_grad()
    def all_gather(self) -> None:
        """The gradient all-reduce separates two calls, so no rank writes a buffer while another still reads it."""
        group, nonempty = self._ranks.local_group, [index for index, shard in enumerate(self._weights) if shard]
        if self._local_rank in nonempty:
            torch._foreach_copy_(self._copies[self._local_rank], self._weights[self._local_rank])
        if self._shared_memory:
            self._shared_memory.barrier()
        for index in nonempty:
            if not self._shared_memory:
                dist.broadcast(self._buffers[index], group=group, group_src=index)
            if index != self._local_rank:
                torch._foreach_copy_(self._weights[index], self._copies[index])

    def consolidate(self, state: dict[str, Any]) -> dict[str, Any]:
        """Each rank passes the state of its own weights, and rank 0 gets the state of all."""
        ranks = self._ranks
        if ranks.is_main:
            for rank in ranks.local_ranks[1:]:
                message: list[dict[str, Any]] = [{}]
                dist.recv_object_list(message, rank, ranks.cpu_group)
                state = state | message[0]
        elif 0 in ranks.local_ranks:
            dist.send_object_list([tree_map_only(Tensor, Tensor.cpu, state)], 0, ranks.cpu_group)
        return state


def _aligned(weight: Tensor) -> int:
    return weight.nbytes + -weight.nbytes % ALIGNMENT


def _views(buffer: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    starts = accumulate(map(_aligned, weights), initial=0)
    return [
        buffer[start : start + weight.nbytes].view(weight.dtype).view(weight.shape)
        for weight, start in zip(weights, starts, strict=False)
    ]
