"""From the decoder's hidden states to the log-probabilities of the next tokens."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from nmt.decode.replica import Replica
from nmt.decode.request import PoolKey, Segment
from nmt.decode.search.logits_processors import StepContext, build_processors
from nmt.decode.search.shortlist import shortlist_head
from nmt.decode.search.suppression import SuppressWords
from nmt.decode.search.user_processors import UserProcessors
from nmt.models.layers.head import SoftmaxHead
from nmt.models.overrides import overrides
from nmt.models.state import Memory
from nmt.ops.search import ANY, NO_EOS, NONE, AllowedTokens


class TokenScorer:
    """Applies suppressed tokens, length limits, target prefixes, a forced BOS, any shortlist and the logits processors.

    Limits, prefixes and the BOS are one table of what each slot may generate at each length. The top-k kernel applies
    it, the suppressed tokens and the log-softmax as it reads the logits. Log-probabilities of the whole vocabulary are
    computed only for logits processors, sampling without top_k, ensembles and the copy head.
    """

    def __init__(self, replica: Replica, key: PoolKey, slots: int) -> None:
        self._replica, self._head = replica, replica.model.head
        self._target = target = replica.target
        device = replica.device
        self._forced = torch.full((slots, key.capacity), ANY, device=device)
        self.prompts = torch.tensor([target.decoder_prompt()] * slots, device=device)  # BOS, and any forced BOS
        self._suppressed = replica.upload(np.array(target.suppressed_tokens, dtype=np.int64))
        self._is_suppressed = torch.zeros(target.size, dtype=torch.bool, device=device)
        self._is_suppressed.index_fill_(0, self._suppressed, True)
        self._shortlist = shortlist_head(replica, key, slots)
        self.errors: dict[int, Exception] = {}  # by slot, from users' processors
        from_user = UserProcessors(replica, self.errors) if key.has_user_processors else None
        self.words = SuppressWords(replica, key) if key.has_suppressed_words else None
        self._built_in = list(filter(None, [from_user, *build_processors(replica, key, slots), self.words]))
        self._processors: list[Callable[..., None]] = [*key.processors, *self._built_in]
        # As in transformers, they get log-probabilities in beam search. A mixture of distributions has no logits.
        has_logits = isinstance(self._head, SoftmaxHead) and not overrides(self._head, SoftmaxHead, "log_probs")
        self._gives_logits = key.has_user_processors and key.width == 1 and has_logits and not self._shortlist

    @property
    def needs_tokens(self) -> bool:
        """Whether `StepContext.tokens` must be valid."""
        return bool(self._processors or (self._target.forced_bos and not self._target.search_forces_bos))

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
        if self._target.languages:
            self.prompts[slots] = upload(np.array(list(map(self._replica.prompt, segments))))
        if self._target.search_forces_bos:
            forced[:, 0] = self.prompts[slots, 1]
        self._forced.index_copy_(0, slots, forced.masked_fill_(lengths >= max_length, self._target.eos))
        if self._shortlist:
            self._shortlist.admit(slots, segments)
        for processor in self._built_in:
            processor.admit(slots, segments)

    def free(self, slots: Sequence[int]) -> None:
        for processor in self._built_in:
            processor.free(slots)

    def top_k(self, hidden: Tensor, memory: Memory, context: StepContext, k: int) -> tuple[Tensor, Tensor]:
        """Return the best log-probabilities [rows, beams, k], and their tokens."""
        allowed, k = self._allowed(context), min(k, self._target.size)
        if self._processors:
            processed = self._run_processors(hidden, memory, context, allowed)
            best = self._replica.backend.top_k(processed.flatten(0, 1), k, allowed)
        elif self._shortlist:
            best = self._shortlist.top_k(hidden, memory, context.slots, k, allowed)
        else:
            best = self._head.top_k(hidden, memory, k, allowed)
        log_probs, tokens = (part.view(*context.is_live.shape, k) for part in best)
        if self._target.search_forces_bos:
            self._zero_forced_bos(log_probs[:, :, 0], context)
        return log_probs, tokens

    def log_probs(self, hidden: Tensor, memory: Memory, context: StepContext) -> Tensor:
        """Return all log-probabilities [rows, beams, vocabulary]."""
        allowed = self._allowed(context)
        log_probs = self._run_processors(hidden, memory, context, allowed)
        allowed.apply(log_probs.flatten(0, 1))
        if self._target.search_forces_bos:
            bos = self.prompts[context.slots, None, 1:].expand(-1, log_probs.size(1), -1)
            log_probs.scatter_(2, bos, self._zero_forced_bos(log_probs.gather(2, bos)[:, :, 0], context)[:, :, None])
        return log_probs

    def _run_processors(self, hidden: Tensor, memory: Memory, context: StepContext, allowed: AllowedTokens) -> Tensor:
        if self._gives_logits:
            logits = cast(SoftmaxHead, self._head).logits(hidden).float()
            log_probs, context = logits.log_softmax(2), context._replace(logits=logits)
        elif self._shortlist:
            log_probs = self._shortlist.log_probs(hidden, memory, context.slots)
        else:
            log_probs = self._head.log_probs(hidden, memory).contiguous()
        if not self._processors:
            return log_probs
        forced = allowed.forced.view(*context.is_live.shape, 1)
        tokens, is_free = forced.clamp(min=0), forced < 0
        before = log_probs.gather(2, tokens)
        for processor in self._processors:
            processor(log_probs, context)
            after = log_probs.gather(2, tokens)
            before = after.where(is_free | (after > -torch.inf), before)  # a forced token cannot be suppressed
            log_probs.scatter_(2, tokens, before)
        return log_probs

    def _allowed(self, context: StepContext) -> AllowedTokens:
        forced, target = self._forced[context.slots[:, None], context.lengths], self._target
        if target.forced_bos:  # it is not text, so EOS may not follow it directly
            has_no_text = context.lengths == 1
            if not target.search_forces_bos:
                has_no_text = has_no_text & (context.tokens[:, :, 0] == target.forced_bos[0])
            forced = torch.where(has_no_text & (forced == ANY), NO_EOS, forced)
        forced = forced.where(context.is_live, NONE).flatten()
        return AllowedTokens(forced, self._suppressed, self._is_suppressed, target.eos)

    @staticmethod
    def _zero_forced_bos(log_probs: Tensor, context: StepContext) -> Tensor:
        return log_probs.masked_fill_(context.lengths == 0, 0.0)
