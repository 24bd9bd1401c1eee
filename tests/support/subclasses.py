"""Subclasses of nmt.Transformer, each with one kind of change that a researcher makes."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

import nmt


class Unchanged(nmt.Transformer):
    pass


class GatedEncoder(nmt.Transformer):
    def __init__(self, source, target, joint, gain=0.0, **options):
        super().__init__(source, target, joint, **options)
        self.gate = nn.Parameter(torch.full((self.config.width,), gain))

    def encode(self, source, mask):
        memory = super().encode(source, mask)
        return replace(memory, states=memory.states + self.gate * memory.states.tanh())


class AppendsSlots(nmt.Transformer):
    """Its memory is longer than the source, and has its padding in the middle."""

    def __init__(self, *arguments, slots=3, **options):
        super().__init__(*arguments, **options)
        self.slots = nn.Parameter(torch.randn(slots, self.config.width))

    def encode(self, source, mask):
        states = torch.cat([super().encode(source, mask).states, self.slots.expand(len(source), -1, -1)], dim=1)
        return nmt.Memory(source, F.pad(mask, (0, len(self.slots)), value=True), states)


class ChangesDecode(nmt.Transformer):
    def decode(self, target, mask, memory):
        hidden = super().decode(target, mask, memory).hidden
        return nmt.Decoded(hidden - 0.5 * hidden.cumsum(1).tanh())


class AddsLoss(nmt.Transformer):
    advance = nmt.Transformer.advance

    def decode(self, target, mask, memory):
        hidden = super().decode(target, mask, memory).hidden
        return nmt.Decoded(hidden, (hidden.square().mean(2) * mask).sum())


class _Editing(nmt.Transformer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.edit(self.config)


class _Smoothing(nmt.EncoderLayer):
    def forward(self, x, mask):
        return super().forward(x, mask) + x[:, :1]  # which needs a sentence in each row


class _Halved(nmt.FeedForward):
    def forward(self, x):
        return (super().forward(x) + x) / 2


class _Sigmoid(nmt.CrossAttention):
    def attend(self, query, kv, mask):
        scores = torch.einsum("sqhw,skhw->shqk", query, kv[:, :, 0])
        return torch.einsum("shqk,skhw->sqhw", scores.sigmoid() * mask.dense, kv[:, :, 1])


class _Sharp(nmt.SelfAttention):
    def attend(self, query, kv, mask):
        query, key, value = (part.transpose(1, 2) for part in (query, *kv.unbind(2)))
        return F.scaled_dot_product_attention(query, key, value, mask.dense, scale=1.0).transpose(1, 2)


class _Recurrent(nmt.DecoderLayer):
    def forward(self, x, *arguments):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)), *arguments)


class _LowRank(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.randn(2, width)), nn.Parameter(torch.zeros(width, 2))

    def forward(self, weight):
        return weight + self.up @ self.down


class _Capped(nmt.SoftmaxHead):
    def logits(self, hidden):
        return 3 * (super().logits(hidden) / 3).tanh()


class _CappedCopy(_Capped, nmt.CopyHead):
    pass


class _ReadsExtras(nmt.SoftmaxHead):
    def log_probs(self, hidden, memory):
        return super().log_probs(hidden + memory.extras["topic"].view(len(hidden), *[1] * (hidden.dim() - 2), -1), None)


class _Windowed(nmt.SelfAttention):
    """It counts keys from the end, which holds in `decode`, and not in a KV cache of several beams."""

    def attend(self, query, kv, mask):
        is_near = torch.ones(query.size(1), kv.size(1), dtype=torch.bool).triu(kv.size(1) - query.size(1) - 40)
        return super().attend(query, kv, replace(mask, visible=mask.visible & is_near, layouts=None))


class _Adapter(nn.Module):
    def __init__(self, inner, width):
        super().__init__()
        self.inner, self.shift = inner, nn.Parameter(torch.zeros(width))

    def forward(self, *arguments):
        return self.inner(*arguments) + self.shift


class Windowed(_Editing):
    def edit(self, config):
        self.decoder[0].self_attention = _Windowed(config)


class Wrapped(_Editing):
    def edit(self, config):
        block = self.decoder[0].feed_forward
        block.expand, block.output = _Adapter(block.expand, config.feed_forward), _Adapter(block.output, config.width)
        self.decoder[1] = _Adapter(self.decoder[1], config.width)


class PatchesDecode(_Editing):
    def edit(self, config):
        decode = self.decode
        self.decode = lambda *arguments: nmt.Decoded(decode(*arguments).hidden / 2)


class NewEncoderLayer(_Editing):
    def edit(self, config):
        self.encoder[1] = _Smoothing(config)


class NewFeedForward(_Editing):
    def edit(self, config):
        self.decoder[0].feed_forward = _Halved(config)


class NewAttention(_Editing):
    def edit(self, config):
        self.decoder[0].self_attention, self.decoder[1].cross_attention = _Sharp(config), _Sigmoid(config)


class OtherHeads(_Editing):
    def edit(self, config):
        self.decoder[1].self_attention = nmt.SelfAttention(replace(config, heads=1))


class OtherScale(_Editing):
    def edit(self, config):
        self.encoder[1].self_attention.scale = 1.0


class OneMoreLayer(_Editing):
    def edit(self, config):
        self.decoder.append(nmt.DecoderLayer(config))


class MixesPositions(_Editing):
    def edit(self, config):
        self.decoder[1] = _Recurrent(config)


class Hooked(_Editing):
    def edit(self, config):
        self.decoder[1].feed_forward.norm.register_forward_hook(lambda module, inputs, output: output * 2)


class Patched(_Editing):
    def edit(self, config):
        self.encoder[0].self_attention.queries = lambda x: x.unflatten(2, (config.heads, -1))
        self.encoder[0].self_attention.query.requires_grad_(False)


class LoRA(_Editing):
    def edit(self, config):
        parametrize.register_parametrization(self.decoder[0].self_attention.query, "weight", _LowRank(config.width))


class CappedLogits(_Editing):
    def edit(self, config):
        self.head = _Capped(self.target_embedding.weight)


class CappedCopy(_Editing):
    def edit(self, config):
        self.head = _CappedCopy(self.target_embedding.weight)


class HeadReadsExtras(_Editing):
    def edit(self, config):
        self.head = _ReadsExtras(self.target_embedding.weight)

    def encode(self, source, mask):
        memory = super().encode(source, mask)
        return replace(memory, extras={"topic": memory.states[:, 0]})


class NoCache(nmt.Model):
    """It defines only `encode` and `decode`."""

    def __init__(self, source, target, joint, width=32, **_):
        super().__init__()
        self.source_embedding, self.target_embedding = (nn.Embedding(one.size, width) for one in (source, target))
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.head = nmt.SoftmaxHead(self.target_embedding.weight)

    def encode(self, source, mask):
        return nmt.Memory(source, mask, self.source_embedding(source))

    def decode(self, target, mask, memory):
        x = self.decoder(self.target_embedding(target))[0]
        return nmt.Decoded(x - F.scaled_dot_product_attention(x, memory.states, memory.states, memory.mask[:, None]))
