"""Linear layers, norms, and the residual and feed-forward blocks. Hidden states are [sentences, length, width].

ops/cpu/kernels/stack.h restates the blocks here and in attention.py for CPU inference, so change them together. If they
drift apart, test_the_fused_stack_matches_the_python_layers in tests/ops/test_kernels.py fails.
"""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor, nn

from nmt.models.config import AttentionConfig
from nmt.models.overrides import is_plain
from nmt.ops.activation import activate, dropout
from nmt.ops.backend import REFERENCE, Backend, Linear
from nmt.ops.linear import linear
from nmt.ops.norm import normalize_with_residual


class BackendModule(nn.Module):
    """A module whose operations run on a backend: the reference, until `use_backend` sets another."""

    backend: Backend = REFERENCE


class Projection(nn.Linear):
    """A linear layer with an epilogue (activation, dropout and residual), so that a kernel can fuse them."""

    prepacked: Linear | None = None  # set by `use_backend`

    def __init__(
        self, inputs: int, outputs: int, bias: bool = False, dropout: float = 0.0, follows_relu: bool = False
    ) -> None:
        super().__init__(inputs, outputs, bias)
        self.dropout, self._follows_relu = dropout, follows_relu

    @classmethod
    def from_linear(cls, layer: nn.Linear, prepacked: Linear | None) -> Self:
        projection = cls.__new__(cls)
        projection.__setstate__(vars(layer) | {"prepacked": prepacked, "dropout": 0.0, "_follows_relu": False})
        return projection

    def forward(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        if self.prepacked:
            return self.prepacked(x, activation, residual)
        rate = self.dropout if self.training and (activation or residual is not None) else 0.0
        return linear(x, self.weight, self.bias, activation, residual, rate, is_sparse=self._follows_relu)


class Norm(BackendModule):
    """LayerNorm, or RMSNorm if it has no bias."""

    def __init__(self, width: int, epsilon: float, has_bias: bool) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), epsilon
        self.bias = nn.Parameter(torch.zeros(width)) if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.normalize(x, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class BlockOptions:
    """The options in which model families' blocks differ. `TransformerConfig` documents them."""

    norm: str = "layer"
    norm_epsilon: float = 1e-5
    post_norm: bool = False
    bias: bool = False
    activation: str = "relu"
    gated: bool = False
    head_width: int | None = None
    scale_attention: bool = True

    @classmethod
    def from_config(cls, config: AttentionConfig) -> Self:
        return cls(**{field.name: getattr(config, field.name) for field in fields(cls) if hasattr(config, field.name)})

    def new_norm(self, width: int) -> Norm:
        return Norm(width, self.norm_epsilon, has_bias=self.norm != "rms")


DEFAULT_OPTIONS = BlockOptions()


class ResidualBlock(BackendModule):
    """x + dropout(f(norm(x))), or with post-norm, norm(x + dropout(f(x)))."""

    def __init__(
        self, width: int, dropout: float, inner_dropout: float = 0.0, options: BlockOptions = DEFAULT_OPTIONS
    ) -> None:
        super().__init__()
        self._dropout = dropout
        self.norm, self.options, self._inner_dropout = options.new_norm(width), options, inner_dropout

    @property
    def inner_dropout(self) -> float:
        return self._inner_dropout if self.training else 0.0

    def branch_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input of f, and the residual."""
        if self.options.post_norm:
            return x, x
        if not self.training or not is_plain(self.norm, Norm):
            return self.norm(x), x
        return normalize_with_residual(x, self.norm.weight, self.norm.bias, self.norm.eps)

    def add_residual(self, x: Tensor, output: nn.Module, inner: Tensor) -> Tensor:
        if is_plain(output, Projection):
            x = output(inner, residual=x)
        else:  # a user's layer, or a hook, knows nothing of the epilogue
            x = x + dropout(output(inner), self._dropout if self.training else 0.0)
        return self.norm(x) if self.options.post_norm else x


class FeedForward(ResidualBlock):
    """A feed-forward block, with its norm and its residual connection."""

    def __init__(self, config: AttentionConfig) -> None:
        options, width, inner = BlockOptions.from_config(config), config.width, config.feed_forward
        super().__init__(width, config.dropout, config.activation_dropout, options)
        self.expand = Projection(width, inner, options.bias, 0.0 if options.gated else config.activation_dropout)
        self.gate = Projection(width, inner, options.bias) if options.gated else None
        self.output = Projection(inner, width, options.bias, config.dropout, follows_relu=options.activation == "relu")

    def forward(self, x: Tensor) -> Tensor:
        normed, x = self.branch_input(x)
        return self.add_residual(x, self.output, self._inner(normed))

    def _inner(self, x: Tensor) -> Tensor:
        activation = self.options.activation
        if self.gate is None:
            is_fused = is_plain(self.expand, Projection)
            return self.expand(x, activation) if is_fused else activate(self.expand(x), activation, self.inner_dropout)
        if not self.training and is_plain(self.gate, Projection):  # the activation can be the GEMM's epilogue
            return self.gate(x, activation) * self.expand(x)
        return activate(self.gate(x), activation, self.inner_dropout, self.expand(x))
