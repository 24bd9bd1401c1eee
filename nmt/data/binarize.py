"""The passes over spooled corpora: learning a vocabulary, and storing token ids.

Extending a model's vocabulary by the characters of a new corpus, which it would otherwise read as <unk>.
"""

import random
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from tqdm import tqdm

from nmt.data.config import DataConfig, default_vocab_size
from nmt.data.copy_augmentation import ALPHABET, WordAligner, augment, stored_fraction
from nmt.data.corpus import SpooledCorpus
from nmt.data.store import SentenceWriter
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.data.tokenizers.training import train_tokenizers
from nmt.errors import UserError
from nmt.io.pairs import Pair
from nmt.log import log

_SAMPLE_CHARACTERS = 40_000_000  # the most text that SentencePiece is trained on
_USUAL_SHARE_TOO_LONG = 0.02  # of a corpus; more than this is a warning
_MOST_TO_ALIGN = 30_000  # pairs of a corpus that its aligner learns from


def learn_vocabulary(spools: Collection[SpooledCorpus], config: DataConfig) -> Tokenizers:
    characters, sample = sum(spool.characters for spool in spools), []
    for spool in spools:
        sample += spool.pairs(spool.training & spool.draw(spool.size * _SAMPLE_CHARACTERS // characters))
    log.info(f"Training SentencePiece on {len(sample)} pairs.")
    size = config.vocab_size or default_vocab_size(sum(spool.size for spool in spools))
    train = partial(train_tokenizers, size=size, joint=config.joint_vocab, tags=sorted({*config.tags().values()}))
    if _augmented_share(spools, config):  # stand-ins and digits are easier to copy as pieces than as bytes
        examples = [(" ".join(ALPHABET), " ".join(ALPHABET))] * (len(sample) // 200)
        with suppress(UserError):  # the vocabulary has no room for them
            return train(sample + examples, required="".join(ALPHABET))
    return train(sample)


def _augmented_share(spools: Collection[SpooledCorpus], config: DataConfig) -> float:
    return stored_fraction(config.copy_augmentation or 0, sum(int(spool.training.sum()) for spool in spools))


def write_tokens(
    spools: dict[str, SpooledCorpus], tokenizers: Tokenizers, config: DataConfig, folder: Path
) -> tuple[dict[str, int], int, list[int]]:
    """Store the pairs that are short enough, tagged, and then the augmented ones.

    Returns each corpus's count, the longest source's length, and the row that each augmented pair was made of.
    """
    max_length, corpora = config.max_length, config.corpora()
    total = sum(int(spool.training.sum()) for spool in spools.values())
    log.info(f"Tokenising {total} pairs.")
    sizes, longest = dict.fromkeys(spools, 0), 0
    share, rng = _augmented_share(spools.values(), config), random.Random(0)  # all seeds train on the same data
    drawn: dict[str, dict[int, Pair]] = {key: {} for key in spools}  # to augment, by their rows
    with (
        closing(SentenceWriter(folder / "source", tokenizers.source.vocabulary)) as source_writer,
        closing(SentenceWriter(folder / "target", tokenizers.target.vocabulary)) as target_writer,
        tqdm(total=total, unit=" pairs", leave=False, delay=1, disable=None) as bar,
    ):
        for key, spool in spools.items():
            prefix = corpora[key].source_prefix()
            for block in spool.blocks(spool.training):
                sources = tokenizers.source.encode([prefix + source for source, _ in block])
                targets = tokenizers.target.encode([target for _, target in block])
                kept = [row for row in range(len(block)) if max(len(sources[row]), len(targets[row])) <= max_length]
                source_writer.append([sources[row] for row in kept])
                target_writer.append([targets[row] for row in kept])
                rows = enumerate(kept, sum(sizes.values())) if share else ()
                drawn[key] |= {stored: block[row] for stored, row in rows if rng.random() < share}
                bar.update(len(block))
                sizes[key] += len(kept)
                longest = max([longest, *(len(sources[row]) for row in kept)])
            _report_too_long(key, int(spool.training.sum()), sizes[key], max_length)
        augmented = [
            (row, source, target)
            for key, pairs in drawn.items()
            for row, source, target in _augmented(pairs, spools[key], corpora[key].source_prefix(), tokenizers, rng)
            if max(len(source), len(target)) <= max_length
        ]
        source_writer.append([source for _, source, _ in augmented])
        target_writer.append([target for *_, target in augmented])
    return sizes, longest, [row for row, *_ in augmented]


def _report_too_long(key: str, pairs: int, kept: int, max_length: int) -> None:
    cause = f"longer than data.max_length={max_length} tokens in {key}"
    if pairs and not kept:
        raise UserError(f"all {pairs} training pairs are {cause}; raise it")
    if (skipped := pairs - kept) > _USUAL_SHARE_TOO_LONG * pairs:
        log.warning(f"Skipped {skipped} training pairs {cause}, which is {skipped / pairs:.0%} of them; raise it.")
    elif skipped:
        log.info(f"Skipped {skipped} training pairs {cause}.")


def _augmented(
    pairs: dict[int, Pair], spool: SpooledCorpus, prefix: str, tokenizers: Tokenizers, rng: random.Random
) -> Iterator[tuple[int, list[int], list[int]]]:
    """The row, the source and the target of each pair that could be augmented."""
    if not pairs:
        return
    sample = spool.pairs(spool.training & spool.draw(_MOST_TO_ALIGN))
    rng.shuffle(sample)  # the aligner may stop early
    align = WordAligner(sample)
    made = {row: new for row, pair in pairs.items() if (new := augment(pair, align(*pair), rng))}
    for side in (tokenizers.source, tokenizers.target):  # a user's own may lack a character, or fold its case
        if lost := {*ALPHABET} - {*side.decode(side.encode(ALPHABET))}:
            made = {row: pair for row, pair in made.items() if lost.isdisjoint("".join(pair))}
    sources = tokenizers.source.encode([prefix + source for source, _ in made.values()])
    targets = tokenizers.target.encode([target for _, target in made.values()])
    yield from zip(made, sources, targets, strict=True)


_MOST_SHOWN = 40


def extend_vocabulary(tokenizers: Tokenizers, spools: Mapping[str, SpooledCorpus], config: DataConfig) -> Tokenizers:
    """New pieces get the ids after the last, so all others keep theirs."""
    source, target = tokenizers.source, tokenizers.target
    source_lacks, target_lacks = set[str](), set[str]()
    for key, corpus in config.corpora().items():
        prefix = corpus.source_prefix()
        for block in spools[key].blocks(spools[key].training):
            source_lacks |= source.missing_tokens([prefix + text for text, _ in block])
            target_lacks |= target.missing_tokens([text for _, text in block])
    if tokenizers.joint:
        source_lacks = target_lacks = source_lacks | target_lacks
    # A model should not learn to write control characters.
    for_source, for_target = (
        sorted(piece for piece in lacks if "Cc" not in map(unicodedata.category, piece))
        for lacks in (source_lacks, target_lacks)
    )
    if not (added := sorted({*for_source, *for_target})):
        return tokenizers
    shown = " ".join(added[:_MOST_SHOWN]) + " ..." * (len(added) > _MOST_SHOWN)
    log.info(f"Added {len(added)} pieces to the vocabulary of init: {shown}")
    reader = source.extended(for_source)
    return Tokenizers(reader, reader if target is source else target.extended(for_target), tokenizers.share_ids)
