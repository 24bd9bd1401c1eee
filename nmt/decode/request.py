"""What the engine is asked to decode, and what it gives back."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from nmt.decode.config import SearchConfig
from nmt.decode.processing.glossary import Background
from nmt.decode.terms import Term

Search = Literal["beam", "sampling", "constrained", "speculative", "forced"]

# Length classes grow fourfold from this. Nearly all sentences are in the first, and so share a pool.
MIN_CAPACITY, _CAPACITY_FACTOR = 256, 4


class PoolKey(NamedTuple):
    """What segments must have in common to share a pool. All else that differs is data in its slots."""

    search: Search
    width: int
    capacity: int  # positions, on each side
    batch_size: int | None
    batch_tokens: int | None
    no_repeat_ngram_size: int
    has_keep_bias: bool
    top_k: int
    top_p: float
    background: Background | None
    processors: tuple[Callable[..., None], ...]

    def longer(self) -> "PoolKey":
        return self._replace(capacity=self.capacity * _CAPACITY_FACTOR)


class Segment(NamedTuple):
    """One sequence for the model. Ids hold the tokenizer's lead, and no EOS."""

    pool_key: PoolKey
    options: "RequestOptions"
    source: Sequence[int]
    length: int  # of what its batch is padded by
    limit: int  # the most tokens in its output
    prefix: Sequence[int] = ()
    terms: Sequence[Term] = ()
    seed: tuple[int, ...] = ()
    sample: int = 0  # which of the seed's samples it is
    other_sources: Sequence[Sequence[int]] = ()  # as an ensemble's later members tokenise it, if they differ
    target: Sequence[int] = ()  # to be scored, in place of a search


class Candidate(NamedTuple):
    tokens: list[int]  # without EOS
    log_prob: float  # with EOS
    log_probs: Sequence[float] = ()  # of each token and of EOS, if they were given and not searched for


Results = list[list[Candidate]]  # for each segment, best first. A model that gives NaN leaves a segment none.
Output = TypeVar("Output")
Job = Generator[list[Segment], Results, Output]


def normalise(log_prob: float, length: int, length_penalty: float) -> float:
    """A hypothesis's score. `length` counts EOS."""
    return log_prob / length**length_penalty


def needed_tokens(prefix: Sequence[int], terms: Sequence[Term]) -> int:
    return len(prefix) + sum(len(term.spaced) for term in terms)


@dataclass(frozen=True)
class RequestOptions:
    """What all the segments of a request have in common."""

    config: SearchConfig
    source_lead: int = 0  # tokens before any text, which count toward the model's positions but not toward the text
    target_lead: int = 0
    source_prefix_length: int = 0  # with the lead
    most_positions: int | None = None  # that the decoder has, if they are learned
    background: Background | None = None  # with a glossary
    min_length: int = 1
    processors: tuple[Callable[..., None], ...] = ()  # more logits processors, which run first
    _kinds: dict[tuple[Search, int], PoolKey] = field(default_factory=dict, init=False, repr=False, compare=False)

    def segment(
        self,
        source: Sequence[int],
        prefix: Sequence[int] = (),
        terms: Sequence[Term] = (),
        seed: tuple[int, ...] = (),
        other_sources: Sequence[Sequence[int]] = (),
    ) -> Segment:
        """With sampling, it gives the first sample. Each of the others is a segment too."""
        config, length = self.config, len(source) + 1
        needed = needed_tokens(prefix, terms) if prefix or terms else 0
        limit = (config.max_output_length or 3 * (length - self.source_lead - 1) + 10 + needed) + self.target_lead
        if self.most_positions:
            limit = min(limit, self.most_positions - 1)
        search: Search = "constrained" if terms else "sampling" if config.sample else "beam"
        # Few outputs come near their limit. One that outgrows its pool starts again in a longer one.
        expected = max(length, min(limit, length * 5 // 4 + 16 + needed))
        kind = self._kind("speculative" if config.draft == "source" else search, expected)
        return Segment(kind, self, source, length, limit, prefix, terms, seed, 0, other_sources)

    def pair(self, source: Sequence[int], target: Sequence[int], others: Sequence[Sequence[int]] = ()) -> Segment:
        length = max(len(source), len(target)) + 1
        return Segment(self._kind("forced", 0), self, source, length, len(target), other_sources=others, target=target)

    def _kind(self, search: Search, length: int) -> PoolKey:
        capacity, config = MIN_CAPACITY, self.config
        while capacity <= length:
            capacity *= _CAPACITY_FACTOR
        if not (kind := self._kinds.get((search, capacity))):
            kind = self._kinds[search, capacity] = PoolKey(
                search=search,
                width=config.width if search in ("beam", "constrained") else 1,
                capacity=capacity,
                batch_size=config.batch_size,
                batch_tokens=config.batch_tokens,
                no_repeat_ngram_size=config.no_repeat_ngram_size,
                has_keep_bias=config.keep_bias != 0,
                top_k=config.top_k,
                top_p=config.top_p,
                background=self.background if search == "constrained" else None,
                processors=self.processors,
            )
        return kind
