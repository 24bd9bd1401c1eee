"""Comparing outputs for one sentence by forced decoding, such as its corrections with different lists of edits."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from rapidfuzz.distance import Postfix, Prefix

from nmt.decode.processing.frontend import Frontend
from nmt.decode.request import Job, Segment
from nmt.text.correction.edits import Edit, apply_edits
from nmt.text.correction.task import CorrectionTask
from nmt.text.preprocess import PreprocessedLine, Sentence

_LOOKAHEAD = 4  # tokens


class Comparison(NamedTuple):
    line: PreprocessedLine
    sentence: Sentence
    edits: Sequence[Edit]
    alternatives: Sequence[Sequence[Edit]]


def by_sentence(line: PreprocessedLine, edits: Iterable[Edit]) -> list[tuple[Sentence, list[Edit]]]:
    starts, groups = [sentence.start for sentence in line.sentences], defaultdict(list)
    for edit in edits:
        groups[bisect_right(starts, edit.start) - 1].append(edit)
    return [(line.sentences[index], group) for index, group in groups.items()]


def corrected_sentence(line: PreprocessedLine, sentence: Sentence, edits: Iterable[Edit]) -> str:
    local = (replace(edit, start=edit.start - sentence.start, end=edit.end - sentence.start) for edit in edits)
    return apply_edits(line.original[sentence.start : sentence.end], local)


def log_ratios(frontend: Frontend, comparisons: Sequence[Comparison]) -> Job[list[list[float]]]:
    """For each comparison, return each alternative's log-probability minus that of `edits`."""
    task, outputs = frontend.task, []
    for line, sentence, edits, alternatives in comparisons:
        assert isinstance(task, CorrectionTask)
        source = [line.prefix + sentence.masked.text]
        (ids,), (others,) = frontend.tokenizers.source.encode(source), frontend.other_sources(source)
        texts = [corrected_sentence(line, sentence, one) for one in (edits, *alternatives)]
        segment = frontend.options(line.prefix).pair(ids, (), others)
        outputs.append((segment, [task.model_text(line, sentence, text) for text in texts]))
    return (yield from compare_outputs(frontend, outputs, _LOOKAHEAD))


def compare_outputs(
    frontend: Frontend, outputs: Sequence[tuple[Segment, list[str]]], lookahead: int
) -> Job[list[list[float]]]:
    """For each source, return the log-probability of each of its later texts minus that of its first.

    Only `lookahead` tokens after the last difference are scored, since later ones are about as likely either way.
    """
    plans = [_plan(frontend, segment, texts, lookahead) for segment, texts in outputs]
    results = iter((yield [segment for segments, _ in plans for segment in segments]) if plans else ())
    ratios = []
    for segments, lengths in plans:
        base, *others = (candidate.log_probs for (candidate,) in islice(results, len(segments)))
        start, pairs = len(segments[0].prefix), zip(others, lengths, strict=True)
        ratios.append([sum(other[start:own]) - sum(base[start:end]) for other, (end, own) in pairs])
    return ratios


def _plan(
    frontend: Frontend, segment: Segment, texts: list[str], lookahead: int
) -> tuple[list[Segment], list[tuple[int, int]]]:
    """The segments to score, and for each alternative, how many tokens count of the first segment, and of its own."""
    base, *others = frontend.tokenizers.target.encode(texts)
    lengths = [_lengths_to_score(base, other, lookahead, frontend.spec.position_limit) for other in others]
    targets = [base[: max(length for length, _ in lengths)]]
    targets += [other[:length] for other, (_, length) in zip(others, lengths, strict=True)]
    shared = base[: min(Prefix.similarity(targets[0], target) for target in targets)]  # its scores cancel out
    pairs = (segment.options.pair(segment.source, target, segment.other_sources) for target in targets)
    return [pair._replace(prefix=shared) for pair in pairs], lengths


def _lengths_to_score(one: list[int], other: list[int], lookahead: int, positions: int | None) -> tuple[int, int]:
    """Both end at the same token of their shared suffix, which includes EOS."""
    prefix = Prefix.similarity(one, other)
    unscored = max(Postfix.similarity(one[prefix:], other[prefix:]) + 1 - lookahead, 0)
    length, other_length = (len(ids) + 1 - unscored for ids in (one, other))
    return (min(length, positions - 1), min(other_length, positions - 1)) if positions else (length, other_length)
