"""The options under `data`."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nmt.options import Paths, named_configs, option, path_option

MAX_DEFAULT_BATCH_TOKENS = 32_768
DEFAULT_COPY_AUGMENTATION = 0.05
NO_TOKENIZER, SEGMENTED_VOCAB_SIZE = "none", 100_000
INPUT_FORMATS = ("auto", "text", "table")
COLUMNS_DOC = "A table's source and target, by name or counted from 1, as [en,de] or [2,1]."
ENCODING_DOC = "Encoding of the input files. UTF-16 without a BOM needs utf-16-le or utf-16-be."
TRANSFORMS = ("skip_unchanged", "detokenize", "from_target", "noise", "sample_subwords")  # in the order of application


@dataclass(kw_only=True)
class NoiseConfig:
    """The rate of synthetic errors, and the relative weight of each error type."""

    rate: float = option(0.35, "Mean errors per word. Some sentences get none, and some many.", low=0, below=10)
    spelling: float = option(70.0, "Weight of typos: a letter is dropped, doubled, moved, added or changed.", low=0)
    inflection: float = option(8.0, "Weight of wrong endings, among those that many stems in the corpus share.", low=0)
    lookalike: float = option(2.0, "Weight of replacing a word with another of the corpus, one typo away.", low=0)
    function_word: float = option(4.0, "Weight of replacing a frequent word with one used in like contexts.", low=0)
    delete: float = option(8.0, "Weight of deleting a frequent word.", low=0)
    insert: float = option(3.0, "Weight of inserting a frequent word.", low=0)
    swap: float = option(2.0, "Weight of swapping two adjacent words.", low=0)
    case: float = option(6.0, "Weight of changing a word's capitalization.", low=0)
    punctuation: float = option(16.0, "Weight of dropping, adding or changing a punctuation mark.", low=0)
    spacing: float = option(2.0, "Weight of joining two words or splitting one.", low=0)
    english: bool | None = option(
        None,
        "Make the errors of learners of English. This adds the next nine kinds, leaves names alone, and gives "
        "spelling, inflection, case and punctuation their English forms. Unset: if the corpus is English.",
    )
    agreement: float = option(16.0, "Weight of subject-verb agreement errors, as in she go.", low=0)
    tense: float = option(7.0, "Weight of wrong tenses, as in yesterday I go.", low=0)
    verb_form: float = option(20.0, "Weight of wrong verb forms, as in want going or I am agree.", low=0)
    article: float = option(28.0, "Weight of dropping, adding or changing an article.", low=0)
    preposition: float = option(17.0, "Weight of dropping, adding or changing a preposition.", low=0)
    noun_number: float = option(22.0, "Weight of a singular for a plural, or the reverse.", low=0)
    pronoun: float = option(10.0, "Weight of dropping, adding or changing a pronoun.", low=0)
    confusion: float = option(12.0, "Weight of commonly confused words, such as their and there.", low=0)
    comma: float = option(32.0, "Weight of dropping or adding a comma.", low=0)
    patterns: float = option(
        1.0, "Also make the real pairs' errors of up to three words, at this multiple of their frequency.", low=0
    )
    rare: float = option(
        0.05,
        "Probability of adding the same rare characters to both sides, so that the model learns to copy them.",
        low=0,
    )


class CorpusLanguages(NamedTuple):
    """What a run makes of a corpus's language options, the top-level ones and those of `init`."""

    source: str | None = None
    target: str | None = None
    tag: str = ""  # the language tag, with its space, if the model takes one

    @property
    def pair(self) -> tuple[str | None, str | None]:
        return self.source, self.target


@dataclass(kw_only=True)
class CorpusConfig:
    """Sentence pairs: two aligned files, one file with both sides, correct text to add errors to, or a list."""

    src: str | None = path_option(None, "Source text, one sentence per line.")
    tgt: str | None = path_option(None, "Target text, line-aligned with src.")
    path: str | None = path_option(None, "A TSV, CSV, JSON Lines, M2 or TMX file, instead of src and tgt.")
    columns: list[Any] | None = option(
        None, "Source and target columns of path, by number from 1 ([2,1]) or by name in any case ([en,de])."
    )
    clean: str | None = path_option(
        None, "Correct text, instead of pairs. Implies the from_target and noise transforms."
    )
    # Data and not an option: the commands do not take it, and no config file holds it.
    pairs: list[Any] | None = field(
        default=None, repr=False, metadata={"doc": "Pairs of texts.", "is_python_only": True}
    )
    factors: Paths = path_option(
        None, "Source factors: a file or a list of files, each with a line for each source and a label for each word."
    )
    factor_lines: list[Any] | None = field(  # the same for `pairs`, as a list of lines for each factor
        default=None, repr=False, metadata={"doc": "Each factor's lines.", "is_python_only": True}
    )
    weight: float = option(
        1.0,
        "Passes over this corpus per epoch, before data.temperature. With 0, it only supplies noise.patterns.",
        low=0,
        below=10_000,
    )
    transforms: list[str] | None = option(
        None,
        "Any of these, applied in this order: skip_unchanged drops pairs with equal sides, detokenize removes the "
        "spaces around punctuation, from_target uses the target as the source too, noise adds new errors to the "
        "source in each epoch, and sample_subwords applies subword regularization.",
    )
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    sampling: float = option(
        0.1,
        "Strength of sample_subwords: BPE's dropout rate. A unigram model gets alpha = 0.015 / sampling.",
        low=0,
        below=1,
    )
    tag: str | None = option(None, "Source tag, such as <bt> or <2de>. It is put before each source, with a space.")
    source_lang: str | None = option(None, "Language of the sources. Unset: source_lang.")
    target_lang: str | None = option(None, "Language of the targets. Unset: target_lang.")
    languages: CorpusLanguages = field(
        default=CorpusLanguages(), repr=False, metadata={"is_derived": True, "is_python_only": True}
    )

    def __setattr__(self, name: str, value: Any) -> None:
        """Copy the pairs into a list, so that an iterator such as zip(sources, targets) can be read again."""
        super().__setattr__(name, list(value) if name == "pairs" and _holds_rows(value) else value)

    @property
    def is_given(self) -> bool:
        return self.pairs is not None or bool(self.files())

    def files(self) -> list[str]:
        return [path for path in (self.src, self.tgt, self.path, self.clean) if path]

    def active_transforms(self) -> list[str]:
        """The transforms in the order of application, including those that `clean` implies."""
        names = [name.lower() for name in self.transforms or ()] + ["from_target", "noise"] * bool(self.clean)
        return [name for name in TRANSFORMS if name in names]

    def source_prefix(self) -> str:
        """Any language tag and any `tag`, each with a space."""
        tag = (self.tag or "").strip()
        return f"{self.languages.tag}{tag and f'{tag} '}"


@dataclass(kw_only=True)
class DataConfig:
    """A list of pairs may take the place of any CorpusConfig."""

    train: CorpusConfig = field(default_factory=CorpusConfig)
    valid: CorpusConfig = field(default_factory=CorpusConfig)
    mix: dict[str, CorpusConfig] = named_configs("More training corpora, each with the options of data.train.")
    valid_sets: dict[str, CorpusConfig] = named_configs(
        "More validation sets, each with the options of data.valid. They are only reported."
    )
    temperature: float = option(
        1.0,
        "Temperature sampling: a corpus's share of an epoch is proportional to weight x pairs ^ (1 / temperature). "
        "Above 1 favours small corpora, and 5 is usual.",
        low=1,
    )
    encoding: str = option("utf-8", ENCODING_DOC)
    vocab_size: int | None = option(
        None,
        "Vocabulary size, at most. Unset: 8,000, or 16,000 from 200,000 pairs and 32,000 from a million. With "
        f"tokenizer=none, {SEGMENTED_VOCAB_SIZE:,}.",
        low=1,
    )
    joint_vocab: bool = option(True, "Train one vocabulary for both sides.")
    grow_vocab: bool = option(True, "Let the vocabulary of init gain tokens for text that it cannot spell well.")
    tokenizer: str | None = path_option(
        None,
        "An existing SentencePiece model or *.segmented.json to use, instead of training one. none takes text that is "
        "already split into words or subwords.",
    )
    target_tokenizer: str | None = path_option(None, "The target's tokenizer, if it has its own.")
    max_length: int = option(256, "Skip training pairs with more tokens than this on a side.", low=1)
    copy_augmentation: float | None = option(
        None,
        f"Fraction of pairs that get placeholders to copy. Unset: {DEFAULT_COPY_AUGMENTATION}, or 0 for segmented "
        "text and with factors.",
        low=0,
        below=1,
    )
    batch_tokens: int | None = option(
        None, "Padded tokens per update, over all devices. Unset: 512 to 32,768, by corpus size.", low=1
    )
    batch_size: int | None = option(None, "Maximum pairs per update. If set, batch_tokens has no default limit.", low=1)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("train", "valid"):
            value = _as_corpus(value)
        elif name in ("mix", "valid_sets") and isinstance(value, dict):
            value = _NamedCorpora({key: _as_corpus(corpus) for key, corpus in value.items()})
        super().__setattr__(name, value)

    def without_text(self) -> "DataConfig":
        """A copy in which each list of pairs is empty, to send to the ranks once the data is prepared."""

        def empty(key: str, corpus: CorpusConfig) -> CorpusConfig:
            return corpus if corpus.pairs is None else replace(corpus, pairs=[], factor_lines=None)

        return self.map_corpora(empty)

    def map_corpora(self, change: Callable[[str, CorpusConfig], CorpusConfig]) -> "DataConfig":
        """A copy with `change(key, corpus)` in place of each training corpus and validation set."""
        mix = {name: change(f"data.mix.{name}", one) for name, one in self.mix.items()}
        sets = {name: change(f"data.valid_sets.{name}", one) for name, one in self.valid_sets.items()}
        train, valid = change("data.train", self.train), change("data.valid", self.valid)
        return replace(self, train=train, valid=valid, mix=mix, valid_sets=sets)

    def corpora(self) -> dict[str, CorpusConfig]:
        """The training corpora by key, which is the path of their options: data.train, data.mix.NAME."""
        return {"data.train": self.train} | {f"data.mix.{name}": self.mix[name] for name in sorted(self.mix)}

    def given_corpora(self) -> dict[str, CorpusConfig]:
        """The training corpora and the validation sets, by key."""
        return self.corpora() | ({"data.valid": self.valid} if self.valid.is_given else {}) | self.extra_valid_sets()

    def passes(self, sizes: Mapping[str, int]) -> dict[str, float]:
        """The passes per epoch over corpora with these numbers of pairs. The temperature keeps an epoch's size."""
        weights = {key: corpus.weight for key, corpus in self.corpora().items()}
        tempered = {key: weight * max(sizes[key], 1) ** (1 / self.temperature - 1) for key, weight in weights.items()}
        before, after = (sum(passes[key] * sizes[key] for key in weights) for passes in (weights, tempered))
        return {key: passes * (before / after) for key, passes in tempered.items()} if after else weights

    def extra_valid_sets(self) -> dict[str, CorpusConfig]:
        return {f"data.valid_sets.{name}": corpus for name, corpus in self.valid_sets.items()}

    def tags(self) -> dict[str, str]:
        """The source tags of the training corpora that have one, by key."""
        return {key: tag for key, corpus in self.corpora().items() if (tag := corpus.source_prefix().rstrip())}

    def valid_corpus(self) -> CorpusConfig:
        """The corpus that the validation pairs come from."""
        return self.valid if self.valid.is_given else self.train


class _NamedCorpora(dict[str, CorpusConfig]):
    """Lets `config.data.mix[name] = pairs` work too."""

    def __setitem__(self, name: str, corpus: Any) -> None:
        super().__setitem__(name, _as_corpus(corpus))


def _as_corpus(value: Any) -> Any:
    return CorpusConfig(pairs=value) if _holds_rows(value) else value


def _holds_rows(value: Any) -> bool:
    """`check_options` rejects the rest. A set's order differs between processes, so its run could not resume."""
    is_flat = isinstance(value, str | bytes | Mapping | set | frozenset) or getattr(value, "ndim", 2) != 2
    return isinstance(value, Iterable) and not is_flat


def default_vocab_size(pairs: int) -> int:
    return 8_000 if pairs < 200_000 else 16_000 if pairs < 1_000_000 else 32_000


def default_batch_tokens(corpus_tokens: int) -> int:
    """A power of two that grows as the square root: small corpora need many updates, and large ones stable updates."""
    return min(max(2 ** round(math.log2(1.5 * math.sqrt(corpus_tokens))), 512), MAX_DEFAULT_BATCH_TOKENS)
