"""The parts that attention models are made of. Hidden states are [sentences, length, width]."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nmt.ops.activation import activate
from nmt.ops.attention import Mask, attention
from nmt.ops.dropout import dropout
from nmt.ops.linear import linear
from nmt.ops.norm import branch, normalise
from nmt.ops.rotary import rotate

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


class Projection(nn.Linear):
    """A linear layer that also takes what follows it, so that a kernel can do all in one pass."""

    _follows_relu = False  # a pickled layer may lack its own

    def __init__(
        self, inputs: int, outputs: int, bias: bool = False, dropout: float = 0.0, follows_relu: bool = False
    ) -> None:
        super().__init__(inputs, outputs, bias)
        self.dropout, self._follows_relu = dropout, follows_relu

    def forward(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        rate = self.dropout if self.training else 0.0
        return linear(x, self.weight, self.bias, activation, residual, rate, is_sparse=self._follows_relu)


class Norm(nn.Module):
    """A layer norm, or if it is not centred, an RMS norm."""

    def __init__(self, width: int, epsilon: float, is_centred: bool) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), epsilon
        self.bias = nn.Parameter(torch.zeros(width)) if is_centred else None

    def forward(self, x: Tensor) -> Tensor:
        return normalise(x, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class Style:
    """How blocks differ between families of models. `TransformerConfig` explains each."""

    norm: str = "layer"
    norm_epsilon: float = 1e-5
    post_norm: bool = False
    bias: bool = False
    activation: str = "relu"
    gated: bool = False
    head_width: int | None = None
    scale_attention: bool = True

    def new_norm(self, width: int) -> Norm:
        return Norm(width, self.norm_epsilon, is_centred=self.norm != "rms")


PLAIN = Style()


class Block(nn.Module):
    """A residual block: x + dropout(f(norm(x))), or with post-norm, norm(x + dropout(f(x)))."""

    def __init__(self, width: int, inner_dropout: float = 0.0, style: Style = PLAIN) -> None:
        super().__init__()
        self.norm, self.style, self._inner_dropout = style.new_norm(width), style, inner_dropout

    @property
    def inner_dropout(self) -> float:
        return self._inner_dropout if self.training else 0.0

    def enter(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What the block reads, and the x to add its result to."""
        return (x, x) if self.style.post_norm else branch(x, self.norm.weight, self.norm.bias, self.norm.eps)

    def leave(self, x: Tensor, output: Projection, inner: Tensor) -> Tensor:
        x = output(inner, residual=x)
        return self.norm(x) if self.style.post_norm else x


class FeedForward(Block):
    def __init__(self, width: int, inner: int, dropout: float, activation_dropout: float, style: Style = PLAIN) -> None:
        super().__init__(width, activation_dropout, style)
        self.expand = Projection(width, inner, style.bias, 0.0 if style.gated else activation_dropout)
        self.gate = Projection(width, inner, style.bias) if style.gated else None
        self.output = Projection(inner, width, style.bias, dropout, follows_relu=style.activation == "relu")

    def forward(self, x: Tensor) -> Tensor:
        entered, x = self.enter(x)
        return self.leave(x, self.output, self._inner(entered))

    def _inner(self, x: Tensor) -> Tensor:
        activation = self.style.activation
        if not self.gate:
            return self.expand(x, activation)
        if not self.training:  # a packed layer activates as it stores
            return self.gate(x, activation) * self.expand(x)
        return activate(self.gate(x), activation, self.inner_dropout, self.expand(x))


class Attention(Block):
    """Keys and values travel as one tensor [sentences, keys, 2, heads, head width]."""

    def __init__(self, width: int, heads: int, dropout: float, attention_dropout: float, style: Style = PLAIN) -> None:
        super().__init__(width, attention_dropout, style)
        self.heads, self._head_width = heads, style.head_width or width // heads
        self.scale = self._head_width**-0.5 if style.scale_attention else 1.0
        self.query = Projection(width, heads * self._head_width, style.bias)
        self.key_value = Projection(width, 2 * heads * self._head_width, style.bias)
        self.output = Projection(heads * self._head_width, width, style.bias, dropout)

    def keys_and_values(self, states: Tensor) -> Tensor:
        return self.key_value(states).view(*states.shape[:2], 2, self.heads, self._head_width)

    def attend(self, x: Tensor, entered: Tensor, keys_and_values: Tensor, mask: Mask) -> Tensor:
        query = self.query(entered).view(*x.shape[:2], self.heads, self._head_width)
        if mask.waves is not None:
            query = rotate(query, mask.waves)
        context = attention(query, keys_and_values, mask, self.scale, self.inner_dropout)
        return self.leave(x, self.output, context.flatten(2))


class SelfAttention(Attention):
    def forward(self, x: Tensor, mask: Mask, remember: Remember | None = None) -> Tensor:
        entered, x = self.enter(x)
        keys_and_values = self.keys_and_values(entered)
        if mask.waves is not None:
            keys_and_values = rotate(keys_and_values, mask.waves)
        return self.attend(x, entered, remember(keys_and_values) if remember else keys_and_values, mask)


class CrossAttention(Attention):
    def forward(self, x: Tensor, keys_and_values: Tensor, mask: Mask) -> Tensor:
        entered, x = self.enter(x)
        return self.attend(x, entered, keys_and_values, mask)
