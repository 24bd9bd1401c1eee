"""Self-attention and cross-attention blocks."""

from collections.abc import Callable
from typing import cast

from torch import Tensor

from nmt.models.layers.blocks import PLAIN, Projection, ResidualBlock, Style
from nmt.ops.attention import Mask
from nmt.ops.backend import Linear
from nmt.ops.cached_attention import SlotMask

Remember = Callable[[Tensor], Tensor]  # stores the new keys and values, and returns all so far


class Attention(ResidualBlock):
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
