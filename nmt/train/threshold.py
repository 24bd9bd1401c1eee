"""Tuning a corrector's default `min_confidence` on the validation set."""

from collections.abc import Sequence

from nmt.metrics.maxmatch import MaxMatch
from nmt.text.correction.edits import Edit, find_edits
from nmt.text.words import split_words

# None is higher, since many of the remaining false alarms are real errors in the references.
THRESHOLDS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97)
_MAX_FALSE_ALARMS = 0.001  # edits per word of correct text


def tune_threshold(
    sources: Sequence[str],
    references: Sequence[str],
    edits: Sequence[Sequence[Edit]],
    false_alarms: Sequence[Sequence[Edit]],
) -> float:
    """Return the threshold with the best F0.5, among those that seldom change correct text.

    `edits` are the model's for each source, and `false_alarms` for each reference. F0.5 alone would set the threshold
    too low, because a validation set has far more errors than most text does.
    """
    gold = [set(find_edits(*pair)) for pair in zip(sources, references, strict=True)]
    proposed = [(edit.confidence, edit in right) for own, right in zip(edits, gold, strict=True) for edit in own]
    alarms = [edit.confidence for own in false_alarms for edit in own if edit.confidence is not None]
    limit = _MAX_FALSE_ALARMS * sum(len(split_words(reference)) for reference in references)

    def f_half(threshold: float) -> float:
        kept = [is_right for confidence, is_right in proposed if confidence is not None and confidence >= threshold]
        return MaxMatch(sum(kept), len(kept), sum(map(len, gold))).score

    allowed = [one for one in THRESHOLDS if sum(confidence >= one for confidence in alarms) <= limit]
    return max(allowed or THRESHOLDS[-1:], key=f_half)
