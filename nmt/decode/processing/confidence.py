"""Scoring a corrector's edits, and dropping those that are doubtful or that touch text to keep.

An edit's confidence is p / (p + q + 10 r). By forced decoding, p is the model's probability of the corrected sentence,
q that of the same sentence without this edit, and r that of the unchanged source. The last term corrects the prior:
most training sentences have errors, and most real ones have none. So an edit needs more evidence if it is the only one.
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
from nmt.decode.request import Job, Results, Segment
from nmt.text.correction.edits import Edit, apply_edits
from nmt.text.correction.task import CorrectionTask
from nmt.text.preprocess import PreprocessedLine
from nmt.text.sentences import Range

_LOOKAHEAD = 4  # tokens to score after an edit; later ones are about as likely with it as without
_SOURCE_WEIGHT = 10
_MAX_LOG_RATIO = 30.0


class _Comparison(NamedTuple):
    """One sentence with all of its edits, against the same without each, and last against the source."""

    edits: list[Edit]
    segments: list[Segment]  # the correction first
    lengths: list[tuple[int, int]]  # for each of the others, how many tokens to score of the correction, and of it

    def confidences(self, results: Results) -> list[float]:
        corrected, *others = (candidate.log_probs for (candidate,) in results)
        ratios = [
            math.exp(min(sum(other[:other_length]) - sum(corrected[:length]), _MAX_LOG_RATIO))
            for other, (length, other_length) in zip(others, self.lengths, strict=True)
        ]
        return [1 / (1 + ratio + _SOURCE_WEIGHT * ratios[-1]) for ratio in ratios[: len(self.edits)]]


def review_edits(frontend: Frontend, lines: Sequence[PreprocessedLine], nbest_lists: NBestLists) -> Job[NBestLists]:
    """Give each edit its confidence, and keep those that pass."""
    ranked = [(line, *pair) for line, nbest in zip(lines, nbest_lists, strict=True) for pair in enumerate(nbest)]
    plans = [list(_compare(frontend, line, hypothesis)) for line, _, hypothesis in ranked]
    segments = [segment for plan in plans for comparison in plan for segment in comparison.segments]
    results, reviewed = iter((yield segments) if segments else ()), []
    for (line, rank, hypothesis), plan in zip(ranked, plans, strict=True):
        kept, threshold = _remove_tag(line), 0 if rank else frontend.min_confidence  # or the others would repeat it
        for comparison in plan:
            confidences = comparison.confidences(list(islice(results, len(comparison.segments))))
            scored = zip(comparison.edits, confidences, strict=True)
            kept += (replace(edit, confidence=value) for edit, value in scored if value >= threshold)
        reviewed.append(replace(hypothesis, text=apply_edits(line.original, kept), known_edits=tuple(kept)))
    remaining = iter(reviewed)
    return [list(islice(remaining, len(nbest))) for nbest in nbest_lists]


def _remove_tag(line: PreprocessedLine) -> list[Edit]:
    tag = line.original[: len(line.original) - len(line.text)]
    return [Edit(0, len(tag), tag, "", confidence=1.0)] if tag else []


def _compare(frontend: Frontend, line: PreprocessedLine, hypothesis: Hypothesis) -> Iterator[_Comparison]:
    task, tokenizers, options = frontend.task, frontend.spec.tokenizers, frontend.options(line.prefix)
    assert isinstance(task, CorrectionTask)
    ranges, by_sentence = [sentence[:2] for sentence in line.sentences], defaultdict(list)
    for edit in frontend.kept_text.filter(line.original, ranges, hypothesis.known_edits or ()):
        by_sentence[bisect_right(ranges, (edit.start, math.inf)) - 1].append(edit)
    for index, edits in by_sentence.items():
        start, end, masked, _ = sentence = line.sentences[index]
        local = [replace(edit, start=edit.start - start, end=edit.end - start) for edit in edits]
        subsets = [local, *(local[:at] + local[at + 1 :] for at in range(len(local))), *[[]] * (len(local) > 1)]
        texts = [task.model_text(line, sentence, apply_edits(line.original[start:end], one)) for one in subsets]
        corrected, *others = tokenizers.target.encode(texts)
        lengths = [_lengths_to_score(corrected, other, frontend.spec.position_limit) for other in others]
        targets = [corrected[: max(length for length, _ in lengths)]]
        targets += [other[:length] for other, (_, length) in zip(others, lengths, strict=True)]
        source = [line.prefix + masked.text]
        (ids,), (other_sources,) = tokenizers.source.encode(source), frontend.other_sources(source)
        yield _Comparison(edits, [options.pair(ids, target, other_sources) for target in targets], lengths)


def _lengths_to_score(one: list[int], other: list[int], positions: int | None) -> tuple[int, int]:
    """Both end at the same token of their shared suffix, which includes EOS."""
    prefix = Prefix.similarity(one, other)
    unscored = max(Postfix.similarity(one[prefix:], other[prefix:]) + 1 - _LOOKAHEAD, 0)
    length, other_length = (len(ids) + 1 - unscored for ids in (one, other))
    return (min(length, positions - 1), min(other_length, positions - 1)) if positions else (length, other_length)


def compose_rounds(earlier: Hypothesis, later: Hypothesis) -> Hypothesis:
    """`later` corrects the text of `earlier`. An edit of the input is as confident as its weakest part."""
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
