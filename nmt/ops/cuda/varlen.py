"""Attention in a variable-length batch, forward and backward. The reference is in ops/attention.py.

FlashAttention gives each sentence tiles of its own, which stay mostly empty. Here a tile runs across sentences.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nmt.ops.cuda import SMALLEST_DOT, launch
from nmt.ops.cuda.attention import by_row, distance_places, distance_scores, table_and_reach
from nmt.ops.varlen import Spans

_OWN_TILE, _OTHER_TILE, _WARPS = 64, 32, 4  # a program keeps one side's tokens, and loops over the other's
_COUNTS = ["count", "reach"]


@triton.jit
def _load(
    x: tl.tensor, stride: tl.tensor, rows: tl.tensor, end: tl.tensor, columns: tl.tensor, is_real: tl.tensor,
) -> tl.tensor:  # fmt: skip
    return tl.load(x + rows.to(tl.int64)[:, None] * stride + columns[None, :], (rows < end)[:, None] & is_real, 0.0)


@triton.jit
def _store(
    x: tl.tensor, stride: tl.tensor, rows: tl.tensor, end: tl.tensor, columns: tl.tensor, is_real: tl.tensor,
    tile: tl.tensor,
) -> None:  # fmt: skip
    places = x + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    tl.store(places, tile.to(x.dtype.element_ty), (rows < end)[:, None] & is_real)


@triton.jit
def _own_tile(
    starts: tl.tensor, ends: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, HEAD_WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr, OWN: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The program's head, columns and tokens, and the span of the other side that they meet."""
    first, head, inside = tl.program_id(0) // HEADS * OWN, tl.program_id(0) % HEADS, tl.arange(0, BLOCK_D)
    begin, end = tl.load(starts + first), tl.load(ends + tl.minimum(first + OWN, count) - 1)
    return head, head * HEAD_WIDTH + inside, (inside < HEAD_WIDTH)[None, :], first + tl.arange(0, OWN), begin, end


@triton.jit
def _scores(
    dots: tl.tensor, rows: tl.tensor, steps: tl.tensor, starts: tl.tensor, ends: tl.tensor, table: tl.tensor,
    head: tl.tensor, reach: tl.tensor, scale: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """`rows` are queries and `steps` keys, along either axis of `dots`."""
    scores = dots * scale
    if table is not None:
        scores += distance_scores(table, head, steps - rows, reach)
    return tl.where((steps >= starts) & (steps < ends), scores, -float("inf"))


@triton.jit
def _dropout(seed: tl.tensor, rate: tl.tensor, head: tl.tensor, rows: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """The factors, which the backward pass draws again."""
    draws = tl.rand(tl.load(seed) + head, rows * 4099 + steps, n_rounds=7)
    return tl.where(draws >= rate, 1 / (1 - rate), 0.0)


@triton.jit(do_not_specialize=_COUNTS)
def varlen_attention_kernel(
    queries: tl.tensor, query_stride: tl.tensor, sources: tl.tensor, source_stride: tl.tensor, starts: tl.tensor,
    ends: tl.tensor, table: tl.tensor, reach: tl.tensor, seed: tl.tensor, rate: tl.tensor, scale: tl.tensor,
    log_sums: tl.tensor, context: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, HEAD_WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each tile of queries and head, with an online softmax."""
    head, columns, is_real, rows, begin, end = _own_tile(starts, ends, count, HEADS, HEAD_WIDTH, BLOCK_D, OWN)
    width: tl.constexpr = HEADS * HEAD_WIDTH
    lows, highs = tl.load(starts + rows, rows < count, 0)[:, None], tl.load(ends + rows, rows < count, 0)[:, None]
    query = _load(queries, query_stride, rows, count, columns, is_real)
    highest, total = tl.full([OWN], -1e30, tl.float32), tl.zeros([OWN], tl.float32)
    mixed = tl.zeros([OWN, BLOCK_D], tl.float32)
    for start in range(begin, end, OTHER):
        steps = start + tl.arange(0, OTHER)
        keys = _load(sources, source_stride, steps, end, columns, is_real)
        values = _load(sources + width, source_stride, steps, end, columns, is_real)
        dots = tl.dot(query, tl.trans(keys), input_precision="ieee")
        scores = _scores(dots, rows[:, None], steps[None, :], lows, highs, table, head, reach, scale)
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total, highest = total * decay + tl.sum(weights, 1), higher
        if seed is not None:
            weights *= _dropout(seed, rate, head, rows[:, None], steps[None, :])
        mixed = mixed * decay[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
    total = tl.maximum(total, 1.0)  # it is at least 1, unless the query sees nothing
    tl.store(log_sums + rows * HEADS + head, highest + tl.log(total), rows < count)
    _store(context, width, rows, count, columns, is_real, mixed / total[:, None])


@triton.jit(do_not_specialize=_COUNTS)
def varlen_query_gradient_kernel(
    queries: tl.tensor, query_stride: tl.tensor, sources: tl.tensor, source_stride: tl.tensor, starts: tl.tensor,
    ends: tl.tensor, table: tl.tensor, reach: tl.tensor, seed: tl.tensor, rate: tl.tensor, scale: tl.tensor,
    log_sums: tl.tensor, of_context: tl.tensor, deltas: tl.tensor, context: tl.tensor, of_queries: tl.tensor,
    of_table: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, HEAD_WIDTH: tl.constexpr, BLOCK_D: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each tile of queries and head. It has its own row of the table's gradient."""
    head, columns, is_real, rows, begin, end = _own_tile(starts, ends, count, HEADS, HEAD_WIDTH, BLOCK_D, OWN)
    width: tl.constexpr = HEADS * HEAD_WIDTH
    lows, highs = tl.load(starts + rows, rows < count, 0)[:, None], tl.load(ends + rows, rows < count, 0)[:, None]
    query = _load(queries, query_stride, rows, count, columns, is_real)
    given = _load(of_context, width, rows, count, columns, is_real)
    delta = tl.sum(given.to(tl.float32) * _load(context, width, rows, count, columns, is_real).to(tl.float32), 1)
    tl.store(deltas + rows * HEADS + head, delta, rows < count)
    log_sum = tl.load(log_sums + rows * HEADS + head, rows < count, 0.0)
    of_query = tl.zeros([OWN, BLOCK_D], tl.float32)
    for start in range(begin, end, OTHER):
        steps = start + tl.arange(0, OTHER)
        keys = _load(sources, source_stride, steps, end, columns, is_real)
        values = _load(sources + width, source_stride, steps, end, columns, is_real)
        dots = tl.dot(query, tl.trans(keys), input_precision="ieee")
        scores = _scores(dots, rows[:, None], steps[None, :], lows, highs, table, head, reach, scale)
        of_weights = tl.dot(given, tl.trans(values), input_precision="ieee")
        if seed is not None:
            of_weights *= _dropout(seed, rate, head, rows[:, None], steps[None, :])
        of_scores = tl.exp(scores - log_sum[:, None]) * (of_weights - delta[:, None])
        of_query += tl.dot(of_scores.to(keys.dtype), keys, input_precision="ieee")
        if table is not None:
            places = distance_places(tl.program_id(0), steps[None, :] - rows[:, None], reach)
            tl.atomic_add(of_table + places, of_scores, scores > -float("inf"), sem="relaxed")
    _store(of_queries, width, rows, count, columns, is_real, of_query * scale)


@triton.jit(do_not_specialize=_COUNTS)
def varlen_key_gradient_kernel(
    queries: tl.tensor, query_stride: tl.tensor, sources: tl.tensor, source_stride: tl.tensor, starts: tl.tensor,
    ends: tl.tensor, table: tl.tensor, reach: tl.tensor, seed: tl.tensor, rate: tl.tensor, scale: tl.tensor,
    log_sums: tl.tensor, of_context: tl.tensor, deltas: tl.tensor, query_starts: tl.tensor, query_ends: tl.tensor,
    of_sources: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, HEAD_WIDTH: tl.constexpr, BLOCK_D: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each tile of keys and head. Scores are [keys, queries]."""
    head, columns, is_real, steps, begin, end = _own_tile(
        query_starts, query_ends, count, HEADS, HEAD_WIDTH, BLOCK_D, OWN
    )
    width: tl.constexpr = HEADS * HEAD_WIDTH
    keys = _load(sources, source_stride, steps, count, columns, is_real)
    values = _load(sources + width, source_stride, steps, count, columns, is_real)
    of_keys, of_values = tl.zeros([OWN, BLOCK_D], tl.float32), tl.zeros([OWN, BLOCK_D], tl.float32)
    for start in range(begin, end, OTHER):
        rows = start + tl.arange(0, OTHER)
        lows, highs = tl.load(starts + rows, rows < end, 0)[None, :], tl.load(ends + rows, rows < end, 0)[None, :]
        query = _load(queries, query_stride, rows, end, columns, is_real)
        given = _load(of_context, width, rows, end, columns, is_real)
        log_sum = tl.load(log_sums + rows * HEADS + head, rows < end, 0.0)
        delta = tl.load(deltas + rows * HEADS + head, rows < end, 0.0)
        dots = tl.dot(keys, tl.trans(query), input_precision="ieee")
        scores = _scores(dots, rows[None, :], steps[:, None], lows, highs, table, head, reach, scale)
        weights = tl.exp(scores - log_sum[None, :])
        kept, of_weights = weights, tl.dot(values, tl.trans(given), input_precision="ieee")
        if seed is not None:
            factors = _dropout(seed, rate, head, rows[None, :], steps[:, None])
            kept, of_weights = weights * factors, of_weights * factors
        of_values += tl.dot(kept.to(given.dtype), given, input_precision="ieee")
        of_keys += tl.dot((weights * (of_weights - delta[None, :])).to(query.dtype), query, input_precision="ieee")
    _store(of_sources, 2 * width, steps, count, columns, is_real, of_keys * scale)
    _store(of_sources + width, 2 * width, steps, count, columns, is_real, of_values)


def attention(
    query: Tensor, keys_and_values: Tensor, spans: Spans, table: Tensor | None, scale: float, rate: float
) -> Tensor:
    seed = torch.randint(2**62, (), device=query.device) if rate else None  # on the device, so each replay has its own
    table = None if table is None else table.float().contiguous()
    return _attend(query, keys_and_values.to(query.dtype), table, seed, *spans, scale, rate)[0]


# As operators, so that torch.compile takes them whole.
@torch.library.custom_op("nmt::varlen_attention", mutates_args=())
def _attend(
    query: Tensor, keys_and_values: Tensor, table: Tensor | None, seed: Tensor | None, starts: Tensor, ends: Tensor,
    query_starts: Tensor, query_ends: Tensor, scale: float, rate: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    context, log_sums = _new_outputs(query)
    given = *by_row(query), *by_row(keys_and_values), starts, ends, *table_and_reach(table), seed, rate, scale
    _launch(varlen_attention_kernel, query, *given, log_sums, context)
    return context, log_sums


@torch.library.custom_op("nmt::varlen_attention_backward", mutates_args=())
def _differentiate(
    query: Tensor, keys_and_values: Tensor, table: Tensor | None, seed: Tensor | None, starts: Tensor, ends: Tensor,
    query_starts: Tensor, query_ends: Tensor, context: Tensor, log_sums: Tensor, of_context: Tensor, scale: float,
    rate: float,
) -> list[Tensor]:  # fmt: skip
    of_query, of_sources = _new_gradients(query, keys_and_values, None)
    of_table = None if table is None else table.new_zeros(triton.cdiv(query.size(1), _OWN_TILE), *table.shape)
    given = *by_row(query), *by_row(keys_and_values), starts, ends, *table_and_reach(table), seed, rate, scale
    shared = *given, log_sums, of_context.contiguous(), torch.empty_like(log_sums)
    _launch(varlen_query_gradient_kernel, query, *shared, context, of_query, of_table)
    _launch(varlen_key_gradient_kernel, keys_and_values, *shared, query_starts, query_ends, of_sources)
    return [of_query, of_sources] if of_table is None else [of_query, of_sources, of_table.sum(0)]


def _launch(kernel: Any, own: Tensor, *arguments: Any) -> None:
    count, (heads, head_width) = own.size(1), own.shape[-2:]
    block = max(triton.next_power_of_2(head_width), SMALLEST_DOT)
    warps = min(_WARPS * max(block * own.itemsize // 128, 1), 8)  # so that the tiles fit in registers
    kernel[(triton.cdiv(count, _OWN_TILE) * heads,)](
        *arguments, count, heads, head_width, block, _OWN_TILE, _OTHER_TILE, **launch(warps)
    )


def _new_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1:3], dtype=torch.float32)


def _new_gradients(query: Tensor, keys_and_values: Tensor, table: Tensor | None, *_: Any) -> list[Tensor]:
    return [one.new_empty(one.shape) for one in (query, keys_and_values, table) if one is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.rate = inputs
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, of_context: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _differentiate(*ctx.saved_tensors, of_context, ctx.scale, ctx.rate)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_attend.register_fake(_new_outputs)
_differentiate.register_fake(_new_gradients)
_attend.register_autograd(_backward, setup_context=_save)
