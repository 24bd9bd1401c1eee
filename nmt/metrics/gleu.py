"""GLEU, as the JFLEG benchmark computes it (Napoles et al. 2015, 2016)."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sacrebleu.metrics import BLEU

_ORDERS = range(1, 5)
_DRAWS = 500


class Gleu(NamedTuple):
    """The mean and the standard deviation over the draws of references, from 0 to 100."""

    score: float
    deviation: float


def gleu(hypotheses: Sequence[str], sources: Sequence[str], references: Sequence[Sequence[str]]) -> Gleu:
    """`references` holds the corrections of each sentence: one or more. White space separates tokens."""
    sentences = [_statistics(*sentence) for sentence in zip(hypotheses, sources, references, strict=True)]
    if not all(sentences):
        raise ValueError("GLEU needs at least one reference for each sentence")
    if not sentences:
        return Gleu(0.0, 0.0)
    rows = np.array([row for sentence in sentences for row in sentence])
    choices = np.array([len(sentence) for sentence in sentences])
    first_rows = choices.cumsum() - choices
    generator, scores = np.random.RandomState(), []
    for draw in range(_DRAWS):
        # Published scores rest on Python 2's `randint`, which is int(random() * n). Seeded with a list, NumPy's
        # legacy generator gives the stream of Python's `random`.
        generator.seed([101 * draw])
        drawn = (generator.random_sample(len(choices)) * choices).astype(int)
        scores.append(gleu_of_totals(rows[first_rows + drawn].sum(0)))
    return Gleu(float(np.mean(scores)), float(np.std(scores)))


def sentence_gleu(hypothesis: str, source: str, references: Sequence[str]) -> float:
    """The mean over the references, smoothed as sentence BLEU is. JFLEG's smoothing gives any lone word 100."""
    scores = [
        BLEU.compute_bleu(counts[:4], counts[4:], counts[4], length, "exp", effective_order=True).score
        for length, *counts in _statistics(hypothesis, source, references)
    ]
    return min(float(np.mean(scores)), 100.0)


def mean_statistics(hypothesis: str, source: str, references: Sequence[str]) -> list[float]:
    """What a sentence adds to the totals, on average over the draws of its reference."""
    return np.mean(_statistics(hypothesis, source, references), axis=0).tolist()


def _statistics(hypothesis: str, source: str, references: Sequence[str]) -> list[list[int]]:
    """For each reference: its length, then the credit for each order, then the hypothesis's n-grams of each order."""
    proposed = _ngrams(hypothesis)
    kept = proposed & _ngrams(source)
    length = len(hypothesis.split())
    totals = [max(0, length - order + 1) for order in _ORDERS]
    rows = []
    for reference in references:
        wanted, credit = _ngrams(reference), dict.fromkeys(_ORDERS, 0)
        for ngram, count in proposed.items():
            # What was kept from the source, although the reference has none of it, counts against the hypothesis.
            credit[len(ngram)] += min(count, wanted[ngram]) if ngram in wanted else -kept[ngram]
        rows.append([len(reference.split()), *(max(0, one) for one in credit.values()), *totals])
    return rows


def _ngrams(text: str) -> Counter[tuple[str, ...]]:
    tokens = tuple(text.split())
    return Counter([tokens[start : start + order] for order in _ORDERS for start in range(len(tokens) - order + 1)])


def gleu_of_totals(statistics: np.ndarray) -> float:
    if not statistics.all():
        return 0.0
    reference_length, (credit, totals) = statistics[0], statistics[1:].reshape(2, -1)
    brevity = min(0, 1 - reference_length / totals[0])
    return 100 * float(np.exp(brevity + np.log(credit / totals).mean()))
