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
    """Compute corpus GLEU on whitespace tokens. `references` has one or more corrections for each sentence."""
    sentences = [_statistics(*sentence) for sentence in zip(hypotheses, sources, references, strict=True)]
    rows = np.array([row for sentence in sentences for row in sentence])
    choices = np.array([len(sentence) for sentence in sentences])
    first_rows = choices.cumsum() - choices
    generator, scores = np.random.RandomState(), []
    for draw in range(_DRAWS):
        # Published scores depend on Python 2's `randint`, which is int(random() * n). Seeded with a list, NumPy's
        # legacy generator gives the stream of Python's `random`.
        generator.seed([101 * draw])
        drawn = (generator.random_sample(len(choices)) * choices).astype(int)
        scores.append(gleu_from_statistics(rows[first_rows + drawn].sum(0)))
    return Gleu(float(np.mean(scores)), float(np.std(scores)))


def sentence_gleu(hypothesis: str, source: str, references: Sequence[str]) -> float:
    """Average over the references, with sentence BLEU's smoothing. JFLEG's would give any single word 100."""
    scores = [
        BLEU.compute_bleu(counts[:4], counts[4:], counts[4], length, "exp", effective_order=True).score
        for length, *counts in _statistics(hypothesis, source, references)
    ]
    return min(float(np.mean(scores)), 100.0)


def mean_statistics(hypothesis: str, source: str, references: Sequence[str]) -> list[float]:
    """Return a sentence's sufficient statistics, averaged over its references."""
    return np.mean(_statistics(hypothesis, source, references), axis=0).tolist()


def gleu_from_statistics(statistics: np.ndarray) -> float:
    if not statistics.all():
        return 0.0
    reference_length, (credit, totals) = statistics[0], statistics[1:].reshape(2, -1)
    brevity = min(0, 1 - reference_length / totals[0])
    return 100 * float(np.exp(brevity + np.log(credit / totals).mean()))


def _statistics(hypothesis: str, source: str, references: Sequence[str]) -> list[list[int]]:
    """For each reference: its length, the matches of each order, and the hypothesis's n-gram count of each order."""
    proposed = _ngrams(hypothesis)
    kept = proposed & _ngrams(source)
    length = len(hypothesis.split())
    totals = [max(0, length - order + 1) for order in _ORDERS]
    rows = []
    for reference in references:
        reference_ngrams, credit = _ngrams(reference), dict.fromkeys(_ORDERS, 0)
        for ngram, count in proposed.items():
            # An n-gram that was kept from the source, but is not in the reference, is penalized.
            credit[len(ngram)] += min(count, reference_ngrams[ngram]) if ngram in reference_ngrams else -kept[ngram]
        rows.append([len(reference.split()), *(max(0, count) for count in credit.values()), *totals])
    return rows


def _ngrams(text: str) -> Counter[tuple[str, ...]]:
    tokens = tuple(text.split())
    return Counter([tokens[start : start + order] for order in _ORDERS for start in range(len(tokens) - order + 1)])
