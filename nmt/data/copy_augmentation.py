"""Copy augmentation: the same stand-ins and long numbers on both sides of a pair, so that a model learns to copy them.

The augmented pairs are made once and stored after the corpora. An epoch only picks which of them take the place of
their originals, so training spends no time on them.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from nmt.data.alignment import Link, Span
from nmt.data.corpus import Pair
from nmt.text.protected import stand_in

STAND_INS = [stand_in(number) for number in range(1, 10)]
_STAND_IN = re.compile("|".join(STAND_INS))
ALPHABET = [*'X0123456789"():,']  # all that the templates below add
_FEWEST_PAIRS = 1000  # a smaller corpus would give too few examples to learn from
_MOST_STORED = 100_000
_STORED_EPOCHS = 4  # so that a model does not meet the same examples in every epoch

# What takes the place of a pair of aligned words, or of the whole pair. {0} is the text that was there.
_FOR_A_WORD = {"{X}": 55, "{X} {0} {X}": 12, "{0} {X}": 8, "{X} {0}": 5, "{X} {X}": 3, '"{X}"': 3, "({X})": 1}
_FOR_A_WORD |= {"{0} ({X})": 2, "{X}, {X}": 1, "{N}": 7, "{0} {N}": 5, "{N} {0}": 3}
_FOR_A_LINE = {"{0} {X}": 5, "{X} {0}": 3, "{X} {0} {X}": 2, "{X}: {0}": 1, "{0} {X} {X}": 1}
_FOR_A_FINAL_STOP = {" {X}{0}": 2, ": {X}": 1, " {X}": 1}
_WORDS_CHANGED = (0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 6)
_LINE_CHANCE = 0.15
_SHIFT_CHANCE = (
    0.2  # that the numbering starts above 1, so that the high numbers are met too, and are read, not counted
)
_SLOT = re.compile(r"(\{[XN]\})")


def stored_share(rate: float, pairs: int) -> float:
    """How much of a run's `pairs` gets an augmented form, if `rate` of them are to be augmented in an epoch."""
    return min(_STORED_EPOCHS * rate, _MOST_STORED / pairs, 1) if pairs >= _FEWEST_PAIRS else 0


def stand_ins(text: str) -> list[str]:
    return _STAND_IN.findall(text)


@dataclass(frozen=True)
class Augmented:
    """Where the augmented pairs are stored, and how often they are used."""

    first_row: int
    originals: np.ndarray  # the row that each was made of, ascending
    rate: float

    def swapped_in(self, rows: np.ndarray, seed: Sequence[int]) -> np.ndarray:
        places = np.searchsorted(self.originals, rows).clip(max=len(self.originals) - 1)
        is_drawn = np.random.default_rng(seed).random(len(rows)) < self.rate * self.first_row / len(self.originals)
        return np.where(is_drawn & (self.originals[places] == rows), self.first_row + places, rows)

    def original_rows(self, rows: np.ndarray) -> np.ndarray:
        places = rows.astype(np.int64) - self.first_row
        return np.where(places < 0, rows, self.originals[places.clip(min=0)])


class _Edit(NamedTuple):
    source: Span
    target: Span
    template: str


def augment(pair: Pair, links: Sequence[Link], rng: random.Random) -> Pair | None:
    """None if the pair has something like a stand-in already."""
    if any(map(stand_ins, pair)):
        return None
    chosen = rng.sample(links, min(rng.choice(_WORDS_CHANGED), len(links)))
    edits = [_Edit(*link, _draw(_FOR_A_WORD, rng)) for link in chosen]
    if not edits or rng.random() < _LINE_CHANCE:
        edits += _at_the_ends(pair, rng)
    edits.sort(key=lambda edit: edit.source)
    if (spare := len(STAND_INS) - sum(edit.template.count("{X}") for edit in edits)) < 0:
        return None
    numbers = count(1 + (rng.randint(0, spare) if rng.random() < _SHIFT_CHANCE else 0))

    def fill(slot: re.Match[str]) -> str:
        return stand_in(next(numbers)) if slot[0] == "{X}" else _long_number(rng)

    filled = [_SLOT.sub(fill, edit.template) for edit in edits]
    source = _apply(pair[0], [(edit.source, text) for edit, text in zip(edits, filled, strict=True)])
    return source, _apply(pair[1], [(edit.target, text) for edit, text in zip(edits, filled, strict=True)])


def _draw(templates: dict[str, int], rng: random.Random) -> str:
    return rng.choices(list(templates), list(templates.values()))[0]


def _at_the_ends(pair: Pair, rng: random.Random) -> list[_Edit]:
    source, target = map(len, pair)
    if all(re.search(r"\w[.!?。！？]$", text[-2:]) for text in pair) and rng.random() < 0.3:
        return [_Edit((source - 1, source), (target - 1, target), _draw(_FOR_A_FINAL_STOP, rng))]
    before, after = _draw(_FOR_A_LINE, rng).split("{0}")
    return [_Edit((0, 0), (0, 0), before), _Edit((source, source), (target, target), after)]


def _long_number(rng: random.Random) -> str:
    digits = rng.choice((4, 4, 4, 5, 5, 6, 7))
    return str(rng.randrange(10 ** (digits - 1), 10**digits))


def _apply(text: str, edits: list[tuple[Span, str]]) -> str:
    for (start, end), template in sorted(edits, reverse=True):
        text = text[:start] + template.format(text[start:end]) + text[end:]
    return text
