"""Logits processors: options that change the next token's log-probabilities based on the tokens so far.

To add one:

1. Subclass `LogitsProcessor` here, and add it to `build_processors`.
2. Add its option to `SearchConfig` (../config.py), and run `make docs`.
3. Add a field that turns it on to `PoolKey`, and set it in `RequestOptions._pool_key` (../request.py).

Every search then applies it, but forced decoding does not. Log-probabilities are not renormalized afterwards.
A forced token (of a target prefix, or EOS at the length limit) cannot be suppressed. A rule that depends only on the
length, such as `min_output_length`, belongs in `TokenScorer`'s table instead, which is faster.

The processors that users pass to `Translator.translate` have another signature: see user_processors.py.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmt.data.tokenizers.vocabulary import token_ids
from nmt.decode.replica import Replica
from nmt.decode.request import PoolKey, Segment

_START = -1  # pads the positions before the first token


class StepContext(NamedTuple):
    slots: Tensor  # [rows]: the slot of each row, to index per-segment values
    tokens: Tensor  # [rows, beams, any]: each beam's first `lengths` are its tokens so far
    lengths: Tensor  # [rows, 1], or [rows, beams] where they differ
    is_live: Tensor  # [rows, beams]
    source_span: int  # at least the length of the longest source
    logits: Tensor | None = None  # [rows, 1, vocabulary], only for users' processors in greedy search and sampling


class LogitsProcessor:
    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        """Store any per-segment values in these slots of a tensor that was allocated in `__init__`."""

    def free(self, slots: Sequence[int]) -> None:
        """Drop any Python objects that `admit` stored."""

    def __call__(self, log_probs: Tensor, context: StepContext) -> None:
        """Change log_probs [rows, beams, vocabulary] in place. It may sync only if `PoolKey.needs_host` says so."""
        raise NotImplementedError


def build_processors(replica: Replica, key: PoolKey, slots: int) -> list[LogitsProcessor]:
    """Return a pool's logits processors, in the order in which they run."""
    processors: list[LogitsProcessor] = []
    if key.has_keep_bias:
        processors.append(KeepBias(replica, slots, key.capacity))
    if key.no_repeat_ngram_size:
        processors.append(NoRepeatNgrams(key.no_repeat_ngram_size))
    if sequences := replica.target.suppressed_sequences:
        processors.append(SuppressSequences(sequences, replica.device))
    return processors


class SuppressSequences(LogitsProcessor):
    """Forbids these token sequences, like `bad_words_ids` in transformers."""

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        longest = max(map(len, sequences))
        rows = torch.tensor([[_START] * (longest - len(one)) + list(one) for one in sequences], device=device)
        self._before, self._last, self._is_padding = rows[:, :-1], rows[:, -1], rows[:, :-1] == _START

    def __call__(self, log_probs: Tensor, context: StepContext) -> None:
        recent = _last_tokens(context, self._before.size(1))[:, :, None]
        is_match = ((recent == self._before) | self._is_padding).all(3)  # [rows, beams, sequences]
        _suppress(log_probs, self._last.expand_as(is_match), is_match)


class NoRepeatNgrams(LogitsProcessor):
    """Forbids repeating an n-gram of `size` tokens, unless the target prefix needs it."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __call__(self, log_probs: Tensor, context: StepContext) -> None:
        if (span := context.tokens.size(2)) < self._size:
            return
        lengths = context.lengths.expand(log_probs.shape[:2])[:, :, None]
        ngrams = context.tokens.unfold(2, self._size, 1)  # [rows, beams, positions, size]
        is_match = (ngrams[..., :-1] == _last_tokens(context, self._size - 1)[:, :, None]).all(3)
        is_match &= torch.arange(self._size, span + 1, device=log_probs.device) <= lengths
        _suppress(log_probs, ngrams[..., -1], is_match)


class KeepBias(LogitsProcessor):
    """While the output follows its source, subtracts `keep_bias` from every token but the source's next one.

    The output follows the source wherever its last two tokens occur there. Among several matches, one of three tokens
    wins, and then the nearest. This depends only on the output, so all searches agree.
    """

    def __init__(self, replica: Replica, slots: int, capacity: int) -> None:
        self._replica = replica
        self._sources = torch.zeros(slots, 3 + capacity + 1, dtype=torch.long, device=replica.device)
        self._biases = torch.zeros(slots, dtype=torch.float32, device=replica.device)

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        target, upload = self._replica.target, self._replica.upload
        sources = np.full((len(segments), self._sources.size(1)), target.eos)
        for row, segment in zip(sources, segments, strict=True):
            text = [_START] * 3 + unchanged_output(segment, self._replica)
            row[: len(text)] = text
        self._sources[slots] = upload(sources)
        self._biases[slots] = upload(np.array([one.options.config.keep_bias for one in segments], dtype=np.float32))

    def __call__(self, log_probs: Tensor, context: StepContext) -> None:
        sources = self._sources[context.slots, : 3 + context.source_span + 1]
        windows = sources.unfold(1, 4, 1)  # [rows, positions, 3 previous tokens + 1]
        lengths = context.lengths.expand(log_probs.shape[:2])[:, :, None]
        is_same = _last_tokens(context, 3)[:, :, None] == windows[:, None, :, :3]  # [rows, beams, positions, 3]
        closeness = is_same[..., 0] + 1 / (2 + (torch.arange(windows.size(1), device=lengths.device) - lengths).abs())
        best, position = (closeness * (is_same[..., 1] & is_same[..., 2])).max(2)
        expected = windows[:, :, 3].gather(1, position)[:, :, None]
        kept = log_probs.gather(2, expected)
        log_probs.sub_(((best > 0) * self._biases[context.slots, None])[:, :, None]).scatter_(2, expected, kept)


def unchanged_output(segment: Segment, replica: Replica) -> list[int]:
    """Return the tokens that a corrector generates if it changes nothing."""
    return [*replica.prompt(segment)[1:], *map(token_ids, segment.source[segment.options.source_prefix_length :])]


def _last_tokens(context: StepContext, count: int) -> Tensor:
    """Return each beam's last tokens [rows, beams, count]."""
    back = torch.arange(-count, 0, device=context.tokens.device)
    positions = context.lengths.expand(context.tokens.shape[:2])[:, :, None] + back
    return context.tokens.gather(2, positions.clamp(min=0)).masked_fill(positions < 0, _START)


def _suppress(log_probs: Tensor, tokens: Tensor, mask: Tensor) -> None:
    log_probs.scatter_add_(2, tokens, torch.zeros_like(mask, dtype=log_probs.dtype).masked_fill_(mask, -torch.inf))
