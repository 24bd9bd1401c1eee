"""The steps of greedy and beam search."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nmt.decode.beams import Beams, Endings
from nmt.ops.topk import top_k


def best_tokens(log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest of [live, width, vocabulary], and then their tokens."""
    best, tokens = top_k(log_probs.flatten(0, 1), min(count, log_probs.size(2)))
    return best.view(*log_probs.shape[:2], -1), tokens.view(*log_probs.shape[:2], -1)


@dataclass(frozen=True)
class GreedyStep:
    """Each beam goes its own way."""

    eos: int

    def start(self, beams: Beams) -> None:
        pass

    def __call__(self, beams: Beams) -> Endings:
        log_probs, tokens = self._choose(beams)
        totals, tokens = beams.totals(log_probs)[:, :, 0], tokens[:, :, 0]
        is_eos = tokens == self.eos
        beams.append(tokens, totals.masked_fill(is_eos, -torch.inf))
        themselves = torch.arange(tokens.size(1), device=tokens.device).expand_as(tokens)
        return Endings(is_eos & (totals > -torch.inf), totals, themselves, beams.tokens)

    def _choose(self, beams: Beams) -> tuple[Tensor, Tensor]:
        """The next token's log-probability, and then the token. Both are [live, width, 1]."""
        return best_tokens(beams.next_log_probs(), 1)


@dataclass(frozen=True)
class BeamStep:
    """Rank the best 2 * width extensions. An EOS in the first half ends a hypothesis; the best others go on."""

    eos: int
    enough: int  # ended hypotheses, for a sentence to be done
    # A corrector is so sure that its other beams hold junk, which skips words and would end the search before the best.
    awaits_leader: bool = False

    def start(self, beams: Beams) -> None:
        beams.log_probs[:, 1:] = -torch.inf  # all beams start alike, so only one counts
        beams.notes["endings"] = torch.zeros_like(beams.sentences)
        beams.notes["has_leader_ended"] = torch.zeros_like(beams.sentences, dtype=torch.bool)  # a step's best was EOS

    def __call__(self, beams: Beams) -> Endings:
        # A beam has one EOS, so it can never supply more.
        log_probs, tokens = best_tokens(beams.next_log_probs(), beams.log_probs.size(1) + 1)
        totals = beams.totals(log_probs)
        return self.choose(beams, tokens, totals, totals)[0]

    def choose(self, beams: Beams, tokens: Tensor, totals: Tensor, merits: Tensor) -> tuple[Endings, Tensor]:
        """Rank the extensions [live, width, count] by merit. Also returns where those that go on were, flattened."""
        (_, width, count), notes = tokens.shape, beams.notes
        merits, places = merits.flatten(1).topk(2 * width)
        parents, tokens, totals = (
            places // count,
            tokens.flatten(1).gather(1, places),
            totals.flatten(1).gather(1, places),
        )
        is_eos = tokens == self.eos
        ended = (is_eos & (merits > -torch.inf))[:, :width]
        endings = Endings(ended, totals[:, :width], parents[:, :width], beams.tokens)
        notes["endings"] = notes["endings"] + ended.sum(1)
        is_done = notes["endings"] >= self.enough
        if self.awaits_leader:
            notes["has_leader_ended"] = notes["has_leader_ended"] | ended[:, 0]
            is_done &= notes["has_leader_ended"]
        merits, picks = merits.masked_fill(is_eos | is_done[:, None], -torch.inf).topk(width)
        beams.reorder(parents.gather(1, picks))
        beams.append(tokens.gather(1, picks), totals.gather(1, picks).masked_fill(merits.isneginf(), -torch.inf))
        return endings, places.gather(1, picks)
