"""Extending a model's vocabulary by the characters of a new corpus, which it would otherwise read as <unk>."""

import unicodedata
from collections.abc import Mapping

from nmt.data.config import DataConfig
from nmt.data.spool import Spool
from nmt.data.tokenizer import Tokenizers
from nmt.log import log

_MOST_SHOWN = 40


def extend_vocabulary(tokenizers: Tokenizers, spools: Mapping[str, Spool], config: DataConfig) -> Tokenizers:
    """New pieces get the ids after the last, so all others keep theirs."""
    source, target = tokenizers.source, tokenizers.target
    source_lacks, target_lacks = set[str](), set[str]()
    for key, corpus in config.corpora().items():
        prefix = corpus.source_prefix()
        for block in spools[key].blocks(spools[key].training):
            source_lacks |= source.missing_pieces([prefix + text for text, _ in block])
            target_lacks |= target.missing_pieces([text for _, text in block])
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
