"""BLEU and chrF, through sacrebleu."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from nmt.errors import UserError
from nmt.metrics.tokenizers import choose_tokenizer, load_tokenizer, nfc


@dataclass(frozen=True)
class Score:
    metric: str
    score: float  # 0 to 100
    signature: str
    summary: str  # as sacrebleu prints it
    details: dict[str, float] = field(default_factory=dict)


class Scorer:
    """Without `tokenize`, the references' script chooses the tokenizer."""

    def __init__(self, metric: str, tokenize: str | None = None, lowercase: bool = False) -> None:
        if tokenize is not None:
            load_tokenizer(tokenize)
        self._name, self._tokenize, self._lowercase = metric, tokenize, lowercase

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> Score:
        """`references` holds one sequence for each reference translation. A blank line there is no reference."""
        result = self._metric_for(references).corpus_score(*_referenced(hypotheses, references))
        signature = str(self._metric.get_signature())
        return Score(self._name, min(result.score, 100.0), signature, result.format(signature=signature))

    def _metric_for(self, references: Sequence[Sequence[str]]) -> Any:
        tokenize = self._tokenize or choose_tokenizer([line for lines in references for line in lines])
        is_bleu = self._name == "bleu"
        self._metric = BLEU(self._lowercase, True, tokenize) if is_bleu else CHRF(lowercase=self._lowercase)
        return self._metric

    # sacrebleu has no public names for the two halves of a score.
    def statistics(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> list[list[float]]:
        return self._metric_for(references)._extract_corpus_statistics(*_referenced(hypotheses, references))

    def score_totals(self, totals: Any) -> float:
        return self._metric._compute_score_from_stats(totals).score


def _referenced(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[list[str], list[Any]]:
    rows = [row for row in zip(hypotheses, *references, strict=True) if any(map(str.strip, row[1:]))]
    if not rows:
        raise UserError("there is nothing to score: every reference is blank")
    outputs, *columns = zip(*rows, strict=True)
    return list(map(nfc, outputs)), [[nfc(line) if line.strip() else None for line in lines] for lines in columns]
