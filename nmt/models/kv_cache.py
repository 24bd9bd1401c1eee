"""The KV cache for continuous batching. It is allocated once, and each slot holds one sentence after another."""

from typing import NamedTuple

import torch
from torch import Tensor

from nmt.ops.cpu.allocator import zero_pages
from nmt.ops.varlen import VarlenLayout


class CacheShape(NamedTuple):
    """What a model stores for one position of one beam, and as much for one token of the source."""

    layers: int
    heads: int
    head_width: int
    dtype: torch.dtype

    def bytes_per_slot(self, beams: int, capacity: int) -> int:
        return capacity * (beams + 1) * self.layers * 2 * self.heads * self.head_width * self.dtype.itemsize


class KVCache:
    """ops/cached_attention.py describes a layer's tensors. They are never reordered or cleared."""

    def __init__(
        self, shape: CacheShape, backpointers: Tensor, distances: tuple[Tensor | None, Tensor | None] = (None, None)
    ) -> None:
        """`backpointers` are the search's. `distances` are the tables of self-attention and cross-attention."""
        (slots, beams, capacity), device = backpointers.shape, backpointers.device

        def layer(beams: int) -> Tensor:
            size = (capacity, slots, beams, 2, shape.heads, shape.head_width)
            if device.type == "cpu":
                return zero_pages(size, shape.dtype, is_sparse=True)
            return torch.empty(size, dtype=shape.dtype, device=device)

        self.self_kv, self.cross_kv = ([layer(count) for _ in range(shape.layers)] for count in (beams, 1))
        self.backpointers, self.source_lengths = backpointers, backpointers.new_ones(slots)
        self.distances = [None if table is None else table.float().contiguous() for table in distances]

    def admit(self, slots: Tensor, mask: Tensor) -> Tensor:
        """Returns where these sources' tokens go, in a layer's tensor with its first three dimensions as one."""
        if mask.dtype == torch.bool:
            lengths, by_token, positions = mask.sum(1), slots[:, None], torch.arange(mask.size(1), device=mask.device)
        else:
            layout = VarlenLayout(mask)
            lengths, by_token, positions = (layout.ends - layout.starts).long(), slots, layout.positions
        self.source_lengths[slots] = lengths
        return by_token.add(positions, alpha=len(self.source_lengths)).flatten()
