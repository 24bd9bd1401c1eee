"""Normalising the last dimension."""

from torch import Tensor
from torch.nn import functional as F


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return rms_norm_reference(x, gain, epsilon)


def rms_norm_reference(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, epsilon)
