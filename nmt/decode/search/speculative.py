"""Speculative decoding with the source as the draft, for output that is mostly its input (Sun et al., 2021).

Each pass feeds the decoder a guess at what comes next, taken from the source. It keeps the part that greedy search
would have chosen, and the one token that the model wants after it. A wrong guess costs time, and changes nothing.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from nmt.decode.replica import Replica
from nmt.decode.request import Candidate, PoolKey, Results, Segment
from nmt.decode.search.logits_processors import StepContext, source_text
from nmt.decode.search.token_scorer import TokenScorer
from nmt.errors import UserError
from nmt.models.state import DecodeState

_FEWEST_TOKENS, _MOST_TOKENS = 5, 64  # of each sentence in a pass
# What a pass shares out beyond the fewest. A CPU pays for each guess after a wrong one, so a batch guesses little.
_SPARE_TOKENS = {"cpu": 32, "cuda": 16_384}
_LONGEST_SKIP = 6  # source tokens that one matching token is enough to pass over
_LONGEST_MATCH = 3


class _Draft:
    """One sentence's output so far, and the place in its source that is expected next."""

    def __init__(self, source: list[int], bos: int) -> None:
        self._source, self._place = [bos, *source], 1
        self.tokens, self.log_prob = [bos], 0.0

    def guess(self, count: int) -> list[int]:
        return self._source[self._place : self._place + count]

    def accept(self, guess: list[int], chosen: list[int], log_probs: list[float], eos: int) -> int:
        """Take the model's choices, up to the first that differs from the guess. Returns how many those are."""
        agreed = 0
        while agreed < len(guess) and chosen[agreed] == guess[agreed] != eos:
            agreed += 1
        self.tokens += chosen[: agreed + 1]
        self.log_prob += sum(log_probs[: agreed + 1])
        self._place += agreed
        if self.guess(1) == self.tokens[-1:]:
            self._place += 1
        else:
            self._resynchronise()
        return agreed + 1

    def _resynchronise(self) -> None:
        """Go to where the source has the most of the last tokens. If it lacks them, take them for an insertion."""
        best, departure = (0, 0), self._place
        for end, token in enumerate(self._source, 1):
            if token != self.tokens[-1]:
                continue
            most = min(_LONGEST_MATCH, end, len(self.tokens))
            match = next((n for n in range(1, most) if self._source[end - 1 - n] != self.tokens[-1 - n]), most)
            rank = (match, -abs(end - departure))
            if rank > best and (match > 1 or 0 < end - departure <= _LONGEST_SKIP):
                best, self._place = rank, end


class SpeculativeSearch:
    """Gives what greedy search gives. Logits processors see the positions of a guess in the place of beams."""

    def __init__(self, replica: Replica, kind: PoolKey, segments: Sequence[Segment]) -> None:
        self._replica, self._segments, self._capacity = replica, segments, kind.capacity
        self._scorer = TokenScorer(replica, kind, len(segments))
        self._scorer.admit(replica.upload(np.arange(len(segments))), segments)

    def run(self) -> Results:
        target, device, eos = self._replica.target, self._replica.device, self._replica.target.eos
        drafts = [_Draft(source_text(segment, target), target.bos) for segment in self._segments]
        state, live = self._replica.start(self._segments, 1), list(range(len(drafts)))
        while True:
            share = min(_FEWEST_TOKENS + _SPARE_TOKENS[device.type] // len(live), _MOST_TOKENS)
            guesses = [drafts[row].guess(share - 1) for row in live]
            log_probs, chosen = self._verify(state, live, [drafts[row].tokens for row in live], guesses)
            refused, is_over = [], []
            for row, guess, tokens, scores in zip(live, guesses, chosen, log_probs, strict=True):
                refused.append(len(tokens) - drafts[row].accept(guess, tokens, scores, eos))
                is_over.append(drafts[row].tokens[-1] == eos or not math.isfinite(drafts[row].log_prob))
            if all(is_over):
                return [[Candidate(one.tokens[1:-1], one.log_prob)] * math.isfinite(one.log_prob) for one in drafts]
            state.rewind(torch.tensor(refused, device=device))
            if any(is_over):
                live = [live[row] for row in state.drop(torch.tensor(is_over, device=device)).tolist()]

    def _verify(
        self,
        state: DecodeState,
        live: list[int],
        outputs: list[list[int]],
        guesses: list[list[int]],
    ) -> tuple[list[list[float]], list[list[int]]]:
        """The best token after each output and after each token of its guess, with its log-probability first."""
        replica, count = self._replica, 1 + max(map(len, guesses))
        lengths = np.array([len(output) - 1 for output in outputs])[:, None] + np.arange(count)
        padded = np.full((len(live), lengths.max() + 2), replica.target.eos)
        for row, output, guess in zip(padded, outputs, guesses, strict=True):
            row[: len(output) + len(guess)] = output + guess
        tokens, places, slots = map(replica.upload, (padded, lengths, np.array(live)))
        hidden = replica.model.advance(tokens.gather(1, places)[:, None], state)
        if not state.can_rewind:
            raise UserError(
                "draft=source needs a decoder that can take tokens back, and this one overwrites its state, "
                "as recurrent and convolutional ones do; leave out draft, and set beam=1 for the same output"
            )
        history, places = tokens[:, None, 1:].expand(-1, count, -1), places.clamp(max=self._capacity - 1)
        progress = StepContext(slots, history, places, state.memory.mask.size(1))
        is_live = torch.ones_like(places, dtype=torch.bool)
        best, chosen = self._scorer.top_k(hidden[:, 0], state.memory, progress, is_live, 1)
        return best[:, :, 0].tolist(), chosen[:, :, 0].tolist()
