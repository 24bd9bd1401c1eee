"""The Universal Transformer (Dehghani et al., 2019): one encoder layer and one decoder layer, each run many times."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nmt.data.tokenizers.vocabulary import Vocabulary, token_ids
from nmt.models.config import UniversalConfig
from nmt.models.contract import Decoded, Model
from nmt.models.layers.act import ACTState
from nmt.models.layers.attention import CrossAttention, SelfAttention
from nmt.models.layers.blocks import DEFAULT_OPTIONS, FeedForward
from nmt.models.layers.convolution import ConvolutionBlock
from nmt.models.layers.embeddings import embed_tokens, embedding, embeddings, sinusoids
from nmt.models.layers.head import output_head
from nmt.models.state import DecodeState, Memory
from nmt.ops.activation import dropout
from nmt.ops.attention import Mask
from nmt.ops.varlen import PaddedLayout, VarlenLayout, layout_for

LayerFn = Callable[[Tensor, int], Tensor]  # applies the shared blocks to hidden states, at the given step


class UniversalStack(nn.Module):
    """The encoder's or the decoder's shared blocks, and the loop over steps."""

    def __init__(self, config: UniversalConfig, steps: int, causal: bool) -> None:
        super().__init__()
        self.width, self.steps = config.width, 2 * steps if config.act else steps
        self.self_attention = SelfAttention(config)
        sizes = (config.width, config.feed_forward, config.dropout, config.activation_dropout)
        self.transition = FeedForward(config) if config.transition == "dense" else ConvolutionBlock(*sizes, causal)
        self.step_signal = embedding(self.steps, config.width) if config.step_signal == "learned" else None
        self.halting_unit = nn.Linear(config.width, 1) if config.act else None
        if self.halting_unit:
            nn.init.ones_(self.halting_unit.bias)
        self.norm = DEFAULT_OPTIONS.new_norm(config.width)

    def forward(
        self, x: Tensor, positions: Tensor, layer: LayerFn, layout: PaddedLayout | VarlenLayout | None
    ) -> tuple[Tensor, ACTState | None]:
        """With ACT, a CPU leaves the loop once all tokens have halted. On a GPU, that check would need a sync.

        Incremental decoding has no layout, and runs every step, because later tokens may attend to these at any step.
        """
        position_signal, mask = sinusoids(positions, self.width).to(x.dtype), layout.mask if layout else None
        if layout:
            x, position_signal = layout.unpad(x), layout.unpad(position_signal)
        act = ACTState(x, mask) if self.halting_unit else None
        for index, step_signal in enumerate(self._step_signals(x)):
            step_input = x + (position_signal + step_signal)
            x = layer(step_input, index)
            if act and self.halting_unit:
                act.add(x, self.halting_unit(step_input), is_last=index == self.steps - 1)
                if mask is not None and x.is_cpu and not act.running.any():
                    break
        x = self.norm(act.output if act else x)
        return layout.pad(x) if layout else x, act

    def apply_transition(
        self, x: Tensor, mask: Tensor | None = None, state: DecodeState | None = None, step: int = 0
    ) -> Tensor:
        """Only the convolutional transition needs the arguments after `x`."""
        return self.transition(x) if isinstance(self.transition, FeedForward) else self.transition(x, mask, state, step)

    def _step_signals(self, like: Tensor) -> Tensor:
        if self.step_signal:
            return self.step_signal.weight * self.width**0.5
        return sinusoids(torch.arange(self.steps, device=like.device), self.width).to(like.dtype)


class UniversalTransformer(Model):
    is_capturable = is_thread_safe = True

    def __init__(self, source: Vocabulary, target: Vocabulary, joint: bool, **options: Any) -> None:
        super().__init__()
        self.config = config = UniversalConfig(**options)
        self.target_embedding, self.source_embedding = embeddings(target, source, config.width, joint)
        self.encoder = UniversalStack(config, config.encoder_steps, causal=False)
        self.decoder = UniversalStack(config, config.decoder_steps, causal=True)
        self.cross_attention = CrossAttention(config)
        self.head = output_head(config.copy, joint, self.target_embedding.weight, None, config.width)

    @property
    def supports_varlen(self) -> bool:
        return type(self) is UniversalTransformer and self._may_unpad and not self.head.reads_memory

    @property
    def _may_unpad(self) -> bool:
        """Convolutions and ACT need each sentence in a row of its own."""
        return self.config.transition == "dense" and not self.config.act

    def encode(self, source: Tensor, mask: Tensor) -> Memory:
        layout = layout_for(mask, self._may_unpad)
        self_mask = Mask(layout.visible(), layouts=layout.attend_to(layout))

        def layer(x: Tensor, index: int) -> Tensor:
            return self.encoder.apply_transition(self.encoder.self_attention(x, self_mask), mask)

        x = self._embed(self.source_embedding, source, self.config.source_word_dropout)
        states, act = self.encoder(x, layout.positions, layer, layout)
        # Each sentence's mean steps and mean cost, which `decode` reports.
        return Memory(
            token_ids(source), mask, states, {"ponder": act.totals() / mask.sum(1, keepdim=True)} if act else {}
        )

    def decode(self, target: Tensor, mask: Tensor, memory: Memory) -> Decoded:
        layout, source_layout = layout_for(mask, self._may_unpad), layout_for(memory.mask, self._may_unpad)
        cross_kv = self.cross_attention.keys_and_values(source_layout.unpad(memory.states))  # the same at every step
        self_mask = Mask(layouts=layout.attend_to(layout, is_causal=True))
        cross_mask = Mask(source_layout.visible(), layouts=layout.attend_to(source_layout))

        def layer(x: Tensor, index: int) -> Tensor:
            x = self.decoder.self_attention(x, self_mask)
            return self.decoder.apply_transition(self.cross_attention(x, cross_kv, cross_mask))

        x = self._embed(self.target_embedding, target, self.config.target_word_dropout)
        hidden, act = self.decoder(x, layout.positions, layer, layout)
        if not act:
            return Decoded(hidden)
        # The trainer divides by the target tokens, so weight each source by its target's length.
        encoder_steps, encoder_cost = (memory.extras["ponder"] * mask.sum(1, keepdim=True)).sum(0)
        decoder_steps, decoder_cost = act.totals().sum(0)
        metrics = {"encoder_steps": encoder_steps, "decoder_steps": decoder_steps}
        return Decoded(hidden, self.config.ponder_cost * (encoder_cost + decoder_cost), metrics)

    def start(self, memory: Memory, beams: int) -> DecodeState:
        state = DecodeState(memory, beams)
        state.per_sentence["source"] = self.cross_attention.keys_and_values(memory.states)
        return state

    def advance(self, tokens: Tensor, state: DecodeState) -> Tensor:
        positions = state.extend(tokens.size(2)).repeat(1, state.beams)  # [sentences, beams * count]
        cross_kv = state.per_sentence["source"]
        self_mask, cross_mask = Mask(state.visible()), Mask(state.memory.mask[:, None])

        def layer(x: Tensor, index: int) -> Tensor:
            # The weights are shared, but each step has its own keys and values.
            x = self.decoder.self_attention(x, self_mask, partial(state.remember, index))
            return self.decoder.apply_transition(self.cross_attention(x, cross_kv, cross_mask), None, state, index)

        hidden, _ = self.decoder(self._embed(self.target_embedding, tokens.flatten(1)), positions, layer, None)
        return hidden.unflatten(1, tokens.shape[1:])

    def _embed(self, table: nn.Embedding, tokens: Tensor, word_dropout: float = 0.0) -> Tensor:
        vectors = embed_tokens(table, tokens, word_dropout)
        return dropout(vectors * self.config.width**0.5, self.config.dropout if self.training else 0.0)
