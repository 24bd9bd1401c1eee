"""Token embeddings and sinusoidal positions."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nmt.data.tokenizers.vocabulary import TOKEN_BITS, Vocabulary, token_ids
from nmt.ops.activation import dropout


def sinusoids(positions: Tensor, width: int, like_fairseq: bool = False) -> Tensor:
    """Map positions [...] to [..., width]: all sines, then all cosines. There is no maximum position.

    fairseq counts positions from 2, and its lowest frequency is exactly 1/10,000.
    """
    positions, span = (positions + 2, max(width - 2, 1)) if like_fairseq else (positions, width)
    steps = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32)
    angles = positions[..., None] * torch.exp(steps * (-math.log(10_000) / span))
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def cached_sinusoids(positions: Tensor, width: int, like_fairseq: bool = False) -> Tensor:
    """The same by a lookup, which is several times as fast on a CPU. On a GPU it would sync."""
    return F.embedding(positions, _sinusoid_table(1 << int(positions.max()).bit_length(), width, like_fairseq))


@lru_cache(maxsize=32)
def _sinusoid_table(size: int, width: int, like_fairseq: bool) -> Tensor:
    return sinusoids(torch.arange(size), width, like_fairseq)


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


class PrepackedEmbedding(nn.Module):
    """A large table for inference. It reads rows from prepacked weights, which a tied output layer shares."""

    def __init__(self, rows: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._rows = rows

    def forward(self, tokens: Tensor) -> Tensor:
        return self._rows(tokens)


class FactoredEmbedding(nn.Embedding):
    """Sums the embeddings of a token and of its factors' labels. Those start at zero, where the neutral one stays."""

    scale: Tensor

    def __init__(self, tokens: nn.Embedding, factor_sizes: Sequence[int]) -> None:
        super().__init__(tokens.num_embeddings, tokens.embedding_dim, _weight=tokens.weight)
        self.weight = tokens.weight  # the same parameter, since the target may share it
        width = self.embedding_dim
        self.factors = nn.ModuleList(
            nn.Embedding(size, width, padding_idx=0, _weight=torch.zeros(size, width)) for size in factor_sizes
        )
        self.register_buffer("scale", torch.ones(1))

    @torch.no_grad()
    def match_token_scale(self) -> None:
        """T5's embeddings are hundreds of times larger than ours. Unscaled labels would barely be learnt."""
        self.scale.fill_(self.weight.std() * self.embedding_dim**0.5)

    def forward(self, source: Tensor) -> Tensor:
        vectors, labels = super().forward(token_ids(source)), source >> TOKEN_BITS
        for table in cast(Sequence[nn.Embedding], self.factors):
            vectors = vectors + self.scale * table(labels % table.num_embeddings)
            labels = labels // table.num_embeddings
        return vectors


def embeddings(target: Vocabulary, source: Vocabulary, width: int, joint: bool) -> tuple[nn.Embedding, nn.Embedding]:
    """The target and source embeddings, which share their tokens' table if `joint`."""
    target_table = embedding(target.size, width)
    source_table = target_table if joint else embedding(source.size, width)
    return target_table, FactoredEmbedding(source_table, source.factor_sizes) if source.factor_sizes else source_table
