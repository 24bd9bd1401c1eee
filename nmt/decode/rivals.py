"""What a model would write for a source term if no glossary stopped it."""

from collections.abc import Callable, Sequence

from torch import Tensor

from nmt.decode.glossary import Probe

MOST_RIVALS, NO_TOKEN = 4, -1
_LEAST_CHANCE, _LEAST_SHARE_OF_THE_BEST, _TIMES_THE_USUAL = 0.005, 0.1, 3.0
_PROBES_AT_A_TIME, _MOST_REMEMBERED = 128, 100_000


class Rivals:
    """The model is given the term alone. Its likely first tokens are rivals, but for those it starts anything with."""

    def __init__(self) -> None:
        self._known: dict[Probe, list[int]] = {}
        self._neutral: tuple[tuple[Probe, ...], Tensor] | None = None

    def __call__(
        self, probes: Sequence[Probe], neutral: tuple[Probe, ...], first_log_probs: Callable[[Sequence[Probe]], Tensor]
    ) -> dict[Probe, list[int]]:
        """MOST_RIVALS tokens for each probe, padded with NO_TOKEN."""
        if not self._neutral or self._neutral[0] != neutral or len(self._known) > _MOST_REMEMBERED:
            self._known, self._neutral = {}, (neutral, first_log_probs(neutral).topk(2, dim=0).values[1].exp())
        known, usual = self._known, self._neutral[1]
        new = [probe for probe in dict.fromkeys(probes) if probe not in known]
        for start in range(0, len(new), _PROBES_AT_A_TIME):
            part = new[start : start + _PROBES_AT_A_TIME]
            surplus, tokens = (first_log_probs(part).exp() - _TIMES_THE_USUAL * usual).topk(MOST_RIVALS)
            is_rival = surplus >= (_LEAST_SHARE_OF_THE_BEST * surplus[:, :1]).clamp(min=_LEAST_CHANCE)
            known.update(zip(part, tokens.masked_fill(~is_rival, NO_TOKEN).tolist(), strict=True))
        return known
