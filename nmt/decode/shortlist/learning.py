"""Learning a shortlist from tokenized pairs."""

from collections.abc import Iterable, Sequence

import numpy as np

from nmt.data.store import flatten, ranges
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.decode.shortlist.selection import copied_tokens
from nmt.errors import UserError
from nmt.formats.shortlist import Shortlist, vocabulary_digest
from nmt.log import log

MAX_PAIRS = 200_000  # which bounds time and memory. Callers sample a larger corpus.
_MIN_PAIRS, _MAX_HELD_OUT = 20, 2000
_MAX_CANDIDATES, _MIN_PROBABILITY = 16, 0.001  # for each source token
_SIZES = [size << doublings for doublings in range(10) for size in (512, 768)]  # numbers of frequent tokens to try
_COVERAGE, _LOW_COVERAGE = 0.997, 0.98  # of the held-out target tokens: the aim, and when to warn

_Ids = Sequence[Sequence[int]]
_Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # those of a `Shortlist`


def learn_shortlist(
    sources: _Ids,
    targets: _Ids,
    tokenizers: Tokenizers,
    directions: Iterable[str],
    frequent: int | None = None,
    aim: float = _COVERAGE,
) -> Shortlist:
    """Unless `frequent` is given, take as many frequent tokens as it needs to cover `aim` of held-out targets."""
    if len(sources) < _MIN_PAIRS:
        raise UserError(f"a shortlist cannot be learnt from {len(sources)} sentences; give some tens of thousands")
    copies = copied_tokens(sources, tokenizers)
    pairs = [([*{*one}], {*other}.difference(copy)) for one, other, copy in zip(sources, targets, copies, strict=True)]
    stride = max(len(pairs) // _MAX_HELD_OUT, 10)
    trial = _Counts([pair for row, pair in enumerate(pairs) if row % stride], tokenizers)
    counts, held_out = _Counts(pairs, tokenizers), list(zip(sources, targets, copies, strict=True))[::stride]
    frequent, *smaller = [frequent] if frequent else [counts.seen, *(one for one in _SIZES[::-1] if one < counts.seen)]
    coverage = _coverage(trial.shortlist(frequent), held_out)
    for size in smaller:
        if (lower := _coverage(trial.shortlist(size), held_out)) < aim:
            break
        frequent, coverage = size, lower
    arrays = counts.shortlist(frequent)
    summary = f"The shortlist has {len(arrays[0]):,} frequent tokens, and covers {coverage:.1%} of held-out text"
    if coverage < _LOW_COVERAGE:
        log.warning(f"{summary}, which will harm translations. Learn it from more text, or with more frequent tokens.")
    else:
        log.info(f"{summary}.")
    return Shortlist(*arrays, tuple(sorted({*directions})), vocabulary_digest(tokenizers))


def _coverage(arrays: _Arrays, examples: Sequence[tuple[Sequence[int], ...]]) -> float:
    """The fraction of target tokens that a shortlist allows. An example is a source, its target and its copy."""
    frequent, (_, candidates, offsets), missed = {*arrays[0].tolist()}, arrays, 0
    for source, target, copy in examples:
        if rare := [token for token in target if token not in frequent]:
            own = {*copy}.union(*(candidates[offsets[token] : offsets[token + 1]].tolist() for token in source))
            missed += sum(token not in own for token in rare)
    return 1 - missed / max(sum(len(target) for _, target, _ in examples), 1)


class _Counts:
    """The distinct source tokens of each pair, and the distinct target tokens that are not copies."""

    def __init__(self, pairs: Sequence[tuple[Sequence[int], set[int]]], tokenizers: Tokenizers) -> None:
        self._source_size, self._size = tokenizers.source.vocabulary.size, tokenizers.target.vocabulary.size
        sources, targets = zip(*pairs, strict=True)
        (self._sources, source_rows), (self._targets, self._target_rows) = flatten(sources), flatten(targets)
        self._starts = np.searchsorted(source_rows, np.arange(len(pairs) + 1))
        counts = np.bincount(self._targets, minlength=self._size)
        self._by_frequency = np.argsort(-counts, kind="stable")  # SentencePiece's ids rank those that were not seen
        self._ranks, self.seen = np.argsort(self._by_frequency), int(np.count_nonzero(counts))

    def shortlist(self, frequent: int) -> _Arrays:
        """Rank each source token's translations by two EM steps of IBM Model 1. More would overfit rare tokens."""
        is_rare = self._ranks[self._targets] >= frequent
        targets, rows = self._targets[is_rare], self._target_rows[is_rare]
        # A link joins one occurrence of a rare target token with one source token of its pair.
        occurrences, positions = ranges(np.diff(self._starts)[rows])
        positions += self._starts[rows][occurrences]
        cells, links = np.unique(self._sources[positions] * self._size + targets[occurrences], return_inverse=True)
        sources, candidates = np.divmod(cells, self._size)
        totals = np.bincount(self._sources)[sources]
        weights = (np.bincount(links) / totals)[links]
        probabilities = np.bincount(links, weights / np.bincount(occurrences, weights)[occurrences]) / totals
        order = np.lexsort((-probabilities, sources))  # the sources are sorted already
        _, ranks = ranges(np.bincount(sources))
        kept = order[(ranks < _MAX_CANDIDATES) & (probabilities[order] >= _MIN_PROBABILITY)]
        offsets = np.searchsorted(sources[kept], np.arange(self._source_size + 1))
        return self._by_frequency[:frequent].copy(), candidates[kept], offsets
