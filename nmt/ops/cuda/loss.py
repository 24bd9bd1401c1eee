"""The label-smoothed softmax loss, fused with its gradient. The reference is in ops/loss.py."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.autograd import compute_dtype, first_order_only
from nmt.ops.cpu.epilogue import Finish
from nmt.ops.cuda import ALIGNMENT, launch

_CHUNK_BYTES = 2**29  # of logits alive at a time
_TILE, _WARPS = 8192, 8


@triton.jit
def softmax_loss_kernel(
    logits: tl.tensor, labels: tl.tensor, costs: tl.tensor, losses: tl.tensor, smoothing: tl.tensor,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each row. Its second pass finds the logits in the L2 cache, and replaces them by their gradient."""
    row, tile = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row * STRIDE
    label, cost = tl.load(labels + row).to(tl.int32), tl.load(costs + row)
    own = tl.load(logits + label).to(tl.float32)
    highest, total, summed = tl.full([], -3e38, tl.float32), tl.zeros([], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, STRIDE, BLOCK):
        is_real = start + tile < SIZE
        given = tl.load(logits + start + tile, start + tile < STRIDE, 0.0).to(tl.float32)
        summed += tl.where(is_real, given, 0.0)
        given = tl.where(is_real, given, -float("inf"))
        higher = tl.maximum(highest, tl.max(given, 0))
        total, highest = total * tl.exp(highest - higher) + tl.sum(tl.exp(given - higher), 0), higher
    log_sum = highest + tl.log(total)
    tl.store(losses + row, cost * (log_sum - (1 - smoothing) * own - smoothing * tl.sum(summed, 0) / SIZE))
    tl.debug_barrier()  # all have read the label's logit
    for start in range(0, STRIDE, BLOCK):
        tokens = start + tile
        given = tl.load(logits + tokens, tokens < STRIDE, 0.0).to(tl.float32)
        gradient = tl.exp(given - log_sum) - smoothing / SIZE - tl.where(tokens == label, 1 - smoothing, 0.0)
        gradient = tl.where(tokens < SIZE, cost * gradient, 0.0)
        tl.store(logits + tokens, gradient.to(logits.dtype.element_ty), tokens < STRIDE)


def softmax_loss(
    hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float, bias: Tensor | None, costs: Tensor | None
) -> Tensor:
    """The logits and their gradient have the type of the GEMMs. In fp16, most of that gradient would underflow."""
    costs, dtype = torch.ones_like(labels, dtype=torch.float32) if costs is None else costs, compute_dtype(weight)
    with torch.autocast(hidden.device.type, enabled=False):
        return _FusedLoss.apply(hidden, weight, bias, labels.contiguous(), costs.contiguous(), float(smoothing), dtype)


class _FusedLoss(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, costs: Tensor, smoothing: float,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        (size, width), (more_rows, more_columns) = weight.shape, (-one % ALIGNMENT for one in weight.shape)
        table = F.pad(weight.to(dtype), (0, more_columns, 0, more_rows))
        states = F.pad(hidden.to(dtype), (0, more_columns))
        shift = None if bias is None else F.pad(bias.to(dtype), (0, more_rows))
        of_hidden, of_weight = (torch.zeros_like(one, dtype=torch.float32) for one in (states, table))
        of_bias, losses = None if bias is None else of_weight.new_zeros(len(table)), torch.empty_like(costs)
        parts = math.ceil(len(states) * size * dtype.itemsize / _CHUNK_BYTES)
        chunk = math.ceil(len(states) / parts / ALIGNMENT) * ALIGNMENT
        for start in range(0, len(states), chunk):
            rows = slice(start, start + chunk)
            logits, block = F.linear(states[rows], table, shift), min(triton.next_power_of_2(len(table)), _TILE)
            softmax_loss_kernel[(len(logits),)](
                logits, labels[rows], costs[rows], losses[rows], smoothing, size, len(table), block, **launch(_WARPS)
            )
            Finish(of_hidden[rows]).product(None, logits, table)
            Finish(of_weight, residual=of_weight).product(None, logits.T, states[rows])
            if of_bias is not None:
                of_bias += logits.sum(0, dtype=torch.float32)
            del logits
        ctx.save_for_backward(
            of_hidden[:, :width], of_weight[:size, :width], None if of_bias is None else of_bias[:size]
        )
        return losses.sum()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * scale for gradient in ctx.saved_tensors), *[None] * 4
