"""Turn the runs of a diff into one span for each error, in the manner of ERRANT's alignment (Felice et al., 2016)."""

from collections.abc import Sequence
from itertools import pairwise

from rapidfuzz.distance import Indel

from nmt.text.correction.english import (
    AUXILIARIES,
    CONJUNCTIONS,
    DETERMINERS,
    FUNCTION_WORDS,
    PREPOSITIONS,
    PRONOUNS,
    expansions,
    shared_lexemes,
)
from nmt.text.words import is_punctuation

Span = tuple[int, int, int, int]  # start and end in the old words, then in the new ones
Words = Sequence[str]

_MAX_CELLS = 900  # A larger run stays whole, which keeps the time linear.
_MAX_WORD_LENGTH = 64
_MIN_SIMILARITY = 0.6
_MAX_JUMP, _MAX_FUNCTION_WORD_JUMP = 60, 4  # further apart, the same words are two errors
_MAX_SPANS_IN_MOVE = 8
# How many old and new words may pair up. Two and two is a transposition, and the others are splits and joins.
_SHAPES = ((1, 1), (2, 2), (1, 2), (2, 1), (1, 3), (3, 1), (1, 5), (5, 1))
_CLOSED_CLASSES = (DETERMINERS, PREPOSITIONS, PRONOUNS, CONJUNCTIONS, AUXILIARIES)
_VERB_HELPERS = AUXILIARIES | {"to", "not", "n't"}
_JOINERS = str.maketrans("", "", "-'’")


def split_run(old: Words, new: Words, run: Span) -> list[Span]:
    """Split a run of changed words into adjacent spans that make sense alone."""
    start, end, first, last = run
    if not 1 < (end - start) * (last - first) <= _MAX_CELLS or is_reordering(old[start:end], new[first:last]):
        return [run]
    corners = [(start, first), *_pair_words(old, new, run), (end, last)]
    spans: list[Span] = []
    previous = run
    for (i, j), (next_i, next_j) in pairwise(dict.fromkeys(corners)):
        span = (i, next_i, j, next_j)
        if spans and _depends(old, new, previous, span):
            spans[-1] = (spans[-1][0], next_i, spans[-1][2], next_j)
        else:
            spans.append(span)
        previous = span
    return spans


def join_moves(old: Words, new: Words, spans: Sequence[Span]) -> list[Span]:
    """Join two spans that only move words, with all between them. Either half alone would lose or repeat words."""
    joined: list[Span] = []
    for span in spans:
        nearby = range(len(joined) - 1, max(len(joined) - _MAX_SPANS_IN_MOVE, -1), -1)
        if (at := next((at for at in nearby if _is_move(old, new, joined[at], span)), None)) is None:
            joined.append(span)
        else:
            joined[at:] = [(joined[at][0], span[1], joined[at][2], span[3])]
    return joined


def _is_move(old: Words, new: Words, left: Span, right: Span) -> bool:
    (old_left, new_left), (old_right, new_right) = ((old[a:b], new[c:d]) for a, b, c, d in (left, right))
    if is_reordering(old_left, new_left) or not is_reordering(
        moved := [*old_left, *old_right], [*new_left, *new_right]
    ):
        return False
    jump = right[0] - left[1]
    if all(map(is_punctuation, moved)):
        return jump <= 1
    return jump <= (_MAX_FUNCTION_WORD_JUMP if FUNCTION_WORDS.issuperset(_lower(moved)) else _MAX_JUMP)


def is_reordering(before: Words, after: Words) -> bool:
    """Whether they have the same words, apart from case."""
    return len(before) == len(after) and sorted(_lower(before)) == sorted(_lower(after))


def _pair_words(old: Words, new: Words, run: Span) -> list[tuple[int, int]]:
    """The corners of the pairs in the monotonic alignment that has the most similarity."""
    start, end, first, last = run
    before, after = _lower(old[start:end]), _lower(new[first:last])
    best: dict[tuple[int, int], tuple[float, tuple[tuple[int, int], ...]]] = {}
    for i in range(len(before) + 1):
        for j in range(len(after) + 1):
            paths = [best.get(cell, (0.0, ())) for cell in ((i - 1, j), (i, j - 1))]
            for height, width in _SHAPES:
                if height <= i and width <= j and (gain := _similarity(before[i - height : i], after[j - width : j])):
                    total, corners = best[i - height, j - width]
                    pair = ((start + i - height, first + j - width), (start + i, first + j))
                    paths.append((total + gain, corners + pair))
            best[i, j] = max(paths, key=lambda path: path[0])
    return list(best[len(before), len(after)][1])


def _similarity(before: list[str], after: list[str]) -> float:
    """How well some lowercase words pair up as one error, or 0 if they do not."""
    if len(before) == len(after) == 2:
        return 2.0 * (before == after[::-1])
    one, other = "".join(before).translate(_JOINERS), "".join(after).translate(_JOINERS)
    is_comparable = one and other and max(len(one), len(other)) <= _MAX_WORD_LENGTH
    similarity = Indel.normalized_similarity(one, other) if is_comparable else 0.0
    if len(before) != len(after):
        if any(word.translate(_JOINERS) and is_punctuation(word) for word in before + after):
            return 0.0
        if any(map(_is_expansion, (before, after), (after, before))):
            return 1.5
        return similarity - 0.01 if similarity >= 0.8 else 0.0  # on a tie, a single word wins
    if similarity >= _MIN_SIMILARITY:
        return similarity
    if shared_lexemes(before[0], after[0]):
        return _MIN_SIMILARITY
    is_same_class = any(before[0] in words and after[0] in words for words in _CLOSED_CLASSES)
    return 0.5 * (is_same_class or (is_punctuation(before[0]) and is_punctuation(after[0])))


def _depends(old: Words, new: Words, left: Span, right: Span) -> bool:
    """Whether two adjacent spans correct one error."""
    (old_left, new_left), (old_right, new_right) = ((old[a:b], new[c:d]) for a, b, c, d in (left, right))
    if not (old_right and new_right):
        return False
    lead, one, other = _lower([*old_left, *new_left]), old_right[0], new_right[0]
    if one[0].isupper() != other[0].isupper():
        if _lower(old_left) == _lower(new_left):  # ancient wonders → Ancient Wonders
            return _lower(old_right) == _lower(new_right)
        if any(word in ".!?" for word in lead):  # , we → . We
            return True
        if not (old_left and new_left) and (left[0] == 0 or [*old_left, *new_left][0][0].isupper()):  # Game → The game
            return True
    if {one, other} == {"n't", "not"}:  # ca n't → can not
        return True
    parts_of_speech = {lexeme.part_of_speech for lexeme in shared_lexemes(one.lower(), other.lower())}
    if _VERB_HELPERS.issuperset(lead):  # is go → goes
        return "verb" in parts_of_speech
    return {"more", "most"}.issuperset(lead) and bool(parts_of_speech & {"adj", "adv"})  # more easy → easier


def _lower(words: Words) -> list[str]:
    return [word.lower() for word in words]


def _is_expansion(short: list[str], long: list[str]) -> bool:
    return len(short) == 1 and tuple(long) in expansions(short[0])
