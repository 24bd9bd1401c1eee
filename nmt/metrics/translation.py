"""BLEU, chrF, chrF++ and TER, through sacrebleu."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from sacrebleu.metrics import BLEU, CHRF, TER

from nmt.errors import UserError
from nmt.metrics.tokenizers import choose_tokenizer, load_tokenizer, nfc

Rows = list[list[float]]  # of counts, one for each sentence

NO_REFERENCES = "there is nothing to score: every reference is blank"


@dataclass(frozen=True)
class Score:
    metric: str
    score: float  # 0 to 100, but TER has no upper bound
    signature: str
    summary: str  # as sacrebleu prints it
    details: dict[str, float] = field(default_factory=dict)


class Benchmark(Protocol):
    """A metric with its references. Its methods take a hypothesis for every line."""

    @property
    def rows(self) -> Sequence[int]:
        """The lines that have a reference. Only these are scored."""

    def measure(self, hypotheses: Sequence[str]) -> tuple[Score, Rows]: ...

    def score_totals(self, totals: np.ndarray) -> float:
        """The score of any sample of sentences, from the sum of their counts."""

    def sentence_scores(self, hypotheses: Sequence[str]) -> tuple[str, list[float]]:
        """The signature, and a score for each of `rows`."""


@dataclass(frozen=True)
class Scorer:
    """Without `tokenize`, the references' script chooses the tokenizer."""

    metric: str
    tokenize: str | None = None
    lowercase: bool = False

    def __post_init__(self) -> None:
        if self.tokenize is not None:
            load_tokenizer(self.tokenize)

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> Score:
        """`references` holds one sequence for each reference translation. A blank line there is no reference."""
        return TranslationBenchmark(self, references).measure(hypotheses)[0]


class TranslationBenchmark:
    """sacrebleu has no public names for the two halves of a score, so this calls private ones."""

    def __init__(self, scorer: Scorer, references: Sequence[Sequence[str]]) -> None:
        self._name = scorer.metric
        self.rows = [row for row, own in enumerate(zip(*references, strict=True)) if any(map(str.strip, own))]
        if not self.rows:
            raise UserError(NO_REFERENCES)
        tokenize = scorer.tokenize or choose_tokenizer([line for lines in references for line in lines])
        self._metric: Any
        self._prepare: Callable[[str], str] = nfc
        if scorer.metric == "bleu":
            self._metric = BLEU(scorer.lowercase, force=True, tokenize=tokenize)
        elif scorer.metric == "ter":
            self._metric = TER(normalized=tokenize == "zh", asian_support=tokenize == "zh")
            if tokenize in ("char", "ja-mecab", "ko-mecab"):  # TER's own tokenizer splits only Chinese characters
                split: Any = load_tokenizer(tokenize)
                self._prepare = lambda line: split(nfc(line))
                self._metric.tokenizer_signature = f"{split.signature()}+tercom"
        else:
            self._metric = CHRF(word_order=2 * (scorer.metric == "chrf++"), lowercase=scorer.lowercase)
        self._references = [
            [self._prepare(lines[row]) if lines[row].strip() else None for row in self.rows] for lines in references
        ]

    def measure(self, hypotheses: Sequence[str]) -> tuple[Score, Rows]:
        statistics = self._statistics(hypotheses)
        result, signature = self._metric._aggregate_and_compute(statistics), str(self._metric.get_signature())
        return Score(self._name, self._bounded(result), signature, result.format(signature=signature)), statistics

    def score_totals(self, totals: np.ndarray) -> float:
        return self._metric._compute_score_from_stats(totals).score

    def sentence_scores(self, hypotheses: Sequence[str]) -> tuple[str, list[float]]:
        statistics, metric = self._statistics(hypotheses), copy(self._metric)
        metric.effective_order = True  # as sacrebleu's --sentence-level has it: else BLEU is 0 below four words
        scores = [self._bounded(metric._compute_score_from_stats(row)) for row in statistics]
        return str(metric.get_signature()), scores

    def _statistics(self, hypotheses: Sequence[str]) -> Rows:
        outputs = [self._prepare(hypotheses[row]) for row in self.rows]
        return self._metric._extract_corpus_statistics(outputs, self._references)

    def _bounded(self, result: Any) -> float:
        """Rounding takes a perfect BLEU past 100."""
        return result.score if self._name == "ter" else min(result.score, 100.0)
