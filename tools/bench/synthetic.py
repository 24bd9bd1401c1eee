"""A synthetic corpus with the sentence lengths of news, for the benchmarks that need no data."""

import random
from collections.abc import Iterator
from itertools import accumulate

from tools.demo_data import Pair


def synthetic_pairs(rng: random.Random, words: int) -> Iterator[Pair]:
    """Phrases in two made-up languages with Zipfian frequencies. Words are reordered, and some become two."""

    def word(consonants: str) -> str:
        return "".join(rng.choice(consonants) + rng.choice("aeiou") for _ in range(rng.randint(2, 4)))

    lexicon = [
        (word("bdfgklm"), " ".join(word("nprstvz") for _ in range(1 + (rank % 8 == 7)))) for rank in range(words)
    ]
    weights = list(accumulate(1 / (rank + 3) for rank in range(words)))
    while True:
        sources, targets = zip(*rng.choices(lexicon, cum_weights=weights, k=rng.randint(2, 6)), strict=True)
        yield " ".join(sources), " ".join([*targets[1:], targets[0]])


def news_length_pairs(pairs: Iterator[Pair], rng: random.Random) -> Iterator[Pair]:
    """Joins phrases as clauses. Short sentences all end together, which would hide continuous batching's gain."""
    while True:
        sources, targets, wanted = "", "", min(rng.gammavariate(4, 4.5), 55)
        while sources.count(" ") < wanted:
            source, target = next(pairs)
            sources, targets = f"{sources} {source.rstrip('.')},", f"{targets} {target.rstrip('.')},"
        yield sources[1:-1] + ".", targets[1:-1] + "."
