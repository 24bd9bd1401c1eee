"""The noise of a whole run: what it is learnt from, and which stored sentences get it."""

import random
from dataclasses import dataclass

import numpy as np

from nmt.data.batch import DataShard, TokenPairs
from nmt.data.config import DataConfig
from nmt.data.copy_augmentation import find_placeholders
from nmt.data.noise.error_patterns import ErrorPatterns
from nmt.data.noise.generator import NoiseGenerator
from nmt.data.noise.lexicon import Lexicon
from nmt.data.prepared import PreparedData
from nmt.data.source_tags import SourceTag
from nmt.data.store import Sentences
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.io.pairs import Pair

_MOST_TO_LEARN_FROM = 200_000  # sentences of a corpus
_TRIES = 4
_BLOCKS = (
    range(0x21, 0x7F),  # ASCII
    range(0xA0, 0x180),  # accents and signs
    range(0x180, 0xF00),  # other alphabets
    range(0x2000, 0x2028),  # spaces, dashes and quotes
    range(0x2030, 0x2C00),  # symbols
    range(0x3000, 0xD7A4),  # Chinese, Japanese and Korean
    range(0x1F300, 0x1FAFF),  # emoji
)


@dataclass(frozen=True)
class NoiseTransform:
    noises: dict[range, tuple[NoiseGenerator, SourceTag]]  # by the rows of each noisy corpus
    tokenizers: Tokenizers
    max_length: int

    def __call__(self, chunk: DataShard) -> TokenPairs:
        """The chunk, with mistakes in the sources of noisy corpora. A pair that grows too long stays as it was."""
        rng, reader, writer = random.Random(chunk.seed), self.tokenizers.source, self.tokenizers.target
        sources, targets = (side.lists(np.arange(len(chunk.rows))) for side in (chunk.pairs.source, chunk.pairs.target))
        for rows, (noise, tag) in self.noises.items():
            places = [place for place in chunk.places(rows).tolist() if tag.starts(sources[place])]
            # What is unknown would not come back from the text, and the model would learn to make it up.
            places = [place for place in places if reader.vocabulary.unk not in sources[place][len(tag.ids) :]]
            clean = tag.decode_untagged([sources[place] for place in places], reader)
            texts = [_sparing_stand_ins(noise, text, rng) for text in clean]
            encoded = reader.encode([tag.prefix + text for text in texts])
            for place, text, ids in zip(places, texts, encoded, strict=True):
                pair = ids, targets[place]
                if rng.random() < noise.config.rare:
                    pair = self._with_rare_characters(tag, text, targets[place], rng) or pair
                if max(map(len, pair)) <= self.max_length:
                    sources[place], targets[place] = pair
        return TokenPairs(
            Sentences.from_ids(sources, reader.vocabulary), Sentences.from_ids(targets, writer.vocabulary)
        )

    def _with_rare_characters(
        self, tag: SourceTag, source: str, target_ids: list[int], rng: random.Random
    ) -> tuple[list[int], list[int]] | None:
        """None if the tokenizer cannot spell them, as a user's own may not."""
        writer = self.tokenizers.target
        source, target = with_rare_characters(source, writer.decode([target_ids])[0], rng)
        (ids,) = writer.encode([target])
        if writer.decode([ids]) != [target]:
            return None
        return self.tokenizers.source.encode([tag.prefix + source])[0], ids


def _sparing_stand_ins(noise: NoiseGenerator, text: str, rng: random.Random) -> str:
    """From a source that has lost or moved a stand-in, a model would learn to make them up."""
    wanted = find_placeholders(text)
    attempts = (noise(text, rng) for _ in range(_TRIES))
    return next((noisy for noisy in attempts if not wanted or find_placeholders(noisy) == wanted), text)


def learn_noise(config: DataConfig, data: PreparedData) -> tuple[NoiseTransform | None, list[Pair]]:
    """The noise for training, if any corpus asks for it, and the validation pairs, with theirs made once and for all.

    Each noisy corpus gives its own lexicon. The patterns come from all the real pairs, whatever their weight.
    """
    corpora, rows = config.corpora(), data.corpus_rows()
    noisy = [key for key, corpus in corpora.items() if "noise" in corpus.active_transforms()]
    # Real pairs that were held out stay real, even if training adds noise to the rest.
    is_held_out, valid_corpus = not config.valid.files(), config.valid_corpus()
    is_valid_noisy = {"noise", *(["from_target"] * is_held_out)} <= {*valid_corpus.active_transforms()}
    if not (noisy or is_valid_noisy):
        return None, data.valid

    tags = {key: SourceTag.from_corpus(corpus, data.tokenizers.source) for key, corpus in corpora.items()}

    def sample(key: str, sentences: Sentences) -> list[list[int]]:
        count = min(len(rows[key]), _MOST_TO_LEARN_FROM)
        return sentences.lists(np.linspace(rows[key].start, rows[key].stop - 1, count, dtype=int))

    def sources(key: str) -> list[str]:
        return tags[key].decode_untagged(sample(key, data.source), data.tokenizers.source)

    patterns = ErrorPatterns.learn(
        pair
        for key, corpus in corpora.items()
        if "from_target" not in corpus.active_transforms()
        for pair in zip(sources(key), data.tokenizers.target.decode(sample(key, data.target)), strict=True)
    )
    lexicons = {key: Lexicon.learn(sources(key)) for key in {*noisy, *(["data.train"] * is_valid_noisy)}}
    valid = data.valid
    if is_valid_noisy:
        noise, rng = NoiseGenerator(valid_corpus.noise, lexicons["data.train"], patterns), random.Random(0)
        valid = [(source and noise(source, rng), target) for source, target in valid]
    noises = {rows[key]: (NoiseGenerator(corpora[key].noise, lexicons[key], patterns), tags[key]) for key in noisy}
    return NoiseTransform(noises, data.tokenizers, config.max_length) if noises else None, valid


def with_rare_characters(source: str, target: str, rng: random.Random) -> tuple[str, str]:
    """Put the same few in or beside one word of both texts, if they have a word whose place is certain."""
    sides = source.split(" "), target.split(" ")
    shared = [word for word in sides[1] if word and all(words.count(word) == 1 for words in sides)]
    if not shared:
        return source, target
    word = rng.choice(shared)
    rare = "".join(map(chr, rng.choices(rng.choice(_BLOCKS), k=rng.choice((1, 1, 1, 2, 4)))))
    cut = rng.randint(0, len(word))
    changed = rng.choice((f"{word} {rare}", f"{rare} {word}", word[:cut] + rare + word[cut:], rare + word + rare))
    for words in sides:
        words[words.index(word)] = changed
    return " ".join(sides[0]).strip(), " ".join(sides[1]).strip()
