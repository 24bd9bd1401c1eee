"""Self-attention and cross-attention blocks. ops/cpu/kernels/stack.h restates them: see the note in blocks.py."""

from collections.abc import Callable
from typing import cast

from torch import Tensor

from nmt.models.config import AttentionConfig
from nmt.models.layers.attention_hook import current
from nmt.models.layers.blocks import BlockOptions, Projection, ResidualBlock
from nmt.ops.attention import Mask, attention_weights
from nmt.ops.backend import Linear
from nmt.ops.cached_attention import SlotMask

AnyMask = Mask | SlotMask
# A layer's KV cache. With a `SlotMask` it is a tensor, and otherwise a function that appends to it and returns it.
LayerCache = Tensor | Callable[[Tensor], Tensor] | None


class Attention(ResidualBlock):
    """Multi-head attention. Keys and values are one tensor, `kv`: [sentences, keys, 2, heads, head width]."""

    def __init__(self, config: AttentionConfig) -> None:
        options, width, heads = BlockOptions.from_config(config), config.width, config.heads
        super().__init__(width, config.dropout, config.attention_dropout, options)
        self.heads, self.head_width = heads, options.head_width or width // heads
        self.scale = self.head_width**-0.5 if options.scale_attention else 1.0
        self.query = Projection(width, heads * self.head_width, options.bias)
        self.key_value = Projection(width, 2 * heads * self.head_width, options.bias)
        self.output = Projection(heads * self.head_width, width, options.bias, config.dropout)

    def keys_and_values(self, states: Tensor) -> Tensor:
        return self.key_value(states).unflatten(2, (2, self.heads, self.head_width))

    def queries(self, states: Tensor) -> Tensor:
        return self.query(states).unflatten(2, (self.heads, self.head_width))

    def attend(self, query: Tensor, kv: Tensor, mask: Mask) -> Tensor:
        """Map queries [sentences, queries, heads, head width] to their contexts, of the same shape."""
        if current.hook:
            current.hook(isinstance(self, CrossAttention), lambda: attention_weights(query, kv, mask, self.scale))
        return self.backend.attention(query, kv, mask, self.scale, self.inner_dropout)


class SelfAttention(Attention):
    fused_projection: Linear | None = None  # the QKV projection, set by `use_backend`

    def forward(self, x: Tensor, mask: AnyMask, cache: LayerCache = None) -> Tensor:
        normed, x = self.branch_input(x)
        query, kv = self._project(normed)
        if mask.sin_cos is not None:  # RoPE
            query, kv = (self.backend.apply_rope(part, mask.sin_cos) for part in (query, kv))
        if isinstance(mask, SlotMask):
            context = self.backend.self_attention(query, kv, cast(Tensor, cache), mask, self.scale)
        else:
            context = self.attend(query, cache(kv) if callable(cache) else kv, mask)
        return self.add_residual(x, self.output, context.flatten(2))

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.fused_projection:
            kv = self.keys_and_values(x)
            return self.queries(x), kv
        qkv = self.fused_projection(x).unflatten(2, (3, self.heads, self.head_width))
        return qkv[:, :, 0], qkv[:, :, 1:]


class CrossAttention(Attention):
    def forward(self, x: Tensor, kv: Tensor, mask: AnyMask) -> Tensor:
        normed, x = self.branch_input(x)
        query = self.queries(normed)
        if isinstance(mask, SlotMask):
            context = self.backend.cross_attention(query, kv, mask, self.scale)
        else:
            context = self.attend(query, kv, mask)
        return self.add_residual(x, self.output, context.flatten(2))
