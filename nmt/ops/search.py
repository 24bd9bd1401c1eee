"""The references for search: suppressing tokens, top-k, and the beam search update over a pool of slots."""

from typing import NamedTuple

import torch
from torch import Tensor

# Values of `AllowedTokens.forced` that force no token. cpu/kernels/search.h repeats them.
ANY, NO_EOS, NONE = -1, -2, -3
_BLOCK = 64


class AllowedTokens(NamedTuple):
    """The tokens that each row may generate. The others get -inf, and nothing is renormalized."""

    forced: Tensor  # [rows]: the only allowed token, even if it is suppressed; or ANY, NO_EOS or NONE
    suppressed: Tensor  # [any]: the ids of the suppressed tokens
    is_suppressed: Tensor  # [vocabulary]: the same, as a mask
    eos: int

    def check(self, scores: Tensor) -> None:
        """Check the shape before calling a kernel, which would read out of bounds."""
        if scores.shape != (*self.forced.shape, *self.is_suppressed.shape):
            raise RuntimeError(f"the head gives scores of {[*scores.shape]}, which do not fit the vocabulary")

    def apply(self, log_probs: Tensor) -> Tensor:
        """In place, on [rows, vocabulary]."""
        forced = self.forced[:, None]
        tokens, is_forced = forced.clamp(min=0), forced >= 0
        stored = log_probs.gather(1, tokens)
        log_probs.index_fill_(1, self.suppressed, -torch.inf)
        log_probs[:, self.eos].masked_fill_(self.forced == NO_EOS, -torch.inf)
        log_probs.add_(torch.zeros_like(stored).masked_fill_(is_forced | (forced == NONE), -torch.inf))
        return log_probs.scatter_(1, tokens, stored.where(is_forced, log_probs.gather(1, tokens)))


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A faster `torch.topk` for [rows, size]. On a CPU, torch vectorizes `amax` but not `topk`.

    The top k are in the k blocks with the largest maxima, or in the partial last block, so only those are searched.
    """
    rows, size = scores.shape
    if scores.device.type != "cpu" or size < 8 * k * _BLOCK:
        return scores.topk(k)
    blocked = size - size % _BLOCK
    blocks = scores[:, :blocked].view(rows, -1, _BLOCK).amax(2).topk(k, sorted=False).indices
    columns = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    if blocked < size:
        columns = torch.cat([columns, torch.arange(blocked, size).expand(rows, -1)], dim=1)
    values, picks = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, picks)


class Beams(NamedTuple):
    """The beam search state, one sentence per slot. Dead beams score -inf. A slot is done once beam 0 is dead.

    It is updated in place, so a CUDA graph can capture its addresses. cpu/kernels/search.h mirrors the field order.
    """

    tokens: Tensor  # [slots, width, capacity], without BOS
    backpointers: Tensor  # [slots, width, capacity]: cache indirection, the beam that wrote each cached position
    last: Tensor  # [slots, width]: the decoder's next input
    log_probs: Tensor  # [slots, width]
    lengths: Tensor  # [slots]: tokens so far, always below the capacity
    length_penalties: Tensor  # [slots]
    remaining: Tensor  # [slots]: how many more hypotheses must finish
    awaits_top_eos: Tensor  # [slots]: 1 while the slot must go on until a step's best candidate is EOS
    # The best finished hypotheses, unordered. An empty entry has a score of -inf.
    finished_tokens: Tensor  # [slots, width, capacity]
    finished_lengths: Tensor  # [slots, width], without EOS
    finished_log_probs: Tensor  # [slots, width], with EOS
    finished_scores: Tensor  # [slots, width]: the log-probability over length ** length_penalty

    @classmethod
    def empty(cls, slots: int, width: int, capacity: int, device: torch.device) -> "Beams":
        def integers(*shape: int) -> Tensor:
            return torch.zeros(slots, *shape, dtype=torch.long, device=device)

        def floats(*shape: int) -> Tensor:
            return torch.full((slots, *shape), -torch.inf, dtype=torch.float32, device=device)

        return cls(
            tokens=integers(width, capacity),
            backpointers=integers(width, capacity),
            last=integers(width),
            log_probs=floats(width),
            lengths=integers(),
            length_penalties=floats().zero_(),
            remaining=integers(),
            awaits_top_eos=integers(),
            finished_tokens=integers(width, capacity),
            finished_lengths=integers(width),
            finished_log_probs=floats(width),
            finished_scores=floats(width),
        )


def cumulative_log_probs(log_probs: Tensor, candidates: Tensor) -> Tensor:
    """Add the log-probabilities of beams [rows, width] to those of their candidates [rows, width, count]."""
    # A model that has overflowed gives NaN, which would outrank everything and never end.
    return (candidates + log_probs[:, :, None]).nan_to_num(nan=-torch.inf, neginf=-torch.inf)


def update_beams(beams: Beams, slots: Tensor, log_probs: Tensor, tokens: Tensor, eos: int, span: int) -> Tensor:
    """Rank the best 2 * width candidates. An EOS in the first half finishes a hypothesis, and the best others go on.

    The candidates are [len(slots), width, count], and all lengths are below `span`. They are ranked by cumulative
    log-probability. Returns those that go on, [len(slots), width], as beam * count + candidate.
    """
    (_, width, count), lengths = tokens.shape, beams.lengths[slots]
    totals, tokens = cumulative_log_probs(beams.log_probs[slots], log_probs).flatten(1), tokens.flatten(1)
    ranked, indices = (part[:, : 2 * width] for part in totals.sort(dim=1, descending=True, stable=True))
    is_eos, history = tokens.gather(1, indices) == eos, beams.tokens[slots, :, :span]

    ends, best = (is_eos & (ranked > -torch.inf))[:, :width], indices[:, :width]
    _keep_finished(beams, slots, _take(history, best // count), totals.gather(1, best).where(ends, -torch.inf))
    remaining, awaits_top_eos = beams.remaining[slots] - ends.sum(1), beams.awaits_top_eos[slots] * ~ends[:, 0]
    beams.remaining[slots], beams.awaits_top_eos[slots] = remaining, awaits_top_eos

    is_done = (remaining <= 0) & (awaits_top_eos == 0)
    ranked, order = ranked.masked_fill(is_eos | is_done[:, None], -torch.inf).sort(dim=1, descending=True, stable=True)
    continues = ranked[:, :width] > -torch.inf
    picks = indices.gather(1, order[:, :width]) * continues
    parents, last, position = picks // count, tokens.gather(1, picks), lengths[:, None, None].expand(-1, width, 1)
    backpointers = _take(beams.backpointers[slots, :, :span], parents)
    beams.tokens[slots, :, :span] = _take(history, parents).scatter_(2, position, last[:, :, None])
    beams.backpointers[slots, :, :span] = backpointers.scatter_(2, position, parents[:, :, None])
    beams.last[slots], beams.lengths[slots] = last, lengths + continues[:, 0]
    beams.log_probs[slots] = totals.gather(1, picks).masked_fill(~continues, -torch.inf)
    return picks


def _keep_finished(beams: Beams, slots: Tensor, tokens: Tensor, log_probs: Tensor) -> None:
    (_, width, span), lengths = tokens.shape, beams.lengths[slots, None]
    scores = log_probs / (lengths + 1) ** beams.length_penalties[slots, None]
    best = torch.cat([beams.finished_scores[slots], scores], 1).argsort(dim=1, descending=True, stable=True)[:, :width]
    for stored, new in (
        (beams.finished_tokens[:, :, :span], tokens),
        (beams.finished_lengths, lengths.expand(-1, width)),
        (beams.finished_log_probs, log_probs),
        (beams.finished_scores, scores),
    ):
        stored[slots] = _take(torch.cat([stored[slots], new], 1), best)


def _take(rows: Tensor, indices: Tensor) -> Tensor:
    """Select beams from [slots, beams, ...], separately for each slot."""
    return rows.gather(1, indices if rows.dim() == 2 else indices[:, :, None].expand(-1, -1, rows.size(2)))
