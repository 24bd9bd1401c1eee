"""A recurrent encoder-decoder with Luong's general attention and input feeding (Luong et al., 2015)."""

from typing import Any

import torch
from torch import Tensor, nn

from nmt.data.tokenizers.vocabulary import Vocabulary, token_ids
from nmt.models.config import LSTMConfig
from nmt.models.contract import Decoded, Model
from nmt.models.layers.attention_hook import current
from nmt.models.layers.blocks import Projection
from nmt.models.layers.embeddings import embed_tokens, embedding, embeddings
from nmt.models.layers.head import output_head
from nmt.models.state import DecodeState, Memory
from nmt.ops.activation import dropout
from nmt.ops.cpu.repeated_linear import RepeatedLinear
from nmt.ops.linear import linear
from nmt.ops.recurrent import cell, layer_weights, run_bidirectional, run_unidirectional, state_parts


class LuongAttention:
    """Attention over one batch's source. Rows are its sentences' beams, and hidden states are [rows, ..., width]."""

    def __init__(self, memory: Memory, combine: Tensor, dropout_rate: float) -> None:
        self._score, self._context = RepeatedLinear(memory.extras["keys"]), RepeatedLinear(memory.states.mT)
        self._combine, self._dropout_rate = RepeatedLinear(combine), dropout_rate
        self._padding = ~memory.mask[:, None]

    def __call__(self, hidden: Tensor) -> Tensor:
        queries = hidden.reshape(len(self._padding), -1, hidden.size(-1)).contiguous()
        weights = self._score(queries).masked_fill(self._padding, -torch.inf).softmax(2)
        if current.hook:
            current.hook(True, lambda: weights[:, None])
        attended = self._combine(torch.cat([self._context(weights), queries], dim=2).flatten(0, 1)).tanh()
        return dropout(attended, self._dropout_rate).unflatten(0, hidden.shape[:-1])


class LSTM(Model):
    is_capturable = is_thread_safe = True

    def __init__(self, source: Vocabulary, target: Vocabulary, joint: bool, **options: Any) -> None:
        super().__init__()
        self.config = config = LSTMConfig(**options)
        width, embedding_width = config.width, config.embedding_width
        attended = embedding_width if config.tied_output else width
        self.target_embedding, self.source_embedding = embeddings(target, source, embedding_width, joint)
        self.encoder = self._rnn(width // 2, config.encoder_layers, bidirectional=True)
        self.decoder = self._rnn(width, config.decoder_layers, bidirectional=False)
        self.bridge = nn.Linear(width, config.decoder_layers * state_parts(self.decoder) * width)
        self.keys = Projection(width, width)
        self.combine = nn.Linear(2 * width, attended, bias=False)
        gates = len(layer_weights(self.decoder)[0][0])
        self.feed = nn.Linear(attended, gates, bias=False) if config.input_feeding else None
        output = self.target_embedding if config.tied_output else embedding(target.size, width)
        self.head = output_head(config.copy, joint, output.weight, nn.Parameter(torch.zeros(target.size)), width)

    def encode(self, source: Tensor, mask: Tensor) -> Memory:
        x = self._embed(self.source_embedding, source, self.config.source_word_dropout)
        states = run_bidirectional(self.encoder, x, mask).contiguous()
        # Luong's score is (W h) . m. Written as h . (W' m), its GEMM runs once, here.
        return Memory(token_ids(source), mask, states, {"keys": self.keys(states)})

    def decode(self, target: Tensor, mask: Tensor, memory: Memory) -> Decoded:
        return Decoded(self._run(target, *self._initial_state(memory), memory)[0])

    def start(self, memory: Memory, beams: int) -> DecodeState:
        state = DecodeState(memory, beams)
        for name, tensor in zip(("recurrent", "attended"), self._initial_state(memory), strict=True):
            state.per_beam[name] = tensor[:, None].expand(-1, beams, *tensor.shape[1:])
        return state

    def advance(self, tokens: Tensor, state: DecodeState) -> Tensor:
        state.extend(tokens.size(2))
        recurrent, attended = (state.per_beam[name].flatten(0, 1) for name in ("recurrent", "attended"))
        outputs = self._run(tokens.flatten(0, 1), recurrent, attended, state.memory)
        hidden, recurrent = (tensor.unflatten(0, tokens.shape[:2]) for tensor in outputs)
        state.per_beam = {"recurrent": recurrent, "attended": hidden[:, :, -1]}
        return hidden

    def _initial_state(self, memory: Memory) -> tuple[Tensor, Tensor]:
        """Bridge the encoder's final states to [sentences, layers, parts, width]. The first fed attention is zero."""
        forward, backward = memory.states.chunk(2, dim=2)
        last = forward.take_along_dim(memory.mask.sum(1)[:, None, None] - 1, dim=1)[:, 0]
        recurrent = self.bridge(torch.cat([last, backward[:, 0]], dim=1)).tanh()
        attended = recurrent.new_zeros(len(recurrent), self.combine.out_features)
        return recurrent.unflatten(1, (self.config.decoder_layers, -1, self.config.width)), attended

    def _run(self, tokens: Tensor, recurrent: Tensor, attended: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """Return the hidden states for tokens [rows, length], and the recurrent state after them."""
        x = self._embed(self.target_embedding, tokens, self.config.target_word_dropout)
        recurrent = recurrent.movedim(0, 2)
        attention = LuongAttention(memory, self.combine.weight, self._dropout_rate)
        if self.feed is None:
            outputs, recurrent = run_unidirectional(self.decoder, x, recurrent)
            hidden = attention(outputs)
        else:
            hidden, recurrent = self._run_with_input_feeding(x, recurrent, attended, self.feed.weight, attention)
        return hidden, recurrent.movedim(2, 0)

    def _run_with_input_feeding(
        self, x: Tensor, recurrent: Tensor, attended: Tensor, feed: Tensor, attention: LuongAttention
    ) -> tuple[Tensor, Tensor]:
        """Each step reads the previous attention output, so this loops. The tokens are projected before the loop."""
        first, *upper = weights = layer_weights(self.decoder)
        from_tokens = linear(x.transpose(0, 1), first[0], first[2])
        from_below = [RepeatedLinear(feed), *(RepeatedLinear(layer[0], layer[2]) for layer in upper)]
        from_state = [RepeatedLinear(layer[1], layer[3]) for layer in weights]
        states, hidden = [list(layer) for layer in recurrent], []
        for from_token in from_tokens:
            for layer, state in enumerate(states):
                if layer == 0:
                    from_input = from_below[0](attended) + from_token
                else:
                    from_input = from_below[layer](dropout(states[layer - 1][0], self._dropout_rate))
                state[:] = cell(from_input, from_state[layer](state[0]), state)
            hidden.append(attended := attention(states[-1][0]))
        return torch.stack(hidden, dim=1), torch.stack([torch.stack(state) for state in states])

    def _rnn(self, width: int, layers: int, bidirectional: bool) -> nn.RNNBase:
        cls = nn.LSTM if self.config.cell == "lstm" else nn.GRU
        between_layers = self.config.dropout if layers > 1 else 0.0
        return cls(self.config.embedding_width, width, layers, dropout=between_layers, bidirectional=bidirectional)

    def _embed(self, table: nn.Embedding, tokens: Tensor, word_dropout: float) -> Tensor:
        return embed_tokens(table, tokens, word_dropout) * self.config.embedding_width**0.5

    @property
    def _dropout_rate(self) -> float:
        return self.config.dropout if self.training else 0.0
