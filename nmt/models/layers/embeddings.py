"""Token embeddings and sinusoidal positions."""

import math

import torch
from torch import Tensor, nn

from nmt.ops.activation import dropout


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Map positions [...] to [..., width]: all sines, then all cosines. There is no maximum position."""
    steps = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32)
    angles = positions[..., None] * torch.exp(steps * (-math.log(10_000) / width))
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def embed_tokens(table: nn.Embedding, tokens: Tensor, word_dropout: float) -> Tensor:
    """Look up the embeddings. In training, word dropout zeroes whole vectors."""
    vectors = table(tokens)
    if not (word_dropout and table.training):
        return vectors
    return vectors * dropout(vectors.new_ones(*tokens.shape, 1), word_dropout)


def embedding(size: int, width: int) -> nn.Embedding:
    """Initialize rows to about unit norm, which suits a tied output layer."""
    table = nn.Embedding(size, width)
    nn.init.normal_(table.weight, std=width**-0.5)
    return table


def embeddings(target_size: int, source_size: int, width: int, joint: bool) -> tuple[nn.Embedding, nn.Embedding]:
    """The target and source embeddings, which are one module if `joint`."""
    target = embedding(target_size, width)
    return target, target if joint else embedding(source_size, width)
