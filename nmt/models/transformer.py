"""The Transformer. Its options also make it Marian, T5 or BART.

Encoding a batch in slices, for decoding on a CPU.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.models.config import TransformerConfig
from nmt.models.contract import ContinuousBatchingModel, Decoded
from nmt.models.kv_cache import CacheShape, KVCache
from nmt.models.layers.attention import CrossAttention, Remember, SelfAttention
from nmt.models.layers.blocks import BackendModule, FeedForward, Style
from nmt.models.layers.copy_head import output_head
from nmt.models.layers.distance_bias import (
    CROSS_ATTENTION_SLOPE,
    SELF_ATTENTION_SLOPE,
    Neighbours,
    RelativePositionBias,
    alibi_table,
)
from nmt.models.layers.embeddings import embed_tokens, embedding, embeddings, sinusoids
from nmt.models.state import DecodeState, Memory
from nmt.ops.activation import dropout
from nmt.ops.attention import DistanceScores, Mask
from nmt.ops.autograd import cast_once
from nmt.ops.backend import Caches, Stack
from nmt.ops.cached_attention import ActiveSlots, SlotMask
from nmt.ops.varlen import Sides, Spans, layout_for


class EncoderLayer(nn.Module):
    def __init__(self, config: TransformerConfig, style: Style) -> None:
        super().__init__()
        width, rate = config.width, config.dropout
        self.self_attention = SelfAttention(width, config.heads, rate, config.attention_dropout, style)
        self.feed_forward = FeedForward(width, config.feed_forward, rate, config.activation_dropout, style)

    def forward(self, x: Tensor, mask: Mask) -> Tensor:
        return self.feed_forward(self.self_attention(x, mask))


class DecoderLayer(nn.Module):
    def __init__(self, config: TransformerConfig, style: Style) -> None:
        super().__init__()
        width, rate = config.width, config.dropout
        self.self_attention = SelfAttention(width, config.heads, rate, config.attention_dropout, style)
        self.cross_attention = CrossAttention(width, config.heads, rate, config.attention_dropout, style)
        self.feed_forward = FeedForward(width, config.feed_forward, rate, config.activation_dropout, style)

    def forward(
        self,
        x: Tensor,
        source: Tensor,
        past: Mask | SlotMask,
        across: Mask | SlotMask,
        cache: Tensor | Remember | None = None,
    ) -> Tensor:
        return self.feed_forward(self.cross_attention(self.self_attention(x, past, cache), source, across))


class Transformer(ContinuousBatchingModel, BackendModule):
    is_capturable = True
    fused_encoder: Stack | None = None  # a backend's, which stand in for the loops over layers
    fused_decoder: Stack | None = None

    def __init__(self, config: TransformerConfig, source: Vocabulary, target: Vocabulary, joint: bool) -> None:
        super().__init__()
        self.config, width = config, config.width
        self._head_width = config.head_width or width // config.heads
        style = Style(**{key.name: getattr(config, key.name) for key in fields(Style)})
        is_shared = joint and config.shared_embeddings
        self.target_embedding, self.source_embedding = embeddings(target.size, source.size, width, is_shared)
        self.encoder = nn.ModuleList(EncoderLayer(config, style) for _ in range(config.encoder_layers))
        self.encoder_norm = nn.Identity() if config.post_norm else style.new_norm(width)
        self.decoder = nn.ModuleList(DecoderLayer(config, style) for _ in range(config.decoder_layers))
        self.decoder_norm = nn.Identity() if config.post_norm else style.new_norm(width)
        output = self.target_embedding if config.tied_output else embedding(target.size, width)
        bias = nn.Parameter(torch.zeros(target.size)) if config.output_bias else None
        self.head = output_head(config, joint, output.weight, bias, width)
        self.neighbours = nn.ModuleList(Neighbours(width) for _ in self.encoder if config.positions == "distance")
        self.source_positions, self.target_positions = (
            embedding(config.max_positions, width) if config.positions == "learned" else None for _ in range(2)
        )
        self.source_norm, self.target_norm = (
            style.new_norm(width) if config.embedding_norm else None for _ in range(2)
        )
        sizes = (config.relative_buckets, config.relative_reach, config.heads)
        self.encoder_distances, self.decoder_distances = (
            RelativePositionBias(*sizes, causal) if config.positions == "relative" else None for causal in (False, True)
        )

    @property
    def supports_varlen(self) -> bool:
        return type(self) is Transformer and not (self.neighbours or self.head.reads_memory)

    def encode(self, source: Tensor, mask: Tensor) -> Memory:
        return Memory(source, mask, in_slices(self._encode, source, mask))

    def _encode(self, source: Tensor, mask: Tensor) -> Tensor:
        vectors = embed_tokens(self.source_embedding, source, self.config.source_word_dropout)
        layout = layout_for(mask, may_pack=not self.neighbours)
        x = layout.pack(self._place(vectors, layout.positions, self.source_positions, self.source_norm))
        within = self._within(layout.visible(), layout.positions, self.encoder_distances, sides=layout.sides(layout))
        if self.fused_encoder:
            return self.encoder_norm(self.fused_encoder(x, within))
        for index, layer in enumerate(self.encoder):
            x = layer(self.neighbours[index](x, mask) if self.neighbours else x, within)
        return layout.unpack(self.encoder_norm(x))

    def decode(self, target: Tensor, mask: Tensor, memory: Memory) -> Decoded:
        vectors = embed_tokens(self.target_embedding, target, self.config.target_word_dropout)
        layout, source_layout = layout_for(mask), layout_for(memory.mask)
        positions = layout.positions
        x = layout.pack(self._place(vectors, positions, self.target_positions, self.target_norm))
        visible, sides = layout.visible(is_causal=True), layout.sides(layout, is_causal=True)
        past = self._within(visible, positions, self.decoder_distances, sides=sides)
        past = past if past.distances else replace(past, visible=None)
        across = replace(self._across(memory, positions, target.size(1)), sides=layout.sides(source_layout))
        sources = self._read(cast_once(source_layout.pack(memory.states)))
        for layer, source in zip(self.decoder, sources, strict=True):
            x = layer(x, source, past, across)
        return Decoded(layout.unpack(self._finish(x)))

    def start(self, memory: Memory, beams: int) -> DecodeState:
        state = DecodeState(memory, beams)
        state.per_sentence = dict(enumerate(self._read(memory.states)))
        return state

    def advance(self, tokens: Tensor, state: DecodeState) -> Tensor:
        # A sentence's beams are so many queries over its keys: [sentences, beams * count, width].
        positions, visible = state.extend(tokens.size(2))[:, None].expand_as(tokens).flatten(1), state.visible()
        x = self._place(self.target_embedding(tokens.flatten(1)), positions, self.target_positions, self.target_norm)
        past = self._within(visible, positions, self.decoder_distances, state.beams)
        across = self._across(state.memory, positions, visible.size(2) // state.beams)
        return self._finish(self._advance_layers(x, state, past, across)).view(*tokens.shape, -1)

    def _advance_layers(self, x: Tensor, state: DecodeState, past: Mask, across: Mask) -> Tensor:
        layers, entry = range(self.config.decoder_layers), (2, self.config.heads, self._head_width)
        if self.fused_decoder:
            own = [state.history(index, entry, self.backend.cache_dtype) for index in layers]
            sources = [state.per_sentence[index] for index in layers]
            return self.fused_decoder(x, past, Caches(own, sources, across, state.write_rows))
        for index, layer in enumerate(self.decoder):
            x = layer(x, state.per_sentence[index], past, across, partial(state.remember, index))
        return x

    def cache_shape(self) -> CacheShape | None:
        if type(self) is not Transformer:  # its own `advance` must not be bypassed
            return None
        first = cast(DecoderLayer, self.decoder[0]).self_attention.key_value
        dtype = self.backend.cache_dtype if first.packed else first.weight.dtype
        return CacheShape(self.config.decoder_layers, self.config.heads, self._head_width, dtype)

    def new_cache(self, shape: CacheShape, backpointers: Tensor) -> KVCache:
        if self.config.positions == "distance":
            sizes, device = (backpointers.size(2), shape.heads), backpointers.device
            tables = (
                alibi_table(*sizes, SELF_ATTENTION_SLOPE, device),
                alibi_table(*sizes, CROSS_ATTENTION_SLOPE, device),
            )
            return KVCache(shape, backpointers, tables)
        return KVCache(shape, backpointers, (self.decoder_distances() if self.decoder_distances else None, None))

    def prefill(self, cache: KVCache, slots: Tensor, memory: Memory) -> None:
        rows = cache.admit(slots, memory.mask)
        for layer, stored in zip(self.decoder, cache.cross_kv, strict=True):
            keys_and_values = cast(DecoderLayer, layer).cross_attention.keys_and_values(memory.states)
            self.backend.copy_rows(stored.flatten(0, 2), rows, keys_and_values.flatten(0, 1))

    def step(self, tokens: Tensor, cache: KVCache, slots: ActiveSlots) -> Tensor:
        positions = slots.positions[:, None]
        x = self._place(self.target_embedding(tokens), positions, self.target_positions, self.target_norm)
        waves = sinusoids(positions, self._head_width) if self.config.positions == "rotary" else None
        past = SlotMask(slots, cache.distances[0], backpointers=cache.backpointers, waves=waves)
        across = SlotMask(slots, cache.distances[1], source_lengths=cache.source_lengths)
        if self.fused_decoder:
            return self._finish(self.fused_decoder(x, past, Caches(cache.self_kv, cache.cross_kv, across)))
        for layer, own, source in zip(self.decoder, cache.self_kv, cache.cross_kv, strict=True):
            x = layer(x, source, past, across, own)
        return self._finish(x)

    def _read(self, states: Tensor) -> list[Tensor]:
        """Each decoder layer's keys and values for the source."""
        return [cast(DecoderLayer, layer).cross_attention.keys_and_values(states) for layer in self.decoder]

    def _place(self, x: Tensor, positions: Tensor, table: nn.Embedding | None, norm: nn.Module | None) -> Tensor:
        config = self.config
        scale = config.width**0.5 if config.scale_embedding else 1.0
        if config.positions == "sinusoid":
            x = torch.add(sinusoids(positions, config.width).to(x.dtype), x, alpha=scale)
        elif table:  # a rejected guess, or a row that has finished, may run past the table's end
            x = torch.add(table(positions.clamp(max=config.max_positions - 1)), x, alpha=scale)
        elif config.scale_embedding:
            x = x * scale
        return dropout(norm(x) if norm else x, config.dropout if self.training else 0.0)

    def _finish(self, x: Tensor) -> Tensor:
        x = self.decoder_norm(x)
        return x * self.config.width**-0.5 if self.config.scale_output else x

    def _within(
        self,
        visible: Tensor | None,
        queries: Tensor,
        learned: RelativePositionBias | None,
        beams: int = 1,
        sides: Sides | Spans | None = None,
    ) -> Mask:
        config = self.config
        if learned:
            return Mask(visible, DistanceScores(learned(), queries, beams), sides)
        if config.positions == "rotary":
            waves = sinusoids(queries, self._head_width)
            return Mask(visible, sides=sides, waves=sides.queries.pack(waves) if isinstance(sides, Sides) else waves)
        if visible is None:
            return Mask(sides=sides)
        return replace(self._fade(visible, queries, visible.size(2) // beams, SELF_ATTENTION_SLOPE, beams), sides=sides)

    def _across(self, memory: Memory, queries: Tensor, target_length: int) -> Mask:
        return self._fade(memory.mask[:, None], queries, max(target_length, memory.mask.size(1)), CROSS_ATTENTION_SLOPE)

    def _fade(self, visible: Tensor, queries: Tensor, reach: int, steepest: float, beams: int = 1) -> Mask:
        if self.config.positions != "distance":
            return Mask(visible)
        table = alibi_table(reach, self.config.heads, steepest, visible.device)
        return Mask(visible, DistanceScores(table, queries, beams))


_TOKENS_PER_SLICE = 768  # few enough to stay in the cache, and enough to pay for reading the weights


def in_slices(encode: Callable[[Tensor, Tensor], Tensor], source: Tensor, mask: Tensor) -> Tensor:
    """`encode(source, mask)` at the real tokens. A batch is sorted by length, so a slice of it has little padding."""
    is_large = len(source) > 1 and source.numel() > _TOKENS_PER_SLICE
    if not (is_large and source.is_cpu and torch.is_inference_mode_enabled()):
        return encode(source, mask)
    lengths, states = mask.sum(1).numpy(), None
    for rows in np.array_split(np.arange(len(source)), min(lengths.sum() // _TOKENS_PER_SLICE + 1, len(source))):
        part = slice(rows[0], rows[-1] + 1), slice(lengths[rows].max())
        encoded = encode(source[part], mask[part])
        if states is None:
            states = encoded.new_zeros(*source.shape, encoded.size(2))
        states[part] = encoded
    assert states is not None
    return states
