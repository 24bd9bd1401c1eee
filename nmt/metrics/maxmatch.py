"""MaxMatch precision, recall and F0.5, as m2scorer computes them (Dahlmeier and Ng, 2012)."""

from collections.abc import Iterator, Sequence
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


class Matching(NamedTuple):
    proposed: list[tuple[GoldEdit, int | None]]  # each edit, and the index of the gold edit that it matches
    gold: Sequence[GoldEdit]

    @property
    def counts(self) -> MaxMatch:
        return MaxMatch(sum(index is not None for _, index in self.proposed), len(self.proposed), len(self.gold))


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
    """Return zeros, then the totals after each sentence."""
    return [MaxMatch(0, 0, 0), *(totals for _, totals in best_annotators(hypotheses, gold))]


def best_annotators(
    hypotheses: Sequence[str], gold: Sequence[AnnotatedSentence]
) -> Iterator[tuple[Matching, MaxMatch]]:
    """Yield each sentence's matching with the annotator who gives the best totals so far, and those totals."""
    totals = MaxMatch(0, 0, 0)
    for hypothesis, annotated in zip(hypotheses, gold, strict=True):
        matchings = match_edits(annotated.source.split(), hypothesis.split(), annotated.annotators)
        choices = [(one, MaxMatch(*map(add, totals, one.counts))) for one in matchings]
        matching, totals = max(choices, key=lambda choice: _merit(choice[1]))
        yield matching, totals


def _merit(totals: MaxMatch) -> tuple[float, ...]:
    return totals.score, totals.correct, -totals.proposed - _BETA_SQUARED * totals.gold


def match_edits(source: list[str], hypothesis: list[str], annotators: Sequence[Sequence[GoldEdit]]) -> list[Matching]:
    """Match one sentence's edits with those of each annotator."""
    lattice = EditLattice(source, hypothesis)
    proposals = best_edits(lattice, [lattice.gold_arcs(edits) for edits in annotators])
    return [_match(proposed, hypothesis, edits) for proposed, edits in zip(proposals, annotators, strict=True)]


def _match(proposed: Sequence[EditRange], hypothesis: list[str], gold: Sequence[GoldEdit]) -> Matching:
    """Match in order: each proposed edit is compared with the gold edits after the last match."""
    pairs, first = [], 0
    for start, end, left, right in proposed:
        correction = " ".join(hypothesis[left:right])
        later = ((index, edit) for index, edit in enumerate(gold[first:], first) if correction in edit.corrections)
        found = next((index for index, edit in later if (edit.start, edit.end) == (start, end)), None)
        pairs.append((GoldEdit(start, end, (correction,)), found))
        first = first if found is None else found + 1
    return Matching(pairs, gold)
