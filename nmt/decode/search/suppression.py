"""Keeping `suppress_words` out of the output.

Only the token after a word shows that the word has ended. Beam search suppresses that token, and its other beams have
the alternatives. A single hypothesis would be stuck with the word, and could only glue something onto it. So greedy
search and sampling backtrack instead: they return to the word's first token, and choose another one there.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from nmt.decode.replica import Replica
from nmt.decode.request import PoolKey, Segment
from nmt.decode.search.logits_processors import LogitsProcessor, StepContext
from nmt.decode.suppressed_words import SuppressedWords
from nmt.ops.cached_attention import ActiveSlots
from nmt.ops.search import Beams


class _Slot:
    def __init__(self, segment: Segment, budget: int) -> None:
        self.segment, self.words = segment, cast(SuppressedWords, segment.options.suppressed_words)
        self.budget = budget  # steps that it may still undo. After that, it suppresses tokens as beam search does.
        self.log_probs: list[float] = []  # of the output before each position
        self.tried: dict[int, list[int]] = {}  # by position, the tokens that led to a suppressed word


class SuppressWords(LogitsProcessor):
    """The words may differ between slots."""

    def __init__(self, replica: Replica, key: PoolKey) -> None:
        self._replica, self._budget = replica, key.capacity // 2
        self.can_backtrack = key.width == 1  # and the decoder must be able to rewind
        self._slots: dict[int, _Slot] = {}

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        self._slots.update(zip(slots.tolist(), (_Slot(one, self._budget) for one in segments), strict=True))

    def free(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._slots.pop(slot, None)

    def __call__(self, log_probs: Tensor, context: StepContext) -> None:
        (_, width, size), ids = log_probs.shape, context.slots.tolist()
        tokens, lengths = context.tokens.cpu().numpy(), context.lengths[:, 0].tolist()
        parts: list[np.ndarray] = []
        offsets: list[int] = []
        for row, beam in context.is_live.nonzero().tolist():
            slot, length = self._slots[ids[row]], lengths[row]
            if length in slot.tried:
                parts.append(np.array(slot.tried[length]))
            if not (self.can_backtrack and slot.budget > 0):
                parts += slot.words.next_tokens(tokens[row, beam, :length].tolist(), length + 1 == slot.segment.limit)
            offsets += [(row * width + beam) * size] * (len(parts) - len(offsets))
        if parts:
            indices = np.concatenate(parts) + np.repeat(offsets, list(map(len, parts)))
            log_probs.view(-1).index_fill_(0, self._replica.upload(indices), -torch.inf)

    def backtrack(self, beams: Beams, active: ActiveSlots, chosen: Tensor) -> list[tuple[int, int, float]]:
        """Find the rows whose `chosen` token ends a word. Return each, with the length and log-probability before."""
        ids, lengths, tokens = active.ids.tolist(), active.positions.tolist(), chosen.flatten().tolist()
        outputs = beams.tokens[active.ids, 0, : active.span].cpu().numpy()
        rewinds = []
        for row, log_prob in enumerate(beams.log_probs[active.ids, 0].tolist()):
            if log_prob == -torch.inf or (slot := self._slots[ids[row]]).budget <= 0:
                continue
            slot.log_probs[lengths[row] :] = [log_prob]
            output = [*outputs[row, : lengths[row]].tolist(), tokens[row]]
            if (start := slot.words.last_match(output)) is None:
                continue
            start = min(max(start, len(slot.segment.prefix)), lengths[row])
            slot.tried = {position: tried for position, tried in slot.tried.items() if position <= start}
            slot.tried.setdefault(start, []).append(output[start])
            slot.budget -= len(output) - start
            rewinds.append((row, start, slot.log_probs[start]))
        return rewinds
