"""Bans and constraints, as small hooks on each step's scores. Nothing is renormalised after them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class ScoreHook(Protocol):
    def __call__(self, log_probs: Tensor, prefixes: Tensor, sentences: Tensor) -> None:
        """Change log_probs [live, beams, vocabulary] in place.

        `prefixes` [live, beams, length] holds the tokens so far, and `sentences` [live] their rows in the first batch.
        """


class BanTokens:
    def __init__(self, tokens: Sequence[int], device: torch.device) -> None:
        self._tokens = torch.tensor(tokens, dtype=torch.long, device=device)

    def __call__(self, log_probs: Tensor, prefixes: Tensor, sentences: Tensor) -> None:
        log_probs.index_fill_(2, self._tokens, -torch.inf)


class LimitLength:
    """At least one token, and at most each sentence's own limit. The EOS that is forced there keeps its true cost."""

    def __init__(self, limits: Sequence[int], eos: int, device: torch.device) -> None:
        self._limits, self._eos = torch.tensor(limits, device=device), eos
        self._lengths_with_a_limit = set(limits)

    def __call__(self, log_probs: Tensor, prefixes: Tensor, sentences: Tensor) -> None:
        length = prefixes.size(2)
        if length == 0:
            log_probs[:, :, self._eos] = -torch.inf
        elif length in self._lengths_with_a_limit:
            eos_scores = log_probs[:, :, self._eos].clone()
            log_probs.masked_fill_((self._limits[sentences] == length)[:, None, None], -torch.inf)
            log_probs[:, :, self._eos] = eos_scores
