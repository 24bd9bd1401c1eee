"""Bans and constraints, as small hooks on each step's scores. Nothing is renormalised after them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Progress(NamedTuple):
    tokens: Tensor  # [live, beams, capacity]: each beam's first `length` are its tokens so far
    length: Tensor  # [1]
    sentences: Tensor  # [live]: their rows in the first batch
    stride: range  # the lengths of this stride's steps, which should all run the same operations


class ScoreHook(Protocol):
    def __call__(self, log_probs: Tensor, progress: Progress) -> None:
        """Change log_probs [live, beams, vocabulary] in place, without reading a tensor on the host."""


class BanTokens:
    def __init__(self, tokens: Sequence[int], device: torch.device) -> None:
        self._tokens = torch.tensor(tokens, dtype=torch.long, device=device)

    def __call__(self, log_probs: Tensor, progress: Progress) -> None:
        log_probs.index_fill_(2, self._tokens, -torch.inf)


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
            kept = eos_scores.clone()
            log_probs.masked_fill_((self._limits[progress.sentences] == progress.length)[:, None, None], -torch.inf)
            eos_scores.copy_(kept)
