"""Sharing out a line's target prefix and glossary terms among its sentences."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.glossary import merge_repeats
from nmt.decode.request import Segment, needed_tokens
from nmt.decode.terms import Term
from nmt.errors import UserError
from nmt.text.masking import Masked
from nmt.text.preprocess import Prepared
from nmt.text.sentences import Range, sentence_ranges


class Steering(NamedTuple):
    """Of one sentence."""

    line_number: int = 0
    sentence_index: int = 0  # among its line's sentences
    prefix: str = ""
    is_whole: bool = False  # the prefix is all of its translation, because it goes on into the next sentence
    terms: Sequence[Term] = ()


def share_out(prepared: Prepared, number: int, prefix: str, terms: Sequence[tuple[Range, Term]]) -> list[Steering]:
    sentences = prepared.sentences
    own: list[list[Term]] = [[] for _ in sentences]
    later_starts = [sentence.start for sentence in sentences[1:]]
    for (start, end), term in terms if sentences else ():
        if not any(first < end and start < last for first, last in prepared.protected):
            own[bisect_right(later_starts, start)].append(term)
    parts = _prefixes(prepared, prefix) if prefix else []
    return [
        Steering(
            number,
            index,
            "".join(parts[index : index + 1]),
            index + 1 < len(parts),
            own[index] and merge_repeats(own[index]),
        )
        for index in range(len(sentences))
    ]


def _prefixes(prepared: Prepared, prefix: str) -> list[str]:
    """One for each of the first sentences. What the line's gaps will write is taken off."""
    gaps, count = [gap.strip() for gap in prepared.gaps], len(prepared.sentences)
    prefix = prefix.strip().removeprefix(gaps[0])
    starts = [start for start, _ in sentence_ranges(prefix)[:count]] if count > 1 else [0]
    parts = [prefix[start:end].strip() for start, end in zip(starts, [*starts[1:], len(prefix)], strict=False)]
    around = zip(parts, gaps, gaps[1:], strict=False)
    return [part.removeprefix(before).removesuffix(after).strip() for part, before, after in around]


def steered_segment(
    frontend: Frontend, prefix: str, masked: Masked, steering: Steering, source: list[int], others: Sequence[list[int]]
) -> Segment:
    number, start = steering.line_number, masked.with_stand_ins(steering.prefix)
    ids = _prefix_ids(frontend, start, number) if start else ()
    _check_room(frontend, ids, steering.terms, number)
    seed = (frontend.config.seed, number, steering.sentence_index)
    segment = frontend.options(prefix).segment(source, ids, steering.terms, seed, others)
    return segment._replace(limit=len(ids)) if steering.is_whole and ids and not steering.terms else segment


def _prefix_ids(frontend: Frontend, text: str, number: int) -> list[int]:
    target = frontend.spec.tokenizers.target
    (ids,), vocabulary = target.encode([text]), target.vocabulary
    if not {*vocabulary.suppressed_tokens, vocabulary.unk, vocabulary.eos}.isdisjoint(ids):
        raise UserError(
            f"line {number}: this model's vocabulary cannot write the target prefix {text[:60]!r}; "
            "spell it in other characters"
        )
    return ids


def _check_room(frontend: Frontend, prefix: Sequence[int], terms: Sequence[Term], number: int) -> None:
    lead = len(frontend.spec.tokenizers.target.vocabulary.forced_bos)
    size, positions = needed_tokens(prefix, terms) - (lead if prefix else 0), frontend.spec.most_positions
    if (most := frontend.config.max_output_length) and size > most:
        raise UserError(f"line {number} needs {size} tokens for its prefix and terms; raise max_output_length")
    if positions and size + lead >= positions:
        raise UserError(
            f"line {number} needs {size} tokens for its prefix and terms, and the model has {positions} positions; "
            "shorten them"
        )
