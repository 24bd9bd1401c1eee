"""Token embeddings and sinusoidal positions."""

import math

import torch
from torch import Tensor, nn

from nmt.ops.activation import dropout


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[...] to [..., width]: all sines, then all cosines. There is no table, and so no longest position."""
    steps = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32)
    angles = positions[..., None] * torch.exp(steps * (-math.log(10_000) / width))
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def embed_tokens(table: nn.Embedding, tokens: Tensor, word_dropout: float) -> Tensor:
    """In training, each token's whole vector may be dropped."""
    vectors = table(tokens)
    if not (word_dropout and table.training):
        return vectors
    return vectors * dropout(vectors.new_ones(*tokens.shape, 1), word_dropout)


def embedding(size: int, width: int) -> nn.Embedding:
    """Rows of about unit length, which suits an output layer that is tied to them."""
    table = nn.Embedding(size, width)
    nn.init.normal_(table.weight, std=width**-0.5)
    return table


def embeddings(target_size: int, source_size: int, width: int, joint: bool) -> tuple[nn.Embedding, nn.Embedding]:
    """The target's table and the source's, which are one if the vocabulary is joint."""
    target = embedding(target_size, width)
    return target, target if joint else embedding(source_size, width)
