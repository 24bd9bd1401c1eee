"""What a model would write for a source term if no glossary stopped it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from nmt.decode.spelling import Probe

MOST_RIVALS, NO_TOKEN = 4, -1
_LEAST_CHANCE, _LEAST_SHARE_OF_THE_BEST, _TIMES_THE_USUAL = 0.005, 0.1, 3.0
_PROBES_AT_A_TIME, _MOST_REMEMBERED = 128, 100_000


class Rivalry(NamedTuple):
    tokens: list[int]  # MOST_RIVALS of them, padded with NO_TOKEN
    shares: list[float]  # how sure it is that each is the model's own translation


class Rivals:
    """The model is given the term alone. Its likely first tokens are rivals, but for those it starts anything with."""

    def __init__(self) -> None:
        self._known: dict[Probe, Rivalry] = {}
        self._neutral: tuple[tuple[Probe, ...], Tensor] | None = None

    def __call__(
        self, probes: Sequence[Probe], neutral: tuple[Probe, ...], first_log_probs: Callable[[Sequence[Probe]], Tensor]
    ) -> dict[Probe, Rivalry]:
        if not self._neutral or self._neutral[0] != neutral or len(self._known) > _MOST_REMEMBERED:
            self._known, self._neutral = {}, (neutral, first_log_probs(neutral).topk(2, dim=0).values[1].exp())
        known, usual = self._known, self._neutral[1]
        new = [probe for probe in dict.fromkeys(probes) if probe not in known]
        for start in range(0, len(new), _PROBES_AT_A_TIME):
            part = new[start : start + _PROBES_AT_A_TIME]
            surplus = (first_log_probs(part).exp() - _TIMES_THE_USUAL * usual).clamp(min=0)
            best, tokens = surplus.topk(MOST_RIVALS)
            is_rival = best >= (_LEAST_SHARE_OF_THE_BEST * best[:, :1]).clamp(min=_LEAST_CHANCE)
            tokens, shares = tokens.where(is_rival, NO_TOKEN), (best / surplus.sum(1, keepdim=True)).where(is_rival, 0)
            known.update(zip(part, map(Rivalry, tokens.tolist(), shares.tolist()), strict=True))
        return known
