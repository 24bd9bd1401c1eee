"""Beam search over a pool of slots. With a width of 1, it is greedy search."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from nmt.decode.replica import Replica
from nmt.decode.request import Candidate, PoolKey, Segment
from nmt.decode.search.logits_processors import StepContext
from nmt.decode.search.token_scorer import TokenScorer
from nmt.models.state import DecodeState, Memory
from nmt.ops.cached_attention import ActiveSlots
from nmt.ops.search import Beams

Item = TypeVar("Item")


class BeamSearch:
    """A step takes each beam's top-k tokens, and updates the beams in place, without syncing with the host."""

    def __init__(self, replica: Replica, key: PoolKey, slots: int) -> None:
        self._replica, self._key = replica, key
        self.beams = Beams.empty(slots, key.width, key.capacity, replica.device)
        self._scorer = TokenScorer(replica, key, slots)

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        beams, upload = self.beams, self._replica.upload
        penalties = np.array([one.options.config.length_penalty for one in segments], dtype=np.float32)
        # The search stops once `width` hypotheses have finished, and one of them was the best candidate of its step.
        beams.remaining.index_fill_(0, slots, self._key.width)
        # When the model is confident, the other beams skip words and end early, which must not stop the best beam.
        beams.awaits_top_eos.index_fill_(0, slots, 1)
        beams.length_penalties[slots] = upload(penalties)
        beams.lengths.index_fill_(0, slots, 0)
        beams.finished_scores.index_fill_(0, slots, -torch.inf)
        beams.log_probs[:, 0].index_fill_(0, slots, 0.0)  # all beams start equal, so only the first is live
        self._scorer.admit(slots, segments)
        beams.last[slots] = self._scorer.prompts[slots, :1]

    def stop(self, slots: Tensor) -> None:
        self.beams.log_probs.index_fill_(0, slots, -torch.inf)

    @property
    def errors(self) -> Mapping[int, Exception]:
        """By slot, until that is freed."""
        return self._scorer.errors

    def free(self, slots: Sequence[int]) -> None:
        self._scorer.free(slots)

    def inputs(self, slots: Tensor, span: int, source_span: int) -> tuple[Tensor, ActiveSlots]:
        """Return the decoder's input tokens [rows, width] for these slots."""
        beams = self.beams
        positions, is_live = beams.lengths.index_select(0, slots), beams.log_probs.index_select(0, slots) > -torch.inf
        return beams.last.index_select(0, slots), ActiveSlots(slots, positions, is_live, span, source_span)

    def step(
        self, hidden: Tensor, memory: Memory, slots: ActiveSlots, decoder: DecodeState | None = None
    ) -> tuple[Tensor, int]:
        """Add a token to each beam. Return what `update_beams` does, and the number of candidates per beam.

        A fixed batch passes its `decoder`'s state, for backtracking. A `KVCache` follows the slots' positions.
        """
        if (words := self._scorer.words) and decoder and not decoder.can_rewind:
            words.can_backtrack = False
        log_probs, tokens = self._candidates(hidden, memory, slots)
        rewinds = words.backtrack(self.beams, slots, tokens) if words and words.can_backtrack else []
        for row, _, _ in rewinds:
            log_probs[row] = -torch.inf  # so that an EOS finishes nothing
        update, eos = self._replica.backend.update_beams, self._replica.target.eos
        picks = update(self.beams, slots.ids, log_probs, tokens, eos, slots.span)
        if rewinds:
            self._rewind(slots, rewinds, decoder)
        return picks, tokens.size(2)

    def _rewind(
        self, slots: ActiveSlots, rewinds: Sequence[tuple[int, int, float]], decoder: DecodeState | None
    ) -> None:
        """Go back in these rows, each given with an earlier length and the log-probability that it had there."""
        rows, lengths, log_probs = (self._replica.upload(np.array(part)) for part in zip(*rewinds, strict=True))
        beams, ids, last = self.beams, slots.ids[rows], lengths - 1
        beams.lengths[ids], beams.log_probs[ids, 0] = lengths, log_probs.float()
        beams.last[ids, 0] = beams.tokens[ids, 0, last].where(last >= 0, self._scorer.prompts[ids, 0])
        if decoder:
            decoder.rewind(torch.zeros_like(slots.positions).index_copy_(0, rows, slots.positions[rows] - last))

    def _candidates(self, hidden: Tensor, memory: Memory, slots: ActiveSlots) -> tuple[Tensor, Tensor]:
        # At most one of a beam's candidates is EOS, so width + 1 are enough. Greedy search stops at EOS, and needs 1.
        count = self._key.width + (self._key.width > 1)
        return self._scorer.top_k(hidden, memory, self._context(slots), count)

    def _context(self, slots: ActiveSlots) -> StepContext:
        tokens = self.beams.tokens[:, :, : slots.span][slots.ids] if self._scorer.needs_tokens else self.beams.tokens
        return StepContext(slots.ids, tokens, slots.positions[:, None], slots.is_live, slots.source_span)

    def results(self, slots: Tensor, segments: Sequence[Segment], span: int) -> list[tuple[list[Candidate], int]]:
        """Return each finished slot's n-best candidates, and the length that its search reached."""
        beams, download = self.beams, self._replica.download
        parts = beams.finished_scores, beams.finished_lengths, beams.finished_log_probs, beams.lengths
        copies = [download(part.index_select(0, slots)) for part in (beams.finished_tokens[:, :, :span], *parts)]
        tokens, scores, lengths, log_probs, reached = (wait() for wait in copies)
        counts = np.minimum(np.isfinite(scores).sum(1), [segment.options.config.nbest for segment in segments])
        rows, ranks = np.nonzero(np.arange(scores.shape[1]) < counts[:, None])
        best = rows, np.argsort(-scores, kind="stable")[rows, ranks]
        ids = _split(tokens[best][np.arange(tokens.shape[2]) < lengths[best][:, None]].tolist(), lengths[best])
        candidates = list(map(Candidate, ids, log_probs[best].tolist()))
        return list(zip(_split(candidates, counts), reached.tolist(), strict=True))


def _split(items: list[Item], sizes: np.ndarray) -> list[list[Item]]:
    return [items[start:end] for start, end in pairwise([0, *sizes.cumsum().tolist()])]
