"""Splitting a line's target prefix and glossary terms among its sentences."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.glossary import TermMatch
from nmt.decode.request import Segment, required_tokens
from nmt.decode.terms import Term
from nmt.errors import UserError
from nmt.text.masking import MaskedSentence
from nmt.text.preprocess import PreprocessedLine
from nmt.text.sentences import sentence_ranges


class Constraints(NamedTuple):
    """One sentence's target prefix and terms, and its position in the input, which seeds sampling."""

    line_number: int = 0
    sentence_index: int = 0
    prefix: str = ""
    is_prefix_complete: bool = False  # the line's prefix goes on into the next sentence, so this one ends with it
    terms: Sequence[Term] = ()

    def segment(self, frontend: Frontend, tag: str, masked: MaskedSentence, source: list[int], others: Any) -> Segment:
        """`tag` is the source prefix, and `others` are the segment's `other_sources`."""
        number, terms, text = self.line_number, self.terms, masked.mask_prefix(self.prefix)
        ids = _encode_prefix(frontend, text, number) if text else ()
        _check_length(frontend, ids, terms, number)
        _check_suppressed_words(frontend, ids, terms, number)
        seed = (frontend.config.seed, number, self.sentence_index)
        segment = frontend.options(tag).segment(source, ids, terms, seed, others)._replace(line_number=number)
        return segment._replace(limit=len(ids)) if self.is_prefix_complete and ids and not terms else segment


def split_constraints(line: PreprocessedLine, number: int, prefix: str, terms: list[TermMatch]) -> list[Constraints]:
    by_sentence: list[list[Term]] = [[] for _ in line.sentences]
    boundaries = [sentence.start for sentence in line.sentences[1:]]
    for (start, end), term in terms if line.sentences else ():
        if not any(first < end and start < last for first, last in line.protected):
            by_sentence[bisect_right(boundaries, start)].append(term)
    prefixes = _split_prefix(line, prefix) if prefix else []
    return [
        Constraints(number, i, "".join(prefixes[i : i + 1]), i + 1 < len(prefixes), group and _merge_repeats(group))
        for i, group in enumerate(by_sentence)
    ]


def _merge_repeats(terms: Sequence[Term]) -> list[Term]:
    counts = Counter(term.text for term in terms)
    return [term._replace(occurrences=counts.pop(term.text)) for term in terms if term.text in counts]


def _split_prefix(line: PreprocessedLine, prefix: str) -> list[str]:
    """Return a prefix for each of the first sentences, without the text that post-processing puts between them."""
    gaps, count = [gap.strip() for gap in line.gaps], len(line.sentences)
    prefix = prefix.strip().removeprefix(gaps[0])
    starts = [start for start, _ in sentence_ranges(prefix)[:count]] if count > 1 else [0]
    parts = [prefix[start:end].strip() for start, end in zip(starts, [*starts[1:], len(prefix)], strict=False)]
    around = zip(parts, gaps, gaps[1:], strict=False)
    return [part.removeprefix(before).removesuffix(after).strip() for part, before, after in around]


def _encode_prefix(frontend: Frontend, text: str, number: int) -> list[int]:
    target = frontend.tokenizers.target
    (ids,), vocabulary = target.encode([text]), target.vocabulary
    if not {*vocabulary.suppressed_tokens, vocabulary.unk, vocabulary.eos}.isdisjoint(ids):
        raise UserError(
            f"line {number}: this model's vocabulary cannot write the target prefix {text[:60]!r}; "
            "spell it with other characters"
        )
    return ids


def _check_suppressed_words(frontend: Frontend, prefix: Sequence[int], terms: Sequence[Term], number: int) -> None:
    if not (words := frontend.suppressed_words):
        return
    for kind, text in [("target prefix", words.spell(prefix)), *(("glossary term", term.text) for term in terms)]:
        if word := words.find(text):
            raise UserError(
                f"line {number}: the {kind} {text[:60]!r} has {word!r}, which is in suppress_words; remove one of them"
            )


def _check_length(frontend: Frontend, prefix: Sequence[int], terms: Sequence[Term], number: int) -> None:
    bos_length = len(frontend.tokenizers.target.vocabulary.forced_bos)
    size, positions = required_tokens(prefix, terms) - (bos_length if prefix else 0), frontend.spec.position_limit
    if (limit := frontend.config.max_output_length) and size > limit:
        raise UserError(f"line {number} needs {size} tokens for its prefix and terms; raise max_output_length")
    if positions and size + bos_length >= positions:
        raise UserError(
            f"line {number} needs {size} tokens for its prefix and terms, and the model has {positions} positions; "
            "shorten them"
        )
