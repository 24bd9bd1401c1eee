"""GLEU and MaxMatch with their references, in any script and either Unicode form."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nmt.errors import UserError
from nmt.io.m2 import AnnotatedSentence, annotate
from nmt.log import log
from nmt.metrics.gleu import gleu, gleu_of_totals, mean_statistics, sentence_gleu
from nmt.metrics.maxmatch import MaxMatch, check_limit, is_within_limit, max_match, running_totals
from nmt.metrics.tokenizers import is_unsegmented, load_tokenizer, nfc
from nmt.metrics.translation import NO_REFERENCES, Rows, Score


def plain_gold(source: str, references: Sequence[str]) -> AnnotatedSentence:
    """A blank line is no reference, unless the source is blank too."""
    return annotate(nfc(source), [nfc(line) for line in references if line.strip() or not source.strip()])


def correction_scores(metric: str, hypotheses: Sequence[str], gold: Sequence[AnnotatedSentence]) -> dict[str, float]:
    """For validation, where one long sentence must not end a run."""
    if metric == "gleu":
        return {"gleu": GleuBenchmark(gold).measure(hypotheses)[0].score}
    benchmark = MaxMatchBenchmark(gold)
    pairs = zip(benchmark.prepare(hypotheses), benchmark.gold, strict=True)
    kept = [(output, one) for output, one in pairs if is_within_limit(one.source, output)]
    if left_out := len(benchmark.rows) - len(kept):
        log.warning(f"F0.5 leaves out {left_out} validation sentences that are too long for it.")
    result = max_match([output for output, _ in kept], [one for _, one in kept])
    return {"precision": result.precision, "recall": result.recall, "m2": result.score}


class _CorrectionBenchmark:
    """Without `tokenize`, white space separates the tokens, or each character is one where the words have none."""

    def __init__(self, gold: Sequence[AnnotatedSentence], tokenize: str | None = None) -> None:
        self.rows = [row for row, one in enumerate(gold) if one.annotators]
        if not self.rows:
            raise UserError(NO_REFERENCES)
        tokenize = tokenize or ("char" if is_unsegmented([one.source for one in gold]) else "none")
        self._split = load_tokenizer(tokenize)
        self.gold = [self._tokenised(_composed(gold[row])) for row in self.rows]
        self._signature = f"nrefs:{max(len(one.annotators) for one in gold)}|case:mixed|tok:{tokenize}"

    def prepare(self, hypotheses: Sequence[str]) -> list[str]:
        return [self._split(nfc(hypotheses[row])) for row in self.rows]

    def _tokenised(self, one: AnnotatedSentence) -> AnnotatedSentence:
        """Edits count tokens, so they are found again where the tokens change."""
        texts = [one.source, *(text for edits in one.annotators for edit in edits for text in edit.corrections)]
        if all(self._split(text).split() == text.split() for text in texts):
            return one
        return annotate(self._split(one.source), [self._split(text) for text in one.corrected()])


def _composed(one: AnnotatedSentence) -> AnnotatedSentence:
    annotators = tuple(
        tuple(replace(edit, corrections=tuple(map(nfc, edit.corrections))) for edit in edits)
        for edits in one.annotators
    )
    return replace(one, source=nfc(one.source), annotators=annotators)


class GleuBenchmark(_CorrectionBenchmark):
    def measure(self, hypotheses: Sequence[str]) -> tuple[Score, Rows]:
        """In the counts, means stand in for the 500 draws of references, which would take 500 times the memory."""
        texts = self._texts(hypotheses)
        score, deviation = gleu(*texts)
        summary = f"GLEU|{self._signature} = {score:.2f} (deviation = {deviation:.2f})"
        statistics = list(map(mean_statistics, *texts))
        return Score("gleu", score, self._signature, summary, {"deviation": deviation}), statistics

    def score_totals(self, totals: np.ndarray) -> float:
        return gleu_of_totals(totals)

    def sentence_scores(self, hypotheses: Sequence[str]) -> tuple[str, list[float]]:
        return f"{self._signature}|eff:yes|smooth:exp", list(map(sentence_gleu, *self._texts(hypotheses)))

    def _texts(self, hypotheses: Sequence[str]) -> tuple[list[str], list[str], list[list[str]]]:
        return self.prepare(hypotheses), [one.source for one in self.gold], [one.corrected() for one in self.gold]


class MaxMatchBenchmark(_CorrectionBenchmark):
    def measure(self, hypotheses: Sequence[str]) -> tuple[Score, Rows]:
        """In every sample, a sentence keeps the annotator that it has in the whole test set."""
        totals = running_totals(self._checked(hypotheses), self.gold)
        result = totals[-1]
        details = {"precision": result.precision, "recall": result.recall, **result._asdict()}
        rates = f"precision = {result.precision:.2f} recall = {result.recall:.2f}"
        counts = f"correct = {result.correct} proposed = {result.proposed} gold = {result.gold}"
        summary = f"F0.5|{self._signature} = {result.score:.2f} ({rates} {counts})"
        statistics = np.diff(np.array(totals, float), axis=0).tolist()
        return Score("m2", result.score, self._signature, summary, details), statistics

    def score_totals(self, totals: np.ndarray) -> float:
        return MaxMatch(*totals.tolist()).score

    def sentence_scores(self, hypotheses: Sequence[str]) -> tuple[str, list[float]]:
        pairs = zip(self._checked(hypotheses), self.gold, strict=True)
        return self._signature, [max_match([output], [one]).score for output, one in pairs]

    def _checked(self, hypotheses: Sequence[str]) -> list[str]:
        outputs = self.prepare(hypotheses)
        for row, output, one in zip(self.rows, outputs, self.gold, strict=True):
            check_limit(one.source, output, row + 1)
        return outputs
