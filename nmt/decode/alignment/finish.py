"""The steps that need a sentence's word alignment: replacing glossary terms, putting tags back, and its links."""

from collections.abc import Sequence

from nmt.decode.alignment.words import read_attention
from nmt.decode.glossary.apply import apply_terms
from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.sentence import Translation
from nmt.decode.request import Job
from nmt.text.correction.edits import edit_links
from nmt.text.correction.restoring import carry_tags
from nmt.text.markup.extraction import Markup
from nmt.text.markup.projection import project_tags
from nmt.text.preprocess import PreprocessedLine
from nmt.text.word_alignment import Link


def finish_translations(frontend: Frontend, translations: Sequence[Translation]) -> Job[None]:
    """A corrector's tags and links follow its edits, and need no attention."""

    def needs_links(one: Translation) -> bool:
        return not frontend.corrects and (frontend.config.alignments or _has_tags(one))

    aligned = [one for one in translations if one.constraints.terms or needs_links(one)]
    aligned = [one for one in aligned if "untranslated" not in one.warnings]
    attentions = yield from read_attention(frontend, [(one.segment, one.tokens) for one in aligned])
    for one, attention in zip(aligned, attentions, strict=True):
        one.attention = attention
    if with_terms := [one for one in translations if one.constraints.terms]:
        yield from apply_terms(frontend, with_terms)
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
