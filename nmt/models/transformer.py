"""The Transformer (Vaswani et al., 2017). With the right options it is also Marian, NLLB, T5 or BART."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from nmt.data.tokenizers.vocabulary import Vocabulary, token_ids
from nmt.models.config import TransformerConfig
from nmt.models.contract import ContinuousBatchingModel, Decoded
from nmt.models.kv_cache import CacheShape, KVCache
from nmt.models.layers.blocks import BackendModule, BlockOptions
from nmt.models.layers.distance_bias import CROSS_SLOPE, SELF_SLOPE, NeighborMixing, RelativePositionBias, alibi_table
from nmt.models.layers.embeddings import cached_sinusoids, embed_tokens, embedding, embeddings, sinusoids
from nmt.models.layers.head import SoftmaxHead, output_head
from nmt.models.layers.transformer_layers import DecoderLayer, EncoderLayer, are_stock_layers, cross_attention_of
from nmt.models.overrides import is_stock, overrides
from nmt.models.state import DecodeState, Memory
from nmt.ops.activation import dropout
from nmt.ops.attention import DistanceBias, Mask
from nmt.ops.autograd import cast_once
from nmt.ops.backend import DecoderCaches, Stack
from nmt.ops.cached_attention import ActiveSlots, SlotMask
from nmt.ops.varlen import LayoutPair, VarlenRanges, layout_for

_TOKENS_PER_SLICE = 768  # small enough to stay in the CPU cache, large enough to amortize reading the weights
_ENCODER_METHODS = ("encode", "_encode", "_add_position", "_self_mask")
_DECODER_METHODS = (
    *("start", "advance", "_advance_layers", "new_cache", "prefill", "step"),
    *("_cross_kv", "_embed_target", "_add_position", "_final_norm", "_self_mask", "_cross_mask"),
)


class Transformer(ContinuousBatchingModel, BackendModule):
    """`options` are those of `TransformerConfig`. A subclass keeps the fast paths of the parts that it leaves alone."""

    head: SoftmaxHead
    is_capturable = is_thread_safe = True
    fused_encoder: Stack | None = None  # set by `use_backend`; these replace the loops over layers
    fused_decoder: Stack | None = None

    def __init__(self, source: Vocabulary, target: Vocabulary, joint: bool, **options: Any) -> None:
        super().__init__()
        self.config = config = TransformerConfig(**options)
        width, new_norm = config.width, BlockOptions.from_config(config).new_norm
        self._head_width = config.head_width or width // config.heads
        is_shared = joint and config.shared_embeddings
        self.target_embedding, self.source_embedding = embeddings(target, source, width, is_shared)
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.encoder_norm = nn.Identity() if config.post_norm else new_norm(width)
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.decoder_norm = nn.Identity() if config.post_norm else new_norm(width)
        output = self.target_embedding if config.tied_output else embedding(target.size, width)
        bias = nn.Parameter(torch.zeros(target.size)) if config.output_bias else None
        self.head = output_head(config.copy, joint, output.weight, bias, width)
        self.neighbours = nn.ModuleList(NeighborMixing(width) for _ in self.encoder if config.positions == "distance")
        self.source_positions, self.target_positions = (
            embedding(config.max_positions, width) if config.positions == "learned" else None for _ in range(2)
        )
        self.source_norm, self.target_norm = (new_norm(width) if config.embedding_norm else None for _ in range(2))
        sizes = (config.relative_buckets, config.relative_reach, config.heads)
        self.encoder_distances, self.decoder_distances = (
            RelativePositionBias(*sizes, causal) if config.positions == "relative" else None for causal in (False, True)
        )

    @property
    def has_custom_encoder(self) -> bool:
        others = self.source_embedding, self.source_positions, self.source_norm, self.encoder_distances
        is_same = are_stock_layers(self.encoder, self.config) and is_stock(self.encoder_norm, self.neighbours, *others)
        return overrides(self, Transformer, *_ENCODER_METHODS) or not is_same

    @property
    def has_custom_decoder(self) -> bool:
        """Whether a search's steps run a user's code."""
        others = self.target_embedding, self.target_positions, self.target_norm, self.decoder_distances
        is_same = are_stock_layers(self.decoder, self.config) and is_stock(self.decoder_norm, self.head, *others)
        return overrides(self, Transformer, *_DECODER_METHODS) or not is_same

    @property
    def is_unchanged(self) -> bool:
        """Whether no user's code runs, in training either."""
        trains_alike = not overrides(self, Transformer, "decode", "forward")
        return trains_alike and not (self.has_custom_encoder or self.has_custom_decoder)

    @property
    def supports_varlen(self) -> bool:
        return self.is_unchanged and not (self.neighbours or self.head.reads_memory)

    @property
    def supports_trees(self) -> bool:
        return not self.has_custom_decoder

    def encode(self, source: Tensor, mask: Tensor) -> Memory:
        return Memory(token_ids(source), mask, _encode_in_slices(self._encode, source, mask))

    def _encode(self, source: Tensor, mask: Tensor) -> Tensor:
        vectors = embed_tokens(self.source_embedding, source, self.config.source_word_dropout)
        may_unpad = torch.is_grad_enabled() and not self.neighbours and self._may_unpad(self.encoder, self.encoder_norm)
        layout = layout_for(mask, may_unpad)
        positions, layouts = layout.positions, layout.attend_to(layout)
        x = layout.unpad(self._add_position(vectors, positions, self.source_positions, self.source_norm))
        self_mask = self._self_mask(layout.visible(), positions, self.encoder_distances, layouts=layouts)
        if self.fused_encoder:
            return self.encoder_norm(self.fused_encoder(x, self_mask))
        for index, layer in enumerate(self.encoder):
            x = layer(self.neighbours[index](x, mask) if self.neighbours else x, self_mask)
        return layout.pad(self.encoder_norm(x))

    def decode(self, target: Tensor, mask: Tensor, memory: Memory) -> Decoded:
        memory, may_unpad = self._right_padded(memory), self._may_unpad(self.decoder, self.decoder_norm)
        layout, source_layout = layout_for(mask, may_unpad), layout_for(memory.mask, may_unpad)
        positions = layout.positions
        x = layout.unpad(self._embed_target(target, positions, self.config.target_word_dropout))
        visible, layouts = layout.visible(is_causal=True), layout.attend_to(layout, is_causal=True)
        self_mask = self._self_mask(visible, positions, self.decoder_distances, layouts=layouts)
        if may_unpad and not self_mask.bias:
            self_mask = replace(self_mask, visible=None)  # None selects causal kernels
        cross_mask = self._cross_mask(memory, positions, target.size(1))
        cross_mask = replace(cross_mask, layouts=layout.attend_to(source_layout))
        sources = self._cross_kv(cast_once(source_layout.unpad(memory.states)))
        for layer, cross_kv in zip(self.decoder, sources, strict=True):
            x = layer(x, cross_kv, self_mask, cross_mask)
        return Decoded(layout.pad(self._final_norm(x)))

    def start(self, memory: Memory, beams: int) -> DecodeState:
        state = DecodeState(self._right_padded(memory), beams)
        state.per_sentence = dict(enumerate(self._cross_kv(state.memory.states)))
        return state

    def advance(self, tokens: Tensor, state: DecodeState) -> Tensor:
        # A sentence's beams become queries over its shared keys: [sentences, beams * count, width].
        positions, visible = state.extend(tokens.size(2))[:, None].expand_as(tokens).flatten(1), state.visible()
        x = self._embed_target(tokens.flatten(1), positions)
        self_mask = self._self_mask(visible, positions, self.decoder_distances, state.beams)
        cross_mask = self._cross_mask(state.memory, positions, visible.size(2) // state.beams)
        return self._final_norm(self._advance_layers(x, state, self_mask, cross_mask)).view(*tokens.shape, -1)

    def _advance_layers(self, x: Tensor, state: DecodeState, self_mask: Mask, cross_mask: Mask) -> Tensor:
        layers, entry = range(len(self.decoder)), (2, self.config.heads, self._head_width)
        if self.fused_decoder:
            self_kv = [state.kv_buffer(index, entry, self.backend.cache_dtype) for index in layers]
            cross_kv = [state.per_sentence[index] for index in layers]
            return self.fused_decoder(x, self_mask, DecoderCaches(self_kv, cross_kv, cross_mask, state.write_rows))
        for index, layer in enumerate(self.decoder):
            x = layer(x, state.per_sentence[index], self_mask, cross_mask, partial(state.remember, index))
        return x

    def cache_shape(self) -> CacheShape | None:
        if self.has_custom_decoder:  # `step` would bypass it, or hand it slots and not sentences
            return None
        first = cast(DecoderLayer, self.decoder[0]).self_attention.key_value
        dtype = self.backend.cache_dtype if first.prepacked else first.weight.dtype
        return CacheShape(len(self.decoder), self.config.heads, self._head_width, dtype)

    def new_cache(self, shape: CacheShape, backpointers: Tensor) -> KVCache:
        if self.config.positions == "distance":
            table = partial(alibi_table, backpointers.size(2), shape.heads, device=backpointers.device)
            return KVCache(shape, backpointers, (table(SELF_SLOPE), table(CROSS_SLOPE)))
        return KVCache(shape, backpointers, (self.decoder_distances() if self.decoder_distances else None, None))

    def prefill(self, cache: KVCache, slots: Tensor, memory: Memory) -> None:
        memory = self._right_padded(memory)
        rows = cache.assign_slots(slots, memory.mask)
        for layer, stored in zip(self.decoder, cache.cross_kv, strict=True):
            kv = cast(DecoderLayer, layer).cross_attention.keys_and_values(memory.states)
            self.backend.copy_rows(stored.flatten(0, 2), rows, kv.flatten(0, 1))

    def step(self, tokens: Tensor, cache: KVCache, slots: ActiveSlots) -> Tensor:
        positions = slots.positions[:, None]
        x = self._embed_target(tokens, positions)
        sin_cos = sinusoids(positions, self._head_width) if self.config.positions == "rotary" else None
        self_mask = SlotMask(slots, cache.bias_tables[0], backpointers=cache.backpointers, sin_cos=sin_cos)
        cross_mask = SlotMask(slots, cache.bias_tables[1], source_lengths=cache.source_lengths)
        if self.fused_decoder:
            caches = DecoderCaches(cache.self_kv, cache.cross_kv, cross_mask)
            return self._final_norm(self.fused_decoder(x, self_mask, caches))
        for layer, self_kv, cross_kv in zip(self.decoder, cache.self_kv, cache.cross_kv, strict=True):
            x = layer(x, cross_kv, self_mask, cross_mask, self_kv)
        return self._final_norm(x)

    def _may_unpad(self, layers: nn.ModuleList, norm: nn.Module) -> bool:
        """A user's layers get one sentence in each row, and an explicit mask."""
        return are_stock_layers(layers, self.config) and is_stock(norm)

    def _right_padded(self, memory: Memory) -> Memory:
        """The kernels take each source's length, and not its mask."""
        return memory.right_padded() if overrides(self, Transformer, "encode") else memory

    def _cross_kv(self, states: Tensor) -> list[Tensor]:
        """Each decoder layer's keys and values for the source."""
        return [cross_attention_of(layer).keys_and_values(states) for layer in self.decoder]

    def _embed_target(self, tokens: Tensor, positions: Tensor, word_dropout: float = 0.0) -> Tensor:
        vectors = embed_tokens(self.target_embedding, tokens, word_dropout)
        return self._add_position(vectors, positions, self.target_positions, self.target_norm)

    def _add_position(self, x: Tensor, positions: Tensor, table: nn.Embedding | None, norm: nn.Module | None) -> Tensor:
        config = self.config
        scale = config.width**0.5 if config.scale_embedding else 1.0
        if config.positions.endswith("sinusoid"):
            encode = cached_sinusoids if self.fused_decoder else sinusoids  # only the CPU kernels fuse
            encodings = encode(positions, config.width, like_fairseq=config.positions == "fairseq_sinusoid")
            x = torch.add(encodings.to(x.dtype), x, alpha=scale)
        elif table:  # a rejected draft token or a finished row may be past the end of the table
            x = torch.add(table(positions.clamp(max=config.max_positions - 1)), x, alpha=scale)
        elif config.scale_embedding:
            x = x * scale
        return dropout(norm(x) if norm else x, config.dropout if self.training else 0.0)

    def _final_norm(self, x: Tensor) -> Tensor:
        x = self.decoder_norm(x)
        return x * self.config.width**-0.5 if self.config.scale_output else x

    def _self_mask(
        self,
        visible: Tensor | None,
        queries: Tensor,
        learned: RelativePositionBias | None,
        beams: int = 1,
        layouts: LayoutPair | VarlenRanges | None = None,
    ) -> Mask:
        config = self.config
        if learned:
            return Mask(visible, DistanceBias(learned(), queries, beams), layouts)
        if config.positions == "rotary":
            sin_cos = sinusoids(queries, self._head_width)
            sin_cos = layouts.queries.unpad(sin_cos) if isinstance(layouts, LayoutPair) else sin_cos
            return Mask(visible, layouts=layouts, sin_cos=sin_cos)
        if config.positions == "distance" and visible is not None:
            table = alibi_table(visible.size(2) // beams, config.heads, SELF_SLOPE, visible.device)
            return Mask(visible, DistanceBias(table, queries, beams), layouts)
        return Mask(visible, layouts=layouts)

    def _cross_mask(self, memory: Memory, queries: Tensor, target_length: int) -> Mask:
        visible = memory.mask[:, None]
        if self.config.positions != "distance":
            return Mask(visible)
        table = alibi_table(max(target_length, visible.size(2)), self.config.heads, CROSS_SLOPE, visible.device)
        return Mask(visible, DistanceBias(table, queries))


def _encode_in_slices(encode: Callable[[Tensor, Tensor], Tensor], source: Tensor, mask: Tensor) -> Tensor:
    """Run `encode` on a few sentences at a time, for CPU inference. Batches are sorted, so slices have less padding."""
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
