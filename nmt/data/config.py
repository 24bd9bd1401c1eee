"""The keys under `data`."""

import math
from dataclasses import dataclass, field
from typing import Any

from nmt.options import option, path_option

ENCODING_DOC = "Encoding of the text files that are read."


@dataclass(kw_only=True)
class CorpusConfig:
    """Sentence pairs: two aligned files, or one file that holds both sides."""

    src: str | None = path_option(None, "Source text, one sentence a line.")
    tgt: str | None = path_option(None, "Target text, aligned with the source.")
    path: str | None = path_option(None, "One TSV or JSON Lines file, in place of src and tgt.")
    columns: list[Any] | None = option(None, "Source and target in that file: [2,1], counted from 1, or [en,de].")

    def files(self) -> list[str]:
        return [path for path in (self.src, self.tgt, self.path) if path]


@dataclass(kw_only=True)
class DataConfig:
    train: CorpusConfig = field(default_factory=CorpusConfig)
    valid: CorpusConfig = field(default_factory=CorpusConfig)
    encoding: str = option("utf-8", ENCODING_DOC)
    vocab_size: int | None = option(None, "Pieces in a vocabulary. Unset: 8,000 to 32,000, by corpus size.", low=1)
    joint_vocab: bool = option(True, "Train one vocabulary for both sides.")
    tokenizer: str | None = path_option(None, "Your own SentencePiece model, in place of a trained one.")
    target_tokenizer: str | None = path_option(None, "Another one for the target side.")
    max_length: int = option(256, "Training pairs with more tokens on a side are skipped.", low=1)
    batch_tokens: int | None = option(
        None, "Padded tokens of the longer side in one update. Unset: 512 to 32,768, by corpus size.", low=1
    )
    batch_size: int | None = option(
        None, "Most pairs in one update. With it, an unset batch_tokens is no limit.", low=1
    )


def default_vocab_size(pairs: int) -> int:
    return 8_000 if pairs < 200_000 else 16_000 if pairs < 1_000_000 else 32_000


def default_batch_tokens(corpus_tokens: int) -> int:
    """A power of two near the root of the corpus size: small corpora need many updates, large ones steady updates."""
    return min(max(2 ** round(math.log2(1.5 * math.sqrt(corpus_tokens))), 512), 32_768)
