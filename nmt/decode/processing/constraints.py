"""Splitting a line's target prefix and glossary terms among its sentences."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from nmt.decode.glossary.matching import TermMatch
from nmt.decode.processing.frontend import Frontend
from nmt.decode.request import Segment
from nmt.errors import UserError
from nmt.text.markup.extraction import Markup, extract_tags
from nmt.text.masking import MaskedSentence
from nmt.text.preprocess import PreprocessedLine, Sentence
from nmt.text.sentences import sentence_ranges


class Constraints(NamedTuple):
    """One sentence's target prefix and terms, and its position in the input, which seeds sampling."""

    line_number: int = 0
    sentence_index: int = 0
    prefix: Markup = Markup("")
    is_prefix_complete: bool = False  # the line's prefix goes on into the next sentence, so this one ends with it
    terms: Sequence[TermMatch] = ()  # with offsets in the sentence without its tags

    def segment(self, frontend: Frontend, tag: str, masked: MaskedSentence, source: list[int], others: Any) -> Segment:
        """`tag` is the source prefix, and `others` are the segment's `other_sources`."""
        number, text = self.line_number, masked.mask_target(self.prefix.plain)
        ids = _encode_prefix(frontend, text, number) if text else ()
        _check_length(frontend, ids, number)
        _check_suppressed_words(frontend, ids, self.terms, number)
        seed = (frontend.config.seed, number, self.sentence_index)
        segment = frontend.options(tag).segment(source, ids, seed, others)._replace(line_number=number)
        return segment._replace(limit=len(ids)) if self.is_prefix_complete and ids else segment


def split_constraints(line: PreprocessedLine, number: int, prefix: str, terms: list[TermMatch]) -> list[Constraints]:
    by_sentence: list[list[TermMatch]] = [[] for _ in line.sentences]
    ends, span_ends = [sentence.end for sentence in line.sentences], [end for _, end in line.protected]
    for term in terms:
        index = bisect_right(ends, term.start)
        near = line.protected[bisect_right(span_ends, term.start) : bisect_right(span_ends, term.end) + 1]
        is_protected = any(start < term.end and (start < term.start or term.end < end) for start, end in near)
        if index < len(ends) and line.sentences[index].start < term.end and not is_protected:
            by_sentence[index].append(_in_sentence(term, line.sentences[index]))
    prefixes = _split_prefix(line, prefix) if prefix else []
    return [
        Constraints(number, i, _without_tags("".join(prefixes[i : i + 1]), sentence), i + 1 < len(prefixes), group)
        for i, (sentence, group) in enumerate(zip(line.sentences, by_sentence, strict=True))
    ]


def _in_sentence(term: TermMatch, sentence: Sentence) -> TermMatch:
    start, end = max(term.start - sentence.start, 0), min(term.end, sentence.end) - sentence.start
    if sentence.markup:
        start, end = sentence.markup.plain_offset(start), sentence.markup.plain_offset(end)
    return term._replace(start=start, end=end)


def _without_tags(prefix: str, sentence: Sentence) -> Markup:
    return extract_tags(prefix, is_partial=True) if prefix and sentence.markup else Markup(prefix)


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


def _check_suppressed_words(frontend: Frontend, prefix: Sequence[int], terms: Sequence[TermMatch], number: int) -> None:
    if not (words := frontend.suppressed_words):
        return
    for kind, text in [("target prefix", words.spell(prefix)), *(("glossary term", term.target) for term in terms)]:
        if word := words.find(text):
            raise UserError(
                f"line {number}: the {kind} {text[:60]!r} has {word!r}, which is in suppress_words; remove one of them"
            )


def _check_length(frontend: Frontend, prefix: Sequence[int], number: int) -> None:
    size = len(prefix) - len(frontend.tokenizers.target.vocabulary.forced_bos)
    if (limit := frontend.config.max_output_length) and size > limit:
        raise UserError(f"line {number} needs {size} tokens for its prefix; raise max_output_length")
    if (positions := frontend.spec.position_limit) and len(prefix) >= positions:
        raise UserError(
            f"line {number} needs {size} tokens for its prefix, and the model has {positions} positions; shorten it"
        )
