"""The engine's part of aligning: one teacher-forced pass, which reads the cross-attention that follows the words.

In most pretrained models, some early layers attend to the source of the token that the decoder has just read
(Shift-Att; Chen et al., 2020). They align best, and the pass can end after them. Which layers do that differs between
models, so a probe finds them. In a model that has none, attention is read at the step that predicts each token.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from nmt.data.store import Sentences
from nmt.decode.ensemble import Ensemble
from nmt.decode.replica import Replica
from nmt.decode.request import Candidate, Results, Segment, SourceAttention
from nmt.models.contract import Model
from nmt.models.layers.attention_hook import recording_attention
from nmt.models.state import Memory

_PROBE_TOKENS, _PROBE_SENTENCES, _PROBE_LENGTH = 96, 8, 8
_MIN_ACCURACY, _MIN_FRACTION_OF_BEST = 0.5, 0.97
_ANTICIPATION = 0.8

_Ids = Sequence[Sequence[int]]


_shifted_layers = WeakKeyDictionary[Replica, dict[tuple[int, ...], list[int]]]()  # by prompt and source prefix


def align_tokens(replica: Replica, segments: Sequence[Segment]) -> Results:
    """Give each segment its `attention`, or None if the model computes its own, or its memory is not one per token."""
    results: Results = [[]] * len(segments)
    groups: dict[tuple[int, ...], list[int]] = {}
    for row, segment in enumerate(segments):
        groups.setdefault(tuple(shifted_layers(replica, segment)), []).append(row)
    for shifted, rows in groups.items():
        group = [segments[row] for row in rows]
        inputs = [[replica.prompt(one)[0], *one.target] for one in group]
        layers = _cross_attention(replica, [one.source for one in group], inputs, shifted[-1] + 1 if shifted else None)
        weights = _combine(layers, shifted).cpu().numpy() if layers else None
        for index, (row, segment) in enumerate(zip(rows, group, strict=True)):
            own = None if weights is None else weights[index, : len(segment.target), _text(replica, segment)]
            results[row] = [Candidate([], 0.0, attention=None if own is None else SourceAttention(own, bool(shifted)))]
    return results


def _combine(layers: list[Tensor], shifted: Sequence[int]) -> Tensor:
    """[sentences, target, source]"""
    if chosen := [layer[:, 1:] for index, layer in enumerate(layers) if index in shifted]:  # ACT may halt earlier
        return torch.stack(chosen).mean(0)
    # A step also attends to what the next one writes, as an article's does to its noun, so that is discounted.
    weights = torch.stack(layers).mean(0)
    return weights[:, :-1] * (1 - _ANTICIPATION * weights[:, 1:] / weights[:, 1:].amax(2, keepdim=True))


def shifted_layers(replica: Replica, segment: Segment) -> list[int]:
    """The layers that attend to the source of their input token, for this segment's languages and task."""
    prompt, prefix = replica.prompt(segment), segment.source[: segment.options.source_prefix_length]
    cache = _shifted_layers.setdefault(replica, {})
    if (layers := cache.get(key := (*prompt, *prefix))) is None:
        length = min(_PROBE_LENGTH, (segment.options.position_limit or 2**31) - max(len(prefix), len(prompt)) - 1)
        layers = cache[key] = _probe(replica, prompt, prefix, max(length, 1))
    return layers


def _probe(replica: Replica, prompt: Sequence[int], prefix: Sequence[int], length: int) -> list[int]:
    """Translate single tokens, and make pairs whose alignment is known: a list, and its shuffled translation."""
    # Low ids are more often whole words.
    tokens = (np.linspace(0.05, 1, _PROBE_TOKENS, endpoint=False) ** 2 * replica.sources[0].size).astype(np.int64)
    model, memory = _encode(replica, [[*prefix, token] for token in tokens])
    inputs = replica.upload(np.array([prompt] * len(tokens)))
    hidden = model.decode(inputs, torch.ones_like(inputs, dtype=torch.bool), memory).hidden
    probs = model.head.log_probs(hidden[:, -1:].contiguous(), memory)[:, 0].exp()
    # A token that would start any translation, such as an article, says nothing about its source.
    confidences, translations = (part.cpu().numpy() for part in (probs - probs.topk(2, dim=0).values[1]).max(1))
    known, rng = np.argsort(-confidences, kind="stable")[: _PROBE_TOKENS // 3], np.random.default_rng(0)
    words = np.stack([rng.choice(known, length, replace=False) for _ in range(_PROBE_SENTENCES)])
    order = rng.permuted(np.tile(np.arange(length), (_PROBE_SENTENCES, 1)), axis=1)
    targets = [[*prompt, *row] for row in translations[np.take_along_axis(words, order, 1)]]
    layers = _cross_attention(replica, [[*prefix, *row] for row in tokens[words]], targets)
    start = len(prefix) - replica.sources[0].ends_with_language
    found = [layer[:, -length:, start : start + length].argmax(2).cpu().numpy() for layer in layers]
    accuracies = [float(np.mean(one == order)) for one in found]
    needed = max(_MIN_ACCURACY, _MIN_FRACTION_OF_BEST * max(accuracies, default=0))
    return [index for index, accuracy in enumerate(accuracies) if accuracy >= needed]


def _cross_attention(replica: Replica, sources: _Ids, inputs: _Ids, max_layers: int | None = None) -> list[Tensor]:
    """Return each layer's mean over heads, [sentences, inputs, source]."""
    (model, memory), lengths = _encode(replica, sources), np.array([len(ids) for ids in inputs])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.full(mask.shape, replica.target.pad)
    padded[mask] = np.concatenate(inputs)
    with recording_attention(mask.shape[1], max_layers=max_layers) as layers:
        model.decode(replica.upload(padded), replica.upload(mask), memory)
    shape = (*mask.shape, max(map(len, sources)) + 1)
    means = [layer.float().mean(1) for layer in layers]
    return means if all(layer.shape == shape for layer in means) else []


def _encode(replica: Replica, sources: _Ids) -> tuple[Model, Memory]:
    """An ensemble's first member aligns for all."""
    if not isinstance(replica.model, Ensemble):
        return replica.model, replica.encode(sources)
    model, batch = replica.model.members[0], Sentences.from_ids(sources, replica.sources[0])
    return model, model.encode(*map(replica.upload, batch.padded(np.arange(len(sources)))))


def _text(replica: Replica, segment: Segment) -> slice:
    """The source's positions without its prefix and EOS. mBART reads its language token last."""
    shift = replica.sources[0].ends_with_language
    return slice(segment.options.source_prefix_length - shift, len(segment.source) - shift)
