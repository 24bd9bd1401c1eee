"""The parts that attention models are made of. Hidden states are [sentences, length, width]."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, cast

import torch
from torch import Tensor, nn

from nmt.ops.activation import activate, dropout
from nmt.ops.attention import Mask
from nmt.ops.backend import REFERENCE, Backend, Linear
from nmt.ops.cached_attention import SlotMask
from nmt.ops.linear import linear
from nmt.ops.norm import branch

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


class BackendModule(nn.Module):
    """One whose operations a backend runs. `use_backend` gives it another than the reference."""

    backend: Backend = REFERENCE


class Projection(nn.Linear):
    """A linear layer that also takes what follows it, so that a kernel can do all in one pass."""

    packed: Linear | None = None  # a backend's, which then does the work
    dropout, _follows_relu = 0.0, False

    def __init__(
        self, inputs: int, outputs: int, bias: bool = False, dropout: float = 0.0, follows_relu: bool = False
    ) -> None:
        super().__init__(inputs, outputs, bias)
        self.dropout, self._follows_relu = dropout, follows_relu

    @classmethod
    def around(cls, layer: nn.Linear, packed: Linear | None) -> Self:
        projection = cls.__new__(cls)
        projection.__setstate__(vars(layer) | {"packed": packed})
        return projection

    def forward(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        if self.packed:
            return self.packed(x, activation, residual)
        rate = self.dropout if self.training else 0.0
        return linear(x, self.weight, self.bias, activation, residual, rate, is_sparse=self._follows_relu)


class Norm(BackendModule):
    """A layer norm, or if it is not centred, an RMS norm."""

    def __init__(self, width: int, epsilon: float, is_centred: bool) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), epsilon
        self.bias = nn.Parameter(torch.zeros(width)) if is_centred else None

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.normalise(x, self.weight, self.bias, self.eps)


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


class Block(BackendModule):
    """A residual block: x + dropout(f(norm(x))), or with post-norm, norm(x + dropout(f(x)))."""

    def __init__(self, width: int, inner_dropout: float = 0.0, style: Style = PLAIN) -> None:
        super().__init__()
        self.norm, self.style, self._inner_dropout = style.new_norm(width), style, inner_dropout

    @property
    def inner_dropout(self) -> float:
        return self._inner_dropout if self.training else 0.0

    def enter(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What the block reads, and the x to add its result to."""
        if self.style.post_norm:
            return x, x
        if not self.training:
            return self.norm(x), x
        return branch(x, self.norm.weight, self.norm.bias, self.norm.eps)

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
        self.heads, self.head_width = heads, style.head_width or width // heads
        self.scale = self.head_width**-0.5 if style.scale_attention else 1.0
        self.query = Projection(width, heads * self.head_width, style.bias)
        self.key_value = Projection(width, 2 * heads * self.head_width, style.bias)
        self.output = Projection(heads * self.head_width, width, style.bias, dropout)

    def keys_and_values(self, states: Tensor) -> Tensor:
        return self.key_value(states).unflatten(2, (2, self.heads, self.head_width))

    def queries(self, states: Tensor) -> Tensor:
        return self.query(states).unflatten(2, (self.heads, self.head_width))


class SelfAttention(Attention):
    fused_projection: Linear | None = None  # a backend's, for queries, keys and values at once

    def forward(self, x: Tensor, mask: Mask | SlotMask, cache: Tensor | Remember | None = None) -> Tensor:
        """The KV cache is a layer's tensor with a `SlotMask`, and else a `Remember`, if there is one."""
        entered, x = self.enter(x)
        query, keys_and_values = self._project(entered)
        if mask.waves is not None:
            query, keys_and_values = (self.backend.rotate(one, mask.waves) for one in (query, keys_and_values))
        if isinstance(mask, SlotMask):
            context = self.backend.self_attention(query, keys_and_values, cast(Tensor, cache), mask, self.scale)
        else:
            keys_and_values = cache(keys_and_values) if callable(cache) else keys_and_values
            context = self.backend.attention(query, keys_and_values, mask, self.scale, self.inner_dropout)
        return self.leave(x, self.output, context.flatten(2))

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.fused_projection:
            keys_and_values = self.keys_and_values(x)
            return self.queries(x), keys_and_values
        joined = self.fused_projection(x).unflatten(2, (3, self.heads, self.head_width))
        return joined[:, :, 0], joined[:, :, 1:]


class CrossAttention(Attention):
    def forward(self, x: Tensor, keys_and_values: Tensor, mask: Mask | SlotMask) -> Tensor:
        entered, x = self.enter(x)
        query = self.queries(entered)
        if isinstance(mask, SlotMask):
            context = self.backend.cross_attention(query, keys_and_values, mask, self.scale)
        else:
            context = self.backend.attention(query, keys_and_values, mask, self.scale, self.inner_dropout)
        return self.leave(x, self.output, context.flatten(2))
