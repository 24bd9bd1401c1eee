"""The output projection and label-smoothed cross-entropy in one, without ever holding all the logits."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.autograd import compute_dtype, first_order_only
from nmt.ops.cpu.epilogue import Epilogue
from nmt.ops.cpu.gemm import PrepackedMatrix, as_matrix
from nmt.ops.cpu.native import Kernels, training_kernels

# Logits alive at a time: about a CPU's last-level cache, or enough to fill a GPU.
_CHUNK_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}
_FEWEST_CHUNK_ROWS = 256


def softmax_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    smoothing: float,
    chunk: int | None = None,
    bias: Tensor | None = None,
    loss_weights: Tensor | None = None,
    log_extra: Tensor | None = None,
) -> Tensor:
    """The summed loss of hidden [tokens, width] under weight [vocabulary, width], `chunk` tokens at a time.

    Each token's loss is multiplied by its `loss_weights`, and exp(`log_extra`) is added to its label's probability.
    """
    device, dtype = hidden.device.type, compute_dtype(weight)
    if not chunk:  # even parts, since a last few rows would cost three more passes over the whole weight
        rows = max(_CHUNK_ELEMENTS.get(device, 0) // len(weight), _FEWEST_CHUNK_ROWS)
        chunk = math.ceil(max(len(hidden), 1) / max(round(len(hidden) / rows), 1))
    if loss_weights is None:
        loss_weights = torch.ones_like(labels, dtype=torch.float32)
    bias = None if bias is None else bias.float().contiguous()
    settings = smoothing, chunk, dtype, torch.is_grad_enabled(), training_kernels(hidden, weight)
    with torch.autocast(device, enabled=False):
        return _ChunkedSoftmaxLoss.apply(hidden, weight, bias, log_extra, labels, loss_weights, *settings)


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
    of_label = log_probs.gather(1, labels[:, None])[:, 0]
    if log_extra is not None:
        of_label = of_label.logaddexp(log_extra)
    losses = -(1 - smoothing) * of_label - smoothing * log_probs.mean(1)
    return (losses if loss_weights is None else losses * loss_weights).sum()


class _ChunkedSoftmaxLoss(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its logits are at hand.

    The gradient at the logits is cost * ((pull + smoothing) * softmax - pull * one-hot - smoothing / vocabulary), where
    pull is 1 - smoothing, times the softmax's share of the label's probability. The last term is the same everywhere,
    so it is applied once, through the mean weight, and costs no pass over the logits. Nor do the factors of a row.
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
        to_logits = as_matrix(kernels, cast, dtype, is_transposed=True)
        hidden_sum, cost_sum = loss_weights @ hidden.float(), loss_weights.sum()
        loss = -smoothing * hidden_sum.dot(mean_weight)
        if bias is not None:
            loss -= smoothing * cost_sum * bias.mean()
        if needs_gradient:
            from_logits = as_matrix(kernels, cast, dtype, is_transposed=False)
            hidden_gradient = hidden.new_empty(hidden.shape, dtype=torch.float32)
            weight_gradient = (hidden_sum * (-smoothing / len(weight))).repeat(len(weight), 1)
            bias_gradient = None if bias is None else (cost_sum * (-smoothing / len(weight))).repeat(len(bias))
            extra_gradient = None if log_extra is None else torch.empty_like(log_extra)
            ctx.save_for_backward(hidden_gradient, weight_gradient, bias_gradient, extra_gradient)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            states, label, cost = hidden[rows], labels[rows, None], loss_weights[rows, None]
            logits = to_logits.gemm(
                states, Epilogue(states.new_empty(len(states), len(weight), dtype=torch.float32), bias)
            )
            label_logit = logits.gather(1, label)
            shares, total, own = _softmax(kernels, logits, label, label_logit, dtype)
            whole = own if log_extra is None else own.logaddexp(log_extra[rows, None])
            loss += (cost * (smoothing * (label_logit - own) - (1 - smoothing) * whole)).sum()
            if not needs_gradient:
                continue
            pull = (1 - smoothing) * (own - whole).exp()
            if extra_gradient is not None:
                extra_gradient[rows, None] = cost * (pull - (1 - smoothing))
            push = (pull + smoothing).clamp_(min=1e-12)
            places = torch.arange(len(label), device=label.device)[:, None], label  # scatter_ would copy all to fp32
            gradient = shares.index_put_(places, ((own.exp() - pull / push) * total).to(dtype))
            factor, transposed = cost * push / total, PrepackedMatrix(kernels, gradient, dtype)
            of_states = from_logits.gemm(gradient, Epilogue(hidden_gradient[rows]))
            of_states.mul_(factor).addcmul_(cost, mean_weight, value=-smoothing)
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
    """The softmax times a total for each row, that total, and the label's log-probability. It overwrites the logits."""
    shares = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
    if not kernels:
        own = torch.log_softmax(logits, 1, out=logits).gather(1, label)
        return torch.exp(logits, out=shares), 1.0, own
    totals = logits.new_empty(len(logits), 2)
    kernels("exponentiate", logits.data_ptr(), *logits.shape, shares, totals.data_ptr())
    shift, total = totals.split(1, dim=1)
    return shares, total, label_logit - shift - total.log()
