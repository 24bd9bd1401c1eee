"""BLEU and chrF, through sacrebleu."""

from collections.abc import Sequence
from dataclasses import dataclass

from sacrebleu.metrics import BLEU, CHRF

from nmt.data.lines import display_name, read_aligned
from nmt.errors import UserError, unknown
from nmt.metrics.config import ScoreConfig
from nmt.options import check_options


@dataclass(frozen=True)
class Score:
    metric: str
    score: float  # 0 to 100
    signature: str
    summary: str  # as sacrebleu prints it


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


def score_files(config: ScoreConfig) -> Score:
    check_options(config)
    if not config.ref:
        raise UserError("give ref=FILE, the reference translations")
    scorer = Scorer(config.metric, config.tokenize, config.lowercase)
    rows = list(read_aligned([config.hyp, *config.ref], config.encoding))
    if not rows:
        raise UserError(f"there is nothing to score: {display_name(config.hyp)} and its references are empty")
    hypotheses, *references = zip(*rows, strict=True)
    return scorer(hypotheses, references)
