"""BLEU, chrF, chrF++ and TER, through sacrebleu."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF, TER

from nmt.metrics.base import Metric, References, Score, Statistics
from nmt.metrics.tokenizers import choose_tokenizer, load_tokenizer, nfc


class SacrebleuMetric(Metric):
    """sacrebleu has no public API for sufficient statistics, so this calls its private methods."""

    def __init__(self, name: str, references: References, tokenize: str | None, lowercase: bool) -> None:
        if tokenize is not None:
            load_tokenizer(tokenize)  # rejects a bad name
        super().__init__(name, references, tokenize, lowercase)
        tokenize = tokenize or choose_tokenizer([line for lines in references.texts for line in lines])
        self._metric: Any
        self._preprocess: Callable[[str], str] = nfc
        if name == "bleu":
            self._metric = BLEU(lowercase, force=True, tokenize=tokenize)
        elif name == "ter":
            self._metric = TER(normalized=tokenize == "zh", asian_support=tokenize == "zh")
            if tokenize in ("char", "ja-mecab", "ko-mecab"):  # TER's own tokenizer splits only Chinese characters
                split: Any = load_tokenizer(tokenize)
                self._preprocess = lambda line: split(nfc(line))
                self._metric.tokenizer_signature = f"{split.signature()}+tercom"
        else:
            self._metric = CHRF(word_order=2 * (name == "chrf++"), lowercase=lowercase)
        self._texts = [
            [self._preprocess(lines[row]) if lines[row].strip() else None for row in self.rows]
            for lines in references.texts
        ]

    def sentence_statistics(self, hypotheses: Sequence[str]) -> Statistics:
        outputs = [self._preprocess(hypotheses[row]) for row in self.rows]
        return self._metric._extract_corpus_statistics(outputs, self._texts)

    def score_from_statistics(self, totals: np.ndarray) -> float:
        return self._metric._compute_score_from_stats(totals).score

    def corpus_score(self, hypotheses: Sequence[str]) -> Score:
        statistics = self.sentence_statistics(hypotheses)
        result, signature = self._metric._aggregate_and_compute(statistics), self._signature(self._metric)
        return Score(self.name, self._clamp(result), signature, result.format(signature=signature), statistics)

    def sentence_scores(self, hypotheses: Sequence[str]) -> tuple[str, list[float]]:
        statistics, metric = self.sentence_statistics(hypotheses), copy(self._metric)
        metric.effective_order = True  # like sacrebleu's --sentence-level; otherwise BLEU is 0 below four words
        return self._signature(metric), [self._clamp(metric._compute_score_from_stats(row)) for row in statistics]

    def _signature(self, metric: Any) -> str:
        settings, _, version = str(metric.get_signature()).rpartition("|")
        return f"{self._note_joining(settings)}|{version}"

    def _clamp(self, result: Any) -> float:
        """Rounding error takes a perfect BLEU above 100."""
        return result.score if self.name == "ter" else min(result.score, 100.0)
