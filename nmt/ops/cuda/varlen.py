"""Attention over a variable-length (varlen) batch, forward and backward. The reference is in ops/attention.py.

The algorithm and the notation are FlashAttention's (`lse` is a row's log-sum-exp, and `dx` the gradient of `x`). But
its tiles hold one sentence each, and stay mostly empty for short ones. Here a tile spans several sentences.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nmt.ops.cuda import SMALLEST_DOT, launch
from nmt.ops.cuda.attention import as_rows, bias_arguments, bias_index, load_bias
from nmt.ops.varlen import VarlenRanges

_BLOCK_M, _BLOCK_N, _WARPS = 64, 32, 4  # a program holds M queries and loops over keys N at a time, or vice versa
_UNSPECIALIZED = ["count", "max_distance"]


@triton.jit
def _load(
    x: tl.tensor, stride: tl.tensor, rows: tl.tensor, end: tl.tensor, columns: tl.tensor, in_head: tl.tensor,
) -> tl.tensor:  # fmt: skip
    return tl.load(x + rows.to(tl.int64)[:, None] * stride + columns[None, :], (rows < end)[:, None] & in_head, 0.0)


@triton.jit
def _store(
    x: tl.tensor, stride: tl.tensor, rows: tl.tensor, end: tl.tensor, columns: tl.tensor, in_head: tl.tensor,
    tile: tl.tensor,
) -> None:  # fmt: skip
    offsets = x + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    tl.store(offsets, tile.to(x.dtype.element_ty), (rows < end)[:, None] & in_head)


@triton.jit
def _tile(
    starts: tl.tensor, ends: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, HEAD_WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return this program's head, columns and tokens, and the range of the other side's tokens that they attend to."""
    first, head, dims = tl.program_id(0) // HEADS * BLOCK_M, tl.program_id(0) % HEADS, tl.arange(0, BLOCK_D)
    begin, end = tl.load(starts + first), tl.load(ends + tl.minimum(first + BLOCK_M, count) - 1)
    return head, head * HEAD_WIDTH + dims, (dims < HEAD_WIDTH)[None, :], first + tl.arange(0, BLOCK_M), begin, end


@triton.jit
def _masked_scores(
    qk: tl.tensor, q_pos: tl.tensor, k_pos: tl.tensor, starts: tl.tensor, ends: tl.tensor, table: tl.tensor,
    head: tl.tensor, max_distance: tl.tensor, scale: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The queries may lie along either axis of `qk`."""
    scores = qk * scale
    if table is not None:
        scores += load_bias(table, head, k_pos - q_pos, max_distance)
    return tl.where((k_pos >= starts) & (k_pos < ends), scores, -float("inf"))


@triton.jit
def _dropout_scale(seed: tl.tensor, rate: tl.tensor, head: tl.tensor, q_pos: tl.tensor, k_pos: tl.tensor) -> tl.tensor:
    """The scaled dropout mask. The backward pass regenerates it from the seed."""
    uniform = tl.rand(tl.load(seed) + head, q_pos * 4099 + k_pos, n_rounds=7)
    return tl.where(uniform >= rate, 1 / (1 - rate), 0.0)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def varlen_attention_kernel(
    queries: tl.tensor, query_stride: tl.tensor, kv: tl.tensor, kv_stride: tl.tensor, starts: tl.tensor,
    ends: tl.tensor, table: tl.tensor, max_distance: tl.tensor, seed: tl.tensor, rate: tl.tensor, scale: tl.tensor,
    lse: tl.tensor, context: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, HEAD_WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program per tile of queries and head, with an online softmax."""
    head, columns, in_head, q_pos, begin, end = _tile(starts, ends, count, HEADS, HEAD_WIDTH, BLOCK_D, BLOCK_M)
    width: tl.constexpr = HEADS * HEAD_WIDTH
    lo, hi = tl.load(starts + q_pos, q_pos < count, 0)[:, None], tl.load(ends + q_pos, q_pos < count, 0)[:, None]
    q = _load(queries, query_stride, q_pos, count, columns, in_head)
    row_max, row_sum = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(begin, end, BLOCK_N):
        k_pos = start + tl.arange(0, BLOCK_N)
        k = _load(kv, kv_stride, k_pos, end, columns, in_head)
        v = _load(kv + width, kv_stride, k_pos, end, columns, in_head)
        qk = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = _masked_scores(qk, q_pos[:, None], k_pos[None, :], lo, hi, table, head, max_distance, scale)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        row_sum, row_max = row_sum * rescale + tl.sum(p, 1), new_max
        if seed is not None:
            p *= _dropout_scale(seed, rate, head, q_pos[:, None], k_pos[None, :])
        acc = acc * rescale[:, None] + tl.dot(p.to(v.dtype), v, input_precision="ieee")
    row_sum = tl.maximum(row_sum, 1.0)  # it is at least 1, unless the query sees nothing
    tl.store(lse + q_pos * HEADS + head, row_max + tl.log(row_sum), q_pos < count)
    _store(context, width, q_pos, count, columns, in_head, acc / row_sum[:, None])


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def varlen_query_gradient_kernel(
    queries: tl.tensor, query_stride: tl.tensor, kv: tl.tensor, kv_stride: tl.tensor, starts: tl.tensor,
    ends: tl.tensor, table: tl.tensor, max_distance: tl.tensor, seed: tl.tensor, rate: tl.tensor, scale: tl.tensor,
    lse: tl.tensor, d_context: tl.tensor, deltas: tl.tensor, context: tl.tensor, d_queries: tl.tensor,
    d_table: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, HEAD_WIDTH: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program per tile of queries and head. Each has its own row of the bias table's gradient."""
    head, columns, in_head, q_pos, begin, end = _tile(starts, ends, count, HEADS, HEAD_WIDTH, BLOCK_D, BLOCK_M)
    width: tl.constexpr = HEADS * HEAD_WIDTH
    lo, hi = tl.load(starts + q_pos, q_pos < count, 0)[:, None], tl.load(ends + q_pos, q_pos < count, 0)[:, None]
    q = _load(queries, query_stride, q_pos, count, columns, in_head)
    d_out = _load(d_context, width, q_pos, count, columns, in_head)
    delta = tl.sum(d_out.to(tl.float32) * _load(context, width, q_pos, count, columns, in_head).to(tl.float32), 1)
    tl.store(deltas + q_pos * HEADS + head, delta, q_pos < count)
    row_lse = tl.load(lse + q_pos * HEADS + head, q_pos < count, 0.0)
    dq = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(begin, end, BLOCK_N):
        k_pos = start + tl.arange(0, BLOCK_N)
        k = _load(kv, kv_stride, k_pos, end, columns, in_head)
        v = _load(kv + width, kv_stride, k_pos, end, columns, in_head)
        qk = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = _masked_scores(qk, q_pos[:, None], k_pos[None, :], lo, hi, table, head, max_distance, scale)
        dp = tl.dot(d_out, tl.trans(v), input_precision="ieee")
        if seed is not None:
            dp *= _dropout_scale(seed, rate, head, q_pos[:, None], k_pos[None, :])
        ds = tl.exp(scores - row_lse[:, None]) * (dp - delta[:, None])
        dq += tl.dot(ds.to(k.dtype), k, input_precision="ieee")
        if table is not None:
            offsets = bias_index(tl.program_id(0), k_pos[None, :] - q_pos[:, None], max_distance)
            tl.atomic_add(d_table + offsets, ds, scores > -float("inf"), sem="relaxed")
    _store(d_queries, width, q_pos, count, columns, in_head, dq * scale)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def varlen_key_gradient_kernel(
    queries: tl.tensor, query_stride: tl.tensor, kv: tl.tensor, kv_stride: tl.tensor, starts: tl.tensor,
    ends: tl.tensor, table: tl.tensor, max_distance: tl.tensor, seed: tl.tensor, rate: tl.tensor, scale: tl.tensor,
    lse: tl.tensor, d_context: tl.tensor, deltas: tl.tensor, q_starts: tl.tensor, q_ends: tl.tensor, d_kv: tl.tensor,
    count: tl.tensor, HEADS: tl.constexpr, HEAD_WIDTH: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program per tile of keys and head. Scores are [keys, queries]."""
    head, columns, in_head, k_pos, begin, end = _tile(q_starts, q_ends, count, HEADS, HEAD_WIDTH, BLOCK_D, BLOCK_M)
    width: tl.constexpr = HEADS * HEAD_WIDTH
    k = _load(kv, kv_stride, k_pos, count, columns, in_head)
    v = _load(kv + width, kv_stride, k_pos, count, columns, in_head)
    dk, dv = tl.zeros([BLOCK_M, BLOCK_D], tl.float32), tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(begin, end, BLOCK_N):
        q_pos = start + tl.arange(0, BLOCK_N)
        lo, hi = tl.load(starts + q_pos, q_pos < end, 0)[None, :], tl.load(ends + q_pos, q_pos < end, 0)[None, :]
        q = _load(queries, query_stride, q_pos, end, columns, in_head)
        d_out = _load(d_context, width, q_pos, end, columns, in_head)
        row_lse = tl.load(lse + q_pos * HEADS + head, q_pos < end, 0.0)
        delta = tl.load(deltas + q_pos * HEADS + head, q_pos < end, 0.0)
        qk = tl.dot(k, tl.trans(q), input_precision="ieee")
        scores = _masked_scores(qk, q_pos[None, :], k_pos[:, None], lo, hi, table, head, max_distance, scale)
        p = tl.exp(scores - row_lse[None, :])
        p_dropped, dp = p, tl.dot(v, tl.trans(d_out), input_precision="ieee")
        if seed is not None:
            keep_scale = _dropout_scale(seed, rate, head, q_pos[None, :], k_pos[:, None])
            p_dropped, dp = p * keep_scale, dp * keep_scale
        dv += tl.dot(p_dropped.to(d_out.dtype), d_out, input_precision="ieee")
        dk += tl.dot((p * (dp - delta[None, :])).to(q.dtype), q, input_precision="ieee")
    _store(d_kv, 2 * width, k_pos, count, columns, in_head, dk * scale)
    _store(d_kv + width, 2 * width, k_pos, count, columns, in_head, dv)


def attention(
    query: Tensor, keys_and_values: Tensor, ranges: VarlenRanges, table: Tensor | None, scale: float, rate: float
) -> Tensor:
    seed = torch.randint(2**62, (), device=query.device) if rate else None  # on the device, so replays differ
    table = None if table is None else table.float().contiguous()
    return _forward_op(query, keys_and_values.to(query.dtype), table, seed, *ranges, scale, rate)[0]


# Custom ops, so that torch.compile calls them without tracing into them.
@torch.library.custom_op("nmt::varlen_attention", mutates_args=())
def _forward_op(
    query: Tensor, keys_and_values: Tensor, table: Tensor | None, seed: Tensor | None, starts: Tensor, ends: Tensor,
    q_starts: Tensor, q_ends: Tensor, scale: float, rate: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    context, lse = _new_outputs(query)
    common = *as_rows(query), *as_rows(keys_and_values), starts, ends, *bias_arguments(table), seed, rate, scale
    _launch(varlen_attention_kernel, query, *common, lse, context)
    return context, lse


@torch.library.custom_op("nmt::varlen_attention_backward", mutates_args=())
def _backward_op(
    query: Tensor, keys_and_values: Tensor, table: Tensor | None, seed: Tensor | None, starts: Tensor, ends: Tensor,
    q_starts: Tensor, q_ends: Tensor, context: Tensor, lse: Tensor, d_context: Tensor, scale: float, rate: float,
) -> list[Tensor]:  # fmt: skip
    dq, d_kv = _new_gradients(query, keys_and_values, None)
    d_table = None if table is None else table.new_zeros(triton.cdiv(query.size(1), _BLOCK_M), *table.shape)
    common = *as_rows(query), *as_rows(keys_and_values), starts, ends, *bias_arguments(table), seed, rate, scale
    shared = *common, lse, d_context.contiguous(), torch.empty_like(lse)
    _launch(varlen_query_gradient_kernel, query, *shared, context, dq, d_table)
    _launch(varlen_key_gradient_kernel, keys_and_values, *shared, q_starts, q_ends, d_kv)
    return [dq, d_kv] if d_table is None else [dq, d_kv, d_table.sum(0)]


def _launch(kernel: Any, tiled: Tensor, *arguments: Any) -> None:
    count, (heads, head_width) = tiled.size(1), tiled.shape[-2:]
    block = max(triton.next_power_of_2(head_width), SMALLEST_DOT)
    warps = min(_WARPS * max(block * tiled.itemsize // 128, 1), 8)  # so that the tiles fit in registers
    kernel[(triton.cdiv(count, _BLOCK_M) * heads,)](
        *arguments, count, heads, head_width, block, _BLOCK_M, _BLOCK_N, **launch(warps)
    )


def _new_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1:3], dtype=torch.float32)


def _new_gradients(query: Tensor, keys_and_values: Tensor, table: Tensor | None, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (query, keys_and_values, table) if x is not None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.rate = inputs
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, d_context: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _backward_op(*ctx.saved_tensors, d_context, ctx.scale, ctx.rate)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_forward_op.register_fake(_new_outputs)
_backward_op.register_fake(_new_gradients)
_forward_op.register_autograd(_backward, setup_context=_setup_context)
