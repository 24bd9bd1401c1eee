"""Speculative decoding with the source as the draft, for output that mostly copies its input (Sun et al., 2021).

Each pass feeds the decoder a draft of the next tokens, taken from the source. It accepts the part that greedy search
would have chosen, plus the model's own next token. This saves passes but no FLOPs, and rejected tokens are wasted. So
drafts get shorter as the batch grows or more is rejected, and the scheduler gives a large batch to greedy search.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from rapidfuzz.distance import Prefix

from nmt.decode.replica import Replica
from nmt.decode.request import Candidate, PoolKey, Results, Segment
from nmt.decode.search.logits_processors import StepContext, unchanged_output
from nmt.decode.search.token_scorer import TokenScorer
from nmt.errors import UserError
from nmt.models.state import DecodeState

_MAX_TOKENS = 64  # per sentence and pass
# The fixed costs of a pass, and of each sentence in it, in tokens. They come from reading the weights and the KV cache.
_PASS_COST, _SENTENCE_COST = {"cpu": 16, "cuda": 16_384}, 0.2
_PRIOR_TOKENS = 16  # the rejection rate starts as one in this many
_MAX_SKIP = 6  # source tokens that may be skipped for a match of only one token
_MAX_MATCH = 3


class _Drafter:
    """One sentence's output so far, and the position in its source that is expected next."""

    def __init__(self, source: list[int], bos: int) -> None:
        self._source, self._position = [bos, *source], 1
        self.tokens, self.log_prob = [bos], 0.0
        self.rejections = 0
        self._guesses: dict[int, int] = {}  # by source position: the token that the model chose there instead

    def draft(self, count: int) -> list[int]:
        """The source, up to and including the first token of an edit that an earlier pass has shown."""
        start = self._position
        end = min((at for at in self._guesses if start <= at < start + count), default=None)
        return self._source[start : start + count] if end is None else [*self._source[start:end], self._guesses[end]]

    def accept(self, draft: list[int], chosen: list[int], log_probs: list[float], eos: int) -> int:
        """Append the model's choices, up to and including the first that differs from the draft. Return how many."""
        copied = Prefix.similarity(draft, self._source[self._position : self._position + len(draft)])
        accepted = 0
        while accepted < len(draft) and chosen[accepted] == draft[accepted] != eos:
            accepted += 1
        self._guess(chosen[: copied + 1], accepted + 1, eos)
        self.tokens += chosen[: accepted + 1]
        self.log_prob += sum(log_probs[: accepted + 1])
        self._position += min(accepted, copied)
        self._guesses.pop(self._position, None)
        if self._source[self._position : self._position + 1] == self.tokens[-1:]:
            self._position += 1
        elif self.tokens[-1] != eos:
            self.rejections += 1
            self._realign()
        return accepted + 1

    def _guess(self, chosen: list[int], start: int, eos: int) -> None:
        """Choices after a rejection have a wrong prefix. But once the model copies again, they show its next edits."""
        was_copy = False
        for position, token in enumerate(chosen[start:], self._position + start):
            is_copy = self._source[position : position + 1] == [token]
            if was_copy and not is_copy and token != eos:
                self._guesses[position] = token
            was_copy = is_copy

    def _realign(self) -> None:
        """Move to the source's longest match for the last tokens. Without a match, treat them as an insertion."""
        best, origin = (0, 0), self._position
        for end, token in enumerate(self._source, 1):
            if token != self.tokens[-1]:
                continue
            longest = min(_MAX_MATCH, end, len(self.tokens))
            match = next((n for n in range(1, longest) if self._source[end - 1 - n] != self.tokens[-1 - n]), longest)
            rank = (match, -abs(end - origin))
            if rank > best and (match > 1 or 0 < end - origin <= _MAX_SKIP):
                best, self._position = rank, end


def _tokens_per_pass(drafters: Sequence[_Drafter], live: int, device: torch.device) -> int:
    """For each sentence. It minimizes (fixed cost + n) / accepted tokens, where about rate * n / 2 of them are lost."""
    rate = (1 + sum(one.rejections for one in drafters)) / (
        _PRIOR_TOKENS + sum(len(one.tokens) - 1 for one in drafters)
    )
    fixed_cost = _PASS_COST[device.type] / live + _SENTENCE_COST
    return min(max(round(math.sqrt(2 * fixed_cost / rate)), 1), _MAX_TOKENS)


class SpeculativeSearch:
    """Gives the same output as greedy search. Logits processors see the draft's positions on the beam axis."""

    def __init__(self, replica: Replica, key: PoolKey, segments: Sequence[Segment]) -> None:
        self._replica, self._segments, self._capacity = replica, segments, key.capacity
        self._scorer = TokenScorer(replica, key, len(segments))
        self._scorer.admit(replica.upload(np.arange(len(segments))), segments)

    def run(self) -> Results:
        replica, device, eos = self._replica, self._replica.device, self._replica.target.eos
        drafters = [_Drafter(unchanged_output(one, replica), replica.prompt(one)[0]) for one in self._segments]
        state, live = self._replica.start(self._segments, 1), list(range(len(drafters)))
        while True:
            count = _tokens_per_pass(drafters, len(live), device)
            drafts = [drafters[row].draft(count - 1) for row in live]
            log_probs, chosen = self._verify(state, live, [drafters[row].tokens for row in live], drafts)
            rejected, is_finished = [], []
            for row, draft, tokens, scores in zip(live, drafts, chosen, log_probs, strict=True):
                rejected.append(len(tokens) - drafters[row].accept(draft, tokens, scores, eos))
                is_finished.append(drafters[row].tokens[-1] == eos or not math.isfinite(drafters[row].log_prob))
            if all(is_finished):
                return [[Candidate(one.tokens[1:-1], one.log_prob)] * math.isfinite(one.log_prob) for one in drafters]
            state.rewind(torch.tensor(rejected, device=device))
            if any(is_finished):
                live = [live[row] for row in state.drop(torch.tensor(is_finished, device=device)).tolist()]

    def _verify(
        self, state: DecodeState, live: list[int], outputs: list[list[int]], drafts: list[list[int]]
    ) -> tuple[list[list[float]], list[list[int]]]:
        """Return the log-probability and id of the best token after each output, and after each draft token."""
        replica, count = self._replica, 1 + max(map(len, drafts))
        lengths = np.array([len(output) - 1 for output in outputs])[:, None] + np.arange(count)
        padded = np.full((len(live), lengths.max() + 2), replica.target.eos)
        for row, output, draft in zip(padded, outputs, drafts, strict=True):
            row[: len(output) + len(draft)] = output + draft
        tokens, positions, slots = map(replica.upload, (padded, lengths, np.array(live)))
        hidden = replica.model.advance(tokens.gather(1, positions)[:, None], state)
        if not state.can_rewind:
            raise UserError(
                "draft=source needs a decoder that can rewind, and this one overwrites its state, "
                "as recurrent and convolutional ones do; leave out draft, and set beam=1 for the same output"
            )
        so_far, positions = tokens[:, None, 1:].expand(-1, count, -1), positions.clamp(max=self._capacity - 1)
        is_live = torch.ones_like(positions, dtype=torch.bool)
        context = StepContext(slots, so_far, positions, is_live, state.memory.mask.size(1))
        best, chosen = self._scorer.top_k(hidden[:, 0], state.memory, context, 1)
        return best[:, :, 0].tolist(), chosen[:, :, 0].tolist()
