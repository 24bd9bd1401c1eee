"""Beam search over a pool of slots. With a width of 1, it is greedy search."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from nmt.decode.replica import Replica
from nmt.decode.request import Candidate, PoolKey, Segment
from nmt.decode.search.logits_processors import StepContext
from nmt.decode.search.token_scorer import TokenScorer
from nmt.models.state import Memory
from nmt.ops.cached_attention import ActiveSlots
from nmt.ops.search import Beams

Item = TypeVar("Item")


class BeamSearch:
    """A step reads no tensor on the host, and leaves all its results in place."""

    can_refill = True  # else all slots are filled at once, and no CUDA graph is made

    def __init__(self, replica: Replica, kind: PoolKey, slots: int) -> None:
        self._replica, self._kind = replica, kind
        self.beams = Beams.empty(slots, kind.width, kind.capacity, replica.device)
        self._scorer = TokenScorer(replica, kind, slots)

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        beams, upload = self.beams, self._replica.upload
        penalties = np.array([one.options.config.length_penalty for one in segments], dtype=np.float32)
        beams.remaining[slots] = upload(np.array([self._hypotheses_to_end(one) for one in segments]))
        # Where a model is sure, its other beams skip words and end early. They must not stop the best one.
        beams.awaits_leader.index_fill_(0, slots, 1)
        beams.length_penalties[slots] = upload(penalties)
        beams.lengths.index_fill_(0, slots, 0)
        beams.last.index_fill_(0, slots, self._replica.target.bos)
        beams.finished_scores.index_fill_(0, slots, -torch.inf)
        beams.log_probs[:, 0].index_fill_(0, slots, 0.0)  # all beams start alike, so only one counts
        self._scorer.admit(slots, segments)

    def _hypotheses_to_end(self, segment: Segment) -> int:
        """The search stops once this many have ended, and one of them was its step's best candidate."""
        return self._kind.width

    def stop(self, slots: Tensor) -> None:
        self.beams.log_probs.index_fill_(0, slots, -torch.inf)

    def inputs(self, slots: Tensor, span: int, source_span: int) -> tuple[Tensor, ActiveSlots]:
        """The tokens [rows, width] that these slots feed the decoder."""
        beams = self.beams
        positions, is_live = beams.lengths.index_select(0, slots), beams.log_probs.index_select(0, slots) > -torch.inf
        return beams.last.index_select(0, slots), ActiveSlots(slots, positions, is_live, span, source_span)

    def step(self, hidden: Tensor, memory: Memory, slots: ActiveSlots) -> tuple[Tensor, int]:
        """Add a token to each beam. Returns the candidates that go on, as `update_beams` does, and that `count`."""
        log_probs, tokens = self._candidates(hidden, memory, slots)
        update, eos = self._replica.backend.update_beams, self._replica.target.eos
        return update(self.beams, slots.ids, log_probs, tokens, eos, slots.span), tokens.size(2)

    def _candidates(self, hidden: Tensor, memory: Memory, slots: ActiveSlots) -> tuple[Tensor, Tensor]:
        # A beam has one EOS, so it never needs to offer more. A lone beam that offers EOS is done.
        count = self._kind.width + (self._kind.width > 1)
        return self._scorer.top_k(hidden, memory, self._progress(slots), slots.is_live, count)

    def _progress(self, slots: ActiveSlots) -> StepContext:
        tokens = self.beams.tokens[:, :, : slots.span][slots.ids] if self._scorer.reads_tokens else self.beams.tokens
        return StepContext(slots.ids, tokens, slots.positions[:, None], slots.source_span)

    def results(self, slots: Tensor, segments: Sequence[Segment], span: int) -> list[tuple[list[Candidate], int]]:
        """For slots that are done: the best hypotheses, and the length that the search had reached."""
        beams = self.beams
        parts = (
            beams.finished_tokens[:, :, :span],
            beams.finished_scores,
            beams.finished_lengths,
            beams.finished_log_probs,
        )
        copies = [self._replica.download(part.index_select(0, slots)) for part in (*parts, beams.lengths)]
        tokens, scores, lengths, log_probs, reached = (wait() for wait in copies)
        counts = np.minimum(np.isfinite(scores).sum(1), [segment.options.config.nbest for segment in segments])
        rows, ranks = np.nonzero(np.arange(scores.shape[1]) < counts[:, None])
        best = rows, np.argsort(-scores, kind="stable")[rows, ranks]
        ids = _split(tokens[best][np.arange(tokens.shape[2]) < lengths[best][:, None]].tolist(), lengths[best])
        candidates = list(map(Candidate, ids, log_probs[best].tolist()))
        return list(zip(_split(candidates, counts), reached.tolist(), strict=True))


def _split(items: list[Item], sizes: np.ndarray) -> list[list[Item]]:
    return [items[start:end] for start, end in pairwise([0, *sizes.cumsum().tolist()])]
