"""A bilingual lexicon, learnt from co-occurrence counts, which tells whether a word's translation is in a text.

The counts come from the dirty corpus itself, so a bad pair must not vouch for its own words. Hence cross-fitting: each
pair belongs to a fold, and is scored with the counts of the other folds.
"""

from typing import NamedTuple

import numpy as np

from nmt.data.filters.words import Words

FOLDS = 4  # a power of two
_TRANSLATIONS = 4  # of each word
_MIN_COUNT, _MIN_DICE = 2, 0.04
_MAX_COOCCURRENCES = 24_000_000  # bounds time and memory
_MAX_WORDS = 150  # of a text that is counted
_MAX_EVIDENCE = 2.0  # of one word, since neighbouring sentences share their names and rare words


class Evidence(NamedTuple):
    """Log-likelihood ratios for each word, of a translation against an unrelated text. Both are 0 if it is unknown."""

    found: np.ndarray  # positive, if the other side has a translation of the word
    missing: np.ndarray  # negative, if it has none


class _Table(NamedTuple):
    """One direction's likeliest translations of each word."""

    ids: np.ndarray  # [fold, word, translation]
    found: np.ndarray  # [fold, word, translation]
    missing: np.ndarray  # [fold, word]


class Lexicon:
    def __init__(self, sources: Words, targets: Words, folds: np.ndarray) -> None:
        stems, counts = np.unique(np.concatenate([sources.stems, targets.stems]), return_counts=True)
        self._stems = np.append(np.uint64(0), stems[counts >= _MIN_COUNT])  # id 0 is any other word
        size = len(self._stems)
        sides = [self._distinct(words) for words in (sources, targets)]
        lengths = np.stack([np.bincount(rows, minlength=len(folds)) for rows, _ in sides])
        is_used = lengths.max(0) <= _MAX_WORDS
        is_used &= np.cumsum(lengths.prod(0) * is_used) <= _MAX_COOCCURRENCES
        sides = [(rows[is_used[rows]], ids[is_used[rows]]) for rows, ids in sides]
        pairs = _without_each_fold(np.zeros_like(folds[is_used]), folds[is_used], 1)
        in_sources, in_targets = (_without_each_fold(ids, folds[rows], size) for rows, ids in sides)
        source_ids, target_ids, together = _count_cooccurrences(sides[0], sides[1], folds, size)
        self._tables = (
            _best_translations(source_ids, target_ids, together, in_sources, in_targets, pairs),
            _best_translations(target_ids, source_ids, together, in_targets, in_sources, pairs),
        )
        self._is_rare = in_sources.max(0) + in_targets.max(0) <= max(pairs.max() / 500, 4)

    def evidence(self, sources: Words, targets: Words, folds: np.ndarray) -> tuple[Evidence, Evidence]:
        """For the words of the sources, and for those of the targets."""
        sides, ids = (sources, targets), (self._ids(sources), self._ids(targets))
        results = []
        for table, own, other in zip(self._tables, (0, 1), (1, 0), strict=True):
            words, others = sides[own], sides[other]
            entries = folds[words.rows] * len(self._stems) + ids[own]
            wanted = (words.rows * len(self._stems))[:, None] + table.ids.take(entries, 0)
            is_there = _is_among(wanted, others.rows * len(self._stems) + ids[other])
            found = (table.found.take(entries, 0) * is_there).max(1)
            rare = np.flatnonzero(self._is_rare[ids[own]])
            copied = rare[_is_among(_with_row(words)[rare], _with_row(others))]
            found[copied] = _MAX_EVIDENCE  # a name or a number
            results.append(Evidence(found, table.missing.take(entries) * (found == 0)))
        return results[0], results[1]

    def _ids(self, words: Words) -> np.ndarray:
        stems, inverse = np.unique(words.stems, return_inverse=True)
        ids = np.searchsorted(self._stems, stems) % len(self._stems)
        return (ids * (self._stems[ids] == stems))[inverse]

    def _distinct(self, words: Words) -> tuple[np.ndarray, np.ndarray]:
        """The row and the id of each known word, once for each text that has it."""
        ids = self._ids(words)
        return np.divmod(_count((words.rows * len(self._stems) + ids)[ids > 0])[0], len(self._stems))


def assign_folds(sources: Words) -> np.ndarray:
    """By the source's words, so that a pair and its duplicates are in one fold."""
    return sources.per_text((sources.stems % np.uint64(1021)).astype(float)).astype(np.int64) % FOLDS


def _count(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.unique(values, return_counts=True)


def _without_each_fold(items: np.ndarray, folds: np.ndarray, size: int, counts: np.ndarray | None = None) -> np.ndarray:
    """Count the items outside each fold: [fold, item]."""
    inside = np.bincount(folds * size + items, counts, FOLDS * size).reshape(FOLDS, size).astype(np.float32)
    return inside.sum(0) - inside


def _count_cooccurrences(
    sources: tuple[np.ndarray, np.ndarray], targets: tuple[np.ndarray, np.ndarray], folds: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The source ids and target ids that go together, and how many pairs outside each fold have both."""
    (rows, source_ids), (target_rows, target_ids) = sources, targets
    lengths = np.bincount(target_rows, minlength=len(folds))
    starts = np.cumsum(lengths) - lengths
    keys, end = np.empty(lengths[rows].sum(), np.int64), 0
    for position in range(lengths.max(initial=0)):  # pair each source word with the target word at this position
        is_long = lengths[rows] > position
        rows, source_ids = rows[is_long], source_ids[is_long]
        keys[end : (end := end + len(rows))] = (
            source_ids * size + target_ids[starts[rows] + position]
        ) * FOLDS + folds[rows]
    keys.sort()
    is_bound = np.ones(len(keys) + 1, bool)
    np.greater_equal(keys[1:] ^ keys[:-1], FOLDS, out=is_bound[1:-1])  # more than the fold differs
    bounds = np.flatnonzero(is_bound)
    is_repeated = (totals := np.diff(bounds)) >= _MIN_COUNT
    starts, totals = bounds[:-1][is_repeated], totals[is_repeated]
    ids = np.divmod(keys[starts] // FOLDS, size)
    either = sum(np.bincount(side[1], minlength=size)[one] for side, one in zip((sources, targets), ids, strict=True))
    is_close = 2 * totals >= _MIN_DICE / 2 * either  # loosely, so that it hardly depends on any one fold
    firsts = keys[starts[is_close]] // FOLDS * FOLDS
    inside = np.diff(np.searchsorted(keys, firsts[:, None] + np.arange(FOLDS + 1))).T.astype(np.float32)
    return ids[0][is_close], ids[1][is_close], inside.sum(0) - inside


def _best_translations(
    words: np.ndarray, others: np.ndarray, together: np.ndarray, own: np.ndarray, other: np.ndarray, pairs: np.ndarray
) -> _Table:
    """Rank by the Dice coefficient. `own` and `other` count the texts that have each word, out of `pairs`."""
    shape = (*own.shape, _TRANSLATIONS)
    ids, likely, chance = np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    for fold, counts in enumerate(together):
        dice = 2 * counts / (own[fold, words] + other[fold, others] + 1)
        if_translated = (counts - 1) / (own[fold, words] + 1)  # discounted, since the best of many is partly luck
        by_chance = other[fold, others] / (pairs[fold] + 1)
        kept = np.flatnonzero((dice >= _MIN_DICE) & (if_translated > 1.5 * by_chance))
        kept = kept[np.argsort(words[kept] - dice[kept], kind="stable")]
        ranks = np.arange(len(kept)) - np.searchsorted(words[kept], words[kept])
        kept, ranks = kept[ranks < _TRANSLATIONS], ranks[ranks < _TRANSLATIONS]
        place = fold, words[kept], ranks
        ids[place], likely[place], chance[place] = others[kept], if_translated[kept], by_chance[kept]
    found = np.log((likely + 1e-6) / (chance + 1e-6)).clip(max=_MAX_EVIDENCE)
    missing = (np.log1p(-likely) - np.log1p(-chance)).min(2)
    return _Table(ids.reshape(-1, _TRANSLATIONS), found.reshape(-1, _TRANSLATIONS), missing.ravel())


def _with_row(words: Words) -> np.ndarray:
    return (words.rows << 32) + (words.stems % np.uint64(2**32 - 5)).astype(np.int64)


def _is_among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Faster than np.isin for values that are nearly in order."""
    others = np.sort(np.append(others, np.iinfo(np.int64).max))
    return others[np.searchsorted(others, values)] == values
