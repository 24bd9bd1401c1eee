"""From the decoder's hidden states to the log-probabilities of the next tokens."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nmt.decode.replica import Replica
from nmt.decode.request import PoolKey, Segment
from nmt.decode.search.logits_processors import StepContext, build_processors
from nmt.models.state import Memory
from nmt.ops.search import ANY, NO_EOS, NONE, AllowedTokens


class TokenScorer:
    """Applies suppressed tokens, length limits, target prefixes, a forced BOS and the logits processors.

    Limits, prefixes and the BOS are one table of what each slot may generate at each length. The top-k kernel applies
    it, the suppressed tokens and the log-softmax as it reads the logits. Log-probabilities of the whole vocabulary are
    computed only for logits processors, glossaries, sampling without top_k, ensembles and the copy head.
    """

    def __init__(self, replica: Replica, key: PoolKey, slots: int) -> None:
        self._replica, self._head = replica, replica.model.head
        self._target = target = replica.target
        device = replica.device
        self._forced = torch.full((slots, key.capacity), ANY, device=device)
        self._suppressed = replica.upload(np.array(target.suppressed_tokens, dtype=np.int64))
        self._is_suppressed = torch.zeros(target.size, dtype=torch.bool, device=device)
        self._is_suppressed.index_fill_(0, self._suppressed, True)
        self._built_in = build_processors(replica, key, slots)
        self._processors: list[Callable[..., None]] = [*key.processors, *self._built_in]

    @property
    def needs_tokens(self) -> bool:
        """Whether `StepContext.tokens` must be valid."""
        return bool(self._processors or self._target.forced_bos)

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        """Fill in the table. Prefix tokens, and the EOS forced at the limit, keep their real log-probabilities."""
        capacity, upload = self._forced.size(1), self._replica.upload
        bounds = [one.options.min_length for one in segments], [min(one.limit, capacity - 1) for one in segments]
        min_length, max_length = upload(np.array(bounds))[:, :, None]
        lengths = torch.arange(capacity, device=slots.device)
        forced = torch.where(lengths < min_length, NO_EOS, ANY)
        if longest := max(len(one.prefix) for one in segments):
            prefixes = upload(np.array([[*one.prefix, *[ANY] * (longest - len(one.prefix))] for one in segments]))
            forced[:, :longest] = prefixes.where(prefixes != ANY, forced[:, :longest])
        if self._target.search_forces_bos:
            forced[:, 0].fill_(self._target.forced_bos[0])
        self._forced.index_copy_(0, slots, forced.masked_fill_(lengths >= max_length, self._target.eos))
        for processor in self._built_in:
            processor.admit(slots, segments)

    def top_k(
        self, hidden: Tensor, memory: Memory, context: StepContext, is_live: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        """Return the best log-probabilities [rows, beams, k], and their tokens."""
        allowed, k = self._allowed(context, is_live), min(k, self._target.size)
        if self._processors:
            best = self._replica.backend.top_k(self._run_processors(hidden, memory, context).flatten(0, 1), k, allowed)
        else:
            best = self._head.top_k(hidden, memory, k, allowed)
        log_probs, tokens = (part.view(*is_live.shape, k) for part in best)
        if self._target.search_forces_bos:
            self._zero_forced_bos(log_probs[:, :, 0], context)
        return log_probs, tokens

    def log_probs(self, hidden: Tensor, memory: Memory, context: StepContext, is_live: Tensor) -> Tensor:
        """Return all log-probabilities [rows, beams, vocabulary]."""
        log_probs = self._run_processors(hidden, memory, context).contiguous()
        self._allowed(context, is_live).apply(log_probs.flatten(0, 1))
        if self._target.search_forces_bos:
            self._zero_forced_bos(log_probs[:, :, self._target.forced_bos[0]], context)
        return log_probs

    def _run_processors(self, hidden: Tensor, memory: Memory, context: StepContext) -> Tensor:
        log_probs = self._head.log_probs(hidden, memory)
        for processor in self._processors:
            processor(log_probs, context)
        return log_probs

    def _allowed(self, context: StepContext, is_live: Tensor) -> AllowedTokens:
        forced, target = self._forced[context.slots[:, None], context.lengths], self._target
        if target.forced_bos:  # BART's <s> is not text, so EOS may not follow it directly
            has_no_text = (context.lengths == 1) & (context.tokens[:, :, 0] == target.forced_bos[0])
            forced = torch.where(has_no_text & (forced == ANY), NO_EOS, forced)
        return AllowedTokens(forced.where(is_live, NONE).flatten(), self._suppressed, self._is_suppressed, target.eos)

    @staticmethod
    def _zero_forced_bos(log_probs: Tensor, context: StepContext) -> None:
        log_probs.masked_fill_(context.lengths == 0, 0.0)
