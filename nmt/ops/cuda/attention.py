"""Decoding attention over the slots' KV cache. ops/cached_attention.py has the references and the tensor shapes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nmt.ops.cached_attention import SlotMask
from nmt.ops.cuda import SMALLEST_DOT, launch

_SELF_TILE_ELEMENTS = 1024  # one warp holds a tile of keys in its registers
_SOURCE_TILE = 32


@triton.jit
def bias_index(row: tl.tensor, distances: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return row * (2 * limit + 1) + limit + tl.minimum(tl.maximum(distances, -limit), limit)


@triton.jit
def load_bias(table: tl.tensor, head: tl.tensor, distances: tl.tensor, max_distance: tl.tensor) -> tl.tensor:
    return tl.load(table + bias_index(head, distances, max_distance))


@triton.jit(do_not_specialize=["max_distance"])
def self_attention_kernel(
    queries: tl.tensor, query_stride: tl.tensor, new_kv: tl.tensor, new_kv_stride: tl.tensor, cache: tl.tensor,
    position_stride: tl.tensor, context: tl.tensor, slots: tl.tensor, positions: tl.tensor, is_live: tl.tensor,
    backpointers: tl.tensor, capacity: tl.tensor, table: tl.tensor, max_distance: tl.tensor, scale: tl.tensor,
    BEAMS: tl.constexpr, HEADS: tl.constexpr, HEAD_WIDTH: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    """One program per beam and head. It appends to the KV cache, and reads the past through the beam's backpointers.

    It writes only the newest position and reads only earlier ones, so programs do not race.
    """
    program = tl.program_id(0).to(tl.int64)
    beam_row, head = program // HEADS, program % HEADS
    row, beam = beam_row // BEAMS, beam_row % BEAMS
    width: tl.constexpr = HEADS * HEAD_WIDTH
    in_head, columns = tl.arange(0, BLOCK_D) < HEAD_WIDTH, head * HEAD_WIDTH + tl.arange(0, BLOCK_D)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    acc = tl.zeros([BLOCK_D], tl.float32)
    if tl.load(is_live + beam_row):
        query = tl.load(queries + beam_row * query_stride + columns, in_head, 0.0).to(tl.float32) * scale
        key = tl.load(new_kv + beam_row * new_kv_stride + columns, in_head, 0.0)
        value = tl.load(new_kv + beam_row * new_kv_stride + width + columns, in_head, 0.0)
        sentence = cache + slot * BEAMS * 2 * width
        newest = sentence + position * position_stride + beam * 2 * width + columns
        tl.store(newest, key, in_head)
        tl.store(newest + width, value, in_head)

        # An online softmax, which starts from the newest position.
        row_max = tl.sum(query * key.to(tl.float32), 0)
        if table is not None:
            row_max += load_bias(table, head, 0, max_distance)
        row_sum, acc = tl.full([], 1.0, tl.float32), value.to(tl.float32)
        for start in range(0, position.to(tl.int32), BLOCK_T):
            steps = start + tl.arange(0, BLOCK_T)
            is_past = steps < position
            origins = tl.load(backpointers + (slot * BEAMS + beam) * capacity + steps, is_past, 0)
            past = sentence + (steps.to(tl.int64) * position_stride + origins * 2 * width)[:, None] + columns[None, :]
            load_mask = is_past[:, None] & in_head[None, :]
            keys, values = tl.load(past, load_mask, 0.0), tl.load(past + width, load_mask, 0.0)
            scores = tl.sum(keys.to(tl.float32) * query[None, :], 1)
            if table is not None:
                scores += load_bias(table, head, steps - position, max_distance)
            scores = tl.where(is_past, scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 0))
            probs, rescale = tl.exp(scores - new_max), tl.exp(row_max - new_max)
            acc = acc * rescale + tl.sum(probs[:, None] * values.to(tl.float32), 0)
            row_sum, row_max = row_sum * rescale + tl.sum(probs, 0), new_max
        acc = acc / row_sum
    tl.store(context + beam_row * width + columns, acc.to(context.dtype.element_ty), in_head)


@triton.jit(do_not_specialize=["max_distance"])
def cross_attention_kernel(
    queries: tl.tensor, query_stride: tl.tensor, cache: tl.tensor, position_stride: tl.tensor, context: tl.tensor,
    slots: tl.tensor, positions: tl.tensor, is_live: tl.tensor, source_lengths: tl.tensor, table: tl.tensor,
    max_distance: tl.tensor, scale: tl.tensor, BEAMS: tl.constexpr, HEADS: tl.constexpr, HEAD_WIDTH: tl.constexpr,
    BLOCK_B: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    """One program per sentence and head. The beams are the rows of one GEMM, so the source is read once."""
    program = tl.program_id(0).to(tl.int64)
    row, head = program // HEADS, program % HEADS
    width: tl.constexpr = HEADS * HEAD_WIDTH
    in_head, columns = tl.arange(0, BLOCK_D) < HEAD_WIDTH, head * HEAD_WIDTH + tl.arange(0, BLOCK_D)
    beams = tl.program_id(1) * BLOCK_B + tl.arange(0, BLOCK_B)
    beam_rows, is_query = (row * BEAMS + beams)[:, None], (beams < BEAMS)[:, None] & in_head[None, :]
    slot, position = tl.load(slots + row), tl.load(positions + row)
    length = tl.where(tl.load(is_live + row * BEAMS), tl.load(source_lengths + slot), 0).to(tl.int32)
    query = tl.load(queries + beam_rows * query_stride + columns[None, :], is_query, 0.0)

    row_max, row_sum = tl.full([BLOCK_B], -float("inf"), tl.float32), tl.zeros([BLOCK_B], tl.float32)
    acc = tl.zeros([BLOCK_B, BLOCK_D], tl.float32)
    for start in range(0, length, BLOCK_T):
        steps = start + tl.arange(0, BLOCK_T)
        source = cache + slot * 2 * width + steps.to(tl.int64)[:, None] * position_stride + columns[None, :]
        load_mask = (steps < length)[:, None] & in_head[None, :]
        keys, values = tl.load(source, load_mask, 0.0), tl.load(source + width, load_mask, 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if table is not None:
            scores += load_bias(table, head, steps - position, max_distance)[None, :]
        scores = tl.where((steps < length)[None, :], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        acc = acc * rescale[:, None] + tl.dot(probs.to(values.dtype), values, input_precision="ieee")
        row_sum, row_max = row_sum * rescale + tl.sum(probs, 1), new_max
    acc = acc / tl.maximum(row_sum, 1.0)[:, None]  # the sum is at least 1, unless nothing was read
    tl.store(context + beam_rows * width + columns[None, :], acc.to(context.dtype.element_ty), is_query)


def self_attention(query: Tensor, keys_and_values: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
    assert mask.backpointers is not None
    rows, beams, heads, head_width = query.shape
    context = torch.empty_like(query, memory_format=torch.contiguous_format)
    block = triton.next_power_of_2(head_width)
    self_attention_kernel[(rows * beams * heads,)](
        *as_rows(query), *as_rows(keys_and_values), cache, cache.stride(0), context, *mask.slots[:3],
        mask.backpointers, mask.backpointers.size(2), *bias_arguments(mask.table), scale,
        beams, heads, head_width, block, max(_SELF_TILE_ELEMENTS // block, 2), **launch(warps=1),
    )  # fmt: skip
    return context


def cross_attention(query: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
    rows, beams, heads, head_width = query.shape
    context = torch.empty_like(query, memory_format=torch.contiguous_format)
    block = max(triton.next_power_of_2(head_width), SMALLEST_DOT)
    warps = min(max(block * query.itemsize // 128, 1), 8)  # so that the tiles fit in registers
    cross_attention_kernel[(rows * heads, triton.cdiv(beams, SMALLEST_DOT))](
        *as_rows(query), cache, cache.stride(0), context, *mask.slots[:3], mask.source_lengths,
        *bias_arguments(mask.table), scale,
        beams, heads, head_width, SMALLEST_DOT, block, _SOURCE_TILE, **launch(warps),
    )  # fmt: skip
    return context


def as_rows(x: Tensor) -> tuple[Tensor, int]:
    """Flatten the first two dimensions into rows, and return the row stride. A slice of a fused QKV is not copied."""
    x = x.flatten(2).flatten(0, 1)
    x = x if x.stride(1) == 1 else x.contiguous()
    return x, x.stride(0)


def bias_arguments(table: Tensor | None) -> tuple[Tensor | None, int]:
    return table, 0 if table is None else table.size(1) // 2
