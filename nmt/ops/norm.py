"""Normalising the last dimension."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.native import kernels_for


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    kernels, size = kernels_for(x), gain.numel()
    if not (kernels and x.dtype == gain.dtype == torch.float32 and x.size(-1) == size):
        return rms_norm_reference(x, gain, epsilon)
    x, gain = x.contiguous(), gain.contiguous()
    y = torch.empty_like(x)
    kernels("normalise", x.data_ptr(), x.numel() // size, size, gain.data_ptr(), None, epsilon, y.data_ptr())
    return y


def rms_norm_reference(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, epsilon)


def log_softmax(logits: Tensor) -> Tensor:
    """In fp32. It may overwrite the logits. The reference is `torch.log_softmax`."""
    if not (kernels := kernels_for(logits)):
        return logits.float().log_softmax(-1)
    scores = logits.float().contiguous()
    kernels("log_softmax", scores.data_ptr(), scores.shape[:-1].numel(), scores.size(-1))
    return scores
