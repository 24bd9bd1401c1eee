"""The engine's input and output. A request is a list of segments, and its result is a list of candidates for each."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from nmt.decode.config import SearchConfig
from nmt.decode.suppressed_words import SuppressedWords

Search = Literal["beam", "sampling", "speculative", "forced", "alignment"]
UserProcessor = Callable[[Tensor, Tensor], Tensor]  # (input_ids, scores) -> scores, as in transformers

NOT_FINITE = "the model gives scores that are not finite; try precision=fp32, or an earlier model"

# The length buckets have 256 positions, 1,024 and so on. Nearly all sentences fit the first, and so share a pool.
MIN_CAPACITY, _CAPACITY_FACTOR = 256, 4


class PoolKey(NamedTuple):
    """What segments must have in common to share a pool: whatever sets its shapes, or which operations a step runs.

    Length limits, prefixes, the length penalty, the temperature and `keep_bias` are data in per-slot tensors instead,
    so a pool's CUDA graphs serve all their values.
    """

    search: Search
    width: int
    capacity: int  # the length bucket: positions in the source, and in the output
    batch_size: int | None
    batch_tokens: int | None
    no_repeat_ngram_size: int
    has_keep_bias: bool
    top_k: int
    top_p: float
    processors: tuple[Callable[..., None], ...]
    has_user_processors: bool
    has_suppressed_words: bool
    shortlist: bytes | None = None  # the tokens that all segments share, as int64

    @property
    def needs_host(self) -> bool:
        """Whether each step reads the tokens in Python, which a CUDA graph cannot capture."""
        return self.has_user_processors or self.has_suppressed_words

    def next_bucket(self) -> "PoolKey":
        return self._replace(capacity=self.capacity * _CAPACITY_FACTOR)


class Segment(NamedTuple):
    """One sequence for the model, usually a sentence. Token ids include any forced BOS, and no EOS."""

    pool_key: PoolKey
    options: "RequestOptions"
    source: Sequence[int]
    length: int  # for sorting and padding, with EOS
    limit: int  # maximum output tokens
    prefix: Sequence[int] = ()  # in forced decoding, the start of `target`, whose log-probabilities may be left at 0
    seed: tuple[int, ...] = ()
    sample: int = 0  # index among the seed's samples
    other_sources: Sequence[Sequence[int]] = ()  # for an ensemble's other members, if they tokenize differently
    target: Sequence[int] = ()  # for forced decoding
    line_number: int = 1  # set only if the request has constraints
    shortlist: np.ndarray | None = None  # its tokens besides the shared ones; at most as many as the capacity


class SourceAttention(NamedTuple):
    weights: np.ndarray  # [target, source], without the source prefix and EOS
    is_shifted: bool  # it comes from layers that follow the words closely


class Candidate(NamedTuple):
    """One finished output for a segment."""

    tokens: list[int]  # without EOS
    log_prob: float  # with EOS
    log_probs: Sequence[float] = ()  # of each token and EOS, in forced decoding only
    attention: SourceAttention | None = None  # in alignment only


Results = list[list[Candidate]]  # for each segment, best first, or empty if the model gave NaN or no token was allowed
Output = TypeVar("Output")
Job = Generator[list[Segment], Results, Output]  # yields requests, is sent their results, and returns its output


def normalize_score(log_prob: float, length: int, length_penalty: float) -> float:
    """`length` includes EOS."""
    return log_prob / length**length_penalty


@dataclass(frozen=True)
class RequestOptions:
    """The options that a request's segments share. It also builds the segments."""

    config: SearchConfig
    source_bos_length: int = 0  # a forced BOS takes a position, but does not count as text
    target_bos_length: int = 0
    source_prefix_length: int = 0  # includes the forced BOS
    language: int | None = None  # the target's language token, which may differ between a pool's slots
    position_limit: int | None = None  # of a model with learned positions
    min_length: int = 1  # includes the forced BOS
    processors: tuple[Callable[..., None], ...] = ()  # called like the built-in logits processors, and before them
    logits_processors: tuple[UserProcessor, ...] = ()
    suppressed_words: SuppressedWords | None = None
    shortlist: bytes | None = None  # as in PoolKey
    may_draft: bool = False  # the scheduler chooses between a draft and greedy search
    _keys: dict[tuple[Search, int], PoolKey] = field(default_factory=dict, init=False, repr=False, compare=False)

    def segment(
        self,
        source: Sequence[int],
        prefix: Sequence[int] = (),
        seed: tuple[int, ...] = (),
        other_sources: Sequence[Sequence[int]] = (),
    ) -> Segment:
        """Build a segment to search. With sampling, each sample needs its own segment, and this is the first."""
        config, length = self.config, len(source) + 1
        required = len(prefix) + config.min_output_length
        limit = config.max_output_length or 3 * (len(source) - self.source_bos_length) + 10 + required
        limit += self.target_bos_length
        if self.position_limit:
            limit = min(limit, self.position_limit - 1)
        search: Search = "sampling" if config.sample else "beam"
        # Few outputs come near the limit, so bucket by the expected length. A longer one restarts in the next bucket.
        expected = max(length, min(limit, length * 5 // 4 + 16 + required))
        # Users' processors and backtracking go token by token. Greedy search gives the same output as a draft.
        is_speculative = (self.may_draft or config.draft == "source") and not (
            self.logits_processors or self.suppressed_words
        )
        key = self._pool_key("speculative" if is_speculative else search, expected)
        return Segment(key, self, source, length, limit, prefix, seed, 0, other_sources)

    def pair(
        self,
        source: Sequence[int],
        target: Sequence[int],
        others: Sequence[Sequence[int]] = (),
        search: Search = "forced",
    ) -> Segment:
        """Build a segment to score or to align."""
        key, length = self._pool_key(search, 0), max(len(source), len(target)) + 1
        return Segment(key, self, source, length, len(target), other_sources=others, target=target)

    def _pool_key(self, search: Search, length: int) -> PoolKey:
        capacity, config = MIN_CAPACITY, self.config
        while capacity <= length:
            capacity *= _CAPACITY_FACTOR
        if not (key := self._keys.get((search, capacity))):
            key = self._keys[search, capacity] = PoolKey(
                search=search,
                width=config.width if search == "beam" else 1,
                capacity=capacity,
                batch_size=config.batch_size,
                batch_tokens=config.batch_tokens,
                no_repeat_ngram_size=config.no_repeat_ngram_size,
                has_keep_bias=config.keep_bias != 0,
                top_k=config.top_k,
                top_p=config.top_p,
                processors=self.processors,
                has_user_processors=bool(self.logits_processors),
                has_suppressed_words=self.suppressed_words is not None,
                shortlist=None if search in ("forced", "alignment") else self.shortlist,
            )
        return key
