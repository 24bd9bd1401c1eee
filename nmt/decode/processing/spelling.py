"""Rescoring English spelling corrections with a noisy channel model.

A subword model cannot see letters, so it may replace a misspelled word with an unrelated one that fits the context.
The lexicon's nearest words then compete with it, by their log-probability minus a cost for each changed letter.
"""

from collections.abc import Sequence
from dataclasses import replace

from rapidfuzz.distance import OSA

from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.variants import Comparison, by_sentence, log_ratios
from nmt.decode.request import Job
from nmt.text.correction.edits import Edit
from nmt.text.correction.english import is_known, nearest_words
from nmt.text.correction.error_types import has_english
from nmt.text.preprocess import PreprocessedLine

_LETTER_COST, _MAX_DISTANCE = 3.0, 4  # in nats, and in letters
_MIN_LENGTH, _MAX_LENGTH = 4, 30


def respell(frontend: Frontend, drafts: Sequence[tuple[PreprocessedLine, list[Edit]]]) -> Job[list[list[Edit]]]:
    """Return each line's edits, with better spellings where there are any."""
    comparisons, rivals = [], []
    for index, (line, edits) in enumerate(() if frontend.has_constraints else drafts):
        for sentence, own in by_sentence(line, edits):
            for at, edit in enumerate(own):
                if (others := _rivals(edit)) and has_english(sentence.masked.text, frontend.language):
                    alternatives = [[*own[:at], other, *own[at + 1 :]] for other in others]
                    comparisons.append(Comparison(line, sentence, own, alternatives))
                    rivals.append((index, [edit, *others]))
    winners = {}
    for (index, choices), ratios in zip(rivals, (yield from log_ratios(frontend, comparisons)), strict=True):
        scores = [ratio - _LETTER_COST * _distance(edit) for edit, ratio in zip(choices, [0, *ratios], strict=True)]
        winners[index, choices[0]] = choices[scores.index(max(scores))]
    return [[winners.get((index, edit), edit) for edit in edits] for index, (_, edits) in enumerate(drafts)]


def _rivals(edit: Edit) -> list[Edit]:
    """The lexicon's corrections of an unknown word, if one is nearer to it than the model's."""
    word = edit.original.strip()
    is_plain = word.isascii() and word.isalpha() and word.islower() and _MIN_LENGTH <= len(word) <= _MAX_LENGTH
    if not is_plain or _distance(edit) <= 1 or is_known(word):
        return []
    others = [other for other in nearest_words(word) if other != edit.correction.strip().lower()]
    capitalize = str.capitalize if edit.correction.strip()[:1].isupper() else str
    rivals = [replace(edit, correction=edit.original.replace(word, capitalize(other))) for other in others]
    return rivals if rivals and _distance(rivals[0]) < _distance(edit) else []


def _distance(edit: Edit) -> int:
    return min(OSA.distance(edit.original.strip(), edit.correction.strip().lower()), _MAX_DISTANCE)
