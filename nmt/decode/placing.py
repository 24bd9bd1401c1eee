"""Beam search whose outputs hold given terms, as whole words.

The guarantee: each hypothesis knows how many tokens its missing terms need. It may not end while it needs any, nor
take a token that leaves too few before its deadline.

The placing: hypotheses are ranked by merit, which is their log-probability with each term charged no more than its
rivals would have cost in that place. So a term goes where the model wanted its own translation. Scores stay the
model's own.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nmt.decode.beams import Beams, Endings
from nmt.decode.glossary import Background, Probe, Term
from nmt.decode.rivals import NO_TOKEN
from nmt.decode.steps import BeamStep, best_tokens
from nmt.decode.tracking import Track, Wanted, first_track, lay_out

_HIGHEST_PRICE = 15.0  # of a term, where none of its rivals fits
_BONUS = 2.0  # for an unexpected term, after which the model is less sure of itself
_MOST_PROMOTED, _PROMOTION = 3, 1e3


class _Standing(NamedTuple):
    """A term counts only once a token ends its word. Each is [live, width, 2]: if the next does not, and if it does."""

    counts: Tensor  # and [terms]
    credit: Tensor
    need: Tensor
    surprises: Tensor  # unexpected terms


class _Offers(NamedTuple):
    """Next tokens, and what each adds to a standing. Each is [live, width, count]."""

    tokens: Tensor
    log_probs: Tensor
    credit: Tensor
    savings: Tensor
    surprises: Tensor


class PlacingStep:
    def __init__(
        self,
        terms: Sequence[Sequence[Term]],
        rivals: Mapping[Probe, list[int]],
        background: Background,
        limits: Sequence[int],
        step: BeamStep,
        device: torch.device,
    ) -> None:
        self._spellings, self._wanted = lay_out(terms, rivals, device)
        self._ends_a_word = torch.from_numpy(background.ends_a_word).to(device).long()
        self._allows_a_start = torch.from_numpy(background.allows_a_start).to(device)
        self._limits, self._step = torch.tensor(limits, device=device), step
        self._either_way = torch.tensor([[False], [True]], device=device)

    def start(self, beams: Beams) -> None:
        self._step.start(beams)
        beams.notes |= first_track(self._wanted, self._limits, beams.log_probs.size(1))._asdict()

    def __call__(self, beams: Beams) -> Endings:
        track = Track(*(beams.notes[name] for name in Track._fields))
        wanted = Wanted(*(part[beams.sentences] for part in self._wanted))
        # [live, width, 4, terms]: go on with either spelling of a term, or start either.
        may_start = wanted.starts_anywhere | self._allows_a_start[beams.last][..., None]
        ways = torch.cat([track.places, wanted.starts * may_start], 2) * (track.counts < wanted.times)
        due = self._spellings.tokens[ways]
        log_probs = beams.next_log_probs(due.flatten(2))
        due_log_probs = _look_up(log_probs, due)
        excess = torch.cat([track.excess, -_prices(log_probs, wanted).expand_as(track.excess)], 2)
        excess = excess - due_log_probs.nan_to_num(neginf=0.0)

        standing, free = self._standing(track, wanted), self._free_offers(log_probs)
        deadline = self._deadline(beams, track, free)
        is_missing, savings = standing.counts[:, :, 1:] == 0, self._spellings.savings[ways]
        is_surprise = (is_missing & wanted.is_unexpected).expand_as(due)
        credit = excess.clamp(min=0) + savings * is_surprise * (_BONUS / wanted.sizes.clamp(min=1))
        parts = (due.clamp(min=0), due_log_probs, credit, savings * is_missing, is_surprise)
        best_way = self._judge(beams, _Offers(*(part.flatten(2) for part in parts)), standing, deadline)[0]
        best_way = best_way.view(due.shape).max(2, keepdim=True).indices
        offers = _Offers(
            *(torch.cat([part.gather(2, best_way)[:, :, 0], more], 2) for part, more in zip(parts, free, strict=True))
        )
        merits, need, ends = self._judge(beams, offers, standing, deadline)
        merits = _promote(
            _without_repeats(offers.tokens, merits), standing.surprises.gather(2, ends) + offers.surprises
        )
        endings, chosen = self._step.choose(beams, offers.tokens, beams.totals(offers.log_probs), merits)

        parent = torch.arange(len(chosen), device=chosen.device)[:, None], chosen // merits.size(2)
        outcome, is_hit = (*parent, ends.flatten(1).gather(1, chosen)), due[parent] == beams.last[..., None]
        places, excess, goes_on = (ways[parent] + 1) * is_hit, excess[parent], is_hit[:, :, :2]
        beams.notes |= Track(
            places=torch.where(goes_on, places[:, :, :2], places[:, :, 2:]),
            excess=torch.where(goes_on, excess[:, :, :2], excess[:, :, 2:]),
            counts=standing.counts[outcome][:, :, None],
            credit=standing.credit[outcome][:, :, None],
            need=need.flatten(1).gather(1, chosen)[:, :, None],
            deadline=deadline[parent],
        )._asdict()
        return endings

    def _standing(self, track: Track, wanted: Wanted) -> _Standing:
        is_whole = self._spellings.is_whole[track.places]
        is_written = (is_whole[:, :, :1] | is_whole[:, :, 1:]) & (wanted.ends_anywhere | self._either_way)
        credit = (track.excess.clamp(min=0) * is_whole).amax(2, keepdim=True)
        credit = credit + _BONUS * (wanted.is_unexpected & (track.counts == 0))
        counts = track.counts + is_written
        return _Standing(
            counts,
            track.credit + (credit * is_written).amax(3),
            (wanted.sizes * (counts == 0)).sum(3),
            (wanted.is_unexpected & (counts > 0)).sum(3),
        )

    def _free_offers(self, log_probs: Tensor) -> _Offers:
        """The model's favourites, best first, and then EOS."""
        best = best_tokens(log_probs, log_probs.size(1) + 1)[1]
        tokens = torch.cat([best, torch.full_like(best[:, :, :1], self._step.eos)], 2)
        nothing = torch.zeros_like(tokens)
        return _Offers(tokens, log_probs.gather(2, tokens), nothing, nothing, nothing)

    def _deadline(self, beams: Beams, track: Track, free: _Offers) -> Tensor:
        """A beam that would end must write what it lacks at once, and not ramble. If the leader would, all must."""
        would_end = free.tokens[:, :, :1] == self._step.eos
        leader = (beams.totals(free.log_probs[:, :, :1]) + track.credit).argmax(1, keepdim=True)
        is_pressed = would_end | would_end.gather(1, leader)
        return torch.where(is_pressed, torch.minimum(track.deadline, beams.length + track.need), track.deadline)

    def _judge(
        self, beams: Beams, offers: _Offers, standing: _Standing, deadline: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each offer's merit, the need that it leaves, and whether it ends a word."""
        ends = self._ends_a_word[offers.tokens]
        need = standing.need.gather(2, ends) - offers.savings
        room = (deadline - beams.length - 1).clamp(min=0) * (offers.tokens != self._step.eos)
        merits = beams.totals(offers.log_probs) + standing.credit.gather(2, ends) + offers.credit
        return merits.masked_fill((need > room) | merits.isnan(), -torch.inf), need, ends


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
