"""Greedy search for output that is mostly its input (Sun et al., 2021).

Each pass feeds the decoder a guess at what comes next, taken from the source. It keeps the part that greedy search
would have chosen, and the one token that the model wants after it. A wrong guess costs time, and changes nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nmt.data.vocabulary import Vocabulary
from nmt.decode.hooks import Progress, ScoreHook
from nmt.decode.search import Candidate, Found
from nmt.errors import UserError
from nmt.models.contract import Model
from nmt.models.state import DecodeState, Memory
from nmt.ops.topk import top_k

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


@dataclass(frozen=True)
class DraftSearch:
    """Gives what `Search` gives with a width of 1. Hooks see the positions of a guess in the place of beams."""

    model: Model
    vocabulary: Vocabulary

    def __call__(self, memory: Memory, sources: list[list[int]], hooks: Sequence[ScoreHook]) -> Found:
        """`sources` are the drafts, without EOS."""
        device, eos = memory.mask.device, self.vocabulary.eos
        drafts = [_Draft(source, self.vocabulary.bos) for source in sources]
        state, live = self.model.start(memory, 1), list(range(len(drafts)))
        while True:
            share = min(_FEWEST_TOKENS + _SPARE_TOKENS[device.type] // len(live), _MOST_TOKENS)
            guesses = [drafts[row].guess(share - 1) for row in live]
            log_probs, chosen = self._verify(state, live, [drafts[row].tokens for row in live], guesses, hooks)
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
        hooks: Sequence[ScoreHook],
    ) -> tuple[list[list[float]], list[list[int]]]:
        """The best token after each output and after each token of its guess, with its log-probability first."""
        count, device = 1 + max(map(len, guesses)), state.memory.mask.device
        lengths = np.array([len(output) - 1 for output in outputs])[:, None] + np.arange(count)
        stride = range(lengths.min(), lengths.max() + 1)
        padded = np.full((len(live), stride.stop + 1), self.vocabulary.eos)
        for row, output, guess in zip(padded, outputs, guesses, strict=True):
            row[: len(output) + len(guess)] = output + guess
        tokens, places, sentences = (torch.from_numpy(part).to(device) for part in (padded, lengths, np.array(live)))
        hidden = self.model.advance(tokens.gather(1, places)[:, None], state)
        if not state.can_rewind:
            raise UserError(
                "draft=source needs a decoder that can take tokens back, and this one overwrites its state, "
                "as recurrent and convolutional ones do; leave out draft, and set beam=1 for the same output"
            )
        log_probs = self.model.head.log_probs(hidden[:, 0], state.memory)
        progress = Progress(tokens[:, None, 1:].expand(-1, count, -1), places, sentences, stride)
        for hook in hooks:
            hook(log_probs, progress)
        best, chosen = top_k(log_probs.flatten(0, 1), 1)
        return best.view(-1, count).tolist(), chosen.view(-1, count).tolist()
