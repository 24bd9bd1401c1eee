"""Grouping sentences of like length into batches with a token budget."""

import numpy as np

from nmt.data.batch import TokenPairs


def cut_batches(rows: np.ndarray, widths: np.ndarray, tokens: int, most_rows: int | None = None) -> list[np.ndarray]:
    """Cut `rows`, whose `widths` ascend, into runs of at most `tokens` padded tokens. A wider row stands alone."""
    batches, start = [], 0
    while start < len(rows):
        candidates = widths[start : start + min(tokens // int(widths[start]), most_rows or tokens)]
        costs = candidates * np.arange(1, len(candidates) + 1)
        size = max(int(np.searchsorted(costs, tokens, side="right")), 1)
        batches.append(rows[start : start + size])
        start += size
    return batches


def bucket_pairs(pairs: TokenPairs, rows: np.ndarray, tokens: int, most_rows: int | None = None) -> list[np.ndarray]:
    """Batches of `rows`, from short to long. Rows of equal lengths keep their order."""
    widths = pairs.widths(rows)
    surplus = pairs.target.lengths(rows) - pairs.source.lengths(rows)
    # The direction alternates, so that a batch which spans two widths still holds pairs of one shape.
    order = np.lexsort((np.where(widths % 2, surplus, -surplus), widths))
    return cut_batches(rows[order], widths[order], tokens, most_rows)
