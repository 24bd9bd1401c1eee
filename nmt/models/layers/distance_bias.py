"""Attention biases by distance: ALiBi-style, and T5's. With them, a model can copy text without learning to count."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SELF_SLOPE = 2**-0.5  # of self-attention's steepest head
CROSS_SLOPE = 2**-2  # gentler in cross-attention, since edits shift the target against the source


def alibi_table(max_distance: int, heads: int, max_slope: float, device: torch.device) -> Tensor:
    """Biases [heads, 2 * max_distance + 1] that fall linearly, with a slope per head (ALiBi; Press et al., 2022)."""
    slopes = max_slope * 16 ** -(torch.arange(heads, device=device) / heads)
    return torch.arange(-max_distance, max_distance + 1, device=device).abs() * -slopes[:, None]


class RelativePositionBias(nn.Module):
    """T5's learned bias for each head and distance bucket (Raffel et al., 2020). Far buckets widen geometrically."""

    buckets: Tensor

    def __init__(self, buckets: int, max_distance: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(buckets, heads))
        offsets = torch.arange(-max_distance, max_distance + 1)
        per_side, distances = (buckets, (-offsets).clamp(min=0)) if causal else (buckets // 2, offsets.abs())
        exact = per_side // 2
        log_ratio = (distances.clamp(min=exact) / exact).log() / math.log(max_distance / exact)
        far = exact + (log_ratio * (per_side - exact)).long()
        bucket = torch.where(distances < exact, distances, far.clamp(max=per_side - 1))
        self.register_buffer("buckets", bucket if causal else bucket + per_side * (offsets > 0), persistent=False)

    def forward(self) -> Tensor:
        """[heads, 2 * max_distance + 1]"""
        return self.weight.T.index_select(1, self.buckets)


class NeighborMixing(nn.Module):
    """Adds a weighted sum of its two neighbors to each token, because a symmetric bias cannot tell left from right."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.randn(2, width) * 0.3)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        padded = F.pad(x * mask[:, :, None], (0, 0, 1, 1))
        left, right = self.taps.to(x.dtype)
        return x.addcmul(padded[:, :-2], left).addcmul(padded[:, 2:], right)
