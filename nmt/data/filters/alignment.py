"""Finding truncated and misaligned pairs, from their lengths, their final punctuation and a lexicon."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex

from nmt.data.filters.classifier import COST, MIN_PAIRS, Classifier, train_classifier
from nmt.data.filters.lexicon import Lexicon, assign_folds
from nmt.data.filters.words import split_into_words
from nmt.io.pairs import Pair

_MAX_EXAMPLES, _MAX_SPOILT = 12_000, 3000
_KEPT_FRACTION = (0.4, 0.75)  # of a text that is cut on purpose
# A side's shortfall is the logarithm of its expected length over its length.
_SHORTFALLS = np.arange(0.45, 0.09, -0.025)  # thresholds to choose from, for a side that lacks its full stop
_MAX_SHORTFALL, _TYPICAL_SHORTFALL = 1.1, 0.3
_MIN_WORDS = 4  # shorter sentences vary too much in length
_FULL_STOP = regex.compile(r"(?r)[\p{Sentence_Terminal}…:;][\s\p{Pe}\p{Pf}\p{Pi}\"']*$")


class _Measures(NamedTuple):
    """Each is [side, pair]. `found` and `missing` sum the lexicon's evidence, and `late_` that of the last words."""

    log_length: np.ndarray
    has_stop: np.ndarray
    words: np.ndarray
    found: np.ndarray
    missing: np.ndarray
    late_found: np.ndarray
    late_missing: np.ndarray


class AlignmentFilter:
    """Learns from a sample of the corpus itself, of which half may be bad. The sample must be in random order."""

    def __init__(self, sample: Sequence[Pair]) -> None:
        sources, targets = (split_into_words(side) for side in zip(*sample, strict=True))
        self._lexicon = Lexicon(sources, targets, folds := assign_folds(sources))
        real = self._measure(sample := sample[:_MAX_EXAMPLES])
        ratios, ends_alike = real.log_length[1] - real.log_length[0], real.has_stop[0] == real.has_stop[1]
        self._log_ratio = float(np.median(ratios[ends_alike] if ends_alike.mean() > 0.25 else ratios))
        shortfalls, lacks_stop = self._shortfalls(real), _lacks_stop(real)
        self._thresholds = np.array([[_mirror_threshold(shortfalls[side, lacks_stop[side]])] for side in (0, 1)])
        self._misaligned: Classifier | None = None
        self._truncated: dict[int, Classifier] = {}
        if (is_left := ~self._is_cut_off(real)).sum() < MIN_PAIRS:
            return

        rows = np.flatnonzero(is_left)[:_MAX_SPOILT]
        rows = rows[np.lexsort((real.log_length[1, rows], folds[rows]))]  # so that the lengths still match
        spoilt = [(sample[row][0], sample[other][1]) for row, other in zip(rows, np.roll(rows, 1), strict=True)]
        features, shuffled = _misalignment_features(real), _misalignment_features(self._measure(spoilt))
        if classifier := train_classifier(features[is_left], shuffled):
            self._misaligned = classifier
            is_left &= ~self._misaligned.rejects(features)

        rows = np.flatnonzero(is_left & (abs(shortfalls[0]) < _TYPICAL_SHORTFALL))[:_MAX_SPOILT]
        fractions = np.random.default_rng(0).uniform(*_KEPT_FRACTION, len(rows))
        for side in (0, 1) if len(rows) else ():
            spoilt = [_cut(sample[row], side, fraction) for row, fraction in zip(rows, fractions, strict=True)]
            cut = self._truncation_features(self._measure(spoilt, folds[rows]), side)
            if classifier := train_classifier(self._truncation_features(real, side)[is_left], cut):
                self._truncated[side] = classifier

    @property
    def finds_misaligned(self) -> bool:
        """False if the sample taught it too little."""
        return self._misaligned is not None

    def judge(self, pairs: Sequence[Pair]) -> tuple[np.ndarray, np.ndarray]:
        """Whether each pair is truncated, and whether it is misaligned."""
        measures = self._measure(pairs)
        is_misaligned, is_truncated = np.zeros(len(pairs), bool), self._is_cut_off(measures)
        if self._misaligned:
            is_misaligned = self._misaligned.rejects(_misalignment_features(measures))
        for side, classifier in self._truncated.items():
            is_truncated |= classifier.rejects(self._truncation_features(measures, side))
        return is_truncated, is_misaligned

    def _measure(self, pairs: Sequence[Pair], folds: np.ndarray | None = None) -> _Measures:
        texts = list(zip(*pairs, strict=True))
        sources, targets = map(split_into_words, texts)
        evidence = self._lexicon.evidence(sources, targets, assign_folds(sources) if folds is None else folds)
        sides = []
        for side, words, (found, missing) in zip(texts, (sources, targets), evidence, strict=True):
            counts = words.per_text()
            is_late = np.arange(len(words.rows)) >= (np.cumsum(counts) - counts / 3)[words.rows]
            sums = map(words.per_text, (found, missing, found * is_late, missing * is_late))
            has_stop = [bool(_FULL_STOP.match(text)) for text in side]
            sides.append([np.log(list(map(len, side))), has_stop, counts.clip(min=1), *sums])
        return _Measures(*map(np.stack, zip(*sides, strict=True)))

    def _shortfalls(self, measures: _Measures) -> np.ndarray:
        of_source = measures.log_length[1] - measures.log_length[0] - self._log_ratio
        return np.stack([of_source, -of_source])

    def _is_cut_off(self, measures: _Measures) -> np.ndarray:
        """A side is short and lacks the other's full stop, or is far too short."""
        shortfalls = self._shortfalls(measures)
        is_far_too_short = (shortfalls > _MAX_SHORTFALL) & (measures.words[::-1] >= 2 * _MIN_WORDS)
        return (is_far_too_short | (_lacks_stop(measures) & (shortfalls > self._thresholds))).any(0)

    def _truncation_features(self, measures: _Measures, side: int) -> np.ndarray:
        """If `side` was cut, the other side's last words have no translation."""
        other, words = 1 - side, measures.words
        shortfall, size = self._shortfalls(measures)[side].clip(-0.3, 0.8), np.log(words[other])
        lengths = [shortfall, shortfall * size, size, np.log(words[other] / words[side]).clip(-0.3, 0.8)]
        late = [measures.late_found[other] / words[other], measures.late_missing[other] / words[other]]
        return np.stack([np.ones_like(size), *lengths, *late, *measures.found / words, *measures.missing / words], 1)


def _misalignment_features(measures: _Measures) -> np.ndarray:
    sums, words = np.concatenate([measures.found, measures.missing]), np.tile(measures.words, (2, 1))
    size = np.log(measures.words.sum(0))
    return np.stack([np.ones_like(size), size, *sums / words, *sums / np.sqrt(words)], 1)


def _lacks_stop(measures: _Measures) -> np.ndarray:
    return ~measures.has_stop & measures.has_stop[::-1] & (measures.words[::-1] >= _MIN_WORDS)


def _mirror_threshold(shortfalls: np.ndarray) -> float:
    """A side that only lacks its full stop is as often long as short, so the long ones count the false alarms."""
    gains = [np.sum(shortfalls > one) - (1 + COST) * (np.sum(shortfalls < -one) + 1) for one in _SHORTFALLS]
    return float(_SHORTFALLS[np.argmax(gains)])


def _cut(pair: Pair, side: int, fraction: float) -> Pair:
    """Drop a side's last words, and keep its full stop."""
    start = pair[side][: max(round(fraction * len(pair[side])), 1)]
    start = (start.rpartition(" ")[0] or start) + (stop[0] if (stop := _FULL_STOP.match(pair[side])) else "")
    return (pair[0], start) if side else (start, pair[1])
