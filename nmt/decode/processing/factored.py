"""Pre- and post-processing for a model with source factors.

A line is split into sentences, but it is neither normalized nor masked, so that each word keeps its labels.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise

from nmt.data.tokenizers.factors import LabeledSource
from nmt.decode.config import SearchConfig
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.processing.segmented import SegmentedTask
from nmt.errors import UserError
from nmt.text.masking import MaskedSentence
from nmt.text.normalization import clean_output
from nmt.text.preprocess import Fits, PreprocessedLine, Sentence, split_to_fit
from nmt.text.sentences import sentence_ranges
from nmt.text.tags import Tags
from nmt.text.tasks import SentenceOutput


def check_factors(spec: EnsembleSpec, config: SearchConfig, given: int) -> None:
    needed = len(spec.tokenizers.factors)
    if given and not needed:
        raise UserError("this model was trained without source factors; leave out factors")
    if given != needed:
        raise UserError(
            f"this model needs {needed} source factor(s), and got {given}; give them as factors=[...], in the order of "
            "data.train.factors"
        )
    if needed and (option := "protect" if config.protect else "rounds" if config.rounds > 1 else None):
        raise UserError(f"{option} would give the model words that have no labels for its factors; leave it out")


def label_sentences(
    line: str, factors: Sequence[str], preprocessed: PreprocessedLine, texts: Sequence[str]
) -> list[LabeledSource]:
    """Give each of `texts`, the line's parts in order, the labels of its words. Both parts of a cut word get them."""
    words, columns = list(re.finditer(r"\S+", line)), [labels.split() for labels in factors]
    sources, end = [], len(line) - len(preprocessed.text)  # after its tag
    for text in texts:
        end = (start := line.index(text, end)) + len(text)
        span = slice(bisect_right(words, start, key=re.Match.end), bisect_left(words, end, key=re.Match.start))
        sources.append(LabeledSource(preprocessed.prefix, text, [" ".join(column[span]) for column in columns]))
    return sources


class FactoredTask(SegmentedTask):
    """For raw text. Segmented text with factors needs only `SegmentedTask`."""

    def __init__(
        self,
        spec: EnsembleSpec,
        tags: Tags,
        round_trip: Callable[[str], str],
        corrects: bool,
        splits: bool,
        language: str | None,
    ) -> None:
        super().__init__(spec, tags, round_trip, corrects)
        self._splits, self._language = splits, language

    def _split(self, line: str, tag_end: int, prefix: str, fits: Fits | None) -> PreprocessedLine:
        whole = super()._split(line, tag_end, prefix, None)
        if not whole.sentences:
            return whole
        ((first, last, _),) = whole.sentences
        ranges = [(first, last)]
        if self._splits:
            starts = [first, *(first + start for start, _ in sentence_ranges(line[first:last], self._language)[1:])]
            ends = [*starts[1:], last]
            ranges = [(start, start + len(line[start:end].rstrip())) for start, end in zip(starts, ends, strict=True)]
        if fits:
            ranges = [part for one in ranges for part in split_to_fit(line, one, lambda i, j: fits(prefix, line[i:j]))]
        sentences = [Sentence(start, end, MaskedSentence(line[start:end], self._alphabet)) for start, end in ranges]
        gaps = [line[end:start] for (_, end), (start, _) in pairwise(ranges)]
        outer = (line[:first], line[last:]) if self._corrects else ("", "")  # a corrector keeps what it does not edit
        return whole._replace(sentences=sentences, gaps=[outer[0], *gaps, outer[1]])

    def postprocess(self, line: PreprocessedLine, sentence: Sentence, output: SentenceOutput) -> tuple[str, list[str]]:
        cleaned = clean_output(output.text)
        if not cleaned.strip():
            return sentence.masked.text, ["untranslated"]
        text, warnings = super().postprocess(line, sentence, output._replace(text=cleaned))
        return text, warnings + ["invalid_character"] * (cleaned != output.text)
