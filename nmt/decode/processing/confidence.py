"""Scoring a corrector's edits, and dropping those that are doubtful or that touch text to keep.

An edit's confidence is p / (p + q + 10 r). By forced decoding, p is the model's probability of the corrected sentence,
q that of the same sentence without this edit, and r that of the unchanged source. The last term corrects the prior:
most training sentences have errors, and most real ones have none. So an edit needs more evidence if it is the only one.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.hypotheses import Hypothesis, NBestLists
from nmt.decode.processing.spelling import respell
from nmt.decode.processing.variants import Comparison, by_sentence, log_ratios
from nmt.decode.request import Job
from nmt.text.correction.edits import Edit, apply_edits, edit_links
from nmt.text.preprocess import PreprocessedLine
from nmt.text.protected import find_spans
from nmt.text.sentences import Range

_SOURCE_WEIGHT = 10
_MAX_LOG_RATIO = 30.0


def review_edits(frontend: Frontend, lines: Sequence[PreprocessedLine], nbest_lists: NBestLists) -> Job[NBestLists]:
    """Give each edit its confidence, and keep those that pass."""
    ranked = [(line, *pair) for line, nbest in zip(lines, nbest_lists, strict=True) for pair in enumerate(nbest)]
    allowed = [(line, _allowed_edits(frontend, line, hypothesis)) for line, _, hypothesis in ranked]
    respelled = yield from respell(frontend, allowed)
    plans = [
        [Comparison(line, sentence, own, _without_each(own)) for sentence, own in by_sentence(line, edits)]
        for (line, _), edits in zip(allowed, respelled, strict=True)
    ]
    ratios, reviewed = iter((yield from log_ratios(frontend, [one for plan in plans for one in plan]))), []
    for (line, rank, hypothesis), plan in zip(ranked, plans, strict=True):
        threshold = 0 if rank else frontend.min_confidence  # or else the others would repeat the best
        scored = [edit for one in plan for edit in _with_confidences(one.edits, next(ratios))]
        kept = _remove_tag(line) + _keeping_spans(
            line, [edit for edit in scored if (edit.confidence or 0) >= threshold]
        )
        reviewed.append(replace(hypothesis, text=apply_edits(line.original, kept), known_edits=tuple(kept)))
    remaining = iter(reviewed)
    return [list(islice(remaining, len(nbest))) for nbest in nbest_lists]


def _allowed_edits(frontend: Frontend, line: PreprocessedLine, hypothesis: Hypothesis) -> list[Edit]:
    sentences = [sentence[:2] for sentence in line.sentences]
    return frontend.kept_text.filter(line.original, sentences, hypothesis.known_edits or ())


def _keeping_spans(line: PreprocessedLine, edits: list[Edit]) -> list[Edit]:
    """Moving a protected span or a tag may take two edits. If one of them was dropped, so is the other."""
    ranges = [span[:2] for span in find_spans(line.original)] + list(line.protected) if edits else []
    spans, corrected = {line.original[start:end] for start, end in ranges}, apply_edits(line.original, edits)
    if all(corrected.count(span) == line.original.count(span) for span in spans):
        return edits
    return [
        edit
        for edit in edits
        if not any(start < edit.end and edit.start < end for start, end in ranges)
        and not any(span in edit.correction for span in spans)
    ]


def _without_each(edits: list[Edit]) -> list[list[Edit]]:
    """The last alternative is always the source."""
    return [*(edits[:at] + edits[at + 1 :] for at in range(len(edits))), *[[]] * (len(edits) > 1)]


def _with_confidences(edits: Sequence[Edit], log_ratios: list[float]) -> list[Edit]:
    ratios = [math.exp(min(one, _MAX_LOG_RATIO)) for one in log_ratios]
    source = _SOURCE_WEIGHT * ratios[-1]
    return [replace(edit, confidence=1 / (1 + ratios[at] + source)) for at, edit in enumerate(edits)]


def _remove_tag(line: PreprocessedLine) -> list[Edit]:
    tag = line.original[: len(line.original) - len(line.text)]
    return [Edit(0, len(tag), tag, "", confidence=1.0)] if tag else []


def compose_rounds(earlier: Hypothesis, later: Hypothesis) -> Hypothesis:
    """`later` corrects the text of `earlier`. An edit of the input is as confident as its weakest part."""
    links = None if later.alignments is None else edit_links(earlier.source, later.text)
    composed = replace(later, source=earlier.source, known_edits=None, alignments=links)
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
