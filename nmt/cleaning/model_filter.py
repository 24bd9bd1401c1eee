"""Rejecting the pairs that a translation model finds unlikely, by forced decoding."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from nmt.cleaning.config import CleanConfig
from nmt.data.filters.classifier import find_threshold
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.translator import Translator
from nmt.errors import UserError
from nmt.formats.model_folder import load_spec
from nmt.formats.resolve import find_model
from nmt.io.pairs import Pair
from nmt.log import log

_SAMPLE_SIZE = 1000


class ModelFilter:
    def __init__(self, config: CleanConfig, stack: ExitStack) -> None:
        """Load the model, until `stack` closes."""
        folder = find_model(config.model or "")
        self._translator = stack.enter_context(Translator.load(folder, devices=config.devices))
        self._options: dict[str, Any] = {"source_prefix": config.source_prefix}
        if EnsembleSpec([load_spec(folder)]).takes_target_lang:
            self._options |= {"source_lang": config.source_lang, "target_lang": config.target_lang}
        self._min_score = config.min_score
        self._score([])  # so that a wrong language is reported before the corpus is read

    def calibrate(self, sample: Sequence[Pair]) -> None:
        """Unless it is given, choose `min_score` by comparing the sample with its sources paired with other targets."""
        if self._min_score is not None:
            return
        sample = sample[:_SAMPLE_SIZE]
        shuffled = [(source, sample[index - 1][1]) for index, (source, _) in enumerate(sample)]
        real, spoilt = (-scores[np.isfinite(scores)] for scores in map(self._score, (sample, shuffled)))
        if (threshold := find_threshold(real, spoilt)) is None:
            raise UserError(
                f"a sample of {len(sample)} pairs does not show how this model scores bad ones; "
                "give min_score, such as -5, or a model that suits the corpus"
            )
        self._min_score = -threshold
        log.info(f"Using min_score={self._min_score:.2f}.")

    def rejects(self, pairs: Sequence[Pair]) -> np.ndarray:
        """A pair that is too long to score is kept."""
        scores = self._score(pairs)
        return np.isfinite(scores) & (scores < self._min_score)

    def _score(self, pairs: Sequence[Pair]) -> np.ndarray:
        scores = self._translator.score([pair[0] for pair in pairs], [pair[1] for pair in pairs], **self._options)
        return np.array([one.score for one in scores])
