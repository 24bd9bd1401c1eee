"""Glossary terms as token ids, and their competing tokens: the inputs of lexically constrained search."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Probe = tuple[tuple[int, ...], ...]  # the decoder's prompt, and a short source in the ids of each source tokenizer

MAX_COMPETITORS, NO_TOKEN = 4, -1
_MIN_PROB, _MIN_FRACTION_OF_BEST, _BASELINE_FACTOR = 0.005, 0.1, 3.0
_PROBE_BATCH_SIZE, _MAX_CACHED = 128, 100_000


class Term(NamedTuple):
    """A target term that the output must contain."""

    text: str
    spaced: list[int]  # its tokens after a space
    bare: list[int]  # its tokens after punctuation, such as a bracket or an apostrophe
    needs_word_start: bool  # it begins with a letter, so it must not follow one
    needs_word_end: bool
    probe: Probe = ()  # the source term alone
    occurrences: int = 1  # in the source
    respellings: tuple[tuple[str, str], ...] = ()  # (what the tokens spell, the word to replace that with)


class VocabularyMasks(NamedTuple):
    """Which tokens are word boundaries. Each mask has a byte per token, so that it can be hashed in a PoolKey."""

    ends_word: bytes  # the word before this token is complete
    allows_word_start: bytes  # a word can start right after this token, without a space
    baseline_probes: tuple[Probe, ...]  # unrelated sources, for CompetitorCache


class Competitors(NamedTuple):
    """A term's competing tokens: the likely first tokens of the model's own translation of the source term."""

    tokens: list[int]  # [MAX_COMPETITORS], padded with NO_TOKEN
    weights: list[float]  # the confidence in each, from 0 to 1


class CompetitorCache:
    """Finds competing tokens by running the model once on each source term alone.

    Tokens that start the translation of any source, such as an article, are discounted by a baseline.
    """

    def __init__(self) -> None:
        self._cache: dict[Probe, Competitors] = {}
        self._baseline: tuple[tuple[Probe, ...], Tensor] | None = None

    def lookup(
        self, probes: Sequence[Probe], baseline: tuple[Probe, ...], first_log_probs: Callable[[Sequence[Probe]], Tensor]
    ) -> dict[Probe, Competitors]:
        if not self._baseline or self._baseline[0] != baseline or len(self._cache) > _MAX_CACHED:
            self._cache, self._baseline = {}, (baseline, first_log_probs(baseline).topk(2, dim=0).values[1].exp())
        cache, baseline_probs = self._cache, self._baseline[1]
        new = [probe for probe in dict.fromkeys(probes) if probe not in cache]
        for start in range(0, len(new), _PROBE_BATCH_SIZE):
            batch = new[start : start + _PROBE_BATCH_SIZE]
            surplus = (first_log_probs(batch).exp() - _BASELINE_FACTOR * baseline_probs).clamp(min=0)
            best, tokens = surplus.topk(MAX_COMPETITORS)
            is_kept = best >= (_MIN_FRACTION_OF_BEST * best[:, :1]).clamp(min=_MIN_PROB)
            tokens, weights = tokens.where(is_kept, NO_TOKEN), (best / surplus.sum(1, keepdim=True)).where(is_kept, 0)
            cache.update(zip(batch, map(Competitors, tokens.tolist(), weights.tolist()), strict=True))
        return cache
