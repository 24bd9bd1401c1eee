"""The KV cache for continuous batching. It is allocated once, and a slot is reused when its sentence finishes."""

from typing import NamedTuple

import torch
from torch import Tensor

from nmt.ops.cpu.allocator import zero_pages
from nmt.ops.varlen import VarlenLayout


class CacheShape(NamedTuple):
    """The size of the keys and values of one token."""

    layers: int
    heads: int
    head_width: int
    dtype: torch.dtype

    def bytes_per_slot(self, beams: int, capacity: int) -> int:
        return capacity * (beams + 1) * self.layers * 2 * self.heads * self.head_width * self.dtype.itemsize


class KVCache:
    """Each layer's keys and values, laid out as in ops/cached_attention.py. They are never reordered or cleared."""

    def __init__(
        self, shape: CacheShape, backpointers: Tensor, bias_tables: tuple[Tensor | None, Tensor | None] = (None, None)
    ) -> None:
        """The search owns `backpointers`. `bias_tables` are the distance biases of self- and cross-attention."""
        (slots, beams, capacity), device = backpointers.shape, backpointers.device

        def layer(beams: int) -> Tensor:
            size = (capacity, slots, beams, 2, shape.heads, shape.head_width)
            if device.type == "cpu":
                return zero_pages(size, shape.dtype, is_sparse=True)
            return torch.empty(size, dtype=shape.dtype, device=device)

        self.self_kv, self.cross_kv = ([layer(count) for _ in range(shape.layers)] for count in (beams, 1))
        self.backpointers, self.source_lengths = backpointers, backpointers.new_ones(slots)
        self.bias_tables = [None if table is None else table.float().contiguous() for table in bias_tables]

    def assign_slots(self, slots: Tensor, mask: Tensor) -> Tensor:
        """Record the sources' lengths, and return their tokens' rows in `cross_kv[layer].flatten(0, 2)`."""
        if mask.dtype == torch.bool:
            lengths, token_slots = mask.sum(1), slots[:, None]
            positions = torch.arange(mask.size(1), device=mask.device)
        else:
            layout = VarlenLayout(mask)
            lengths, token_slots, positions = (layout.ends - layout.starts).long(), slots, layout.positions
        self.source_lengths[slots] = lengths
        return token_slots.add(positions, alpha=len(self.source_lengths)).flatten()
