"""The passes over spooled corpora: holding out pairs, learning a vocabulary, and storing token ids."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from nmt.data.config import DataConfig, default_vocab_size
from nmt.data.corpus import Pair
from nmt.data.spool import Spool
from nmt.data.store import SentenceWriter
from nmt.data.subwords import train_tokenizers
from nmt.data.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.log import log

_SAMPLE_CHARACTERS = 40_000_000  # the most text that SentencePiece is trained on
_MOST_HELD_OUT = 1000


def hold_out(spools: dict[str, Spool]) -> list[Pair]:
    """Take pairs out of the first corpus. The others lose the same targets, since they may be made of the same text."""
    first, *others = spools.values()
    if first.size < 2:
        raise UserError("data.train has one pair, too few to hold any out; give data.valid")
    drawn = first.draw(min(max(first.size // 20, 1), _MOST_HELD_OUT))
    valid = first.pairs(drawn)
    first.training &= ~drawn
    # The other corrections of a held-out sentence would give it away.
    related = first.pairs(first.exclude(0, {source for source, _ in valid})) if first.has_alternatives else valid
    targets = {target for _, target in related}
    for spool in others:
        spool.exclude(1, targets)
    log.info(f"No data.valid was given, so {len(valid)} training pairs are held out for validation.")
    return valid


def learn_vocabulary(spools: Collection[Spool], config: DataConfig) -> Tokenizers:
    characters, sample = sum(spool.characters for spool in spools), []
    for spool in spools:
        sample += spool.pairs(spool.training & spool.draw(spool.size * _SAMPLE_CHARACTERS // characters))
    log.info(f"Training SentencePiece on {len(sample)} pairs.")
    size = config.vocab_size or default_vocab_size(sum(spool.size for spool in spools))
    return train_tokenizers(sample, size, config.joint_vocab, sorted({*config.tags().values()}))


def write_tokens(
    spools: dict[str, Spool], tokenizers: Tokenizers, config: DataConfig, folder: Path
) -> tuple[dict[str, int], int]:
    """Store the pairs that are short enough, tagged. Returns each corpus's count, and the longest source's length."""
    max_length, corpora = config.max_length, config.corpora()
    total = sum(int(spool.training.sum()) for spool in spools.values())
    log.info(f"Tokenising {total} pairs.")
    sizes, longest = dict.fromkeys(spools, 0), 0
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
                bar.update(len(block))
                sizes[key] += len(kept)
                longest = max([longest, *(len(sources[row]) for row in kept)])
            if (count := spool.training.sum()) and not sizes[key]:
                raise UserError(
                    f"all {count} training pairs are longer than data.max_length={max_length} tokens in {key}; raise it"
                )
    if too_long := total - sum(sizes.values()):
        log.info(f"Skipped {too_long} training pairs longer than data.max_length={max_length} tokens.")
    return sizes, longest
