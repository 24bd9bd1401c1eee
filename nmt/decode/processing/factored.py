"""Pre- and post-processing for a model with source factors.

A line is split into sentences, but it is neither normalized nor masked, so that each word keeps its labels.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import chain, pairwise, repeat

from nmt.data.tokenizers.factors import LabeledSource
from nmt.decode.config import SearchConfig
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.processing.segmented import SegmentedTask
from nmt.errors import UserError
from nmt.text.masking import MaskedSentence
from nmt.text.normalization import clean_output
from nmt.text.preprocess import Fits, PreprocessedLine, Preprocessor, Sentence, split_to_fit
from nmt.text.sentences import Range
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
    for text, sentence in zip(texts, chain(preprocessed.sentences, repeat(None)), strict=False):
        is_sentence = sentence and sentence.masked.text == text  # a gap before it may hold the same words
        end = (start := line.index(text, sentence.start if sentence and is_sentence else end)) + len(text)
        span = slice(bisect_right(words, start, key=re.Match.end), bisect_left(words, end, key=re.Match.start))
        sources.append(LabeledSource(preprocessed.prefix, text, [" ".join(column[span]) for column in columns]))
    return sources


class FactoredTask(SegmentedTask):
    """For raw text. Segmented text with factors needs only `SegmentedTask`."""

    def __init__(self, spec: EnsembleSpec, preprocessor: Preprocessor, round_trip: Callable[[str], str]) -> None:
        super().__init__(spec, preprocessor.tags, round_trip, preprocessor.corrects)
        self._preprocessor = preprocessor

    def preprocess(self, line: str, terms: Sequence[Range] = (), fits: Fits | None = None) -> PreprocessedLine:
        """Find the sentences and gaps as for any model, but take each sentence as it is written."""
        whole = self._preprocessor.preprocess(line, terms)
        sentences, gaps = [], whole.gaps[:1]
        for (start, end, *_), gap in zip(whole.sentences, whole.gaps[1:], strict=True):
            parts = split_to_fit(line, (start, end), lambda i, j: not fits or fits(whole.prefix, line[i:j]))
            sentences += [Sentence(i, j, MaskedSentence(line[i:j], self._alphabet)) for i, j in parts]
            gaps += [*(line[i:j] for (_, i), (j, _) in pairwise(parts)), gap]
        return whole._replace(sentences=sentences, gaps=gaps)

    def postprocess(self, line: PreprocessedLine, sentence: Sentence, output: SentenceOutput) -> tuple[str, list[str]]:
        cleaned = clean_output(output.text)
        if not cleaned.strip():
            return sentence.masked.text, ["untranslated"]
        text, warnings = super().postprocess(line, sentence, output._replace(text=cleaned))
        return text, warnings + ["invalid_character"] * (cleaned != output.text)
