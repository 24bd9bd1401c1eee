"""From hidden states to the scores of the tokens that may come next."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nmt.decode.replica import Replica
from nmt.decode.request import PoolKey, Segment
from nmt.decode.search.logits_processors import (
    KeepSource,
    LogitsProcessor,
    NoRepeatNgrams,
    StepContext,
    SuppressSequences,
)
from nmt.models.state import Memory
from nmt.ops.search import ANY, NO_EOS, NONE, Allowed


class TokenScorer:
    """Length limits, prefixes and a forced BOS are one table, which says what each slot may take at each length.

    The top-k kernel applies that, so only logits processors need log-probabilities of the whole vocabulary.
    """

    def __init__(self, replica: Replica, kind: PoolKey, slots: int) -> None:
        self._replica, self._head, self._extra = replica, replica.model.head, kind.processors
        self._target = target = replica.target
        device = replica.device
        self._forced = torch.full((slots, kind.capacity), ANY, device=device)
        self._suppressed = replica.upload(np.array(target.suppressed_tokens, dtype=np.int64))
        self._is_suppressed = torch.zeros(target.size, dtype=torch.bool, device=device)
        self._is_suppressed.index_fill_(0, self._suppressed, True)
        self._processors: list[LogitsProcessor] = []
        if kind.has_keep_bias:
            self._processors.append(KeepSource(replica, slots, kind.capacity))
        if kind.no_repeat_ngram_size:
            self._processors.append(NoRepeatNgrams(replica, slots, kind.no_repeat_ngram_size))
        if target.suppressed_sequences:
            self._processors.append(SuppressSequences(target.suppressed_sequences, device))

    @property
    def reads_tokens(self) -> bool:
        """Else those in `StepContext` may be anything."""
        return bool(self._extra or self._processors or self._target.forced_bos)

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        """The EOS that is forced at the limit keeps its true cost, and so does a prefix."""
        capacity, upload = self._forced.size(1), self._replica.upload
        bounds = [one.options.min_length for one in segments], [min(one.limit, capacity - 1) for one in segments]
        (least, most), lengths = upload(np.array(bounds))[:, :, None], torch.arange(capacity, device=slots.device)
        forced = torch.where(lengths < least, NO_EOS, ANY)
        if longest := max(len(one.prefix) for one in segments):
            prefixes = upload(np.array([[*one.prefix, *[ANY] * (longest - len(one.prefix))] for one in segments]))
            forced[:, :longest] = prefixes.where(prefixes != ANY, forced[:, :longest])
        if self._target.search_forces_bos:
            forced[:, 0].fill_(self._target.forced_bos[0])
        self._forced.index_copy_(0, slots, forced.masked_fill_(lengths >= most, self._target.eos))
        for processor in self._processors:
            processor.admit(slots, segments)

    def top_k(
        self, hidden: Tensor, memory: Memory, progress: StepContext, is_live: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        """The best log-probabilities [rows, beams, k], and their tokens."""
        allowed, k = self._allowed(progress, is_live), min(k, self._target.size)
        if self._extra or self._processors:
            best = self._replica.backend.top_k(self._processed(hidden, memory, progress).flatten(0, 1), k, allowed)
        else:
            best = self._head.top_k(hidden, memory, k, allowed)
        log_probs, tokens = (part.view(*is_live.shape, k) for part in best)
        if self._target.search_forces_bos:
            self._make_lead_free(log_probs[:, :, 0], progress)
        return log_probs, tokens

    def log_probs(self, hidden: Tensor, memory: Memory, progress: StepContext, is_live: Tensor) -> Tensor:
        """[rows, beams, vocabulary]"""
        log_probs = self._processed(hidden, memory, progress).contiguous()
        self._allowed(progress, is_live).apply(log_probs.flatten(0, 1))
        if self._target.search_forces_bos:
            self._make_lead_free(log_probs[:, :, self._target.forced_bos[0]], progress)
        return log_probs

    def _processed(self, hidden: Tensor, memory: Memory, progress: StepContext) -> Tensor:
        log_probs = self._head.log_probs(hidden, memory)
        for extra in self._extra:
            extra(log_probs, progress)
        for processor in self._processors:
            processor(log_probs, progress)
        return log_probs

    def _allowed(self, progress: StepContext, is_live: Tensor) -> Allowed:
        forced, target = self._forced[progress.slots[:, None], progress.lengths], self._target
        if target.forced_bos:  # it comes before the text, as BART's <s> does, so EOS may not follow it
            has_no_text = (progress.lengths == 1) & (progress.tokens[:, :, 0] == target.forced_bos[0])
            forced = torch.where(has_no_text & (forced == ANY), NO_EOS, forced)
        return Allowed(forced.where(is_live, NONE).flatten(), self._suppressed, self._is_suppressed, target.eos)

    @staticmethod
    def _make_lead_free(log_probs: Tensor, progress: StepContext) -> None:
        log_probs.masked_fill_(progress.lengths == 0, 0.0)
