"""Learning a vocabulary from the corpora, growing that of `init`, and reporting how well it covers each corpus."""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from nmt.data.binarize import augmented_fraction
from nmt.data.config import DataConfig, default_vocab_size
from nmt.data.copy_augmentation import ALPHABET
from nmt.data.corpus import SpooledCorpus
from nmt.data.prepared import PreparedData
from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer, Tokenizer, Tokenizers
from nmt.data.tokenizers.training import child_pieces, train_tokenizers
from nmt.errors import UserError
from nmt.io.pairs import Pair
from nmt.log import log

_SAMPLE_CHARACTERS = 40_000_000  # the maximum that SentencePiece is trained on
_MAX_REPEATS = 4  # of a pair in that sample; with more, BPE makes single pieces of a small corpus's whole phrases
_MAX_LOGGED_TOKENS = 40
_REPORT_PAIRS = 10_000  # per corpus
_REPORT_FRACTION, _WARNING_FRACTION = 0.02, 0.1
_REMEDY = "Raise data.vocab_size, choose another data.tokenizer, or with init, leave data.grow_vocab on."
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")

Spools = Mapping[str, SpooledCorpus]


def learn_vocabulary(spools: Spools, config: DataConfig) -> Tokenizers:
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
    """Log each side of a corpus in which many tokens are bytes."""
    sides = {"source": (data.source, data.tokenizers.source), "target": (data.target, data.tokenizers.target)}
    for side, (sentences, tokenizer) in sides.items():
        fallback = [token for token, piece in tokenizer.id_to_token().items() if _BYTE.fullmatch(piece)]
        for key in filter(data.sizes.get, data.sizes):
            tokens = sentences.take(data.sample_rows(key, _REPORT_PAIRS)).tokens
            fraction = np.isin(tokens, fallback).sum() / max((tokens != tokenizer.vocabulary.eos).sum(), 1)
            message = f"{fraction:.0%} of the {side} tokens of {key} are bytes, for characters that have no piece."
            if fraction > _WARNING_FRACTION:
                log.warning(f"{message} {_REMEDY}")
            elif fraction > _REPORT_FRACTION:
                log.info(message)


def _default_size(spools: Spools) -> int:
    return default_vocab_size(sum(spool.size for spool in spools.values()))


def _sample_mix(spools: Spools, config: DataConfig) -> list[Pair]:
    """Sample the corpora in the proportions in which training sees them."""
    passes = config.passes({key: spool.size for key, spool in spools.items()})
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
