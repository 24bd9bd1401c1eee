"""The keys of `nmt-embed`."""

from dataclasses import dataclass, field, replace
from typing import Any

from nmt.data.config import ENCODING_DOC
from nmt.options import option, path_option
from nmt.parallel.config import devices_option

METHODS = ("skipgram", "swivel")
LONGEST_WINDOW = 255
LARGEST_SHARD = 16_384
_RATES = {"skipgram": 0.025, "rmsprop": 0.1, "adagrad": 0.25}


@dataclass(kw_only=True)
class SkipGramConfig:
    """The keys under `skipgram`."""

    negatives: int = option(5, "Words that each pair is set against.", low=1, below=1000)
    noise: str = option(
        "unigram",
        "Negatives are drawn for each pair, drawn once for a batch, or are the batch's own contexts, shuffled.",
        choices=("unigram", "shared", "batch"),
    )
    batch_size: int | None = option(None, "Pairs in such a batch. Unset: 16 if shared, else 65,536.", low=1)
    subsample: float = option(1e-3, "Words with a larger share of the text are thinned out. 0 is off.", low=0, below=1)


@dataclass(kw_only=True)
class SwivelConfig:
    """The keys under `swivel`."""

    shards: str | None = path_option(
        None, "A folder that keeps the counts. Without output, only count. Without input, train on what it holds."
    )
    shard_size: int = option(4096, "Most words on a side of a shard.", low=1, below=LARGEST_SHARD + 1)
    glove_counts: str | None = path_option(None, "GloVe's binary co-occurrence file, in place of input.")
    glove_vocab: str | None = path_option(None, "The vocabulary file that goes with it.")
    spark: bool = option(False, "Count on Apache Spark. Needs nmt[spark] and Java.")
    spark_master: str = option("local[*]", "Where Spark runs: yarn, spark://HOST:7077 and so on.")
    optimizer: str = option("rmsprop", "The paper has adagrad.", choices=("rmsprop", "adagrad"))
    weighting: str = option(
        "sqrt", "The weight of a count x: its root, or the paper's 0.1 + 0.25 of its root.", choices=("sqrt", "paper")
    )
    empty_samples: int | None = option(
        None, "Empty cells that each word meets in a shard, such as 128. Unset: all, which is exact.", low=1
    )


@dataclass(kw_only=True)
class EmbedConfig:
    """The argument of `nmt.fit_vectors`. `input` is one path or a list."""

    input: list[str] | None = path_option(None, "Plain text, or a list of files. No window crosses a line's end.")
    output: str | None = path_option(None, "The file for the vectors: word2vec's binary if it ends in .bin, else text.")
    method: str = option("skipgram", "How the vectors are learnt.", choices=METHODS)
    dim: int = option(256, "Size of a vector. To start a model, that of its embeddings.", low=1, below=2**14 + 1)
    window: int | None = option(
        None, "Words on each side that are context. Unset: 5, or 10 for swivel.", low=1, below=LONGEST_WINDOW + 1
    )
    epochs: int | None = option(None, "Passes over the text or the shards. Unset: 5, or 20 for swivel.", low=1)
    lr: float | None = option(None, "First rate. Unset: 0.025, or 0.1 for rmsprop and 0.25 for adagrad.", low=1e-9)
    min_count: int = option(5, "Rarer words are left out.", low=1)
    max_words: int | None = option(None, "Keep only this many of the most frequent words.", low=2)
    split: str = option(
        "spaces", "Cut the text at white space, or into words and punctuation marks.", choices=("spaces", "words")
    )
    lowercase: bool = option(False, "Put the text into lower case first.")
    tokenizer: str | None = path_option(None, "Train on the pieces of this model or SentencePiece file, not on words.")
    side: str = option("source", "Whose pieces, if that model has two vocabularies.", choices=("source", "target"))
    encoding: str = option("utf-8", ENCODING_DOC)
    memory_mb: float = option(1024, "Memory for counting, besides the kept words. The rest goes to disk.", low=0.01)
    save_minutes: float = option(10, "Minutes between checkpoints.", low=0)
    seed: int = option(1, "Seeds the first vectors and every draw.", low=0, below=2**63)
    devices: Any = devices_option()
    skipgram: SkipGramConfig = field(default_factory=SkipGramConfig)
    swivel: SwivelConfig = field(default_factory=SwivelConfig)

    def completed(self) -> "EmbedConfig":
        """With `input` as a list, and the method's defaults for the keys that are unset."""
        is_swivel, given = self.method == "swivel", self.input or []
        batch_size = self.skipgram.batch_size or {"shared": 16, "batch": 65_536}.get(self.skipgram.noise)
        return replace(
            self,
            input=[str(path) for path in (given if isinstance(given, list | tuple) else [given])],
            window=self.window or (10 if is_swivel else 5),
            epochs=self.epochs or (20 if is_swivel else 5),
            lr=self.lr or _RATES[self.swivel.optimizer if is_swivel else self.method],
            skipgram=replace(self.skipgram, batch_size=batch_size),
        )


@dataclass(kw_only=True)
class EmbedJob(EmbedConfig):
    """The command can also question vectors: those that it has just trained, or those of a file."""

    vectors: str | None = path_option(None, "A word2vec or GloVe file, in place of training. With output, convert it.")
    neighbours: list[str] | None = option(None, "Print the words nearest to this one, or to each of a list.")
    top: int = option(10, "How many of them.", low=1)
    similarity: str | None = path_option(None, "Print the correlation with a file of two words and a score a line.")
    analogies: str | None = path_option(None, "Print the accuracy on a file of four words a line.")
