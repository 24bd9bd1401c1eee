"""Scoring given translations: from a window of pairs to batches, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nmt.data.store import Sentences
from nmt.decode.search import Found, normalise
from nmt.decode.tasks import Setting, by_row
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
    def __init__(self, pairs: Sequence[Pair], setting: Setting, first_line: int) -> None:
        self._setting, spec, config = setting, setting.spec, setting.config
        texts, target = [source.strip() for source, _ in pairs], spec.tokenizers.target
        sources = spec.tokenizers.source.encode([config.source_prefix + text for text in texts])
        encoded = iter(target.encode([given.strip() for _, given in pairs if isinstance(given, str)]))
        self._targets = [next(encoded) if isinstance(given, str) else given for _, given in pairs]
        lengths = np.array([max(map(len, sides)) + 1 for sides in zip(sources, self._targets, strict=True)])
        limit = min(config.max_input_length or _MOST_TOKENS, (spec.most_positions or math.inf) - 1)
        self._unscored = {
            row: PairScore(0.0)
            for row, (text, ids) in enumerate(zip(texts, self._targets, strict=True))
            if not text and len(ids) <= len(target.vocabulary.lead)
        }
        for row in np.flatnonzero(lengths - 1 > limit).tolist():
            log.warning(f"Line {first_line + row} has over {limit} tokens on one side, so it scores -inf.")
            self._unscored[row] = PairScore(-math.inf)
        rows = np.setdiff1d(np.arange(len(pairs)), np.array([*self._unscored], dtype=int))
        self._batches = setting.batches(rows, lengths, 1)
        self.tasks = [
            setting.task([texts[row] for row in batch], [sources[row] for row in batch])._replace(
                targets=Sentences.from_ids([self._targets[row] for row in batch], target.vocabulary)
            )
            for batch in self._batches
        ]

    def results(self, found: Sequence[Found]) -> list[PairScore]:
        """Each pair's, from each task's result."""
        scores, pieces = dict(self._unscored), self._setting.spec.target_pieces
        for row, ((tokens, log_prob, log_probs),) in by_row(self._batches, found).items():
            if math.isnan(log_prob):
                raise UserError("the model gives scores that are not finite; try precision=fp32, or an earlier model")
            score = normalise(log_prob, len(log_probs), self._setting.config.length_penalty)
            names = (*(pieces.get(token, "") for token in tokens), "</s>")
            scores[row] = PairScore(score, tuple(tokens), tuple(log_probs), names)
        return [scores[row] for row in range(len(scores))]
