"""The references for one decoding step's attention over the KV cache, where each slot holds one sentence.

Queries are [rows, beams, heads, head width], with a row for each active slot. A layer's cache is [positions, slots,
beams, 2, heads, head width]. The cross-attention cache has one beam, which all beams share. Positions come first, so
that a CPU never touches the pages of positions that no sentence reaches.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.attention import DistanceBias


class ActiveSlots(NamedTuple):
    """The slots that take part in a step."""

    ids: Tensor  # [rows]
    positions: Tensor  # [rows]: of this step's input tokens
    is_live: Tensor  # [rows, beams]: the results of the other beams are undefined, and never read
    span: int  # greater than every position, and known without a sync
    source_span: int  # at least the longest source


class SlotMask(NamedTuple):
    """Which keys a step's queries see. Self-attention has `backpointers`, and cross-attention `source_lengths`."""

    slots: ActiveSlots
    table: Tensor | None = None  # as in `DistanceBias`, in fp32
    backpointers: Tensor | None = None  # [slots, beams, capacity], as in `Beams`
    source_lengths: Tensor | None = None  # [slots]
    sin_cos: Tensor | None = None  # as in `Mask`


def self_attention(query: Tensor, kv: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
    """Store each beam's new keys and values, and attend to its history through its backpointers (cache indirection)."""
    assert mask.backpointers is not None
    (ids, positions, _, span, _), (_, slots, beams, *_) = mask.slots, cache.shape
    cache[positions, ids] = kv.to(cache.dtype)
    beam_ids, steps = torch.arange(beams, device=ids.device)[:, None], torch.arange(span, device=ids.device)
    positions = positions[:, None, None]
    writers = mask.backpointers[ids, :, :span].where(steps < positions, beam_ids)  # [rows, beams, span]
    # Later positions may hold anything, even NaN, so the newest position is read instead of them.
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


def _attend(query: Tensor, kv: Tensor, visible: Tensor, mask: SlotMask, scale: float) -> Tensor:
    """Queries [rows, groups, queries, heads, _] over [rows, groups, keys, 2, heads, _]. `visible` is [rows, keys]."""
    bias = visible[:, None, None]
    if mask.table is not None:
        scores = DistanceBias(mask.table, mask.slots.positions[:, None]).dense(visible.size(1))
        bias = scores.where(bias, -torch.inf).to(query.dtype)
    key, value = (part.transpose(1, 2) for part in kv.flatten(0, 1).to(query.dtype).unbind(2))
    bias = bias[:, None].expand(-1, query.size(1), -1, -1, -1).flatten(0, 1)
    context = F.scaled_dot_product_attention(query.flatten(0, 1).transpose(1, 2), key, value, bias, scale=scale)
    return context.transpose(1, 2).unflatten(0, query.shape[:2])
