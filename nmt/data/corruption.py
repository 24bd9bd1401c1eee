"""The noise of a whole run: what it is learnt from, and which stored sentences get it."""

import random
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nmt.data.config import DataConfig
from nmt.data.corpus import Pair
from nmt.data.lexicon import Lexicon
from nmt.data.noise import Noise
from nmt.data.patterns import Patterns
from nmt.data.prepare import PreparedData
from nmt.data.store import Sentences
from nmt.data.tokenizer import Tokenizer

_MOST_TO_LEARN_FROM = 200_000  # sentences of a corpus


class Chunk(NamedTuple):
    """Work that gives the same result in any process."""

    rows: np.ndarray  # where the sources are stored, which tells their corpora
    sources: Sentences
    seed: str


def corpus_rows(data: PreparedData) -> dict[str, range]:
    ends = accumulate(data.sizes.values())
    return {key: range(end - size, end) for (key, size), end in zip(data.sizes.items(), ends, strict=True)}


@dataclass(frozen=True)
class Corruption:
    noises: dict[range, Noise]  # by the rows of each noisy corpus
    tokenizer: Tokenizer
    max_length: int

    def __call__(self, chunk: Chunk) -> Sentences:
        """The chunk's sources, with mistakes in those of noisy corpora. One that grows too long stays as it was."""
        rng, sources = random.Random(chunk.seed), chunk.sources.lists(np.arange(len(chunk.rows)))
        for rows, noise in self.noises.items():
            places = np.flatnonzero((rows.start <= chunk.rows) & (chunk.rows < rows.stop)).tolist()
            texts = [noise(text, rng) for text in self.tokenizer.decode([sources[place] for place in places])]
            for place, ids in zip(places, self.tokenizer.encode(texts), strict=True):
                if len(ids) <= self.max_length:
                    sources[place] = ids
        return Sentences.from_ids(sources, self.tokenizer.vocabulary)


def learn_noise(config: DataConfig, data: PreparedData) -> tuple[Corruption | None, list[Pair]]:
    """The noise for training, if any corpus asks for it, and the validation pairs, with theirs made once and for all.

    Each noisy corpus gives its own lexicon. The patterns come from all the real pairs, whatever their weight.
    """
    corpora, rows = config.corpora(), corpus_rows(data)
    noisy = [key for key, corpus in corpora.items() if "noise" in corpus.applied()]
    # Real pairs that were held out stay real, even if training adds noise to the rest.
    is_held_out = not config.valid.files()
    valid_corpus = config.train if is_held_out else config.valid
    is_valid_noisy = {"noise", *(["from_target"] * is_held_out)} <= {*valid_corpus.applied()}
    if not (noisy or is_valid_noisy):
        return None, data.valid

    def sample(key: str, sentences: Sentences, tokenizer: Tokenizer) -> list[str]:
        count = min(len(rows[key]), _MOST_TO_LEARN_FROM)
        return tokenizer.decode(sentences.lists(np.linspace(rows[key].start, rows[key].stop - 1, count, dtype=int)))

    def sources(key: str) -> list[str]:
        return sample(key, data.source, data.tokenizers.source)

    patterns = Patterns.learn(
        pair
        for key, corpus in corpora.items()
        if "from_target" not in corpus.applied()
        for pair in zip(sources(key), sample(key, data.target, data.tokenizers.target), strict=True)
    )
    lexicons = {key: Lexicon.learn(sources(key)) for key in {*noisy, *(["data.train"] * is_valid_noisy)}}
    valid = data.valid
    if is_valid_noisy:
        noise, rng = Noise(valid_corpus.noise, lexicons["data.train"], patterns), random.Random(0)
        valid = [(source and noise(source, rng), target) for source, target in valid]
    noises = {rows[key]: Noise(corpora[key].noise, lexicons[key], patterns) for key in noisy}
    return Corruption(noises, data.tokenizers.source, config.max_length) if noises else None, valid
