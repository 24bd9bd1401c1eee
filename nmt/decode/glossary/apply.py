"""Applying a glossary to translations: align each source term, replace the model's word, and make it agree."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nmt.data.tokenizers.token_bytes import token_bytes
from nmt.decode.alignment.occlusion import occlusion_drops
from nmt.decode.alignment.words import spell
from nmt.decode.glossary.agreement import LOOKAHEAD, ending_variants, previous_word_variants
from nmt.decode.glossary.matching import TermMatch
from nmt.decode.glossary.replacement import apply_placements, is_written, place_terms
from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.sentence import Translation
from nmt.decode.processing.variants import compare_outputs
from nmt.decode.request import Job
from nmt.text.sentences import Range
from nmt.text.word_alignment import WordAlignment, map_offsets

_CLEAR_SHARE = 0.7
_MIN_GAIN = 1.0  # in nats, for another form of the word before a term


class _Choice(NamedTuple):
    """Other texts for one range of a translation. The most likely is taken if it gains enough."""

    translation: Translation
    place: Range
    texts: list[str]
    min_gain: float = 0.0


def apply_terms(frontend: Frontend, translations: Sequence[Translation]) -> Job[None]:
    alignments = yield from _align(frontend, translations)
    choices = [one for pair in zip(translations, alignments, strict=True) for one in _replace(frontend, *pair)]
    if words := frontend.suppressed_words:
        choices = [one._replace(texts=[text for text in one.texts if not words.find(text)]) for one in choices]
    choices = [one for one in choices if one.texts]
    outputs = [
        (
            one.segment,
            [
                one.sentence.masked.mask_target(text)
                for text in (one.text, *(_put(one.text, place, new) for new in texts))
            ],
        )
        for one, place, texts, _ in choices
    ]
    ratios = yield from compare_outputs(frontend, outputs, LOOKAHEAD)
    # From right to left, so that the places stay valid.
    for (one, (start, end), texts, min_gain), gains in reversed(list(zip(choices, ratios, strict=True))):
        if max(gains) > min_gain:
            text = texts[gains.index(max(gains))]
            one.text, growth = _put(one.text, (start, end), text), len(text) - (end - start)
            one.terms = [(span, (a + growth * (a >= end), b + growth * (b >= end))) for span, (a, b) in one.terms]


def _align(frontend: Frontend, translations: Sequence[Translation]) -> Job[list[WordAlignment]]:
    """Where attention is a weak guide, occlusion helps to find the model's own word for each missing term."""
    alignments, doubtful = [one.align() for one in translations], []
    for one, alignment in zip(translations, alignments, strict=True):
        missing = [term for term in one.constraints.terms if not is_written(term, one.text)]
        if one.attention:
            missing = [term for term in missing if not (one.attention.is_shifted or _is_clear(term, alignment))]
        if missing:
            doubtful.append((one, alignment, missing))
    cases = [
        (one.line.prefix, one.sentence.masked.text, _as_read(one, terms), one.tokens) for one, _, terms in doubtful
    ]
    vocabulary = token_bytes(frontend.spec.tokenizers.target, None)
    for (one, alignment, terms), drops in zip(doubtful, (yield from occlusion_drops(frontend, cases)), strict=True):
        for term, own in zip(terms, drops, strict=True):
            alignment.add_evidence(alignment.source_indices(term.start, term.end), spell(one.tokens, vocabulary), own)
    return alignments


def _is_clear(term: TermMatch, alignment: WordAlignment) -> bool:
    return bool(alignment.shares(alignment.source_indices(term.start, term.end)).max(initial=0) > _CLEAR_SHARE)


def _as_read(translation: Translation, terms: Sequence[TermMatch]) -> list[Range]:
    """The terms' ranges in the text that the model read."""
    offsets = map_offsets(translation.line.plain(translation.sentence), translation.sentence.masked.text).clip(min=0)
    return [(int(offsets[term.start]), int(offsets[term.end - 1]) + 1) for term in terms]


def _replace(frontend: Frontend, one: Translation, alignment: WordAlignment) -> Iterator[_Choice]:
    terms, own_text, fixed = one.constraints.terms, one.text, len(one.constraints.prefix.plain)
    kept = [copy for (a, b), copy in one.span_copies() if not any(term.start <= a and b <= term.end for term in terms)]
    placements = place_terms(terms, alignment, [(0, fixed), *kept])
    one.text, ranges = apply_placements(own_text, placements)
    one.terms = [(placement.term[:2], place) for placement, place in zip(placements, ranges, strict=True)]
    one.warnings += ["term_inserted"] * any(placement.start == placement.end for placement in placements)
    tokenizer, taken = frontend.spec.tokenizers.target, [(0, fixed), *ranges, *(copy for _, copy in one.span_copies())]
    for placement, (start, end) in zip(placements, ranges, strict=True):
        if placement.is_new and not one.sentence.masked.is_in_capitals:
            earliest = max(last for _, last in [(0, 0), *taken] if last <= start)
            yield _Choice(one, *previous_word_variants(one.text[:end], earliest, start, tokenizer), _MIN_GAIN)
            if not one.text.startswith("-", end):
                yield _Choice(
                    one, (start, end), ending_variants(placement, own_text[placement.start : placement.end], tokenizer)
                )


def _put(text: str, place: Range, new: str) -> str:
    return text[: place[0]] + new + text[place[1] :]
