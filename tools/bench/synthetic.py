"""A corpus for the benchmarks that need no data: two invented languages, in sentences as long as those of news."""

import random
from collections.abc import Iterator
from itertools import accumulate

from tools.demo_data import Pair


def invented_pairs(draw: random.Random, words: int) -> Iterator[Pair]:
    """Phrases of two invented languages with Zipf's frequencies. Words change places, and some become two."""

    def word(consonants: str) -> str:
        return "".join(draw.choice(consonants) + draw.choice("aeiou") for _ in range(draw.randint(2, 4)))

    lexicon = [
        (word("bdfgklm"), " ".join(word("nprstvz") for _ in range(1 + (rank % 8 == 7)))) for rank in range(words)
    ]
    weights = list(accumulate(1 / (rank + 3) for rank in range(words)))
    while True:
        sources, targets = zip(*draw.choices(lexicon, cum_weights=weights, k=draw.randint(2, 6)), strict=True)
        yield " ".join(sources), " ".join([*targets[1:], targets[0]])


def as_long_as_news(pairs: Iterator[Pair], draw: random.Random) -> Iterator[Pair]:
    """Short sentences end together and hide what refilling gains, so they are joined as the clauses of one."""
    while True:
        sources, targets, wanted = "", "", min(draw.gammavariate(4, 4.5), 55)
        while sources.count(" ") < wanted:
            source, target = next(pairs)
            sources, targets = f"{sources} {source.rstrip('.')},", f"{targets} {target.rstrip('.')},"
        yield sources[1:-1] + ".", targets[1:-1] + "."
