"""The steps that need a sentence's word alignment: replacing glossary terms, putting tags back, and its links."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nmt.decode.alignment.words import read_attention
from nmt.decode.glossary.agreement import LOOKAHEAD, ending_variants, previous_word_variants
from nmt.decode.glossary.replacement import apply_placements, place_terms
from nmt.decode.processing.constraints import Constraints
from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.variants import compare_outputs
from nmt.decode.request import Job, Segment
from nmt.text.correction.edits import edit_links
from nmt.text.correction.restoring import carry_tags
from nmt.text.markup.extraction import Markup
from nmt.text.markup.projection import project_tags
from nmt.text.preprocess import PreprocessedLine, Sentence
from nmt.text.sentences import Range
from nmt.text.word_alignment import Link, TokenAttention, WordAlignment

_MIN_GAIN = 2.0  # in nats, for another form of the word before a term


@dataclass(slots=True)
class Translation:
    """One candidate of one sentence."""

    line: PreprocessedLine
    sentence: Sentence
    constraints: Constraints
    segment: Segment
    tokens: list[int]
    text: str  # post-processed; it gets its tags last
    warnings: list[str]
    links: list[Link] = field(default_factory=list)  # from the line to `text`
    attention: TokenAttention | None = None
    terms: list[tuple[Range, Range]] = field(default_factory=list)  # in the plain sentence, and in `text`

    def align(self) -> WordAlignment:
        source = self.line.plain(self.sentence)
        return WordAlignment(source, self.text, self.attention, [*self.terms, *self.span_copies()])

    def span_copies(self) -> list[tuple[Range, Range]]:
        return self.sentence.masked.locate_copies(self.line.plain(self.sentence), self.text, self.terms)


def finish_translations(frontend: Frontend, translations: Sequence[Translation]) -> Job[None]:
    """A corrector's tags and links follow its edits, and need no attention."""

    def needs_links(one: Translation) -> bool:
        return not frontend.corrects and (frontend.config.alignments or _has_tags(one))

    aligned = [one for one in translations if one.constraints.terms or needs_links(one)]
    aligned = [one for one in aligned if "untranslated" not in one.warnings]
    attentions = yield from read_attention(frontend, [(one.segment, one.tokens) for one in aligned])
    for one, attention in zip(aligned, attentions, strict=True):
        one.attention = attention
    yield from _replace_terms(frontend, [one for one in translations if one.constraints.terms])
    for one in translations:
        if needs_links(one):
            _restore_tags_and_link(one, frontend.config.alignments)
        elif one.sentence.markup and _has_tags(one):
            one.text = carry_tags(one.sentence.markup, one.text)


def join_links(line: PreprocessedLine, sentences: Sequence[Translation], text: str) -> tuple[Link, ...]:
    """The links between a line and `text`, its joined translation. Text that is copied around sentences counts too."""
    links, source_end, target_end = list[Link](), len(line.original) - len(line.text), 0

    def link_copy(source_start: int, target_start: int) -> None:
        copy = edit_links(line.original[source_end:source_start], text[target_end:target_start])
        links.extend(link.shifted(source_end, target_end) for link in copy)

    for gap, one in zip(line.gaps, sentences, strict=False):
        start = max(text.find(one.text, target_end + len(gap.strip())), target_end)
        link_copy(one.sentence.start, start)
        links += (link.shifted(0, start) for link in one.links)
        source_end, target_end = one.sentence.end, start + len(one.text)
    link_copy(len(line.original), len(text))
    return tuple(links)


def _has_tags(translation: Translation) -> bool:
    return bool(translation.sentence.markup) and not translation.line.is_summary


def _restore_tags_and_link(translation: Translation, keeps_links: bool) -> None:
    alignment, sentence = translation.align(), translation.sentence
    source, target = sentence.markup or Markup(alignment.source), Markup(translation.text)
    if _has_tags(translation):
        prefix = translation.constraints.prefix
        target = project_tags(source, alignment, prefix if translation.text.startswith(prefix.plain) else None)
        translation.text = target.with_tags()
    if keeps_links:
        translation.links = [link.with_tags(source, target).shifted(sentence.start, 0) for link in alignment.links()]


def _replace_terms(frontend: Frontend, translations: Sequence[Translation]) -> Job[None]:
    tokenizer = frontend.spec.tokenizers.target
    contests = []  # a translation, and alternatives for one place in it, of which the first is what it has
    for one in translations:
        terms, own_text = one.constraints.terms, one.text
        kept = [
            copy for span, copy in one.span_copies() if not any(t.start <= span[0] < span[1] <= t.end for t in terms)
        ]
        fixed = len(one.constraints.prefix.plain)
        placements = place_terms(terms, one.align(), [(0, fixed), *kept])
        one.text, ranges = apply_placements(one.text, placements)
        one.terms = [(placement.term[:2], place) for placement, place in zip(placements, ranges, strict=True)]
        one.warnings += ["term_inserted"] * any(placement.start == placement.end for placement in placements)
        for placement, (start, end), (_, earliest) in zip(placements, ranges, [(0, fixed), *ranges], strict=False):
            if placement.is_new and not one.sentence.masked.is_in_capitals:
                before = previous_word_variants(one.text[:end], max(earliest, fixed), start, tokenizer)
                endings = ending_variants(placement, own_text[placement.start : placement.end], tokenizer)
                contests += [(one, before, _MIN_GAIN), (one, [(start, end, text) for text in endings], 0.0)]
    contests = [contest for contest in contests if contest[1]]
    outputs = [
        (one.segment, [one.sentence.masked.mask_target(_edited(one.text, *edit)) for edit in [(0, 0, ""), *edits]])
        for one, edits, _ in contests
    ]
    ratios = yield from compare_outputs(frontend, outputs, LOOKAHEAD)
    for (one, edits, min_gain), gains in reversed(list(zip(contests, ratios, strict=True))):  # offsets stay valid
        if max(gains) > min_gain:
            start, end, text = edits[gains.index(max(gains))]
            one.text, growth = _edited(one.text, start, end, text), len(text) - (end - start)
            one.terms = [(span, (a + growth * (a >= end), b + growth * (b >= end))) for span, (a, b) in one.terms]


def _edited(text: str, start: int, end: int, new: str) -> str:
    return text[:start] + new + text[end:]
