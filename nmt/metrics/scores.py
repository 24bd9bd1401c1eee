"""BLEU and chrF, through sacrebleu."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from nmt.errors import UserError, unknown


@dataclass(frozen=True)
class Score:
    metric: str
    score: float  # 0 to 100
    signature: str
    summary: str  # as sacrebleu prints it
    details: dict[str, float] = field(default_factory=dict)


class Scorer:
    def __init__(self, metric: str, tokenize: str = "13a", lowercase: bool = False) -> None:
        if tokenize not in BLEU.TOKENIZERS:
            raise unknown("tokenizer for BLEU", tokenize, BLEU.TOKENIZERS)
        self._name = metric
        try:
            self._metric = (
                BLEU(lowercase, force=True, tokenize=tokenize) if metric == "bleu" else CHRF(lowercase=lowercase)
            )
        except (RuntimeError, ImportError, OSError) as error:  # some tokenizers need a package or a download
            raise UserError(f"sacrebleu cannot load {tokenize}: {' '.join(str(error).split())}") from None

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> Score:
        """`references` holds one sequence for each reference translation."""
        result = self._metric.corpus_score(hypotheses, references)
        signature = str(self._metric.get_signature())
        return Score(self._name, min(result.score, 100.0), signature, result.format(signature=signature))

    # sacrebleu has no public names for the two halves of a score.
    def statistics(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> list[list[float]]:
        return self._metric._extract_corpus_statistics(hypotheses, references)

    def score_totals(self, totals: Any) -> float:
        return self._metric._compute_score_from_stats(totals).score
