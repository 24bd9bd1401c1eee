"""Positions as distances, for text that is mostly copied: a model that has them need not learn to count."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WITHIN_A_SIDE = 2**-0.5  # the steepest head's slope
ACROSS_SIDES = 2**-2  # gentler, since edits shift the target against the source


def fading(visible: Tensor, queries: Tensor, keys: Tensor, heads: int, steepest: float) -> Tensor:
    """Attention scores that fall with distance, at another slope in each head (Press et al., 2022).

    `visible` broadcasts to [sentences, queries, keys], and the positions are [..., queries] and [keys].
    The result is [sentences, heads, queries, keys].
    """
    slopes = steepest * 16 ** -(torch.arange(heads, device=keys.device) / heads)
    distances = torch.where(visible, (queries[..., None] - keys).abs(), torch.inf)
    return distances[:, None] * -slopes[:, None, None]


class Neighbours(nn.Module):
    """Adds a share of each token's two neighbours to it. Distances alone cannot tell left from right."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.randn(2, width) * 0.3)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        padded = F.pad(x * mask[:, :, None], (0, 0, 1, 1))
        left, right = self.taps.to(x.dtype)
        return x.addcmul(padded[:, :-2], left).addcmul(padded[:, 2:], right)
