"""A sentence's translation, between the search and its line's hypothesis."""

from dataclasses import dataclass, field

from nmt.decode.processing.constraints import Constraints
from nmt.decode.request import Segment
from nmt.text.preprocess import PreprocessedLine, Sentence
from nmt.text.sentences import Range
from nmt.text.word_alignment import Link, TokenAttention, WordAlignment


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
        """Each masked span and its copy. One that holds a glossary term and more is cut at that term's edges."""
        edges = [edge for term in self.constraints.terms for edge in term[:2]]
        return self.sentence.masked.locate_copies(self.line.plain(self.sentence), self.text, self.terms, edges)
