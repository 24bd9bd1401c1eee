"""A line's hypotheses, and how they are chosen from those of its sentences."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nmt.decode.request import Candidate, normalise
from nmt.text.edits import Edit, find_edits


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # the summed log-probability over length ** length_penalty, with each EOS counted in both
    tokens: tuple[int, ...]  # the target ids that the model wrote, with an EOS between sentences and none at the end
    source: str = field(default="", repr=False, compare=False)  # the line that it was made of
    warnings: tuple[str, ...] = ()  # such as truncated

    @property
    def edits(self) -> list[Edit]:
        """What turns `source` into `text`, from left to right."""
        return find_edits(self.source, self.text)


Choice = tuple[float, list[int]]  # a line's score, and the rank of each sentence's candidate


def best_choices(sentences: Sequence[Sequence[Candidate]], count: int, length_penalty: float) -> list[Choice]:
    """First each sentence's best, as with nbest=1. Each of the others differs from that in one sentence."""
    log_prob, length = sum(one[0].log_prob for one in sentences), sum(len(one[0].tokens) + 1 for one in sentences)
    best = normalise(log_prob, length, length_penalty)
    changes = [
        (
            normalise(
                log_prob - first.log_prob + other.log_prob,
                length - len(first.tokens) + len(other.tokens),
                length_penalty,
            ),
            at,
            rank,
        )
        for at, (first, *others) in enumerate(sentences)
        for rank, other in enumerate(others, 1)
    ]
    if len(sentences) > 1:  # a worse sentence can raise the mean, by being long
        changes = sorted((change for change in changes if change[0] <= best), key=lambda change: -change[0])
    chosen = [(best, 0, 0), *changes[: count - 1]]
    return [(score, [rank * (place == at) for place in range(len(sentences))]) for score, at, rank in chosen]


def sampled_choices(sentences: Sequence[Sequence[Candidate]], length_penalty: float) -> list[Choice]:
    """A line's first sample joins the first of each sentence, and so on."""
    choices = []
    for sample, parts in enumerate(zip(*sentences, strict=True)):
        log_prob, length = sum(one.log_prob for one in parts), sum(len(one.tokens) + 1 for one in parts)
        choices.append((normalise(log_prob, length, length_penalty), [sample] * len(parts)))
    return sorted(choices, key=lambda choice: -choice[0])
