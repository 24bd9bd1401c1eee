"""Learning a shortlist from tokenized pairs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nmt.data.store import flatten, ranges
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.decode.shortlist.selection import copied_tokens
from nmt.errors import UserError
from nmt.formats.shortlist import Shortlist, vocabulary_digest
from nmt.log import log

MAX_PAIRS = 200_000  # callers sample a larger corpus
_MAX_LINKS = 100_000_000  # between source and target tokens, which bounds time and memory for long sentences
_BPE_SPACE = "Ġ"  # byte-level BPE's mark is a letter
_MIN_PAIRS, _MAX_HELD_OUT = 20, 2000
_MAX_CANDIDATES = 32  # for each source token
_SIZES = [size << doublings for doublings in range(10) for size in (512, 768)]  # numbers of frequent tokens to try
_LOW_COVERAGE = 0.98

_Ids = Sequence[Sequence[int]]
_Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # those of a `Shortlist`


class Thresholds(NamedTuple):
    coverage: float = 0.997  # of the held-out target tokens. t5-small loses about one BLEU for each missing percent.
    probability: float = 1e-4  # of a candidate, given its source token


_DEFAULT = Thresholds()


def learn_shortlist(
    sources: _Ids,
    targets: _Ids,
    tokenizers: Tokenizers,
    directions: Iterable[str],
    frequent: int | None = None,
    thresholds: Thresholds = _DEFAULT,
) -> Shortlist:
    """Unless `frequent` is given, take as many frequent tokens as it needs to cover held-out targets."""
    if len(sources) < _MIN_PAIRS:
        raise UserError(f"a shortlist cannot be learnt from {len(sources)} sentences; give some tens of thousands")
    step = sum(len(one) * len(other) for one, other in zip(sources, targets, strict=True)) // _MAX_LINKS + 1
    sources, targets = sources[::step], targets[::step]
    copies = copied_tokens(sources, tokenizers)
    pairs = [([*{*one}], {*other}.difference(copy)) for one, other, copy in zip(sources, targets, copies, strict=True)]
    stride = max(len(pairs) // _MAX_HELD_OUT, 10)
    variants = _spelling_variants(tokenizers)
    trial = _Counts([pair for row, pair in enumerate(pairs) if row % stride], variants, tokenizers)
    counts, held_out = _Counts(pairs, variants, tokenizers), list(zip(sources, targets, copies, strict=True))[::stride]
    frequent, *smaller = [frequent] if frequent else [counts.seen, *(one for one in _SIZES[::-1] if one < counts.seen)]
    coverage = _coverage(trial.shortlist(frequent, thresholds), held_out)
    for size in smaller:
        if (lower := _coverage(trial.shortlist(size, thresholds), held_out)) < thresholds.coverage:
            break
        frequent, coverage = size, lower
    arrays = counts.shortlist(frequent, thresholds)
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


def _spelling_variants(tokenizers: Tokenizers) -> np.ndarray:
    """Return [2, pairs]: source and target tokens that differ only in case, spacing or punctuation.

    A name or a number is tokenized by its context, so "2018." in a source may need "2018" in its translation.
    """

    def bare(text: str) -> str:
        return "".join(filter(str.isalnum, text.removeprefix(_BPE_SPACE))).casefold()

    targets = defaultdict(list)
    for token, text in tokenizers.target.id_to_token().items():
        targets[bare(text)].append(token)
    targets.pop("", None)
    sources = tokenizers.source.id_to_token().items()
    pairs = [(token, other) for token, text in sources for other in targets.get(bare(text), ())[:_MAX_CANDIDATES]]
    return np.array(pairs, dtype=np.int64).reshape(-1, 2).T


class _Counts:
    """The distinct source tokens of each pair, and the distinct target tokens that are not copies."""

    def __init__(
        self, pairs: Sequence[tuple[Sequence[int], set[int]]], variants: np.ndarray, tokenizers: Tokenizers
    ) -> None:
        self._variants = variants
        self._source_size, self._size = tokenizers.source.vocabulary.size, tokenizers.target.vocabulary.size
        sources, targets = zip(*pairs, strict=True)
        (self._sources, source_rows), (self._targets, self._target_rows) = flatten(sources), flatten(targets)
        self._starts = np.searchsorted(source_rows, np.arange(len(pairs) + 1))
        counts = np.bincount(self._targets, minlength=self._size)
        self._by_frequency = np.argsort(-counts, kind="stable")  # SentencePiece's ids rank those that were not seen
        self._ranks, self.seen = np.argsort(self._by_frequency), int(np.count_nonzero(counts))

    def shortlist(self, frequent: int, thresholds: Thresholds) -> _Arrays:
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
        kept = order[(ranks < _MAX_CANDIDATES) & (probabilities[order] >= thresholds.probability)]
        variants = self._variants[:, self._ranks[self._variants[1]] >= frequent]
        sources, candidates = np.concatenate([variants, [sources[kept], candidates[kept]]], axis=1)
        order = np.argsort(sources, kind="stable")  # so the variants rank first
        offsets = np.searchsorted(sources[order], np.arange(self._source_size + 1))
        return self._by_frequency[:frequent].copy(), candidates[order], offsets
