"""A line's hypotheses, and how the candidates of its sentences are combined into them."""

from dataclasses import dataclass, field

from nmt.decode.request import Results, normalize_score
from nmt.text.correction.edits import Edit, find_edits
from nmt.text.correction.error_types import explain_edits
from nmt.text.word_alignment import Link


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # log-probability / length ** length_penalty, where both include each sentence's EOS
    tokens: tuple[int, ...]  # the generated ids, with an EOS between sentences and none at the end
    source: str = field(default="", repr=False, compare=False)  # the input line
    warnings: tuple[str, ...] = ()  # such as "truncated"
    known_edits: tuple[Edit, ...] | None = field(default=None, repr=False, compare=False)  # a corrector's, unexplained
    language: str | None = field(default=None, repr=False, compare=False)
    alignments: tuple[Link, ...] | None = field(default=None, repr=False)  # from `source` to `text`, if asked for

    @property
    def edits(self) -> list[Edit]:
        """The edits that turn `source` into `text`, from left to right, each with its type and message."""
        edits = find_edits(self.source, self.text) if self.known_edits is None else self.known_edits
        return explain_edits(self.source, edits, self.language)


NBestLists = list[list[Hypothesis]]  # for each line, best first
Choice = tuple[float, list[int]]  # a line's score, and the rank of the candidate chosen for each sentence


def combine_nbest(sentences: Results, nbest: int, length_penalty: float) -> list[Choice]:
    """The first choice joins each sentence's best candidate. Every other one differs from it in one sentence."""
    log_prob, length = sum(one[0].log_prob for one in sentences), sum(len(one[0].tokens) + 1 for one in sentences)
    best, swaps = normalize_score(log_prob, length, length_penalty), []
    for index, (first, *others) in enumerate(sentences):
        for rank, other in enumerate(others, 1):
            swapped = log_prob - first.log_prob + other.log_prob, length - len(first.tokens) + len(other.tokens)
            swaps.append((normalize_score(*swapped, length_penalty), index, rank))
    if len(sentences) > 1:  # a worse but longer candidate can raise the line's score
        swaps = sorted((swap for swap in swaps if swap[0] <= best), key=lambda swap: -swap[0])
    chosen = [(best, 0, 0), *swaps[: nbest - 1]]
    return [(score, [rank * (i == index) for i in range(len(sentences))]) for score, index, rank in chosen]


def combine_samples(sentences: Results, length_penalty: float) -> list[Choice]:
    """A line's n-th sample joins the n-th sample of each sentence."""
    choices = []
    for sample, parts in enumerate(zip(*sentences, strict=True)):
        log_prob, length = sum(one.log_prob for one in parts), sum(len(one.tokens) + 1 for one in parts)
        choices.append((normalize_score(log_prob, length, length_penalty), [sample] * len(parts)))
    return sorted(choices, key=lambda choice: -choice[0])
