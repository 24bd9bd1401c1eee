"""Attention over a KV cache of slots. The references, and the shapes, are in ops/cached_attention.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nmt.ops.cached_attention import SlotMask
from nmt.ops.cuda import SMALLEST_DOT, launch

_KEY_NUMBERS = 1024  # in a tile of self-attention, which one warp holds in its registers
_SOURCE_TILE = 32


@triton.jit
def distance_places(row: tl.tensor, distances: tl.tensor, reach: tl.tensor) -> tl.tensor:
    return row * (2 * reach + 1) + reach + tl.minimum(tl.maximum(distances, -reach), reach)


@triton.jit
def distance_scores(table: tl.tensor, head: tl.tensor, distances: tl.tensor, reach: tl.tensor) -> tl.tensor:
    return tl.load(table + distance_places(head, distances, reach))


@triton.jit(do_not_specialize=["reach"])
def self_attention_kernel(
    queries: tl.tensor, query_stride: tl.tensor, fresh: tl.tensor, fresh_stride: tl.tensor, cache: tl.tensor,
    position_stride: tl.tensor, context: tl.tensor, slots: tl.tensor, positions: tl.tensor, is_live: tl.tensor,
    backpointers: tl.tensor, capacity: tl.tensor, table: tl.tensor, reach: tl.tensor, scale: tl.tensor,
    BEAMS: tl.constexpr, HEADS: tl.constexpr, HEAD_WIDTH: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each beam and head. It writes only its newest position, and reads only earlier ones."""
    program = tl.program_id(0).to(tl.int64)
    beam_row, head = program // HEADS, program % HEADS
    row, beam = beam_row // BEAMS, beam_row % BEAMS
    width: tl.constexpr = HEADS * HEAD_WIDTH
    is_real, columns = tl.arange(0, BLOCK_D) < HEAD_WIDTH, head * HEAD_WIDTH + tl.arange(0, BLOCK_D)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    mixed = tl.zeros([BLOCK_D], tl.float32)
    if tl.load(is_live + beam_row):
        query = tl.load(queries + beam_row * query_stride + columns, is_real, 0.0).to(tl.float32) * scale
        key = tl.load(fresh + beam_row * fresh_stride + columns, is_real, 0.0)
        value = tl.load(fresh + beam_row * fresh_stride + width + columns, is_real, 0.0)
        sentence = cache + slot * BEAMS * 2 * width
        newest = sentence + position * position_stride + beam * 2 * width + columns
        tl.store(newest, key, is_real)
        tl.store(newest + width, value, is_real)

        # An online softmax, which starts from the newest position.
        highest = tl.sum(query * key.to(tl.float32), 0)
        if table is not None:
            highest += distance_scores(table, head, 0, reach)
        total, mixed = tl.full([], 1.0, tl.float32), value.to(tl.float32)
        for start in range(0, position.to(tl.int32), BLOCK_T):
            steps = start + tl.arange(0, BLOCK_T)
            is_past = steps < position
            writers = tl.load(backpointers + (slot * BEAMS + beam) * capacity + steps, is_past, 0)
            past = sentence + (steps.to(tl.int64) * position_stride + writers * 2 * width)[:, None] + columns[None, :]
            is_read = is_past[:, None] & is_real[None, :]
            keys, values = tl.load(past, is_read, 0.0), tl.load(past + width, is_read, 0.0)
            scores = tl.sum(keys.to(tl.float32) * query[None, :], 1)
            if table is not None:
                scores += distance_scores(table, head, steps - position, reach)
            scores = tl.where(is_past, scores, -float("inf"))
            higher = tl.maximum(highest, tl.max(scores, 0))
            weights, decay = tl.exp(scores - higher), tl.exp(highest - higher)
            mixed = mixed * decay + tl.sum(weights[:, None] * values.to(tl.float32), 0)
            total, highest = total * decay + tl.sum(weights, 0), higher
        mixed = mixed / total
    tl.store(context + beam_row * width + columns, mixed.to(context.dtype.element_ty), is_real)


@triton.jit(do_not_specialize=["reach"])
def cross_attention_kernel(
    queries: tl.tensor, query_stride: tl.tensor, cache: tl.tensor, position_stride: tl.tensor, context: tl.tensor,
    slots: tl.tensor, positions: tl.tensor, is_live: tl.tensor, source_lengths: tl.tensor, table: tl.tensor,
    reach: tl.tensor, scale: tl.tensor, BEAMS: tl.constexpr, HEADS: tl.constexpr, HEAD_WIDTH: tl.constexpr,
    BLOCK_B: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each sentence and head. Its beams are the rows of one GEMM, so the source is read once."""
    program = tl.program_id(0).to(tl.int64)
    row, head = program // HEADS, program % HEADS
    width: tl.constexpr = HEADS * HEAD_WIDTH
    is_real, columns = tl.arange(0, BLOCK_D) < HEAD_WIDTH, head * HEAD_WIDTH + tl.arange(0, BLOCK_D)
    beams = tl.program_id(1) * BLOCK_B + tl.arange(0, BLOCK_B)
    beam_rows, is_query = (row * BEAMS + beams)[:, None], (beams < BEAMS)[:, None] & is_real[None, :]
    slot, position = tl.load(slots + row), tl.load(positions + row)
    length = tl.where(tl.load(is_live + row * BEAMS), tl.load(source_lengths + slot), 0).to(tl.int32)
    query = tl.load(queries + beam_rows * query_stride + columns[None, :], is_query, 0.0)

    highest, total = tl.full([BLOCK_B], -float("inf"), tl.float32), tl.zeros([BLOCK_B], tl.float32)
    mixed = tl.zeros([BLOCK_B, BLOCK_D], tl.float32)
    for start in range(0, length, BLOCK_T):
        steps = start + tl.arange(0, BLOCK_T)
        source = cache + slot * 2 * width + steps.to(tl.int64)[:, None] * position_stride + columns[None, :]
        is_read = (steps < length)[:, None] & is_real[None, :]
        keys, values = tl.load(source, is_read, 0.0), tl.load(source + width, is_read, 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if table is not None:
            scores += distance_scores(table, head, steps - position, reach)[None, :]
        scores = tl.where((steps < length)[None, :], scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        total, highest = total * decay + tl.sum(weights, 1), higher
    mixed = mixed / tl.maximum(total, 1.0)[:, None]  # a total is at least 1, unless nothing was read
    tl.store(context + beam_rows * width + columns[None, :], mixed.to(context.dtype.element_ty), is_query)


def self_attention(query: Tensor, keys_and_values: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
    assert mask.backpointers is not None
    (rows, beams, heads, head_width), context = (
        query.shape,
        torch.empty_like(query, memory_format=torch.contiguous_format),
    )
    block = triton.next_power_of_2(head_width)
    self_attention_kernel[(rows * beams * heads,)](
        *by_row(query), *by_row(keys_and_values), cache, cache.stride(0), context, *mask.slots[:3],
        mask.backpointers, mask.backpointers.size(2), *table_and_reach(mask.table), scale,
        beams, heads, head_width, block, max(_KEY_NUMBERS // block, 2), **launch(warps=1),
    )  # fmt: skip
    return context


def cross_attention(query: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
    (rows, beams, heads, head_width), context = (
        query.shape,
        torch.empty_like(query, memory_format=torch.contiguous_format),
    )
    block = max(triton.next_power_of_2(head_width), SMALLEST_DOT)
    warps = min(max(block * query.itemsize // 128, 1), 8)  # so that the tiles fit in registers
    cross_attention_kernel[(rows * heads, triton.cdiv(beams, SMALLEST_DOT))](
        *by_row(query), cache, cache.stride(0), context, *mask.slots[:3], mask.source_lengths,
        *table_and_reach(mask.table), scale,
        beams, heads, head_width, SMALLEST_DOT, block, _SOURCE_TILE, **launch(warps),
    )  # fmt: skip
    return context


def by_row(x: Tensor) -> tuple[Tensor, int]:
    """With its first two dimensions as rows, and their stride. A part of a fused projection is not copied."""
    x = x.flatten(2).flatten(0, 1)
    x = x if x.stride(1) == 1 else x.contiguous()
    return x, x.stride(0)


def table_and_reach(table: Tensor | None) -> tuple[Tensor | None, int]:
    return table, 0 if table is None else table.size(1) // 2
