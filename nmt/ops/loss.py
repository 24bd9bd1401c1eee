"""The output projection and label-smoothed cross-entropy in one, without ever holding all the logits."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.precision import compute_dtype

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
) -> Tensor:
    """The summed loss of hidden [tokens, width] under weight [vocabulary, width], `chunk` tokens at a time."""
    device, dtype = hidden.device.type, compute_dtype(weight)
    if not chunk:  # even parts, since a last few rows would cost three more passes over the whole weight
        rows = max(_CHUNK_ELEMENTS.get(device, 0) // len(weight), _FEWEST_CHUNK_ROWS)
        chunk = math.ceil(max(len(hidden), 1) / max(round(len(hidden) / rows), 1))
    with torch.autocast(device, enabled=False):
        return _ChunkedSoftmaxLoss.apply(hidden, weight, bias, labels, smoothing, chunk, dtype, torch.is_grad_enabled())


def softmax_loss_reference(
    hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float, bias: Tensor | None = None
) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight, bias).float(), labels, label_smoothing=smoothing, reduction="sum")


class _ChunkedSoftmaxLoss(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its logits are at hand.

    The gradient at the logits is softmax - (1 - smoothing) * one-hot - smoothing / vocabulary. The last term is the
    same everywhere, so it is applied once, through the mean weight, and costs no pass over the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        smoothing: float,
        chunk: int,
        dtype: torch.dtype,
        needs_gradient: bool,
    ) -> Tensor:
        cast_weight, mean_weight = weight.to(dtype), weight.float().mean(0)
        hidden_sum = hidden.float().sum(0)
        loss = -smoothing * hidden_sum.dot(mean_weight)
        if bias is not None:
            loss -= smoothing * len(hidden) * bias.float().mean()
        if needs_gradient:
            hidden_gradient = torch.empty_like(hidden, dtype=torch.float32)
            weight_gradient = (hidden_sum * (-smoothing / len(weight))).repeat(len(weight), 1)
            bias_gradient = None if bias is None else torch.full_like(bias, -smoothing * len(hidden) / len(weight))
            ctx.save_for_backward(hidden_gradient, weight_gradient, bias_gradient)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            states, label = hidden[rows].to(dtype), labels[rows, None]
            logits = (states @ cast_weight.T).float()
            if bias is not None:
                logits += bias
            label_logit = logits.gather(1, label)
            log_probs = torch.log_softmax(logits, 1, out=logits)
            loss += smoothing * label_logit.sum() - log_probs.gather(1, label).sum()
            if not needs_gradient:
                continue
            gradient = log_probs.exp_().scatter_add_(1, label, torch.full_like(label_logit, smoothing - 1))
            if bias_gradient is not None:
                bias_gradient += gradient.sum(0)
            gradient = gradient.to(dtype)
            torch.sub(gradient @ cast_weight, mean_weight, alpha=smoothing, out=hidden_gradient[rows])
            if dtype == torch.float32:
                weight_gradient.addmm_(gradient.T, states)
            else:
                weight_gradient += gradient.T @ states
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # The saved gradients are in fp32, so the token count and fp16's loss scale are applied without underflow.
        gradients = [None if gradient is None else gradient * scale for gradient in ctx.saved_tensors]
        return *gradients, None, None, None, None, None
