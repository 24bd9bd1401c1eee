"""The parts that attention models are made of. Hidden states are [sentences, length, width]."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from nmt.ops.activation import activate
from nmt.ops.backend import REFERENCE, Backend, Linear
from nmt.ops.linear import linear
from nmt.ops.norm import branch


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


class ResidualBlock(BackendModule):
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


class FeedForward(ResidualBlock):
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
