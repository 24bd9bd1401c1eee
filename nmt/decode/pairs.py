"""Scoring given translations: from a window of pairs to segments, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nmt.decode.passage import NOT_FINITE, Setting
from nmt.decode.request import Found, normalise
from nmt.errors import UserError
from nmt.log import log

_MOST_TOKENS = 1024  # on a side, unless max_input_length says otherwise

Pair = tuple[str, str | tuple[int, ...]]  # the target is text, or ids without EOS


@dataclass(frozen=True)
class PairScore:
    score: float  # as a hypothesis's, or -inf if the pair is too long
    tokens: tuple[int, ...] = ()  # the target's ids, without EOS
    log_probs: tuple[float, ...] = ()  # of each token, and then of EOS
    pieces: tuple[str, ...] = ()  # the text of each token, and then </s>


class Pairs:
    def __init__(self, setting: Setting, pairs: Sequence[Pair], first_line: int) -> None:
        self._setting, spec, config = setting, setting.spec, setting.config
        texts, target = [source.strip() for source, _ in pairs], spec.tokenizers.target
        sources = spec.tokenizers.source.encode([config.source_prefix + text for text in texts])
        encoded = iter(target.encode([given.strip() for _, given in pairs if isinstance(given, str)]))
        targets = [next(encoded) if isinstance(given, str) else given for _, given in pairs]
        limit = min(config.max_input_length or _MOST_TOKENS, (spec.most_positions or math.inf) - 1)
        self._unscored = {
            row: PairScore(0.0)
            for row, (text, ids) in enumerate(zip(texts, targets, strict=True))
            if not text and len(ids) <= len(target.vocabulary.lead)
        }
        self._rows, self.segments = [], []
        for row, sides in enumerate(zip(sources, targets, setting.other_sources(texts), strict=True)):
            if max(map(len, sides[:2])) > limit:
                log.warning(f"Line {first_line + row} has over {limit} tokens on one side, so it scores -inf.")
                self._unscored[row] = PairScore(-math.inf)
            elif row not in self._unscored:
                self._rows.append(row)
                self.segments.append(setting.options.pair(*sides))

    def results(self, found: Found) -> list[PairScore]:
        scores, pieces = dict(self._unscored), self._setting.spec.target_pieces
        for row, ((tokens, log_prob, log_probs),) in zip(self._rows, found, strict=True):
            if math.isnan(log_prob):
                raise UserError(NOT_FINITE)
            score = normalise(log_prob, len(log_probs), self._setting.config.length_penalty)
            names = (*(pieces.get(token, "") for token in tokens), "</s>")
            scores[row] = PairScore(score, tuple(tokens), tuple(log_probs), names)
        return [scores[row] for row in range(len(scores))]
