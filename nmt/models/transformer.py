"""A pre-norm Transformer with tied embeddings."""

from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from nmt.data.tokenizer import Vocabulary
from nmt.models.config import TransformerConfig
from nmt.models.contract import Decoded, Model
from nmt.models.copying import output_head
from nmt.models.layers import CrossAttention, FeedForward, Remember, SelfAttention, embeddings, look_up, sinusoids
from nmt.models.nearness import ACROSS_SIDES, WITHIN_A_SIDE, Neighbours, fading
from nmt.models.state import DecodeState, Memory
from nmt.ops.dropout import dropout


class EncoderLayer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.self_attention = SelfAttention(config.width, config.heads, config.dropout, config.attention_dropout)
        self.feed_forward = FeedForward(config.width, config.feed_forward, config.dropout, config.activation_dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.feed_forward(self.self_attention(x, mask))


class DecoderLayer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.self_attention = SelfAttention(config.width, config.heads, config.dropout, config.attention_dropout)
        self.cross_attention = CrossAttention(config.width, config.heads, config.dropout, config.attention_dropout)
        self.feed_forward = FeedForward(config.width, config.feed_forward, config.dropout, config.activation_dropout)

    def forward(
        self,
        x: Tensor,
        source: Tensor,
        source_mask: Tensor,
        visible: Tensor | None = None,
        remember: Remember | None = None,
    ) -> Tensor:
        x = self.self_attention(x, visible, remember)
        return self.feed_forward(self.cross_attention(x, source, source_mask))


class Transformer(Model):
    def __init__(self, config: TransformerConfig, source: Vocabulary, target: Vocabulary, joint: bool) -> None:
        super().__init__()
        self.config = config
        self.target_embedding, self.source_embedding = embeddings(target.size, source.size, config.width, joint)
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.encoder_norm = nn.LayerNorm(config.width)
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.decoder_norm = nn.LayerNorm(config.width)
        self.head = output_head(config, joint, self.target_embedding.weight, None, config.width)
        self._by_distance = config.positions == "distance"
        self.neighbours = nn.ModuleList(Neighbours(config.width) for _ in self.encoder if self._by_distance)

    def encode(self, source: Tensor, mask: Tensor) -> Memory:
        vectors = look_up(self.source_embedding, source, self.config.source_word_dropout)
        positions = torch.arange(source.size(1), device=source.device)
        x, visible = self._place(vectors, positions), self._fade(mask[:, None], positions, WITHIN_A_SIDE)
        for index, layer in enumerate(self.encoder):
            x = layer(self.neighbours[index](x, mask) if self._by_distance else x, visible)
        return Memory(source, mask, self.encoder_norm(x))

    def decode(self, target: Tensor, mask: Tensor, memory: Memory) -> Decoded:
        # Padding is on the right, so causal attention hides it without the mask.
        vectors = look_up(self.target_embedding, target, self.config.target_word_dropout)
        positions = torch.arange(target.size(1), device=target.device)
        x, source_mask = self._place(vectors, positions), self._fade(memory.mask[:, None], positions, ACROSS_SIDES)
        past = (
            self._fade(positions <= positions[None, :, None], positions, WITHIN_A_SIDE) if self._by_distance else None
        )
        for layer, source in zip(self.decoder, self._read(memory), strict=True):
            x = layer(x, source, source_mask, past)
        return Decoded(self.decoder_norm(x))

    def start(self, memory: Memory, beams: int) -> DecodeState:
        state = DecodeState(memory, beams)
        state.per_sentence = dict(enumerate(self._read(memory)))
        return state

    def advance(self, tokens: Tensor, state: DecodeState) -> Tensor:
        positions = state.extend(tokens.size(2))
        # A sentence's beams are so many queries over its keys: [sentences, beams * count, width].
        x = self._place(self.target_embedding(tokens), positions[:, None]).flatten(1, 2)
        source_mask, visible = state.memory.mask[:, None], state.visible()
        if self._by_distance:
            queries = positions.repeat(1, state.beams)
            source_mask = self._fade(source_mask, queries, ACROSS_SIDES)
            visible = self._fade(visible, queries, WITHIN_A_SIDE, state.beams)
        for index, layer in enumerate(self.decoder):
            x = layer(x, state.per_sentence[index], source_mask, visible, partial(state.remember, index))
        return self.decoder_norm(x).unflatten(1, tokens.shape[1:])

    def _read(self, memory: Memory) -> list[Tensor]:
        """Each decoder layer's keys and values for the source."""
        return [cast(DecoderLayer, layer).cross_attention.keys_and_values(memory.states) for layer in self.decoder]

    def _place(self, vectors: Tensor, positions: Tensor) -> Tensor:
        width = self.config.width
        if self._by_distance:
            x = vectors * width**0.5
        else:
            x = torch.add(sinusoids(positions, width).to(vectors.dtype), vectors, alpha=width**0.5)
        return dropout(x, self.config.dropout if self.training else 0.0)

    def _fade(self, visible: Tensor, queries: Tensor, steepest: float, keys_per_position: int = 1) -> Tensor:
        if not self._by_distance:
            return visible
        keys = torch.arange(visible.size(2), device=visible.device) // keys_per_position
        return fading(visible, queries, keys, self.config.heads, steepest)
