"""Checking a corrector's edits of unknown English words, with a noisy channel model.

A subword model cannot see letters, so it may replace a misspelled or rare word with an unrelated one that fits the
context. The lexicon's nearest words then compete with it, by their log-probability minus a cost for each changed
letter. If the winner is still far from the writer's word, that word stays.
"""

from collections.abc import Sequence
from dataclasses import replace

from rapidfuzz.distance import OSA

from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.variants import Comparison, by_sentence, corrected_sentence, log_ratios
from nmt.decode.request import Job
from nmt.text.correction.edits import Edit
from nmt.text.correction.english import is_known, nearest_words, overregularized
from nmt.text.correction.error_types import has_english
from nmt.text.preprocess import PreprocessedLine, Sentence
from nmt.text.words import split_words

_LETTER_COST = 3.0  # in nats
_FAR = 4  # changed letters
_MIN_LENGTH = 4
_SAME_WORD = 0.7  # the similarity of two spellings


def respell(frontend: Frontend, lines: Sequence[tuple[PreprocessedLine, list[Edit]]]) -> Job[list[list[Edit]]]:
    """Return each line's edits, with nearer spellings where there are any."""
    comparisons, contests = [], []
    winners: dict[tuple[int, Edit], Edit | None] = {}  # by line and the model's edit
    for index, (line, edits) in enumerate(() if frontend.has_constraints else lines):
        for sentence, own in by_sentence(line, edits):
            for at, edit in enumerate(own):
                if not (
                    _is_doubtful(edit, line, sentence, own) and has_english(sentence.masked.text, frontend.language)
                ):
                    continue
                if rivals := _rivals(edit):
                    alternatives = [[*own[:at], rival, *own[at + 1 :]] for rival in rivals]
                    comparisons.append(Comparison(line, sentence, own, alternatives))
                    contests.append((index, [edit, *rivals]))
                elif _distance(edit) == _FAR:
                    winners[index, edit] = None
    for (index, choices), ratios in zip(contests, (yield from log_ratios(frontend, comparisons)), strict=True):
        scores = [ratio - _LETTER_COST * _distance(edit) for edit, ratio in zip(choices, [0, *ratios], strict=True)]
        best = choices[scores.index(max(scores))]
        winners[index, choices[0]] = best if _distance(best) < _FAR else None
    chosen = ([winners.get((index, edit), edit) for edit in edits] for index, (_, edits) in enumerate(lines))
    return [list(filter(None, edits)) for edits in chosen]


def _is_doubtful(edit: Edit, line: PreprocessedLine, sentence: Sentence, edits: list[Edit]) -> bool:
    word, correction = edit.original.strip(), edit.correction.strip().lower()
    is_plain = word.isalpha() and word == word.lower() and len(word) >= _MIN_LENGTH
    if not is_plain or _distance(edit) <= 1 or is_known(word):
        return False
    if correction:
        return not any(overregularized(word, form) for form in correction.split())
    # A word that was moved or repeated is not lost.
    remaining = split_words(corrected_sentence(line, sentence, edits).lower())
    return all(OSA.normalized_similarity(word, other) < _SAME_WORD for other in remaining)


def _rivals(edit: Edit) -> list[Edit]:
    """The lexicon's corrections, if one is nearer than the model's."""
    word, correction = edit.original.strip(), edit.correction.strip()
    in_case = str.capitalize if correction[:1].isupper() else str
    others = (in_case(other) for other in nearest_words(word) if other != correction.lower())
    rivals = [replace(edit, correction=edit.original.replace(word, other)) for other in others]
    return rivals if rivals and _distance(rivals[0]) < _distance(edit) else []


def _distance(edit: Edit) -> int:
    """Spaces do not count, so splitting a word is free."""
    return OSA.distance(edit.original.strip(), edit.correction.lower().replace(" ", ""), score_cutoff=_FAR - 1)
