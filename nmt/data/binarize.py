"""Binarizing the corpora: tokenizing them, and storing the ids."""

import random
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from nmt.data.config import CorpusConfig, DataConfig
from nmt.data.copy_augmentation import ALPHABET, WordAligner, augment, stored_fraction
from nmt.data.corpus import Example, SpooledCorpus
from nmt.data.source_tags import with_tags
from nmt.data.store import SentenceWriter
from nmt.data.tokenizers.factors import LabeledSource
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.io.pairs import Pair
from nmt.log import log
from nmt.text.tags import inline_tag

_TOO_LONG_WARNING_FRACTION = 0.02
_MAX_ALIGNER_PAIRS = 30_000  # per corpus


def binarize(
    spools: dict[str, SpooledCorpus], tokenizers: Tokenizers, config: DataConfig, folder: Path
) -> tuple[dict[str, int], int, list[int]]:
    """Tokenize and store the tagged pairs that fit `max_length`, followed by the augmented pairs.

    Returns the size of each corpus, the length of the longest source, and the original row of each augmented pair.
    """
    max_length, corpora = config.max_length, config.corpora()
    total = sum(int(spool.train_mask.sum()) for spool in spools.values())
    log.info(f"Tokenizing {total} pairs.")
    sizes, longest = dict.fromkeys(spools, 0), 0
    fraction, rng = augmented_fraction(spools.values(), config), random.Random(0)  # all seeds train on the same data
    to_augment: dict[str, dict[int, Pair]] = {key: {} for key in spools}  # by stored row
    with (
        closing(SentenceWriter(folder / "source", tokenizers.source_vocabulary)) as source_writer,
        closing(SentenceWriter(folder / "target", tokenizers.target.vocabulary)) as target_writer,
        tqdm(total=total, unit=" pairs", leave=False, delay=1, disable=None) as bar,
    ):
        for key, spool in spools.items():
            corpus = corpora[key]
            prefix, own = corpus.source_prefix(), tokenizers.in_languages(*corpus.languages.pair)
            for block in spool.blocks(spool.train_mask):
                sources = own.source.encode(with_tags(corpus, (example[0] for example in block)))
                targets = own.target.encode([example[1] for example in block])
                kept = [row for row in range(len(block)) if max(len(sources[row]), len(targets[row])) <= max_length]
                source_writer.append(
                    add_labels([sources[i] for i in kept], [block[i] for i in kept], prefix, tokenizers)
                )
                target_writer.append([targets[row] for row in kept])
                rows = enumerate(kept, sum(sizes.values())) if fraction else ()
                to_augment[key] |= {
                    stored: (block[row][0], block[row][1]) for stored, row in rows if rng.random() < fraction
                }
                bar.update(len(block))
                sizes[key] += len(kept)
                longest = max([longest, *(len(sources[row]) for row in kept)])
            _report_too_long(key, int(spool.train_mask.sum()), sizes[key], max_length)
        augmented = [
            (row, source, target)
            for key, pairs in to_augment.items()
            for row, source, target in _augment_pairs(pairs, spools[key], corpora[key], tokenizers, rng)
            if max(len(source), len(target)) <= max_length
        ]
        source_writer.append([source for _, source, _ in augmented])
        target_writer.append([target for *_, target in augmented])
    return sizes, longest, [row for row, *_ in augmented]


def add_labels(ids: list[list[int]], examples: list[Example], prefix: str, tokenizers: Tokenizers) -> list[list[int]]:
    """Add the labels of the examples' factors, if there are any, to the `ids` of their sources."""
    if not tokenizers.factors:
        return ids
    sources = []
    for source, _, *factors in examples:  # as in decoding, a tag in the line is part of the prefix, and has no labels
        words = len((tag := inline_tag(source, tokenizers.are_imported and not prefix)).split())
        sources.append(
            LabeledSource(prefix + tag, source[len(tag) :], [" ".join(one.split()[words:]) for one in factors])
        )
    return tokenizers.with_labels(ids, sources)


def augmented_fraction(spools: Collection[SpooledCorpus], config: DataConfig) -> float:
    return stored_fraction(config.copy_augmentation or 0, sum(int(spool.train_mask.sum()) for spool in spools))


def _report_too_long(key: str, pairs: int, kept: int, max_length: int) -> None:
    cause = f"longer than data.max_length={max_length} tokens in {key}"
    if pairs and not kept:
        raise UserError(f"all {pairs} training pairs are {cause}; raise it")
    if (skipped := pairs - kept) > _TOO_LONG_WARNING_FRACTION * pairs:
        log.warning(f"Skipped {skipped} training pairs {cause}, which is {skipped / pairs:.0%} of them; raise it.")
    elif skipped:
        log.info(f"Skipped {skipped} training pairs {cause}.")


def _augment_pairs(
    pairs: dict[int, Pair], spool: SpooledCorpus, corpus: CorpusConfig, tokenizers: Tokenizers, rng: random.Random
) -> Iterator[tuple[int, list[int], list[int]]]:
    """Yield the row, source ids and target ids of each pair that can be augmented."""
    if not pairs:
        return
    tokenizers = tokenizers.in_languages(*corpus.languages.pair)
    sample = spool.sample(_MAX_ALIGNER_PAIRS)
    rng.shuffle(sample)  # the aligner may stop early
    aligner = WordAligner(sample)
    augmented = {row: new for row, pair in pairs.items() if (new := augment(pair, aligner(*pair), rng))}
    for tokenizer in (tokenizers.source, tokenizers.target):  # a user's may lack a character, or fold its case
        if unsupported := {*ALPHABET} - {*tokenizer.decode(tokenizer.encode(ALPHABET))}:
            augmented = {row: pair for row, pair in augmented.items() if unsupported.isdisjoint("".join(pair))}
    sources = tokenizers.source.encode(with_tags(corpus, (source for source, _ in augmented.values())))
    targets = tokenizers.target.encode([target for _, target in augmented.values()])
    yield from zip(augmented, sources, targets, strict=True)
