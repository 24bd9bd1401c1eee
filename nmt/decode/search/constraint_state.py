"""The constraint state of lexically constrained search. It is all tensors, so a step never syncs with the host.

A term has two spellings, spaced and bare. All spellings are concatenated in one table, each followed by NO_TOKEN.
A beam's progress through a spelling is a cursor into that table, where 0 means that it is not writing that spelling.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmt.decode.terms import MAX_COMPETITORS, NO_TOKEN, Competitors, Probe, Term


class SpellingTable(NamedTuple):
    """Each tensor is indexed by a cursor."""

    tokens: Tensor
    progress: Tensor  # how much of the term's size is written once this token is
    is_complete: Tensor  # a spelling has just ended


class TermTable(NamedTuple):
    """Each sentence's terms. Each tensor is [sentences, 1, 1, terms] unless noted."""

    starts: Tensor  # [sentences, 1, 2, terms]: the first cursor of each spelling
    starts_anywhere: Tensor  # [sentences, 1, 2, terms]: even right after a letter
    ends_anywhere: Tensor
    sizes: Tensor  # tokens in the spaced spelling, which is allowed anywhere
    occurrences: Tensor  # 0 for padding
    is_unexpected: Tensor  # its first token is not a competing token, so the model would not write it unprompted
    competitors: Tensor  # [sentences, 1, MAX_COMPETITORS, terms]
    weights: Tensor  # of the competitors


class ConstraintState(NamedTuple):
    """What each beam carries from step to step."""

    cursors: Tensor  # [rows, width, 2, terms]
    excess: Tensor  # [rows, width, 2, terms]: each spelling's cost so far, minus the cost of the competing tokens
    counts: Tensor  # [rows, width, 1, terms]: how often each term has been written
    credit: Tensor  # [rows, width, 1]: the ranking score minus the log-probability
    remaining: Tensor  # [rows, width, 1]: tokens needed for the missing terms
    deadline: Tensor  # [rows, width, 1]: the length by which all terms must be written


def build_tables(
    terms: Sequence[Sequence[Term]], competitors: Mapping[Probe, Competitors], device: torch.device
) -> tuple[SpellingTable, TermTable]:
    tokens, progress, is_complete = [NO_TOKEN], [0], [False]
    heights = [2, 2, 1, 1, 1, 1, MAX_COMPETITORS, MAX_COMPETITORS]  # of TermTable's fields
    table = np.zeros((len(terms), 1, sum(heights), max(map(len, terms))))
    for row, sentence_terms in enumerate(terms):
        for column, term in enumerate(sentence_terms):
            starts, size, (competing, weights) = [], len(term.spaced), competitors[term.probe]
            for spelling in (term.spaced, term.bare):
                starts.append(len(tokens))
                tokens += [*spelling, NO_TOKEN]
                progress += [max(size - left, 0) for left in reversed(range(len(spelling)))] + [0]
                is_complete += [False] * len(spelling) + [True]
            anywhere = True, not term.needs_word_start, not term.needs_word_end
            is_unexpected = term.spaced[0] not in competing
            table[row, 0, :, column] = (*starts, *anywhere, size, term.occurrences, is_unexpected, *competing, *weights)
    dtypes = (torch.long, torch.bool, torch.bool, torch.long, torch.long, torch.bool, torch.long, torch.float)
    parts = zip(torch.from_numpy(table).split(heights, 2), dtypes, strict=True)
    spellings = SpellingTable(*(torch.tensor(one, device=device) for one in (tokens, progress, is_complete)))
    return spellings, TermTable(*(part.to(device, dtype) for part, dtype in parts))


def initial_state(terms: TermTable, limits: Tensor, width: int) -> ConstraintState:
    cursors, limits = torch.zeros_like(terms.starts), limits[:, None, None]
    parts = (cursors, cursors * 0.0, terms.occurrences * 0, limits * 0.0, terms.sizes.sum(3), limits)
    return ConstraintState(*(part.repeat_interleave(width, 1) for part in parts))
