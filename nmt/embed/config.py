"""The options of `nmt-embed`."""

from dataclasses import dataclass, field, replace
from typing import Any

from nmt.data.config import ENCODING_DOC
from nmt.options import option, path_option
from nmt.parallel.config import devices_option

METHODS = ("skipgram", "swivel")
MAX_WINDOW = 255
MAX_SHARD_SIZE = 16_384
_DEFAULT_LR = {"skipgram": 0.025, "rmsprop": 0.1, "adagrad": 0.25}


@dataclass(kw_only=True)
class SkipGramConfig:
    """The options under `skipgram`."""

    negatives: int = option(5, "Negative samples per pair.", low=1, below=1000)
    noise: str = option(
        "unigram",
        "Source of negatives: unigram draws them by count^0.75 for each pair, shared draws them once per batch, and "
        "batch uses the contexts of the batch's other pairs, from at most 8,192 words of text.",
        choices=("unigram", "shared", "batch"),
    )
    batch_size: int | None = option(
        None, "Pairs per batch. Larger batches learn less. Unset: 16 with noise=shared, 65,536 with noise=batch.", low=1
    )
    subsample: float = option(
        1e-3, "Threshold t. A word of frequency f is kept with probability sqrt(t/f) + t/f. 0 is off.", low=0, below=1
    )


@dataclass(kw_only=True)
class SwivelConfig:
    """The options under `swivel`."""

    shards: str | None = path_option(
        None, "Folder for the co-occurrence counts. Without output, only count. Without input, only train."
    )
    shard_size: int = option(
        4096, "Maximum rows and columns of a shard. A step fits one shard.", low=1, below=MAX_SHARD_SIZE + 1
    )
    glove_counts: str | None = path_option(
        None, "The binary output of GloVe's cooccur, shuffled or not, instead of input."
    )
    glove_vocab: str | None = path_option(None, "The matching output of GloVe's vocab_count.")
    spark: bool = option(False, "Count on Apache Spark. Needs nmt[spark] and Java.")
    spark_master: str = option("local[*]", "Spark's master, such as yarn or spark://HOST:7077.")
    optimizer: str = option(
        "rmsprop", "RMSProp with decay 0.1, or the paper's AdaGrad.", choices=("rmsprop", "adagrad")
    )
    weighting: str = option(
        "sqrt", "Loss weight of a count x: sqrt(x), or the paper's 0.1 + 0.25 sqrt(x).", choices=("sqrt", "paper")
    )
    empty_samples: int | None = option(
        None, "Unobserved pairs to sample for each word in a shard, such as 128. Unset: all, which is exact.", low=1
    )


@dataclass(kw_only=True)
class EmbedConfig:
    """The argument of `nmt.fit_vectors`. `input` is one path or a list."""

    input: list[str] | None = path_option(None, "A text file, or a list of them.")
    output: str | None = path_option(None, "File for the vectors: word2vec binary if it ends in .bin, else text.")
    method: str = option("skipgram", "Training method.", choices=METHODS)
    dim: int = option(256, "Vector dimension.", low=1, below=2**14 + 1)
    window: int | None = option(
        None, "Context words on each side. Unset: 5, or 10 for swivel.", low=1, below=MAX_WINDOW + 1
    )
    epochs: int | None = option(None, "Passes over the text or the shards. Unset: 5, or 20 for swivel.", low=1)
    lr: float | None = option(
        None,
        "Initial learning rate, which decays linearly. Unset: 0.025, or 0.1 for rmsprop and 0.25 for adagrad.",
        low=1e-9,
    )
    min_count: int = option(5, "Remove rarer words, before context windows are formed.", low=1)
    max_words: int | None = option(None, "Keep only this many of the most frequent words.", low=2)
    split: str = option(
        "spaces",
        "spaces splits at whitespace, as word2vec does. words also splits off punctuation, and each Chinese, Japanese "
        "or Thai character.",
        choices=("spaces", "words"),
    )
    lowercase: bool = option(False, "Lowercase the text first.")
    tokenizer: str | None = path_option(
        None, "Train on the subwords of this model folder, hub name or SentencePiece file."
    )
    side: str = option("source", "Which vocabulary, if that model has two.", choices=("source", "target"))
    encoding: str = option("utf-8", ENCODING_DOC)
    memory_mb: float = option(
        1024,
        "Memory for exact counting, per task on Spark, plus about 300 bytes per kept word. The rest spills to disk.",
        low=0.01,
    )
    save_minutes: float = option(10, "Minutes between checkpoints.", low=0)
    seed: int = option(1, "Seed for initialization and sampling.", low=0, below=2**63)
    devices: Any = devices_option()
    skipgram: SkipGramConfig = field(default_factory=SkipGramConfig)
    swivel: SwivelConfig = field(default_factory=SwivelConfig)

    def with_defaults(self) -> "EmbedConfig":
        """Return a copy with `input` as a list, and the method's defaults for unset options."""
        is_swivel, paths = self.method == "swivel", self.input or []
        batch_size = self.skipgram.batch_size or {"shared": 16, "batch": 65_536}.get(self.skipgram.noise)
        return replace(
            self,
            input=[str(path) for path in (paths if isinstance(paths, list | tuple) else [paths])],
            window=self.window or (10 if is_swivel else 5),
            epochs=self.epochs or (20 if is_swivel else 5),
            lr=self.lr or _DEFAULT_LR[self.swivel.optimizer if is_swivel else self.method],
            skipgram=replace(self.skipgram, batch_size=batch_size),
        )


@dataclass(kw_only=True)
class EmbedJob(EmbedConfig):
    """The command's options: it can also query and evaluate vectors, newly trained or read from a file."""

    vectors: str | None = path_option(None, "An existing word2vec or GloVe file to query, or to convert to output.")
    neighbours: list[str] | None = option(None, "Print the nearest neighbors of these words, with their cosines.")
    top: int = option(10, "Number of neighbors to print.", low=1)
    similarity: str | None = path_option(
        None, "Print the Spearman correlation of cosines with a file of 'word word score' lines."
    )
    analogies: str | None = path_option(
        None,
        "Print the accuracy on a file of 'a b c d' lines and ': section' headings. An answer is right if d is nearest "
        "to b - a + c among the first 300,000 words, without a, b and c.",
    )
