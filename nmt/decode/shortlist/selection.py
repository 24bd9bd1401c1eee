"""Choosing the tokens that each segment may generate."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice, pairwise, zip_longest
from pathlib import Path

import numpy as np

from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.decode.request import Segment
from nmt.errors import UserError
from nmt.formats.shortlist import Shortlist
from nmt.text.protected import placeholder

_PLACEHOLDERS = 10  # enough to have every digit


class TokenSelector:
    """A segment gets the shared tokens, a copy of its source, its prefix and terms, and its source's candidates."""

    def __init__(self, path: Path, tokenizers: Tokenizers) -> None:
        self._path, self._tokenizers, stored = path, tokenizers, Shortlist.load(path, tokenizers)
        self._directions, self._shared = stored.directions, {*stored.frequent.tolist(), *_always_needed(tokenizers)}
        self.shared = np.array(sorted(self._shared), np.int64).tobytes()  # as in `PoolKey`
        candidates = stored.candidates.tolist()
        self._candidates = [tuple(candidates[start:end]) for start, end in pairwise(stored.offsets.tolist())]

    def check_directions(self, names: Iterable[str]) -> None:
        """The frequent tokens of another language would give fluent-looking nonsense."""
        if unknown := set(names).difference(self._directions):
            learnt, *wanted = (" or ".join(map(repr, sorted(one))) for one in (self._directions, unknown))
            raise UserError(
                f"{self._path} was learnt for the languages or source tag {learnt}, not {wanted[0]}; learn one with "
                "the same source_lang, target_lang and source_prefix, or leave out shortlist"
            )

    def select(self, segments: Sequence[Segment]) -> list[Segment]:
        return list(map(self._select, segments, copied_tokens([one.source for one in segments], self._tokenizers)))

    def _select(self, segment: Segment, copied: Sequence[int]) -> Segment:
        key, candidates = segment.pool_key, [self._candidates[token] for token in segment.source]
        terms = (spelling for term in segment.terms for spelling in (term.spaced, term.bare))
        required = {*copied, *segment.prefix}.union(*terms) - self._shared
        if len(tokens := required.union(*candidates) - self._shared) > key.capacity:
            while len(required) > key.capacity:
                key = key.next_bucket()
            ranked = dict.fromkeys(chain.from_iterable(zip_longest(*candidates)))  # each source token's best first
            others = (token for token in ranked if token in tokens and token not in required)
            tokens = required.union(islice(others, key.capacity - len(required)))
        return segment._replace(pool_key=key, shortlist=tuple(tokens))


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
