"""Scoring a corrector's edits, and dropping those that are doubtful or that touch text to keep.

An edit's confidence is p / (p + q), where p is the model's probability of the corrected sentence, and q is that of the
same sentence without this edit. Both come from forced decoding.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from rapidfuzz.distance import Postfix, Prefix

from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.hypotheses import Hypothesis, NBestLists
from nmt.decode.request import Job, Segment
from nmt.text.correction.edits import Edit, apply_edits
from nmt.text.correction.task import CorrectionTask
from nmt.text.preprocess import PreprocessedLine
from nmt.text.sentences import Range

_LOOKAHEAD = 4  # tokens to score after an edit; later ones are about as likely with it as without
_MAX_LOG_ODDS = 30.0


class _Comparison(NamedTuple):
    """The segments that score one sentence: first with all of its edits, and then without each."""

    edits: list[Edit]
    segments: list[Segment]
    lengths: list[tuple[int, int]]  # for each edit, how many log-probabilities to sum with it, and without it


def review_edits(frontend: Frontend, lines: Sequence[PreprocessedLine], nbest_lists: NBestLists) -> Job[NBestLists]:
    """Give each edit its confidence, and keep those that pass."""
    plans = [
        [list(_compare(frontend, line, one)) for one in nbest] for line, nbest in zip(lines, nbest_lists, strict=True)
    ]
    segments = [segment for plan in plans for sentences in plan for one in sentences for segment in one.segments]
    results = iter((yield segments) if segments else ())

    def review(hypothesis: Hypothesis, comparisons: list[_Comparison]) -> Hypothesis:
        kept = []
        for edits, segments, lengths in comparisons:
            if not segments:
                kept += edits
                continue
            corrected, *others = (one.log_probs for (one,) in islice(results, len(segments)))
            for edit, without, (length, other_length) in zip(edits, others, lengths, strict=True):
                confidence = _sigmoid(sum(corrected[:length]) - sum(without[:other_length]))
                kept += [replace(edit, confidence=confidence)] * (confidence >= frontend.min_confidence)
        return replace(hypothesis, text=apply_edits(hypothesis.source, kept), known_edits=tuple(kept))

    return [list(map(review, nbest, plan)) for nbest, plan in zip(nbest_lists, plans, strict=True)]


def _compare(frontend: Frontend, line: PreprocessedLine, hypothesis: Hypothesis) -> Iterator[_Comparison]:
    task, edits, tag_end = frontend.task, hypothesis.known_edits or (), len(line.original) - len(line.text)
    assert isinstance(task, CorrectionTask)
    if tag_end:
        yield _Comparison([edits[0]], [], [])
        edits = edits[1:]
    starts, by_sentence = [sentence.start for sentence in line.sentences], defaultdict(list)
    for edit in frontend.kept_text.filter(line.original, [sentence[:2] for sentence in line.sentences], edits):
        by_sentence[bisect_right(starts, edit.start) - 1].append(edit)
    tokenizers, limit = frontend.spec.tokenizers, (frontend.spec.position_limit or math.inf) - 1
    for index, own in by_sentence.items():
        sentence = line.sentences[index]
        start, end = min(sentence.start, own[0].start), max(sentence.end, own[-1].end)
        local = [replace(edit, start=edit.start - start, end=edit.end - start) for edit in own]
        subsets = [local, *(local[:at] + local[at + 1 :] for at in range(len(local)))]
        texts = [task.model_text(line, sentence, apply_edits(line.original[start:end], one)) for one in subsets]
        corrected, *others = tokenizers.target.encode(texts)
        lengths = [_lengths_to_score(corrected, other, limit) for other in others]
        targets = [corrected[: max(length for length, _ in lengths)]]
        targets += [other[:length] for other, (_, length) in zip(others, lengths, strict=True)]
        source = line.prefix + sentence.masked.text
        (ids,), (other_sources,) = tokenizers.source.encode([source]), frontend.other_sources([source])
        yield _Comparison(
            own, [frontend.options(line.prefix).pair(ids, one, other_sources) for one in targets], lengths
        )


def _lengths_to_score(one: list[int], other: list[int], limit: float) -> tuple[int, int]:
    """Both end at the same token of their shared suffix, or else include EOS."""
    prefix = Prefix.similarity(one, other)
    unscored = max(Postfix.similarity(one[prefix:], other[prefix:]) + 1 - _LOOKAHEAD, 0)
    return int(min(len(one) + 1 - unscored, limit)), int(min(len(other) + 1 - unscored, limit))


def _sigmoid(log_odds: float) -> float:
    return 1 / (1 + math.exp(-max(min(log_odds, _MAX_LOG_ODDS), -_MAX_LOG_ODDS)))


def compose_rounds(earlier: Hypothesis, later: Hypothesis) -> Hypothesis:
    """`later` corrects the text of `earlier`. An edit of the input is as confident as the weakest that it is made of."""
    composed = replace(later, source=earlier.source, known_edits=None)
    if earlier.known_edits is None or later.known_edits is None:
        return composed
    edits = composed.edits
    from_earlier = _touching(edits, earlier.known_edits, _source_ranges)
    from_later = _touching(edits, later.known_edits, _output_ranges)
    confidences = (min(one + other, default=None) for one, other in zip(from_earlier, from_later, strict=True))
    scored = (replace(edit, confidence=confidence) for edit, confidence in zip(edits, confidences, strict=True))
    return replace(composed, known_edits=tuple(scored))


def _source_ranges(edits: Sequence[Edit]) -> list[Range]:
    return [(edit.start, edit.end) for edit in edits]


def _output_ranges(edits: Sequence[Edit]) -> list[Range]:
    ranges, shift = [], 0
    for edit in edits:
        ranges.append((edit.start + shift, edit.start + shift + len(edit.correction)))
        shift += len(edit.correction) - len(edit.original)
    return ranges


def _touching(
    edits: Sequence[Edit], scored: Sequence[Edit], locate: Callable[[Sequence[Edit]], list[Range]]
) -> Iterator[list[float]]:
    """For each of `edits`, yield the confidences of those of `scored` that touch it."""
    starts, ends = ([one[side] for one in locate(scored)] for side in (0, 1))
    for start, end in locate(edits):
        found = scored[bisect_right(ends, start - 1) : bisect_right(starts, end)]
        yield [edit.confidence for edit in found if edit.confidence is not None]
