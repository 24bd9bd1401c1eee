"""Rejecting the pairs that a translation model finds unlikely, by forced decoding."""

from collections.abc import Sequence

import numpy as np

from nmt.cleaning.config import CleanConfig
from nmt.data.filters.classifier import find_threshold, include_outliers
from nmt.decode.translator import Translator
from nmt.errors import UserError
from nmt.io.pairs import Pair
from nmt.log import log

_SAMPLE_SIZE = 1000


class ModelFilter:
    def __init__(self, translator: Translator, config: CleanConfig, sample: Sequence[Pair]) -> None:
        self._translator, self._config = translator, config
        self._min_score = self._choose_min_score(sample) if config.min_score is None else config.min_score

    def rejects(self, pairs: Sequence[Pair]) -> np.ndarray:
        """A pair that is too long to score is kept."""
        scores = self._score(pairs)
        return np.isfinite(scores) & (scores < self._min_score)

    def _score(self, pairs: Sequence[Pair]) -> np.ndarray:
        options = {name: getattr(self._config, name) for name in ("source_prefix", "source_lang", "target_lang")}
        scores = self._translator.score([pair[0] for pair in pairs], [pair[1] for pair in pairs], **options)
        return np.array([one.score for one in scores])

    def _choose_min_score(self, sample: Sequence[Pair]) -> float:
        """Compare the sample's scores with those of its sources paired with other targets."""
        sample = sample[:_SAMPLE_SIZE]
        shuffled = [(source, sample[index - 1][1]) for index, (source, _) in enumerate(sample)]
        real, spoilt = (-scores[np.isfinite(scores)] for scores in map(self._score, (sample, shuffled)))
        if (threshold := find_threshold(real, spoilt)) is None:
            raise UserError(
                f"on a sample of {len(sample)} pairs, this model's scores do not tell translations from random pairs; "
                "give min_score, such as -5, or a model that suits the corpus"
            )
        threshold = include_outliers(threshold, real, spoilt)
        log.info(f"Using min_score={-threshold:.2f}.")
        return -threshold
