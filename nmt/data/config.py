"""The keys under `data`."""

import math
from dataclasses import dataclass, field
from typing import Any

from nmt.options import named_configs, option, path_option

LARGEST_DEFAULT_BATCH = 32_768
DEFAULT_COPY_AUGMENTATION = 0.05
ENCODING_DOC = "Encoding of the text files that are read."
TRANSFORMS = ("skip_unchanged", "from_target", "noise", "sample_subwords")  # in the order in which they are applied


@dataclass(kw_only=True)
class NoiseConfig:
    """How many mistakes are made in a corpus, and the shares of each kind. Only the shares' ratios count."""

    rate: float = option(0.35, "Mistakes for each word, on average.", low=0, below=10)
    spelling: float = option(70.0, "Share of letters lost, doubled, moved, added or changed.", low=0)
    inflection: float = option(8.0, "Share of wrong endings.", low=0)
    lookalike: float = option(2.0, "Share of words mistaken for one that is spelt much the same.", low=0)
    function_word: float = option(4.0, "Share of frequent words exchanged for one that is used alike.", low=0)
    delete: float = option(8.0, "Share of frequent words left out.", low=0)
    insert: float = option(3.0, "Share of frequent words put in.", low=0)
    swap: float = option(2.0, "Share of neighbours that change places.", low=0)
    case: float = option(6.0, "Share of capitals lost or added.", low=0)
    punctuation: float = option(16.0, "Share of marks lost, changed or added.", low=0)
    spacing: float = option(2.0, "Share of words joined or cut in two.", low=0)
    patterns: float = option(1.0, "Also make the real pairs' mistakes, this many times as often as they do.", low=0)
    rare: float = option(0.05, "Chance that both sides get rare characters, which teaches to copy them.", low=0)


@dataclass(kw_only=True)
class CorpusConfig:
    """Sentence pairs: two aligned files, one file that holds both sides, or correct text to make mistakes in."""

    src: str | None = path_option(None, "Source text, one sentence a line.")
    tgt: str | None = path_option(None, "Target text, aligned with the source.")
    path: str | None = path_option(None, "One TSV, CSV, JSON Lines or M2 file, in place of src and tgt.")
    columns: list[Any] | None = option(None, "Source and target in that file: [2,1], counted from 1, or [en,de].")
    clean: str | None = path_option(None, "Correct text, in place of pairs. Noise makes the sources, anew each epoch.")
    weight: float = option(1.0, "Passes over this corpus in an epoch of training.", low=0, below=10_000)
    transforms: list[str] | None = option(None, f"Any of [{','.join(TRANSFORMS)}].")
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    sampling: float = option(0.1, "Strength of sample_subwords: in BPE, the chance to drop a merge.", low=0, below=1)
    tag: str | None = option(None, "Text put before each source, with a space: <bt>, <2de>.")

    def files(self) -> list[str]:
        return [path for path in (self.src, self.tgt, self.path, self.clean) if path]

    def applied(self) -> list[str]:
        """The transforms, with those that `clean` stands for."""
        asked = [name.lower() for name in self.transforms or ()] + ["from_target", "noise"] * bool(self.clean)
        return [name for name in TRANSFORMS if name in asked]

    def source_prefix(self) -> str:
        """What goes before each source: the tag and a space, or nothing."""
        tag = (self.tag or "").strip()
        return tag and f"{tag} "


@dataclass(kw_only=True)
class DataConfig:
    train: CorpusConfig = field(default_factory=CorpusConfig)
    valid: CorpusConfig = field(default_factory=CorpusConfig)
    mix: dict[str, CorpusConfig] = named_configs("More corpora to train on. Each has the keys of data.train.")
    valid_sets: dict[str, CorpusConfig] = named_configs(
        "More validation sets, which are scored and pick nothing. Each has the keys of data.valid."
    )
    encoding: str = option("utf-8", ENCODING_DOC)
    vocab_size: int | None = option(None, "Pieces in a vocabulary. Unset: 8,000 to 32,000, by corpus size.", low=1)
    joint_vocab: bool = option(True, "Train one vocabulary for both sides.")
    tokenizer: str | None = path_option(None, "Your own SentencePiece model, in place of a trained one.")
    target_tokenizer: str | None = path_option(None, "Another one for the target side.")
    max_length: int = option(256, "Training pairs with more tokens on a side are skipped.", low=1)
    copy_augmentation: float | None = option(
        None,
        f"Share of pairs that get stand-ins, to learn to copy protected spans. Unset: {DEFAULT_COPY_AUGMENTATION}.",
        low=0,
        below=1,
    )
    batch_tokens: int | None = option(
        None, "Padded tokens of the longer side in one update. Unset: 512 to 32,768, by corpus size.", low=1
    )
    batch_size: int | None = option(
        None, "Most pairs in one update. With it, an unset batch_tokens is no limit.", low=1
    )

    def corpora(self) -> dict[str, CorpusConfig]:
        """Those to train on, by their keys."""
        return {"data.train": self.train} | {f"data.mix.{name}": self.mix[name] for name in sorted(self.mix)}

    def further_valid(self) -> dict[str, CorpusConfig]:
        """The validation sets besides `valid`, by their keys."""
        return {f"data.valid_sets.{name}": corpus for name, corpus in self.valid_sets.items()}

    def tags(self) -> dict[str, str]:
        """Those of the corpora to train on that have one, by the corpora's keys."""
        return {key: tag for key, corpus in self.corpora().items() if (tag := corpus.source_prefix().rstrip())}

    def valid_corpus(self) -> CorpusConfig:
        """The one that the validation pairs come from."""
        return self.valid if self.valid.files() else self.train


def default_vocab_size(pairs: int) -> int:
    return 8_000 if pairs < 200_000 else 16_000 if pairs < 1_000_000 else 32_000


def default_batch_tokens(corpus_tokens: int) -> int:
    """A power of two near the root of the corpus size: small corpora need many updates, large ones steady updates."""
    return min(max(2 ** round(math.log2(1.5 * math.sqrt(corpus_tokens))), 512), LARGEST_DEFAULT_BATCH)
