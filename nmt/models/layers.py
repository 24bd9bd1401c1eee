"""The parts that attention models are made of. Hidden states are [sentences, length, width]."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from nmt.ops.attention import attention
from nmt.ops.dropout import add_dropout, dropout, relu_dropout

Remember = Callable[[Tensor], Tensor]  # stores the new keys and values, and returns all so far


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[...] to [..., width]: all sines, then all cosines. There is no table, and so no longest position."""
    steps = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32)
    angles = positions[..., None] * torch.exp(steps * (-math.log(10_000) / width))
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def look_up(table: nn.Embedding, tokens: Tensor, word_dropout: float) -> Tensor:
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


def projection(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Block(nn.Module):
    """A pre-norm residual block: x + dropout(f(norm(x)))."""

    def __init__(self, width: int, dropout: float, inner_dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self._dropout, self._inner_dropout = dropout, inner_dropout

    @property
    def inner_dropout(self) -> float:
        return self._inner_dropout if self.training else 0.0

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        return add_dropout(x, update, self._dropout if self.training else 0.0)


class FeedForward(Block):
    def __init__(self, width: int, inner: int, dropout: float, activation_dropout: float) -> None:
        super().__init__(width, dropout, activation_dropout)
        self.expand = projection(width, inner)
        self.output = projection(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.add(x, self.output(relu_dropout(self.expand(self.norm(x)), self.inner_dropout)))


class Attention(Block):
    """Keys and values travel as one tensor [sentences, keys, 2, heads, head width]."""

    def __init__(self, width: int, heads: int, dropout: float, attention_dropout: float) -> None:
        super().__init__(width, dropout, attention_dropout)
        self.heads = heads
        self.query = projection(width, width)
        self.key_value = projection(width, 2 * width)
        self.output = projection(width, width)

    def keys_and_values(self, states: Tensor) -> Tensor:
        return self.key_value(states).unflatten(-1, (2, self.heads, -1))

    def attend(self, normed: Tensor, keys_and_values: Tensor, mask: Tensor | None) -> Tensor:
        """`mask` is [sentences, 1 or queries, keys], or each head's scores to add. Without one, it is causal."""
        query = self.query(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        key, value = (part.transpose(1, 2) for part in keys_and_values.unbind(2))
        if mask is not None:
            mask = mask.to(query.dtype) if mask.is_floating_point() else mask[:, None]
        context = attention(query, key, value, mask, mask is None, self.inner_dropout)
        return self.output(context.transpose(1, 2).flatten(2))


class SelfAttention(Attention):
    def forward(self, x: Tensor, mask: Tensor | None, remember: Remember | None = None) -> Tensor:
        normed = self.norm(x)
        keys_and_values = self.keys_and_values(normed)
        return self.add(x, self.attend(normed, remember(keys_and_values) if remember else keys_and_values, mask))


class CrossAttention(Attention):
    def forward(self, x: Tensor, keys_and_values: Tensor, mask: Tensor) -> Tensor:
        return self.add(x, self.attend(self.norm(x), keys_and_values, mask))
