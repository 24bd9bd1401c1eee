"""The output projection fused with label-smoothed cross-entropy, in chunks, so the full logits never exist."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.autograd import compute_dtype, first_order_only
from nmt.ops.cpu.epilogue import Epilogue
from nmt.ops.cpu.gemm import PrepackedMatrix, prepack_weight
from nmt.ops.cpu.native import Kernels, training_kernels

# Logits per chunk: about a CPU's last-level cache, or enough to saturate a GPU.
_CHUNK_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}
_MIN_CHUNK_ROWS = 256


def softmax_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    smoothing: float,
    bias: Tensor | None = None,
    loss_weights: Tensor | None = None,
    log_extra: Tensor | None = None,
    chunk: int | None = None,
) -> Tensor:
    """Return the summed loss of hidden [tokens, width] with weight [vocabulary, width], `chunk` tokens at a time.

    Each token's loss is multiplied by its `loss_weights`, and exp(`log_extra`) is added to its label's probability.
    """
    device, dtype = hidden.device.type, compute_dtype(weight)
    if not chunk:  # equal chunks, since a small last one would cost three more passes over the whole weight
        rows = max(_CHUNK_ELEMENTS.get(device, 0) // len(weight), _MIN_CHUNK_ROWS)
        chunk = math.ceil(max(len(hidden), 1) / max(round(len(hidden) / rows), 1))
    if loss_weights is None:
        loss_weights = torch.ones_like(labels, dtype=torch.float32)
    bias = None if bias is None else bias.float().contiguous()
    options = smoothing, chunk, dtype, torch.is_grad_enabled(), training_kernels(hidden, weight)
    with torch.autocast(device, enabled=False):
        return _ChunkedSoftmaxLoss.apply(hidden, weight, bias, log_extra, labels, loss_weights, *options)


def softmax_loss_reference(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    smoothing: float,
    bias: Tensor | None = None,
    loss_weights: Tensor | None = None,
    log_extra: Tensor | None = None,
) -> Tensor:
    log_probs = F.linear(hidden, weight, bias).float().log_softmax(1)
    log_prob = log_probs.gather(1, labels[:, None])[:, 0]
    if log_extra is not None:
        log_prob = log_prob.logaddexp(log_extra)
    losses = -(1 - smoothing) * log_prob - smoothing * log_probs.mean(1)
    return (losses if loss_weights is None else losses * loss_weights).sum()


class _ChunkedSoftmaxLoss(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass, while its logits are still in the cache.

    The gradient at the logits is token_weight * ((a + smoothing) * softmax - a * one_hot - smoothing / vocabulary).
    Here a is `label_factor`: (1 - smoothing) times the softmax's fraction of the label's probability. The constant last
    term is applied through the mean weight, so neither it nor a row's factors cost a pass over the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        log_extra: Tensor | None,
        labels: Tensor,
        loss_weights: Tensor,
        smoothing: float,
        chunk: int,
        dtype: torch.dtype,
        needs_gradient: bool,
        kernels: Kernels | None,
    ) -> Tensor:
        mean_weight, cast = weight.float().mean(0), weight if kernels else weight.to(dtype)
        to_logits = prepack_weight(kernels, cast, dtype, is_transposed=True)
        hidden_sum, total_weight = loss_weights @ hidden.float(), loss_weights.sum()
        loss = -smoothing * hidden_sum.dot(mean_weight)
        if bias is not None:
            loss -= smoothing * total_weight * bias.mean()
        if needs_gradient:
            from_logits = prepack_weight(kernels, cast, dtype, is_transposed=False)
            hidden_gradient = hidden.new_empty(hidden.shape, dtype=torch.float32)
            is_frozen = not ctx.needs_input_grad[1]
            weight_gradient = None if is_frozen else (hidden_sum * (-smoothing / len(weight))).repeat(len(weight), 1)
            bias_gradient = None if bias is None else (total_weight * (-smoothing / len(weight))).repeat(len(bias))
            extra_gradient = None if log_extra is None else torch.empty_like(log_extra)
            ctx.save_for_backward(hidden_gradient, weight_gradient, bias_gradient, extra_gradient)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            states, label, token_weight = hidden[rows], labels[rows, None], loss_weights[rows, None]
            logits = states.new_empty(len(states), len(weight), dtype=torch.float32)
            to_logits.gemm(states, Epilogue(logits, bias))
            label_logit = logits.gather(1, label)
            numerators, total, log_prob = _softmax(kernels, logits, label, label_logit, dtype)
            mixed = log_prob if log_extra is None else log_prob.logaddexp(log_extra[rows, None])
            loss += (token_weight * (smoothing * (label_logit - log_prob) - (1 - smoothing) * mixed)).sum()
            if not needs_gradient:
                continue
            label_factor = (1 - smoothing) * (log_prob - mixed).exp()
            if extra_gradient is not None:
                extra_gradient[rows, None] = token_weight * (label_factor - (1 - smoothing))
            softmax_factor = (label_factor + smoothing).clamp_(min=1e-12)
            indices = torch.arange(len(label), device=label.device)[:, None], label  # scatter_ would copy to fp32
            at_label = (log_prob.exp() - label_factor / softmax_factor) * total
            gradient = numerators.index_put_(indices, at_label.to(dtype))
            factor, transposed = token_weight * softmax_factor / total, PrepackedMatrix(kernels, gradient, dtype)
            d_states = from_logits.gemm(gradient, Epilogue(hidden_gradient[rows]))
            d_states.mul_(factor).addcmul_(token_weight, mean_weight, value=-smoothing)
            if weight_gradient is not None:
                weighted = PrepackedMatrix(kernels, states * factor, dtype)
                weighted.gemm_transposed(transposed, Epilogue(weight_gradient, residual=weight_gradient))
            if bias_gradient is not None:
                transposed.gemm(factor[:, 0], Epilogue(bias_gradient, residual=bias_gradient))
        return loss

    @staticmethod
    @first_order_only
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # The saved gradients are in fp32, so the token count and fp16's loss scale are applied without underflow.
        gradients = [None if gradient is None else gradient * scale for gradient in ctx.saved_tensors]
        return *gradients, *[None] * 7


def _softmax(
    kernels: Kernels | None, logits: Tensor, label: Tensor, label_logit: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor | float, Tensor]:
    """Return the softmax's numerators, their row sums, and the label's log-probability. It overwrites the logits."""
    numerators = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
    if not kernels:
        log_prob = torch.log_softmax(logits, 1, out=logits).gather(1, label)
        return torch.exp(logits, out=numerators), 1.0, log_prob
    totals = logits.new_empty(len(logits), 2)
    kernels("exp_shifted", logits.data_ptr(), *logits.shape, numerators, totals.data_ptr())
    shift, total = totals.split(1, dim=1)
    return numerators, total, label_logit - shift - total.log()
