"""Lexically constrained search: beam search whose outputs hold given terms, as whole words.

The guarantee: each hypothesis knows how many tokens its missing terms need. It may not end while it needs any, nor
take a token that leaves too few before its deadline.

The placing: hypotheses are ranked by merit, which is their log-probability with each term charged no more than its
rivals would have cost in that place. So a term goes where the model wanted its own translation, which is fined.
Scores stay the model's own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmt.decode.request import Segment
from nmt.decode.search.beam import BeamSearch
from nmt.decode.search.constraint_state import Track, Wanted, first_track, lay_out
from nmt.decode.terms import NO_TOKEN, Probe
from nmt.models.state import Memory
from nmt.ops.cached_attention import ActiveSlots
from nmt.ops.search import extended, update_beams

_HIGHEST_PRICE = 15.0  # of a term, where none of its rivals fits
_BONUS = 2.0  # for an unexpected term, after which the model is less sure of itself
_FINE = 12.0  # for a sure rival of an unexpected term
_MOST_PROMOTED, _PROMOTION = 3, 1e3
_GOING_ON, _STARTING = slice(0, 2), slice(2, 4)  # of the ways
_IF_IT_ENDS = 1  # of a standing


class _Standing(NamedTuple):
    """A term counts only once a token ends its word. Each is [live, width, 2]: if the next does not, and if it does."""

    counts: Tensor  # and [terms]
    credit: Tensor
    need: Tensor
    surprises: Tensor  # unexpected terms


class _Ways(NamedTuple):
    """Each is [live, width, 4, terms]. The ways to write a term are to go on with either spelling, or start either."""

    places: Tensor
    tokens: Tensor  # NO_TOKEN where that way is closed
    log_probs: Tensor
    excess: Tensor  # as in `Track`, with this token


class _Offers(NamedTuple):
    """Next tokens, and what each adds to a standing. Each is [live, width, count]."""

    tokens: Tensor
    log_probs: Tensor
    credit: Tensor
    savings: Tensor
    surprises: Tensor


class _Verdict(NamedTuple):
    """On each offer."""

    merits: Tensor  # -inf if it leaves too little room
    need: Tensor
    ends_a_word: Tensor


class _Now(NamedTuple):
    """Of the beams in a step."""

    log_probs: Tensor  # [live, width]
    lengths: Tensor  # [live, 1, 1]


class ConstrainedSearch(BeamSearch):
    can_refill = False  # its tables are as large as one batch's terms need

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        """The slots are the first ones."""
        super().admit(slots, segments)
        replica, background, terms = self._replica, self._kind.background, [one.terms for one in segments]
        assert background
        probes = [term.probe for own in terms for term in own]
        rivalries = replica.rivals(probes, background.neutral, self._first_log_probs)
        self._spellings, self._wanted = lay_out(terms, rivalries, replica.device)
        self._ends_a_word, self._allows_a_start = (
            replica.upload(np.frombuffer(mask, dtype=bool).astype(kind))
            for mask, kind in ((background.ends_a_word, np.int64), (background.allows_a_start, bool))
        )
        self._eos, self._either_way = replica.target.eos, replica.upload(np.array([[False], [True]]))
        limits = replica.upload(np.array([min(one.limit, self._kind.capacity - 1) for one in segments]))
        self._tracks = first_track(self._wanted, limits, self._kind.width)

    def _hypotheses_to_end(self, segment: Segment) -> int:
        return segment.options.config.nbest

    def _first_log_probs(self, probes: Sequence[Probe]) -> Tensor:
        """[probes, vocabulary]: how a translation of each would start, after any lead."""
        model, target = self._replica.model, self._replica.target
        state = model.start(self._replica.encode(*zip(*probes, strict=True)), 1)
        fed = self._replica.upload(np.array([[[target.bos, *target.forced_bos]]] * len(probes)))
        return model.head.log_probs(model.advance(fed, state)[:, :, -1], state.memory)[:, 0]

    def step(self, hidden: Tensor, memory: Memory, slots: ActiveSlots) -> tuple[Tensor, int]:
        ids, beams = slots.ids, _Now(self.beams.log_probs[slots.ids], slots.positions[:, None, None])
        track, wanted = Track(*(part[ids] for part in self._tracks)), Wanted(*(part[ids] for part in self._wanted))
        ways, log_probs = self._look_ahead(hidden, memory, slots, track, wanted)
        standing, free = self._standing(track, wanted), self._free_offers(log_probs, wanted)
        deadline = self._deadline(beams, track, free)
        judge = partial(self._judge, beams, standing, deadline)
        pairs = zip(self._offers_of_terms(ways, wanted, standing, judge), free, strict=True)
        offers = _Offers(*(torch.cat(pair, 2) for pair in pairs))
        verdict = judge(offers)
        surprises = standing.surprises.gather(2, verdict.ends_a_word) + offers.surprises
        merits = _promote(_without_repeats(offers.tokens, verdict.merits), surprises)
        chosen = update_beams(self.beams, ids, offers.log_probs, offers.tokens, self._eos, slots.span, merits)

        rows, parents = torch.arange(len(chosen), device=chosen.device)[:, None], chosen // merits.size(2)
        ends_a_word, need, credit = (
            part.flatten(1).gather(1, chosen) for part in (verdict.ends_a_word, verdict.need, offers.credit)
        )
        fines = credit.clamp(max=0)  # a term's own credit is kept only once it is whole
        track = Track(
            *_follow(ways, (rows, parents), self.beams.last[ids, :, None]),
            counts=standing.counts[rows, parents, ends_a_word][:, :, None],
            credit=(standing.credit[rows, parents, ends_a_word] + fines)[:, :, None],
            need=need[:, :, None],
            deadline=deadline[rows, parents],
        )
        for kept, new in zip(self._tracks, track, strict=True):
            kept[ids] = new.to(kept.dtype)
        return chosen, merits.size(2)

    def _look_ahead(
        self, hidden: Tensor, memory: Memory, slots: ActiveSlots, track: Track, wanted: Wanted
    ) -> tuple[_Ways, Tensor]:
        """Also gives all the model's log-probabilities."""
        may_start = wanted.starts_anywhere | self._allows_a_start[self.beams.last[slots.ids, :, None]][..., None]
        places = torch.cat([track.places, wanted.starts * may_start], 2) * (track.counts < wanted.times)
        tokens = self._spellings.tokens[places]
        progress = self._progress(slots)._replace(needed=tokens.flatten(2))
        log_probs = self._scorer.log_probs(hidden, memory, progress, slots.is_live)
        own = _look_up(log_probs, tokens)
        excess = torch.cat([track.excess, -_prices(log_probs, wanted).expand_as(track.excess)], 2)
        return _Ways(places, tokens, own, excess - own.nan_to_num(neginf=0.0)), log_probs

    def _offers_of_terms(
        self, ways: _Ways, wanted: Wanted, standing: _Standing, judge: Callable[[_Offers], _Verdict]
    ) -> _Offers:
        """The best way for each term."""
        is_missing, savings = standing.counts[:, :, _IF_IT_ENDS, None] == 0, self._spellings.savings[ways.places]
        is_surprise = (is_missing & wanted.is_unexpected).expand_as(savings)
        credit = ways.excess.clamp(min=0) + savings * is_surprise * (_BONUS / wanted.sizes.clamp(min=1))
        parts = (ways.tokens.clamp(min=0), ways.log_probs, credit, savings * is_missing, is_surprise)
        best = judge(_Offers(*(part.flatten(2) for part in parts))).merits.view_as(credit).max(2, keepdim=True).indices
        return _Offers(*(part.gather(2, best).squeeze(2) for part in parts))

    def _free_offers(self, log_probs: Tensor, wanted: Wanted) -> _Offers:
        """The model's favourites after the fines, best first, and then EOS."""
        width = log_probs.size(1)
        rivals = wanted.rivals.flatten(2).clamp(min=0).expand(-1, width, -1)
        unfined, fines = log_probs.gather(2, rivals), (_FINE * wanted.shares * wanted.is_unexpected).flatten(2)
        fined = log_probs.scatter_reduce_(2, rivals, unfined - fines, "amin").flatten(0, 1)
        best = self._replica.backend.top_k(fined, min(width + 1, fined.size(1)))[1].unflatten(0, (-1, width))
        tokens = torch.cat([best, torch.full_like(best[:, :, :1], self._eos)], 2)
        fined = log_probs.gather(2, tokens)
        own, nothing = log_probs.scatter_(2, rivals, unfined).gather(2, tokens), torch.zeros_like(tokens)
        return _Offers(tokens, own, (fined - own).nan_to_num(), nothing, nothing)

    def _standing(self, track: Track, wanted: Wanted) -> _Standing:
        is_whole = self._spellings.is_whole[track.places]
        is_written = is_whole.any(2, keepdim=True) & (wanted.ends_anywhere | self._either_way)
        credit = (track.excess.clamp(min=0) * is_whole).amax(2, keepdim=True)
        credit = credit + _BONUS * (wanted.is_unexpected & (track.counts == 0))
        counts = track.counts + is_written
        return _Standing(
            counts,
            track.credit + (credit * is_written).amax(3),
            (wanted.sizes * (counts == 0)).sum(3),
            (wanted.is_unexpected & (counts > 0)).sum(3),
        )

    def _deadline(self, beams: _Now, track: Track, free: _Offers) -> Tensor:
        """A beam that would end must write what it lacks at once, and not ramble. If the leader would, all must."""
        would_end = free.tokens[:, :, :1] == self._eos
        leader = ((extended(beams.log_probs, free.log_probs) + free.credit)[:, :, :1] + track.credit).argmax(
            1, keepdim=True
        )
        is_pressed = would_end | would_end.gather(1, leader)
        return torch.where(is_pressed, torch.minimum(track.deadline, beams.lengths + track.need), track.deadline)

    def _judge(self, beams: _Now, standing: _Standing, deadline: Tensor, offers: _Offers) -> _Verdict:
        ends_a_word = self._ends_a_word[offers.tokens]
        need = standing.need.gather(2, ends_a_word) - offers.savings
        room = (deadline - beams.lengths - 1).clamp(min=0) * (offers.tokens != self._eos)
        merits = extended(beams.log_probs, offers.log_probs) + standing.credit.gather(2, ends_a_word) + offers.credit
        return _Verdict(merits.masked_fill((need > room) | merits.isnan(), -torch.inf), need, ends_a_word)


def _follow(ways: _Ways, parents: tuple[Tensor, Tensor], tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each spelling's place and excess, once these beams have taken these tokens. Going on beats starting anew."""
    is_taken = ways.tokens[parents] == tokens[..., None]
    places, excess = (ways.places[parents] + 1) * is_taken, ways.excess[parents]
    goes_on = is_taken[:, :, _GOING_ON]
    places, excess = (torch.where(goes_on, one[:, :, _GOING_ON], one[:, :, _STARTING]) for one in (places, excess))
    return places, excess


def _look_up(log_probs: Tensor, tokens: Tensor) -> Tensor:
    found = log_probs.gather(2, tokens.flatten(2).clamp(min=0)).view(tokens.shape)
    return found.masked_fill(tokens == NO_TOKEN, -torch.inf)


def _prices(log_probs: Tensor, wanted: Wanted) -> Tensor:
    """[live, width, 1, terms]: what it would cost to write a rival next."""
    chances = _look_up(log_probs, wanted.rivals.expand(-1, log_probs.size(1), -1, -1)).exp().sum(2, keepdim=True)
    return (-chances.log()).clamp(max=_HIGHEST_PRICE)


def _without_repeats(tokens: Tensor, merits: Tensor) -> Tensor:
    """Of a beam's offers of the same token, only the best keeps its merit."""
    merits, order = merits.sort(dim=2, descending=True)
    tokens = tokens.gather(2, order)
    is_repeat = (tokens[..., None] == tokens[:, :, None]).tril(-1).any(3)
    return merits.scatter(2, order, merits.masked_fill(is_repeat, -torch.inf))


def _promote(merits: Tensor, surprises: Tensor) -> Tensor:
    """Keep places in the beam for the best, for the best with more unexpected terms than it, and so on."""
    left, surprises, promoted = merits.flatten(1), surprises.flatten(1), merits.flatten(1)
    for _ in range(min(1 + merits.size(1) // 2, _MOST_PROMOTED)):
        merit, best = left.max(1, keepdim=True)
        promoted = promoted.scatter_reduce(1, best, merit + _PROMOTION, "amax")
        left = left.masked_fill(surprises <= surprises.gather(1, best), -torch.inf)
    return promoted.view(merits.shape)
