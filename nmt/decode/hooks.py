"""Bans and constraints, as small hooks on each step's scores. Nothing is renormalised after them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

_EDGE = -1  # stands before the first token


class Progress(NamedTuple):
    tokens: Tensor  # [live, beams, capacity]: each beam's first `length` are its tokens so far
    length: Tensor  # [1], or [live, beams] where they differ
    sentences: Tensor  # [live]: their rows in the first batch
    stride: range  # the lengths that this call stands for: a CUDA graph replays its operations at all of them
    needed: Tensor | None = None  # [live, beams, any]: tokens that a glossary's terms may need next, or -1


class ScoreHook(Protocol):
    def __call__(self, log_probs: Tensor, progress: Progress) -> None:
        """Change log_probs [live, beams, vocabulary] in place, without reading a tensor on the host."""


def _recent(progress: Progress, back: Tensor) -> Tensor:
    """[live, beams, len(back)]: each beam's tokens at these negative offsets from its end."""
    positions = progress.length.expand(progress.tokens.shape[:2])[:, :, None] + back
    return progress.tokens.gather(2, positions.clamp(min=0)).masked_fill(positions < 0, _EDGE)


class BanTokens:
    def __init__(self, tokens: Sequence[int], device: torch.device) -> None:
        self._tokens = torch.tensor(tokens, dtype=torch.long, device=device)

    def __call__(self, log_probs: Tensor, progress: Progress) -> None:
        log_probs.index_fill_(2, self._tokens, -torch.inf)


class BanSequences:
    """No output holds any of these runs of tokens."""

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        longest = max(map(len, sequences))
        rows = torch.tensor([[_EDGE] * (longest - len(one)) + list(one) for one in sequences], device=device)
        self._before, self._last = rows[:, :-1], rows[:, -1]
        self._is_free, self._back = self._before == _EDGE, torch.arange(1 - longest, 0, device=device)

    def __call__(self, log_probs: Tensor, progress: Progress) -> None:
        recent = _recent(progress, self._back)[:, :, None]
        is_due = ((recent == self._before) | self._is_free).all(3)  # [live, beams, sequences]
        costs = torch.zeros_like(is_due, dtype=log_probs.dtype).masked_fill_(is_due, -torch.inf)
        log_probs.scatter_add_(2, self._last.expand_as(costs), costs)


class Lead:
    """A token that comes before the text, as BART's <s> does, so EOS may not follow it. If forced, it costs nothing."""

    def __init__(self, token: int, is_forced: bool, eos: int) -> None:
        self._token, self._is_forced, self._eos = token, is_forced, eos

    def __call__(self, log_probs: Tensor, progress: Progress) -> None:
        if self._is_forced and 0 in progress.stride:
            is_first = (progress.length == 0).expand(log_probs.shape[:2])
            log_probs.masked_fill_(is_first[:, :, None], -torch.inf)
            log_probs[:, :, self._token].masked_fill_(is_first, 0.0)
        if 1 in progress.stride:
            has_no_text = (progress.length == 1) & (progress.tokens[:, :, 0] == self._token)
            log_probs[:, :, self._eos].masked_fill_(has_no_text, -torch.inf)


class ForcePrefix:
    """Each output starts with its own prefix, whose tokens keep their true cost."""

    def __init__(self, prefixes: Sequence[Sequence[int]], device: torch.device) -> None:
        self._longest = max(map(len, prefixes))
        rows = [[*prefix, *[_EDGE] * (1 + self._longest - len(prefix))] for prefix in prefixes]
        self._prefixes = torch.tensor(rows, device=device)

    def __call__(self, log_probs: Tensor, progress: Progress) -> None:
        if progress.stride.start >= self._longest:
            return
        places = progress.length.expand(log_probs.shape[:2]).clamp(max=self._longest)
        due = self._prefixes[progress.sentences].gather(1, places)[:, :, None]
        kept = log_probs.gather(2, due.clamp(min=0))
        log_probs.masked_fill_(due != _EDGE, -torch.inf).scatter_(2, due.clamp(min=0), kept)


class BanRepeats:
    """No run of `size` tokens comes twice, unless a prefix or a glossary's term needs it."""

    def __init__(self, size: int, prefix_lengths: Sequence[int], device: torch.device) -> None:
        self._size, self._prefix_lengths = size, torch.tensor(prefix_lengths, device=device)

    def __call__(self, log_probs: Tensor, progress: Progress) -> None:
        if (longest := progress.stride.stop - 1) < self._size:
            return
        device, length = log_probs.device, progress.length.expand(log_probs.shape[:2])[:, :, None]
        runs = progress.tokens[:, :, :longest].unfold(2, self._size, 1)  # [live, beams, places, size]
        recent, last = _recent(progress, torch.arange(1 - self._size, 0, device=device)), runs[..., -1]
        is_due = (runs[..., :-1] == recent[:, :, None]).all(3)
        is_due &= torch.arange(self._size, longest + 1, device=device) <= length
        is_due &= self._prefix_lengths[progress.sentences, None, None] <= length
        if progress.needed is not None:
            is_due &= (last[..., None] != progress.needed[:, :, None]).all(3)
        log_probs.scatter_add_(
            2, last, torch.zeros_like(is_due, dtype=log_probs.dtype).masked_fill_(is_due, -torch.inf)
        )


class LimitLength:
    """At least one token, and at most each sentence's own limit. The EOS that is forced there keeps its true cost."""

    def __init__(self, limits: Sequence[int], eos: int, device: torch.device) -> None:
        self._limits, self._eos = torch.tensor(limits, device=device), eos
        self._lengths_with_a_limit = set(limits)

    def __call__(self, log_probs: Tensor, progress: Progress) -> None:
        eos_scores = log_probs[:, :, self._eos]
        if 0 in progress.stride:
            eos_scores.masked_fill_(progress.length == 0, -torch.inf)
        if not self._lengths_with_a_limit.isdisjoint(progress.stride):
            kept, is_at_limit = eos_scores.clone(), self._limits[progress.sentences, None] == progress.length
            log_probs.masked_fill_(is_at_limit[:, :, None], -torch.inf)
            eos_scores.copy_(kept)


class KeepSource:
    """While the output follows its source, any token but the source's next one costs `bias`.

    It follows where its last two tokens stand in the source. Of several such places, one that also has the token before
    them wins, and then the nearest. That depends on the output alone, so every kind of search agrees.
    """

    def __init__(self, sources: list[list[int]], bias: float, eos: int, device: torch.device) -> None:
        longest = max(map(len, sources))
        rows = [[_EDGE] * 3 + source + [eos] * (1 + longest - len(source)) for source in sources]
        self._windows = torch.tensor(rows, device=device).unfold(1, 4, 1)  # [sentences, places, 3 before and its own]
        self._places, self._back = torch.arange(longest + 1, device=device), torch.arange(-3, 0, device=device)
        self._bias = bias

    def __call__(self, log_probs: Tensor, progress: Progress) -> None:
        lengths, windows = progress.length.expand(log_probs.shape[:2])[:, :, None], self._windows[progress.sentences]
        is_same = _recent(progress, self._back)[:, :, None] == windows[:, None, :, :3]  # [live, beams, places, 3]
        closeness = is_same[..., 0] + 1 / (2 + (self._places - lengths).abs())
        fit, place = (closeness * (is_same[..., 1] & is_same[..., 2])).max(2)
        expected = windows[:, :, 3].gather(1, place)[:, :, None]
        kept = log_probs.gather(2, expected)
        log_probs.sub_((fit > 0)[:, :, None] * self._bias).scatter_(2, expected, kept)
