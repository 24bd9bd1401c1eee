"""Learning a vocabulary from the corpora, growing that of `init`, and reporting how well it covers each corpus."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from nmt.data.binarize import augmented_fraction
from nmt.data.config import NO_TOKENIZER, SEGMENTED_VOCAB_SIZE, DataConfig, default_vocab_size
from nmt.data.copy_augmentation import ALPHABET
from nmt.data.corpus import SpooledCorpus
from nmt.data.prepared import PreparedData
from nmt.data.tokenizers.segmented import SPECIAL_TOKENS, SegmentedTokenizer, split_tokens
from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer, Tokenizer, Tokenizers
from nmt.data.tokenizers.training import child_pieces, train_tokenizers
from nmt.errors import UserError
from nmt.io.pairs import Pair
from nmt.log import log

_SAMPLE_CHARACTERS = 40_000_000  # the maximum that SentencePiece is trained on
_MAX_REPEATS = 4  # of a pair in that sample; with more, BPE makes single pieces of a small corpus's whole phrases
_MAX_UNKNOWN_FRACTION = 0.01  # of a segmented corpus's tokens; up to this, the vocabulary of init is kept
_MAX_LOGGED_TOKENS = 40
_REPORT_PAIRS = 10_000  # per corpus
_REPORT_FRACTION, _WARNING_FRACTION = 0.02, 0.1
_REMEDY = "Raise data.vocab_size, choose another data.tokenizer, or with init, leave data.grow_vocab on."
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")

Spools = Mapping[str, SpooledCorpus]


def learn_vocabulary(spools: Spools, config: DataConfig) -> Tokenizers:
    if config.tokenizer == NO_TOKENIZER:
        return _list_tokens(spools, config)
    sample = _sample_mix(spools, config)
    trained_on = {key: spools[key] for key, corpus in config.corpora().items() if corpus.weight}
    log.info(f"Training SentencePiece on {len(sample)} pairs.")
    train = partial(
        train_tokenizers,
        size=config.vocab_size or _default_size(spools),
        joint=config.joint_vocab,
        tags=sorted({*config.tags().values()}),
        corpora=_sample_each(trained_on) if len(trained_on) > 1 else [sample],
    )
    if augmented_fraction(spools.values(), config):  # placeholders are easier to copy as pieces than as bytes
        examples = [(" ".join(ALPHABET), " ".join(ALPHABET))] * (len(sample) // 200)
        with suppress(UserError):  # the vocabulary has no room for them
            return train(sample + examples, required="".join(ALPHABET))
    return train(sample)


def extend_vocabulary(tokenizers: Tokenizers, spools: Spools, config: DataConfig) -> Tokenizers:
    """Give the vocabulary of `init` the tokens that the corpora need. They get new ids at the end."""
    source, target = tokenizers.source, tokenizers.target
    if source is target:
        source_added = target_added = _new_tokens(source, [0, 1], spools, config)
    else:
        source_added, target_added = _new_tokens(source, [0], spools, config), _new_tokens(target, [1], spools, config)
    if tokenizers.share_ids:
        source_added = target_added = sorted({*source_added, *target_added})
    if not (added := list(dict.fromkeys(source_added + target_added))):
        return tokenizers
    shown = " ".join(added[:_MAX_LOGGED_TOKENS]) + " ..." * (len(added) > _MAX_LOGGED_TOKENS)
    log.info(f"Added {len(added)} tokens to the vocabulary of init: {shown}")
    new_source = source.with_tokens(source_added)
    new_target = new_source if target is source else target.with_tokens(target_added)
    return Tokenizers(new_source, new_target, tokenizers.share_ids)


def report_coverage(data: PreparedData) -> None:
    """Log each side of a corpus in which many tokens are bytes, or for segmented text, <unk>."""
    sides = {"source": (data.source, data.tokenizers.source), "target": (data.target, data.tokenizers.target)}
    for side, (sentences, tokenizer) in sides.items():
        fallback = [token for token, piece in tokenizer.id_to_token().items() if _BYTE.fullmatch(piece)]
        kind = "bytes, for characters that have no piece"
        if isinstance(tokenizer, SegmentedTokenizer):
            fallback, kind = tokenizer.encode(["<unk>"])[0], "<unk>"
        for key in filter(data.sizes.get, data.sizes):
            tokens = sentences.take(data.sample_rows(key, _REPORT_PAIRS)).without_labels().tokens
            fraction = np.isin(tokens, fallback).sum() / max((tokens != tokenizer.vocabulary.eos).sum(), 1)
            message = f"{fraction:.0%} of the {side} tokens of {key} are {kind}."
            if fraction > _WARNING_FRACTION:
                log.warning(f"{message} {_REMEDY}")
            elif fraction > _REPORT_FRACTION:
                log.info(message)
        if isinstance(tokenizer, SegmentedTokenizer):
            ids = np.concatenate(tokenizer.encode([pair[side == "target"] for pair in data.valid]))
            if len(ids) and (fraction := np.isin(ids, fallback).mean()) > _WARNING_FRACTION:
                log.warning(f"{fraction:.0%} of the {side} tokens in validation are <unk>. Is it segmented alike?")


def _list_tokens(spools: Spools, config: DataConfig) -> Tokenizers:
    """A vocabulary of the tags, and then the tokens that an epoch has most often."""
    size, passes = config.vocab_size or SEGMENTED_VOCAB_SIZE, _passes(spools, config)

    def most_frequent(sides: list[int], tags: list[str]) -> SegmentedTokenizer:
        if size <= (reserved := len(SPECIAL_TOKENS) + len(tags)):
            raise UserError(f"{size} tokens leave no room for the text; raise data.vocab_size above {reserved}")
        counts = defaultdict[str, float](float)
        for key in filter(passes.get, spools):
            for token, count in _count_tokens(spools[key], sides).items():
                counts[token] += passes[key] * count
        tokens = sorted(counts.keys() - {"<unk>", *tags}, key=lambda token: (-counts[token], token))
        kept = tokens[: size - reserved]
        log.info(f"The vocabulary has {len(kept)} of the text's {len(tokens)} distinct tokens.")
        return SegmentedTokenizer(tags + kept)

    tags = sorted({token for tag in config.tags().values() for token in split_tokens(tag)})
    source = most_frequent([0, 1] if config.joint_vocab else [0], tags)
    return Tokenizers(source, source if config.joint_vocab else most_frequent([1], []))


def _count_tokens(spool: SpooledCorpus, sides: list[int]) -> Counter[str]:
    counts = Counter[str]()
    for block in spool.blocks(spool.train_mask):
        counts.update(split_tokens(" ".join(pair[side] for pair in block for side in sides)))
    return counts


def _passes(spools: Spools, config: DataConfig) -> dict[str, float]:
    return config.passes({key: spool.size for key, spool in spools.items()})


def _default_size(spools: Spools) -> int:
    return default_vocab_size(sum(spool.size for spool in spools.values()))


def _sample_mix(spools: Spools, config: DataConfig) -> list[Pair]:
    """Sample the corpora in the proportions in which training sees them."""
    passes = _passes(spools, config)
    relative = {key: count / min(filter(None, passes.values())) for key, count in passes.items()}
    characters, sample = int(sum(relative[key] * spool.characters for key, spool in spools.items())), []
    for key, spool in spools.items():
        size = int(relative[key] * spool.size) * min(characters, _SAMPLE_CHARACTERS) // characters
        for start in range(0, min(size, _MAX_REPEATS * spool.size), spool.size):
            sample += spool.sample(min(size - start, spool.size))
    return sample


def _sample_each(spools: Spools) -> list[list[Pair]]:
    """Sample as much text from each corpus, so that a small one is seen whole."""
    characters = _SAMPLE_CHARACTERS // len(spools)
    return [spool.sample(spool.size * characters // spool.characters) for spool in spools.values()]


def _new_tokens(tokenizer: Tokenizer, sides: list[int], spools: Spools, config: DataConfig) -> list[str]:
    """The pieces of any new language, and all other characters that would be <unk>. Side 0 is the source."""
    if isinstance(tokenizer, SegmentedTokenizer):
        return _new_segmented_tokens(tokenizer, sides, spools, config)
    pieces, missing = [], set[str]()
    if isinstance(tokenizer, SentencePieceTokenizer):
        texts = ([pair[side] for pair in corpus] for corpus in _sample_each(spools) for side in sides)
        pieces = child_pieces(tokenizer, texts, _default_size(spools) // 2)
    for key, corpus in config.corpora().items():
        prefixes = corpus.source_prefix(), ""
        for block in spools[key].blocks(spools[key].train_mask):
            missing |= tokenizer.missing_tokens([prefixes[side] + pair[side] for side in sides for pair in block])
    # A model should not learn to write control characters.
    others = sorted(token for token in missing if "Cc" not in map(unicodedata.category, token))
    return list(dict.fromkeys(others + pieces))


def _new_segmented_tokens(tokenizer: Tokenizer, sides: list[int], spools: Spools, config: DataConfig) -> list[str]:
    """New tags, and the unknown tokens of each corpus that has more than a few."""
    tags, added = tokenizer.missing_tokens([*config.tags().values()] * (0 in sides)), Counter[str]()
    for counts in (_count_tokens(spool, sides) for spool in spools.values()):
        missing = Counter({token: counts[token] for token in sorted(tokenizer.missing_tokens([*counts]) - tags)})
        if missing.total() > _MAX_UNKNOWN_FRACTION * counts.total():
            added += missing
    return sorted(tags) + [token for token, _ in added.most_common(SEGMENTED_VOCAB_SIZE)]
