"""Logits processors, for the options that depend on a hypothesis's past. Nothing is renormalised after them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.decode.replica import Replica
from nmt.decode.request import Segment

_EDGE = -1  # stands before the first token


class StepContext(NamedTuple):
    slots: Tensor  # [rows]
    tokens: Tensor  # [rows, beams, any]: each beam's first `lengths` are its tokens so far
    lengths: Tensor  # [rows, 1], or [rows, beams] where they differ
    source_span: int  # above the length of each source
    needed: Tensor | None = None  # [rows, beams, any]: tokens that a glossary's terms may need next, or -1


class LogitsProcessor:
    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        """Write what it needs of each segment into that segment's slot."""

    def __call__(self, log_probs: Tensor, progress: StepContext) -> None:
        """Change log_probs [rows, beams, vocabulary] in place, without reading a tensor on the host."""
        raise NotImplementedError


def source_text(segment: Segment, target: Vocabulary) -> list[int]:
    """The output that a corrector gives if it changes nothing."""
    return [*target.forced_bos, *segment.source[segment.options.source_prefix_length :]]


def _recent(progress: StepContext, count: int) -> Tensor:
    """[rows, beams, count]: each beam's last tokens."""
    back = torch.arange(-count, 0, device=progress.tokens.device)
    positions = progress.lengths.expand(progress.tokens.shape[:2])[:, :, None] + back
    return progress.tokens.gather(2, positions.clamp(min=0)).masked_fill(positions < 0, _EDGE)


def _suppress(log_probs: Tensor, tokens: Tensor, is_due: Tensor) -> None:
    log_probs.scatter_add_(2, tokens, torch.zeros_like(is_due, dtype=log_probs.dtype).masked_fill_(is_due, -torch.inf))


class SuppressSequences(LogitsProcessor):
    """No output holds any of these runs of tokens."""

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        longest = max(map(len, sequences))
        rows = torch.tensor([[_EDGE] * (longest - len(one)) + list(one) for one in sequences], device=device)
        self._before, self._last, self._is_free = rows[:, :-1], rows[:, -1], rows[:, :-1] == _EDGE

    def __call__(self, log_probs: Tensor, progress: StepContext) -> None:
        recent = _recent(progress, self._before.size(1))[:, :, None]
        is_due = ((recent == self._before) | self._is_free).all(3)  # [rows, beams, sequences]
        _suppress(log_probs, self._last.expand_as(is_due), is_due)


class NoRepeatNgrams(LogitsProcessor):
    """No run of `size` tokens comes twice, unless a prefix or a glossary's term needs it."""

    def __init__(self, replica: Replica, slots: int, size: int) -> None:
        self._replica, self._size = replica, size
        self._prefix_lengths = torch.zeros(slots, dtype=torch.long, device=replica.device)

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        self._prefix_lengths[slots] = self._replica.upload(np.array([len(segment.prefix) for segment in segments]))

    def __call__(self, log_probs: Tensor, progress: StepContext) -> None:
        if (span := progress.tokens.size(2)) < self._size:
            return
        lengths = progress.lengths.expand(log_probs.shape[:2])[:, :, None]
        runs = progress.tokens.unfold(2, self._size, 1)  # [rows, beams, places, size]
        is_due = (runs[..., :-1] == _recent(progress, self._size - 1)[:, :, None]).all(3)
        is_due &= torch.arange(self._size, span + 1, device=log_probs.device) <= lengths
        is_due &= self._prefix_lengths[progress.slots, None, None] <= lengths
        if progress.needed is not None:
            is_due &= (runs[..., -1, None] != progress.needed[:, :, None]).all(3)
        _suppress(log_probs, runs[..., -1], is_due)


class KeepSource(LogitsProcessor):
    """While the output follows its source, any token but the source's next one costs `keep_bias`.

    It follows where its last two tokens stand in the source. Of several such places, one that also has the token before
    them wins, and then the nearest. That depends on the output alone, so every kind of search agrees.
    """

    def __init__(self, replica: Replica, slots: int, capacity: int) -> None:
        self._replica = replica
        self._sources = torch.zeros(slots, 3 + capacity + 1, dtype=torch.long, device=replica.device)
        self._biases = torch.zeros(slots, dtype=torch.float32, device=replica.device)

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        target, upload = self._replica.target, self._replica.upload
        sources = np.full((len(segments), self._sources.size(1)), target.eos)
        for row, segment in zip(sources, segments, strict=True):
            text = [_EDGE] * 3 + source_text(segment, target)
            row[: len(text)] = text
        self._sources[slots] = upload(sources)
        self._biases[slots] = upload(np.array([one.options.config.keep_bias for one in segments], dtype=np.float32))

    def __call__(self, log_probs: Tensor, progress: StepContext) -> None:
        sources = self._sources[progress.slots, : 3 + progress.source_span + 1]
        windows = sources.unfold(1, 4, 1)  # [rows, places, 3 before and its own]
        lengths = progress.lengths.expand(log_probs.shape[:2])[:, :, None]
        is_same = _recent(progress, 3)[:, :, None] == windows[:, None, :, :3]  # [rows, beams, places, 3]
        closeness = is_same[..., 0] + 1 / (2 + (torch.arange(windows.size(1), device=lengths.device) - lengths).abs())
        fit, place = (closeness * (is_same[..., 1] & is_same[..., 2])).max(2)
        expected = windows[:, :, 3].gather(1, place)[:, :, None]
        kept = log_probs.gather(2, expected)
        log_probs.sub_(((fit > 0) * self._biases[progress.slots, None])[:, :, None]).scatter_(2, expected, kept)
