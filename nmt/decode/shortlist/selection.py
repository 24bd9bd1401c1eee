"""Choosing the tokens that each segment may generate."""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from nmt.data.store import flatten, ranges
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.decode.request import Segment
from nmt.errors import UserError
from nmt.formats.shortlist import Shortlist
from nmt.text.protected import placeholder

_PLACEHOLDERS = 10  # enough to have every digit


class TokenSelector:
    """A segment gets the shared tokens, a copy of its source, its prefix, and its source's candidates."""

    def __init__(self, path: Path, tokenizers: Tokenizers) -> None:
        self._path, self._tokenizers, self._stored = path, tokenizers, Shortlist.load(path, tokenizers)
        self._is_shared = np.zeros(tokenizers.target.vocabulary.size, dtype=bool)
        self._is_shared[[*self._stored.frequent.tolist(), *_always_needed(tokenizers)]] = True
        self.shared = np.flatnonzero(self._is_shared).astype(np.int64).tobytes()  # as in `PoolKey`

    def check_directions(self, names: Iterable[str]) -> None:
        """The frequent tokens of another language would give fluent-looking nonsense."""
        if unknown := set(names).difference(self._stored.directions):
            learnt, wanted = (" or ".join(map(repr, sorted(one))) for one in (self._stored.directions, unknown))
            raise UserError(
                f"{self._path} was learnt for the languages or source tag {learnt}, not {wanted}; learn one with "
                "the same source_lang, target_lang and source_prefix, or leave out shortlist"
            )

    def select(self, segments: Sequence[Segment]) -> list[Segment]:
        """A segment with too many tokens for its pool loses the least likely candidates, and never a required token."""
        sources = [segment.source for segment in segments]
        copies = zip(copied_tokens(sources, self._tokenizers), segments, strict=True)
        required = [[*copied, *segment.prefix] if segment.prefix else copied for copied, segment in copies]
        rows, ranks, tokens = self._ranked_tokens(required, sources)
        starts = np.searchsorted(rows, np.arange(len(segments) + 1)).tolist()
        minimums, selected = np.bincount(rows[ranks == 0], minlength=len(segments)).tolist(), []
        for segment, start, end, minimum in zip(segments, starts, starts[1:], minimums, strict=False):
            key = segment.pool_key
            while key.capacity < minimum:
                key = key.next_bucket()
            selected.append(segment._replace(pool_key=key, shortlist=tokens[start : min(end, start + key.capacity)]))
        return selected

    def _ranked_tokens(self, required: Sequence[Sequence[int]], sources: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Return the rows, ranks and ids of the tokens that are not shared, sorted so. Required ones have rank 0."""
        (needed, needed_rows), (source_tokens, source_rows) = flatten(required), flatten(sources)
        starts = self._stored.offsets[source_tokens]
        owners, positions = ranges(self._stored.offsets[source_tokens + 1] - starts)
        rows = np.concatenate([needed_rows, source_rows[owners]])
        ranks = np.concatenate([np.zeros_like(needed), positions + 1])
        tokens = np.concatenate([needed, self._stored.candidates[starts[owners] + positions]])
        # Sorting one integer that packs all three is several times as fast as a lexsort.
        size, levels = len(self._is_shared), int(ranks.max(initial=0)) + 1
        cells, ranks = np.divmod(np.sort(((rows * size + tokens) * levels + ranks)[~self._is_shared[tokens]]), levels)
        is_first = np.diff(cells, prepend=-1) != 0
        rows, tokens = np.divmod(cells[is_first], size)
        rest, tokens = np.divmod(np.sort((rows * levels + ranks[is_first]) * size + tokens), size)
        return [*np.divmod(rest, levels), tokens]


def copied_tokens(sources: Sequence[Sequence[int]], tokenizers: Tokenizers) -> Sequence[Sequence[int]]:
    """Each source as the model would copy it, in target tokens."""
    if tokenizers.source is tokenizers.target:
        return sources
    respelled = tokenizers.target.encode(tokenizers.source.decode(sources))
    return [[*one, *other] for one, other in zip(sources, respelled, strict=True)] if tokenizers.joint else respelled


def _always_needed(tokenizers: Tokenizers) -> list[int]:
    """The tokens that the search forces, and placeholders, whose tokens depend on the text around them."""
    vocabulary = tokenizers.target.vocabulary
    placeholders = [form.format(placeholder(n + 1)) for n in range(_PLACEHOLDERS) for form in ("a {} a", "a({})a")]
    special = [vocabulary.eos, *vocabulary.forced_bos, *dict(vocabulary.languages).values()]
    return [*special, *chain.from_iterable(tokenizers.target.encode(placeholders))]
