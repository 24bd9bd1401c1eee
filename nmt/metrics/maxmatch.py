"""MaxMatch precision, recall and F0.5, as m2scorer computes them (Dahlmeier and Ng, 2012)."""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from nmt.errors import UserError
from nmt.io.m2 import AnnotatedSentence, GoldEdit
from nmt.metrics.lattice import EditLattice, EditRange, best_edits

_BETA_SQUARED = 0.25
_MAX_NODES = 10_000_000


class MaxMatch(NamedTuple):
    """Counts of edits. The scores run from 0 to 100."""

    correct: int
    proposed: int
    gold: int

    @property
    def precision(self) -> float:
        return 100 * self.correct / self.proposed if self.proposed else 100.0

    @property
    def recall(self) -> float:
        return 100 * self.correct / self.gold if self.gold else 100.0

    @property
    def score(self) -> float:
        divisor = _BETA_SQUARED * self.gold + self.proposed
        return 100 * ((1 + _BETA_SQUARED) * self.correct / divisor) if divisor else 100.0


def is_within_limit(source: str, hypothesis: str) -> bool:
    return (len(source.split()) + 1) * (len(hypothesis.split()) + 1) <= _MAX_NODES


def check_limit(source: str, hypothesis: str, number: int) -> None:
    if not is_within_limit(source, hypothesis):
        raise UserError(
            f"sentence {number} has {len(source.split())} tokens and its correction {len(hypothesis.split())}, "
            f"too many for MaxMatch; split it, so that their product is below {_MAX_NODES:,}"
        )


def max_match(hypotheses: Sequence[str], gold: Sequence[AnnotatedSentence]) -> MaxMatch:
    return running_totals(hypotheses, gold)[-1]


def running_totals(hypotheses: Sequence[str], gold: Sequence[AnnotatedSentence]) -> list[MaxMatch]:
    """Return zeros, then the totals after each sentence. Each sentence uses the annotator who gives the best totals."""
    totals = [MaxMatch(0, 0, 0)]
    for hypothesis, annotated in zip(hypotheses, gold, strict=True):
        source, tokens = annotated.source.split(), hypothesis.split()
        by_annotator = count_edits(source, tokens, annotated.annotators)
        choices = (MaxMatch(*map(add, totals[-1], counts)) for counts in by_annotator)
        totals.append(max(choices, key=lambda new: (new.score, new.correct, -new.proposed - _BETA_SQUARED * new.gold)))
    return totals


def count_edits(source: list[str], hypothesis: list[str], annotators: Sequence[Sequence[GoldEdit]]) -> list[MaxMatch]:
    """Count one sentence's edits against each annotator."""
    lattice = EditLattice(source, hypothesis)
    proposals = best_edits(lattice, [lattice.gold_arcs(edits) for edits in annotators])
    return [
        MaxMatch(_count_correct(proposed, hypothesis, edits), len(proposed), len(edits))
        for proposed, edits in zip(proposals, annotators, strict=True)
    ]


def _count_correct(proposed: Sequence[EditRange], hypothesis: list[str], gold: Sequence[GoldEdit]) -> int:
    """Match in order: each proposed edit is compared with the gold edits after the last match."""
    correct = first = 0
    for start, end, left, right in proposed:
        correction = " ".join(hypothesis[left:right])
        for index, edit in enumerate(gold[first:], first):
            if (edit.start, edit.end) == (start, end) and correction in edit.corrections:
                correct, first = correct + 1, index + 1
                break
    return correct
