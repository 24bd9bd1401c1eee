"""Positions as distances. On text that is mostly copied, a model that has them need not learn to count."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SELF_ATTENTION_SLOPE = 2**-0.5  # the steepest head's slope
CROSS_ATTENTION_SLOPE = 2**-2  # gentler, since edits shift the target against the source


def alibi_table(reach: int, heads: int, steepest: float, device: torch.device) -> Tensor:
    """Scores [heads, 2 * reach + 1] that fall with distance, at another slope in each head (Press et al., 2022)."""
    slopes = steepest * 16 ** -(torch.arange(heads, device=device) / heads)
    return torch.arange(-reach, reach + 1, device=device).abs() * -slopes[:, None]


class RelativePositionBias(nn.Module):
    """A score for each head and bucket of distances (Raffel et al., 2020). Far buckets widen geometrically."""

    buckets: Tensor

    def __init__(self, buckets: int, reach: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(buckets, heads))
        offsets = torch.arange(-reach, reach + 1)
        each_way, distances = (buckets, (-offsets).clamp(min=0)) if causal else (buckets // 2, offsets.abs())
        near = each_way // 2
        far = near + ((distances.clamp(min=near) / near).log() / math.log(reach / near) * (each_way - near)).long()
        bucket = torch.where(distances < near, distances, far.clamp(max=each_way - 1))
        self.register_buffer("buckets", bucket if causal else bucket + each_way * (offsets > 0), persistent=False)

    def forward(self) -> Tensor:
        """[heads, 2 * reach + 1]"""
        return self.weight.T.index_select(1, self.buckets)


class Neighbours(nn.Module):
    """Adds a share of each token's two neighbours to it. Fading alone cannot tell left from right."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.randn(2, width) * 0.3)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        padded = F.pad(x * mask[:, :, None], (0, 0, 1, 1))
        left, right = self.taps.to(x.dtype)
        return x.addcmul(padded[:, :-2], left).addcmul(padded[:, 2:], right)
