"""Lexically constrained search: beam search whose outputs contain the glossary's target terms, as whole words.

Each beam knows how many tokens its missing terms need. It may not end while it needs any, or take a token that leaves
too few before its deadline. That guarantees the terms without widening the beam.

To find where a term belongs, the search looks for the step at which the model would write its own translation, that is,
one of the term's competing tokens (terms.py). Beams are ranked by log-probability plus a credit, so that a term costs
no more than its competing tokens would at that step. If the term does not start with one of those, it is unexpected:
they get a penalty, and up to half of the beam is reserved for hypotheses with more such terms. Reported scores exclude
the credit. A sentence is done once its best candidate has been EOS and `nbest` hypotheses have finished.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmt.decode.request import Segment
from nmt.decode.search.beam import BeamSearch
from nmt.decode.search.constraint_state import ConstraintState, TermTable, build_tables, initial_state
from nmt.decode.terms import NO_TOKEN, Probe
from nmt.models.state import DecodeState, Memory
from nmt.ops.cached_attention import ActiveSlots
from nmt.ops.search import cumulative_log_probs, update_beams

_MAX_TERM_COST = 15.0  # where none of its competing tokens is likely
_BONUS = 2.0  # for an unexpected term, after which the model is less confident
_PENALTY = 12.0  # for a competing token of an unexpected term, times its weight
_MAX_PROMOTED, _PROMOTION = 3, 1e3
_CONTINUE, _START = slice(0, 2), slice(2, 4)  # in _Paths
_IF_WORD_ENDS = 1  # in _Totals


class _Totals(NamedTuple):
    """Each tensor is [rows, width, 2]: if the next token continues the word, and if it ends it and so counts a term."""

    counts: Tensor  # and [terms]
    credit: Tensor
    remaining: Tensor
    unexpected: Tensor  # number of unexpected terms written


class _Paths(NamedTuple):
    """Each tensor is [rows, width, 4, terms]. The four paths continue either spelling of a term, or start either."""

    cursors: Tensor
    tokens: Tensor  # NO_TOKEN where the path is not available
    log_probs: Tensor
    excess: Tensor  # as in ConstraintState, including this token


class _Proposals(NamedTuple):
    """Candidate next tokens, and what each adds to the totals. Each tensor is [rows, width, count]."""

    tokens: Tensor
    log_probs: Tensor
    credit: Tensor
    progress: Tensor
    unexpected: Tensor


class _Ranking(NamedTuple):
    scores: Tensor  # of each proposal, or -inf if it leaves too few tokens for the missing terms
    remaining: Tensor
    ends_word: Tensor


class _Beams(NamedTuple):
    log_probs: Tensor  # [rows, width]
    lengths: Tensor  # [rows, 1, 1]


class ConstrainedSearch(BeamSearch):
    can_refill = False  # its tables are sized for one batch's terms

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        """The pool is never refilled, so `slots` counts up from 0."""
        super().admit(slots, segments)
        replica, masks, terms = self._replica, self._key.masks, [one.terms for one in segments]
        assert masks
        probes = [term.probe for group in terms for term in group]
        competitors = replica.competitors.lookup(probes, masks.baseline_probes, self._first_log_probs)
        self._spellings, self._terms = build_tables(terms, competitors, replica.device)
        self._ends_word, self._allows_word_start = (
            replica.upload(np.frombuffer(mask, dtype=bool).astype(dtype))
            for mask, dtype in ((masks.ends_word, np.int64), (masks.allows_word_start, bool))
        )
        self._eos, self._both_cases = replica.target.eos, replica.upload(np.array([[False], [True]]))
        limits = replica.upload(np.array([min(one.limit, self._key.capacity - 1) for one in segments]))
        self._state = initial_state(self._terms, limits, self._key.width)

    def _required_hypotheses(self, segment: Segment) -> int:
        return segment.options.config.nbest

    def _first_log_probs(self, probes: Sequence[Probe]) -> Tensor:
        """Return the log-probabilities [probes, vocabulary] of each translation's first token after any forced BOS."""
        model, (prompts, *sources) = self._replica.model, zip(*probes, strict=True)
        state, tokens = model.start(self._replica.encode(*sources), 1), self._replica.upload(np.array(prompts)[:, None])
        return model.head.log_probs(model.advance(tokens, state)[:, :, -1], state.memory)[:, 0]

    def step(
        self, hidden: Tensor, memory: Memory, slots: ActiveSlots, decoder: DecodeState | None = None
    ) -> tuple[Tensor, int]:
        ids, beams = slots.ids, _Beams(self.beams.log_probs[slots.ids], slots.positions[:, None, None])
        state = ConstraintState(*(part[ids] for part in self._state))
        terms = TermTable(*(part[ids] for part in self._terms))
        paths, log_probs = self._expand(hidden, memory, slots, state, terms)
        totals, from_model = self._totals(state, terms), self._model_proposals(log_probs, terms)
        deadline = self._deadline(beams, state, from_model)
        rank = partial(self._rank, beams, totals, deadline)
        pairs = zip(self._term_proposals(paths, terms, totals, rank), from_model, strict=True)
        proposals = _Proposals(*(torch.cat(pair, 2) for pair in pairs))
        ranking = rank(proposals)
        unexpected = totals.unexpected.gather(2, ranking.ends_word) + proposals.unexpected
        scores = _promote(_deduplicate(proposals.tokens, ranking.scores), unexpected)
        chosen = update_beams(self.beams, ids, proposals.log_probs, proposals.tokens, self._eos, slots.span, scores)

        rows, parents = torch.arange(len(chosen), device=chosen.device)[:, None], chosen // scores.size(2)
        ends_word, remaining, credit = (
            part.flatten(1).gather(1, chosen) for part in (ranking.ends_word, ranking.remaining, proposals.credit)
        )
        penalties = credit.clamp(max=0)  # a term's positive credit is kept only once it is complete
        state = ConstraintState(
            *_advance_cursors(paths, (rows, parents), self.beams.last[ids, :, None]),
            counts=totals.counts[rows, parents, ends_word][:, :, None],
            credit=(totals.credit[rows, parents, ends_word] + penalties)[:, :, None],
            remaining=remaining[:, :, None],
            deadline=deadline[rows, parents],
        )
        for kept, new in zip(self._state, state, strict=True):
            kept[ids] = new.to(kept.dtype)
        return chosen, scores.size(2)

    def _expand(
        self, hidden: Tensor, memory: Memory, slots: ActiveSlots, state: ConstraintState, terms: TermTable
    ) -> tuple[_Paths, Tensor]:
        """Return each term's possible next tokens, and the log-probabilities of the whole vocabulary."""
        may_start = terms.starts_anywhere | self._allows_word_start[self.beams.last[slots.ids, :, None]][..., None]
        cursors = torch.cat([state.cursors, terms.starts * may_start], 2) * (state.counts < terms.occurrences)
        tokens = self._spellings.tokens[cursors]
        context = self._context(slots)._replace(term_tokens=tokens.flatten(2))
        log_probs = self._scorer.log_probs(hidden, memory, context)
        picked = _gather(log_probs, tokens)
        excess = torch.cat([state.excess, -_competitor_cost(log_probs, terms).expand_as(state.excess)], 2)
        return _Paths(cursors, tokens, picked, excess - picked.nan_to_num(neginf=0.0)), log_probs

    def _term_proposals(
        self, paths: _Paths, terms: TermTable, totals: _Totals, rank: Callable[[_Proposals], _Ranking]
    ) -> _Proposals:
        """Propose the next token of each term's best path."""
        is_missing, progress = totals.counts[:, :, _IF_WORD_ENDS, None] == 0, self._spellings.progress[paths.cursors]
        is_unexpected = (is_missing & terms.is_unexpected).expand_as(progress)
        credit = paths.excess.clamp(min=0) + progress * is_unexpected * (_BONUS / terms.sizes.clamp(min=1))
        parts = (paths.tokens.clamp(min=0), paths.log_probs, credit, progress * is_missing, is_unexpected)
        scores = rank(_Proposals(*(part.flatten(2) for part in parts))).scores
        best = scores.view_as(credit).max(2, keepdim=True).indices
        return _Proposals(*(part.gather(2, best).squeeze(2) for part in parts))

    def _model_proposals(self, log_probs: Tensor, terms: TermTable) -> _Proposals:
        """Propose the model's top tokens after the penalties, best first, and then EOS."""
        width = log_probs.size(1)
        competitors = terms.competitors.flatten(2).clamp(min=0).expand(-1, width, -1)
        original = log_probs.gather(2, competitors)
        penalties = (_PENALTY * terms.weights * terms.is_unexpected).flatten(2)
        penalized = log_probs.scatter_reduce_(2, competitors, original - penalties, "amin").flatten(0, 1)
        best = self._replica.backend.top_k(penalized, min(width + 1, penalized.size(1)))[1].unflatten(0, (-1, width))
        tokens = torch.cat([best, torch.full_like(best[:, :, :1], self._eos)], 2)
        penalized = log_probs.gather(2, tokens)
        picked, zeros = log_probs.scatter_(2, competitors, original).gather(2, tokens), torch.zeros_like(tokens)
        return _Proposals(tokens, picked, (penalized - picked).nan_to_num(), zeros, zeros)

    def _totals(self, state: ConstraintState, terms: TermTable) -> _Totals:
        is_complete = self._spellings.is_complete[state.cursors]
        is_written = is_complete.any(2, keepdim=True) & (terms.ends_anywhere | self._both_cases)
        credit = (state.excess.clamp(min=0) * is_complete).amax(2, keepdim=True)
        credit = credit + _BONUS * (terms.is_unexpected & (state.counts == 0))
        counts = state.counts + is_written
        return _Totals(
            counts,
            state.credit + (credit * is_written).amax(3),
            (terms.sizes * (counts == 0)).sum(3),
            (terms.is_unexpected & (counts > 0)).sum(3),
        )

    def _deadline(self, beams: _Beams, state: ConstraintState, from_model: _Proposals) -> Tensor:
        """A beam whose best token is EOS must write its missing terms at once. If the best beam's is, all must."""
        would_end = from_model.tokens[:, :, :1] == self._eos
        scores = cumulative_log_probs(beams.log_probs, from_model.log_probs) + from_model.credit
        scores = scores[:, :, :1] + state.credit
        is_urgent = would_end | would_end.gather(1, scores.argmax(1, keepdim=True))
        return torch.where(is_urgent, torch.minimum(state.deadline, beams.lengths + state.remaining), state.deadline)

    def _rank(self, beams: _Beams, totals: _Totals, deadline: Tensor, proposals: _Proposals) -> _Ranking:
        ends_word = self._ends_word[proposals.tokens]
        remaining = totals.remaining.gather(2, ends_word) - proposals.progress
        room = (deadline - beams.lengths - 1).clamp(min=0) * (proposals.tokens != self._eos)
        scores = cumulative_log_probs(beams.log_probs, proposals.log_probs)
        scores = scores + totals.credit.gather(2, ends_word) + proposals.credit
        return _Ranking(scores.masked_fill((remaining > room) | scores.isnan(), -torch.inf), remaining, ends_word)


def _advance_cursors(paths: _Paths, parents: tuple[Tensor, Tensor], tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cursors and excess after these beams take these tokens. Continuing wins over restarting."""
    is_taken = paths.tokens[parents] == tokens[..., None]
    cursors, excess = (paths.cursors[parents] + 1) * is_taken, paths.excess[parents]
    continues = is_taken[:, :, _CONTINUE]
    cursors, excess = (torch.where(continues, one[:, :, _CONTINUE], one[:, :, _START]) for one in (cursors, excess))
    return cursors, excess


def _gather(log_probs: Tensor, tokens: Tensor) -> Tensor:
    picked = log_probs.gather(2, tokens.flatten(2).clamp(min=0)).view(tokens.shape)
    return picked.masked_fill(tokens == NO_TOKEN, -torch.inf)


def _competitor_cost(log_probs: Tensor, terms: TermTable) -> Tensor:
    """Return the cost [rows, width, 1, terms] of writing any of a term's competing tokens next."""
    probs = _gather(log_probs, terms.competitors.expand(-1, log_probs.size(1), -1, -1)).exp().sum(2, keepdim=True)
    return (-probs.log()).clamp(max=_MAX_TERM_COST)


def _deduplicate(tokens: Tensor, scores: Tensor) -> Tensor:
    """Where a beam has several proposals of one token, keep only the best score."""
    scores, order = scores.sort(dim=2, descending=True)
    tokens = tokens.gather(2, order)
    is_repeat = (tokens[..., None] == tokens[:, :, None]).tril(-1).any(3)
    return scores.scatter(2, order, scores.masked_fill(is_repeat, -torch.inf))


def _promote(scores: Tensor, unexpected: Tensor) -> Tensor:
    """Reserve beams for the best proposal, for the best one with more unexpected terms than that, and so on."""
    left, unexpected, promoted = scores.flatten(1), unexpected.flatten(1), scores.flatten(1)
    for _ in range(min(1 + scores.size(1) // 2, _MAX_PROMOTED)):
        score, best = left.max(1, keepdim=True)
        promoted = promoted.scatter_reduce(1, best, score + _PROMOTION, "amax")
        left = left.masked_fill(unexpected <= unexpected.gather(1, best), -torch.inf)
    return promoted.view(scores.shape)
