"""The correction metrics, GLEU and MaxMatch, on text in any script and either Unicode form."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nmt.io.m2 import AnnotatedSentence, annotate
from nmt.log import log
from nmt.metrics.base import Metric, References, Score, Statistics
from nmt.metrics.by_type import count_by_type
from nmt.metrics.gleu import gleu, gleu_from_statistics, mean_statistics, sentence_gleu
from nmt.metrics.maxmatch import MaxMatch, check_limit, is_within_limit, max_match, running_totals
from nmt.metrics.tokenizers import is_unsegmented, load_tokenizer, nfc


class CorrectionMetric(Metric):
    """Without `tokenize`, tokens are split at whitespace, or are characters if the sources have no spaces."""

    def __init__(self, name: str, references: References, tokenize: str | None, lowercase: bool) -> None:
        gold = references.gold or list(map(_annotate_plain, references.sources, zip(*references.texts, strict=True)))
        super().__init__(name, references._replace(gold=gold), tokenize, lowercase)
        tokenize = tokenize or ("char" if is_unsegmented([sentence.source for sentence in gold]) else "none")
        self._split = load_tokenizer(tokenize)
        self._gold = [self._tokenize_gold(_normalize_gold(gold[row])) for row in self.rows]
        annotators = max(len(sentence.annotators) for sentence in gold)
        self.signature = self._note_joining(f"nrefs:{annotators}|case:mixed|tok:{tokenize}")

    def _rows_with_references(self) -> list[int]:
        return [row for row, sentence in enumerate(self.references.gold) if sentence.annotators]

    def _preprocess(self, hypotheses: Sequence[str]) -> list[str]:
        return [self._split(nfc(hypotheses[row])) for row in self.rows]

    def _tokenize_gold(self, gold: AnnotatedSentence) -> AnnotatedSentence:
        """Edits hold token offsets, so they are extracted again if the tokens change."""
        texts = [gold.source, *(text for edits in gold.annotators for edit in edits for text in edit.corrections)]
        if all(self._split(text).split() == text.split() for text in texts):
            return gold
        return annotate(self._split(gold.source), [self._split(text) for text in gold.corrected()])


class GleuMetric(CorrectionMetric):
    def sentence_statistics(self, hypotheses: Sequence[str]) -> Statistics:
        """Average over the references, because keeping all 500 draws of them would take 500 times the memory."""
        return list(map(mean_statistics, *self._texts(hypotheses)))

    def score_from_statistics(self, totals: np.ndarray) -> float:
        return gleu_from_statistics(totals)

    def corpus_score(self, hypotheses: Sequence[str]) -> Score:
        (score, deviation), statistics = gleu(*self._texts(hypotheses)), self.sentence_statistics(hypotheses)
        summary = f"GLEU|{self.signature} = {score:.2f} (deviation = {deviation:.2f})"
        return Score(self.name, score, self.signature, summary, statistics, {"deviation": deviation})

    def sentence_scores(self, hypotheses: Sequence[str]) -> tuple[str, list[float]]:
        return f"{self.signature}|eff:yes|smooth:exp", list(map(sentence_gleu, *self._texts(hypotheses)))

    def _texts(self, hypotheses: Sequence[str]) -> tuple[list[str], list[str], list[list[str]]]:
        sources, references = [gold.source for gold in self._gold], [gold.corrected() for gold in self._gold]
        return self._preprocess(hypotheses), sources, references


class MaxMatchMetric(CorrectionMetric):
    def sentence_statistics(self, hypotheses: Sequence[str]) -> Statistics:
        """In every bootstrap sample, a sentence keeps the annotator that it has in the whole test set."""
        return np.diff(np.array(running_totals(self._checked(hypotheses), self._gold), float), axis=0).tolist()

    def score_from_statistics(self, totals: np.ndarray) -> float:
        return MaxMatch(*totals.tolist()).score

    def corpus_score(self, hypotheses: Sequence[str]) -> Score:
        score = super().corpus_score(hypotheses)
        result = MaxMatch(*map(int, np.sum(score.statistics, axis=0)))
        details = {"precision": result.precision, "recall": result.recall, **result._asdict()}
        rates = f"precision = {result.precision:.2f} recall = {result.recall:.2f}"
        counts = f"correct = {result.correct} proposed = {result.proposed} gold = {result.gold}"
        return replace(score, summary=f"{score.summary} ({rates} {counts})", details=details)

    def sentence_scores(self, hypotheses: Sequence[str]) -> tuple[str, list[float]]:
        pairs = zip(self._checked(hypotheses), self._gold, strict=True)
        return self.signature, [max_match([output], [gold]).score for output, gold in pairs]

    def by_type(self, hypotheses: Sequence[str]) -> dict[str, MaxMatch]:
        return count_by_type(self._checked(hypotheses), self._gold)

    def validation_scores(self, hypotheses: Sequence[str]) -> dict[str, float]:
        """Skip sentences that are too long, so that one of them cannot end a training run."""
        pairs = zip(self._preprocess(hypotheses), self._gold, strict=True)
        kept = [(output, gold) for output, gold in pairs if is_within_limit(gold.source, output)]
        if skipped := len(self.rows) - len(kept):
            log.warning(f"F0.5 leaves out {skipped} validation sentences that are too long for it.")
        result = max_match([output for output, _ in kept], [gold for _, gold in kept])
        return {"precision": result.precision, "recall": result.recall, self.name: result.score}

    def _checked(self, hypotheses: Sequence[str]) -> list[str]:
        outputs = self._preprocess(hypotheses)
        for row, output, gold in zip(self.rows, outputs, self._gold, strict=True):
            check_limit(gold.source, output, row + 1)
        return outputs


def _annotate_plain(source: str, references: Sequence[str]) -> AnnotatedSentence:
    """Extract gold edits from plain references. A blank one is missing, unless the source is blank too."""
    return annotate(nfc(source), [nfc(line) for line in references if line.strip() or not source.strip()])


def _normalize_gold(gold: AnnotatedSentence) -> AnnotatedSentence:
    annotators = tuple(
        tuple(replace(edit, corrections=tuple(map(nfc, edit.corrections))) for edit in edits)
        for edits in gold.annotators
    )
    return replace(gold, source=nfc(gold.source), annotators=annotators)
