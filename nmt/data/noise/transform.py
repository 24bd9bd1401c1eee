"""The noise transform: learning it from the corpora, and applying it to a shard."""

import random
from dataclasses import dataclass

import numpy as np

from nmt.data.batch import DataShard, TokenPairs
from nmt.data.config import DataConfig
from nmt.data.copy_augmentation import find_placeholders
from nmt.data.corpus import Example
from nmt.data.noise.error_patterns import ErrorPatterns
from nmt.data.noise.generator import NoiseGenerator
from nmt.data.noise.lexicon import Lexicon
from nmt.data.prepared import PreparedData
from nmt.data.source_tags import SourceTag
from nmt.data.store import Sentences
from nmt.data.tokenizers.tokenizer import Tokenizers

_MAX_SAMPLE_SENTENCES = 200_000  # per corpus
_MAX_TRIES = 4
_UNICODE_BLOCKS = (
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
    generators: dict[range, tuple[NoiseGenerator, SourceTag, tuple[str | None, str | None]]]  # by each corpus's rows
    tokenizers: Tokenizers
    max_length: int

    def __call__(self, shard: DataShard) -> TokenPairs:
        """Add errors to the sources of the noisy corpora. A pair that grows too long stays as it was."""
        rng = random.Random(shard.seed)
        sources, targets = (side.lists(np.arange(len(shard.rows))) for side in (shard.pairs.source, shard.pairs.target))
        for rows, (noise, tag, languages) in self.generators.items():
            tokenizers = self.tokenizers.in_languages(*languages)
            tokenizer = tokenizers.source
            indices = [index for index in shard.corpus_indices(rows).tolist() if tag.is_prefix_of(sources[index])]
            # <unk> does not survive decoding, so the model would learn to hallucinate the missing text.
            indices = [index for index in indices if tokenizer.vocabulary.unk not in sources[index][len(tag.ids) :]]
            clean = tag.decode_untagged([sources[index] for index in indices], tokenizer)
            texts = [_noise_keeping_placeholders(noise, text, rng) for text in clean]
            encoded = tokenizer.encode([tag.prefix + text for text in texts])
            for index, text, ids in zip(indices, texts, encoded, strict=True):
                pair = ids, targets[index]
                if rng.random() < noise.config.rare:
                    pair = self._with_rare_characters(tokenizers, tag, text, targets[index], rng) or pair
                if max(map(len, pair)) <= self.max_length:
                    sources[index], targets[index] = pair
        target = Sentences.from_ids(targets, self.tokenizers.target.vocabulary)
        return TokenPairs(Sentences.from_ids(sources, self.tokenizers.source.vocabulary), target)

    @staticmethod
    def _with_rare_characters(
        tokenizers: Tokenizers, tag: SourceTag, source: str, target_ids: list[int], rng: random.Random
    ) -> tuple[list[int], list[int]] | None:
        """None if the tokenizer cannot round-trip them, as a user's own may not."""
        tokenizer = tokenizers.target
        source, target = _insert_rare_characters(source, tokenizer.decode([target_ids])[0], rng)
        (ids,) = tokenizer.encode([target])
        if tokenizer.decode([ids]) != [target]:
            return None
        return tokenizers.source.encode([tag.prefix + source])[0], ids


def learn_noise(config: DataConfig, data: PreparedData) -> tuple[NoiseTransform | None, list[Example]]:
    """Return the transform for training, if any corpus needs it, and the validation pairs with their fixed noise.

    Each noisy corpus has its own lexicon. The error patterns come from all real pairs, whatever their weight.
    """
    corpora, rows = config.corpora(), data.corpus_rows()
    noisy = [key for key, corpus in corpora.items() if "noise" in corpus.active_transforms()]
    # Real pairs that were held out stay real, even if training adds noise to the rest.
    is_held_out, valid_corpus = not config.valid.is_given, config.valid_corpus()
    is_valid_noisy = {"noise", *(["from_target"] * is_held_out)} <= {*valid_corpus.active_transforms()}
    if not (noisy or is_valid_noisy):
        return None, data.valid

    tags = {key: SourceTag.from_corpus(corpus, data.tokenizers.source) for key, corpus in corpora.items()}
    samples = {key: data.sample_rows(key, _MAX_SAMPLE_SENTENCES) for key in corpora}

    def sources(key: str) -> list[str]:
        return tags[key].decode_untagged(data.source.lists(samples[key]), data.tokenizers.source)

    patterns = ErrorPatterns.learn(
        pair
        for key, corpus in corpora.items()
        if "from_target" not in corpus.active_transforms()
        for pair in zip(sources(key), data.tokenizers.target.decode(data.target.lists(samples[key])), strict=True)
    )
    lexicons = {key: Lexicon.learn(sources(key)) for key in {*noisy, *(["data.train"] * is_valid_noisy)}}
    valid = data.valid
    if is_valid_noisy:
        noise, rng = NoiseGenerator(valid_corpus.noise, lexicons["data.train"], patterns), random.Random(0)
        valid = [(source and noise(source, rng), target) for source, target in valid]
    generators = {
        rows[key]: (NoiseGenerator(corpora[key].noise, lexicons[key], patterns), tags[key], corpora[key].languages.pair)
        for key in noisy
    }
    return NoiseTransform(generators, data.tokenizers, config.max_length) if generators else None, valid


def _noise_keeping_placeholders(noise: NoiseGenerator, text: str, rng: random.Random) -> str:
    """A source with a lost or moved placeholder would teach the model to hallucinate them."""
    placeholders = find_placeholders(text)
    attempts = (noise(text, rng) for _ in range(_MAX_TRIES))
    return next((noisy for noisy in attempts if not placeholders or find_placeholders(noisy) == placeholders), text)


def _insert_rare_characters(source: str, target: str, rng: random.Random) -> tuple[str, str]:
    """Insert the same rare characters in or beside a word that occurs exactly once in each text, if there is one.

    A corrector that never saw any loses its place in the source at the first accent or emoji.
    """
    sides = source.split(" "), target.split(" ")
    shared = [word for word in sides[1] if word and all(words.count(word) == 1 for words in sides)]
    if not shared:
        return source, target
    word = rng.choice(shared)
    rare = "".join(map(chr, rng.choices(rng.choice(_UNICODE_BLOCKS), k=rng.choice((1, 1, 1, 2, 4)))))
    split = rng.randint(0, len(word))
    changed = rng.choice((f"{word} {rare}", f"{rare} {word}", word[:split] + rare + word[split:], rare + word + rare))
    for words in sides:
        words[words.index(word)] = changed
    return " ".join(sides[0]).strip(), " ".join(sides[1]).strip()
