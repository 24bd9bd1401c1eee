"""Label-smoothed cross-entropy, fused with its gradient. The reference is in ops/loss.py."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.autograd import compute_dtype, first_order_only
from nmt.ops.cpu.epilogue import Epilogue
from nmt.ops.cuda import ALIGNMENT, launch

_CHUNK_BYTES = 2**29  # of logits alive at a time
_TILE, _WARPS = 8192, 8


@triton.jit
def softmax_loss_kernel(
    logits: tl.tensor, labels: tl.tensor, loss_weights: tl.tensor, losses: tl.tensor, smoothing: tl.tensor,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program per row. The second pass reads the logits from the L2 cache, and overwrites them with gradients."""
    row, tile = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row * STRIDE
    label, loss_weight = tl.load(labels + row).to(tl.int32), tl.load(loss_weights + row)
    label_logit = tl.load(logits + label).to(tl.float32)
    row_max, exp_sum = tl.full([], -3e38, tl.float32), tl.zeros([], tl.float32)
    logit_sum = tl.zeros([BLOCK], tl.float32)
    for start in range(0, STRIDE, BLOCK):
        in_vocab = start + tile < SIZE
        x = tl.load(logits + start + tile, start + tile < STRIDE, 0.0).to(tl.float32)
        logit_sum += tl.where(in_vocab, x, 0.0)
        x = tl.where(in_vocab, x, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(x, 0))
        exp_sum, row_max = exp_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max), 0), new_max
    lse = row_max + tl.log(exp_sum)
    tl.store(
        losses + row, loss_weight * (lse - (1 - smoothing) * label_logit - smoothing * tl.sum(logit_sum, 0) / SIZE)
    )
    tl.debug_barrier()  # all threads have read the label's logit
    for start in range(0, STRIDE, BLOCK):
        tokens = start + tile
        x = tl.load(logits + tokens, tokens < STRIDE, 0.0).to(tl.float32)
        gradient = tl.exp(x - lse) - smoothing / SIZE - tl.where(tokens == label, 1 - smoothing, 0.0)
        gradient = tl.where(tokens < SIZE, loss_weight * gradient, 0.0)
        tl.store(logits + tokens, gradient.to(logits.dtype.element_ty), tokens < STRIDE)


def softmax_loss(
    hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float, bias: Tensor | None, loss_weights: Tensor | None
) -> Tensor:
    """The logits and their gradient stay in the GEMMs' dtype. That rules out fp16, where the gradient underflows."""
    loss_weights = torch.ones_like(labels, dtype=torch.float32) if loss_weights is None else loss_weights.contiguous()
    dtype = compute_dtype(weight)
    with torch.autocast(hidden.device.type, enabled=False):
        return _FusedLoss.apply(hidden, weight, bias, labels.contiguous(), loss_weights, float(smoothing), dtype)


class _FusedLoss(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass, so its logits need not be kept."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, loss_weights: Tensor,
        smoothing: float, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        (size, width), (pad_rows, pad_columns) = weight.shape, (-n % ALIGNMENT for n in weight.shape)
        table = F.pad(weight.to(dtype), (0, pad_columns, 0, pad_rows))
        states = F.pad(hidden.to(dtype), (0, pad_columns))
        padded_bias = None if bias is None else F.pad(bias.to(dtype), (0, pad_rows))
        d_hidden = torch.zeros_like(states, dtype=torch.float32)
        d_weight = torch.zeros_like(table, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        d_bias, losses = None if bias is None else d_hidden.new_zeros(len(table)), torch.empty_like(loss_weights)
        chunks = math.ceil(len(states) * size * dtype.itemsize / _CHUNK_BYTES)
        chunk = math.ceil(len(states) / chunks / ALIGNMENT) * ALIGNMENT
        for start in range(0, len(states), chunk):
            rows = slice(start, start + chunk)
            logits, block = F.linear(states[rows], table, padded_bias), min(triton.next_power_of_2(len(table)), _TILE)
            tensors = logits, labels[rows], loss_weights[rows], losses[rows]
            softmax_loss_kernel[(len(logits),)](*tensors, smoothing, size, len(table), block, **launch(_WARPS))
            Epilogue(d_hidden[rows]).torch_gemm(None, logits, table)
            if d_weight is not None:
                Epilogue(d_weight, residual=d_weight).torch_gemm(None, logits.T, states[rows])
            if d_bias is not None:
                d_bias += logits.sum(0, dtype=torch.float32)
            del logits
        d_weight = None if d_weight is None else d_weight[:size, :width]
        ctx.save_for_backward(d_hidden[:, :width], d_weight, None if d_bias is None else d_bias[:size])
        return losses.sum()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * scale for gradient in ctx.saved_tensors), *[None] * 4
