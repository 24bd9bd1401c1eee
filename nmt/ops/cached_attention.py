"""One decoding step's attention over a KV cache whose slots each hold a sentence. These are the references.

Queries are [rows, beams, heads, head width], with a row for each slot in the step. A layer's cache is
[positions, slots, beams, 2, heads, head width], with one beam for the source, which all of a sentence's beams share.
Positions come first so that a CPU never touches the pages of those that no sentence reaches.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.attention import DistanceBias


class ActiveSlots(NamedTuple):
    """The slots that take part in a step."""

    ids: Tensor  # [rows]
    positions: Tensor  # [rows]: of the tokens that are fed
    is_live: Tensor  # [rows, beams]: nothing reads the results of the other beams, which may be anything
    span: int  # above all positions, and known without asking the device
    source_span: int  # at least the longest source


class SlotMask(NamedTuple):
    """Where a step's queries may look. Self-attention has `backpointers`, and cross-attention `source_lengths`."""

    slots: ActiveSlots
    table: Tensor | None = None  # as in `DistanceBias`, in fp32
    backpointers: Tensor | None = None  # [slots, beams, capacity], as in `Beams`
    source_lengths: Tensor | None = None  # [slots]
    sin_cos: Tensor | None = None  # as in `Mask`


def self_attention(query: Tensor, keys_and_values: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
    """Stores each beam's new keys and values, and attends to them and to those that its backpointers lead to."""
    assert mask.backpointers is not None
    (ids, positions, _, span, _), (_, slots, beams, *_) = mask.slots, cache.shape
    cache[positions, ids] = keys_and_values.to(cache.dtype)
    own, steps = torch.arange(beams, device=ids.device)[:, None], torch.arange(span, device=ids.device)
    positions = positions[:, None, None]
    writers = mask.backpointers[ids, :, :span].where(steps < positions, own)  # [rows, beams, span]
    # Later positions may hold anything, NaN included, so the newest is read in their place.
    rows = (steps.minimum(positions) * slots + ids[:, None, None]) * beams + writers
    past = cache.flatten(0, 2).index_select(0, rows.flatten()).unflatten(0, rows.shape)
    return _attend(query[:, :, None], past, steps <= positions[:, 0], mask, scale)[:, :, 0]


def cross_attention(query: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
    assert mask.source_lengths is not None
    ids, steps = mask.slots.ids[:, None], torch.arange(mask.slots.source_span, device=query.device)
    lengths = mask.source_lengths[ids]
    rows = steps.minimum(lengths - 1) * cache.size(1) + ids
    source = cache.flatten(0, 2).index_select(0, rows.flatten()).unflatten(0, rows.shape)
    return _attend(query[:, None], source[:, None], steps < lengths, mask, scale)[:, 0]


def _attend(query: Tensor, keys_and_values: Tensor, visible: Tensor, mask: SlotMask, scale: float) -> Tensor:
    """Queries [rows, groups, queries, heads, _] over [rows, groups, keys, 2, heads, _]. `visible` is [rows, keys]."""
    bias = visible[:, None, None]
    if mask.table is not None:
        scores = DistanceBias(mask.table, mask.slots.positions[:, None]).spread(visible.size(1))
        bias = scores.where(bias, -torch.inf).to(query.dtype)
    key, value = (part.transpose(1, 2) for part in keys_and_values.flatten(0, 1).to(query.dtype).unbind(2))
    bias = bias[:, None].expand(-1, query.size(1), -1, -1, -1).flatten(0, 1)
    context = F.scaled_dot_product_attention(query.flatten(0, 1).transpose(1, 2), key, value, bias, scale=scale)
    return context.transpose(1, 2).unflatten(0, query.shape[:2])
