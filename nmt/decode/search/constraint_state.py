"""Where each hypothesis stands with its sentence's terms. All of it is tensors, so the host reads nothing.

A term has two spellings, spaced and bare. All spellings lie end to end in one table, each followed by NO_TOKEN, and a
hypothesis's way through one is a place in that table. Place 0 is nowhere.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmt.decode.terms import MOST_RIVALS, NO_TOKEN, Probe, Rivalry, Term


class Spellings(NamedTuple):
    """Each is [places]."""

    tokens: Tensor
    savings: Tensor  # how much of the term's size is behind one who has written this token
    is_whole: Tensor  # a spelling has just ended


class Wanted(NamedTuple):
    """Each sentence's terms. Each is [sentences, 1, 1, terms], unless it says otherwise."""

    starts: Tensor  # [sentences, 1, 2, terms]: places
    starts_anywhere: Tensor  # [sentences, 1, 2, terms]: even straight after a letter
    ends_anywhere: Tensor
    sizes: Tensor  # the tokens that are sure to write it
    times: Tensor  # 0 for padding
    is_unexpected: Tensor  # it is not among its own rivals
    rivals: Tensor  # [sentences, 1, MOST_RIVALS, terms]
    shares: Tensor  # and theirs


class Track(NamedTuple):
    """What a beam carries from step to step."""

    places: Tensor  # [live, width, 2, terms]
    excess: Tensor  # [live, width, 2, terms]: what each spelling has cost so far, beyond its price
    counts: Tensor  # [live, width, 1, terms]: how often each term has been written
    credit: Tensor  # [live, width, 1]: for those
    need: Tensor  # [live, width, 1]: tokens that are enough for the missing terms
    deadline: Tensor  # [live, width, 1]: the length at which none may be missing


def lay_out(
    terms: Sequence[Sequence[Term]], rivalries: Mapping[Probe, Rivalry], device: torch.device
) -> tuple[Spellings, Wanted]:
    tokens, savings, is_whole = [NO_TOKEN], [0], [False]
    heights = [2, 2, 1, 1, 1, 1, MOST_RIVALS, MOST_RIVALS]
    table = np.zeros((len(terms), 1, sum(heights), max(map(len, terms))))
    for row, own in enumerate(terms):
        for column, term in enumerate(own):
            starts, size, (rivals, shares) = [], len(term.spaced), rivalries[term.probe]
            for spelling in (term.spaced, term.bare):
                starts.append(len(tokens))
                tokens += [*spelling, NO_TOKEN]
                savings += [max(size - left, 0) for left in reversed(range(len(spelling)))] + [0]
                is_whole += [False] * len(spelling) + [True]
            edges, is_unexpected = (True, not term.needs_a_start, not term.needs_an_end), term.spaced[0] not in rivals
            table[row, 0, :, column] = (*starts, *edges, size, term.times, is_unexpected, *rivals, *shares)
    kinds = (torch.long, torch.bool, torch.bool, torch.long, torch.long, torch.bool, torch.long, torch.float)
    parts = zip(torch.from_numpy(table).split(heights, 2), kinds, strict=True)
    spellings = Spellings(*(torch.tensor(one, device=device) for one in (tokens, savings, is_whole)))
    return spellings, Wanted(*(part.to(device, kind) for part, kind in parts))


def first_track(wanted: Wanted, limits: Tensor, width: int) -> Track:
    places, limits = torch.zeros_like(wanted.starts), limits[:, None, None]
    track = Track(places, places * 0.0, wanted.times * 0, limits * 0.0, wanted.sizes.sum(3), limits)
    return Track(*(part.repeat_interleave(width, 1) for part in track))
