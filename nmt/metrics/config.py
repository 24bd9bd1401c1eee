"""The table of metrics, and the options of `nmt-score`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from nmt.data.config import COLUMNS_DOC, ENCODING_DOC, INPUT_FORMATS
from nmt.options import Paths, named_configs, option, path_option

TOKENIZE_DOC = (
    "sacrebleu's tokenizer for BLEU, such as 13a, intl, zh or char, or none for text that is already tokenized. "
    "Unset: chosen by the references' script."
)
PAIRED_TESTS = {"bootstrap": "bs", "randomization": "ar"}  # with sacrebleu's names


class MetricInfo(NamedTuple):
    label: str
    cls: str  # a subclass of Metric, as a path, so that --help does not wait for sacrebleu
    is_correction: bool = False  # it needs the sources
    is_error_rate: bool = False  # lower is better, and it can exceed 100


METRICS = {
    "bleu": MetricInfo("BLEU", "nmt.metrics.translation:SacrebleuMetric"),
    "chrf": MetricInfo("chrF", "nmt.metrics.translation:SacrebleuMetric"),
    "chrf++": MetricInfo("chrF++", "nmt.metrics.translation:SacrebleuMetric"),
    "ter": MetricInfo("TER", "nmt.metrics.translation:SacrebleuMetric", is_error_rate=True),
    "gleu": MetricInfo("GLEU", "nmt.metrics.corrections:GleuMetric", is_correction=True),
    "m2": MetricInfo("F0.5", "nmt.metrics.corrections:MaxMatchMetric", is_correction=True),
}
CORRECTION_METRICS = tuple(name for name, info in METRICS.items() if info.is_correction)


@dataclass(kw_only=True)
class GroupConfig:
    hyp: list[str] | None = path_option(
        None, "One output for each of the group's runs, as a glob such as 'runs/base-*/test.de', or a list."
    )


@dataclass(kw_only=True)
class ScoreConfig:
    hyp: Paths = path_option(
        "-",
        "File of translations or corrections, as plain text or nmt-translate's jsonl, whose best hypotheses are "
        "scored. - is standard input. A list such as [a.de] or [a.de,b.de] adds 95% confidence intervals, tests the "
        "others against the first, and needs at least two lines. In a list, quote a name that has a comma.",
    )
    groups: dict[str, GroupConfig] = named_configs(
        "Groups of runs to compare, in place of hyp, as in groups.base.hyp='runs/base-*/test.de'. Each gets the mean "
        "and the standard deviation of its runs' scores, and Welch's t-test against the first group."
    )
    ref: list[str] | None = path_option(
        None, "File of references, a list such as [a.de,b.de], a table of pairs or an M2 file. Required."
    )
    src: str | None = path_option(
        None, "The uncorrected text, for gleu and m2, as plain text, a table or an M2 file. Unset: the sources in ref."
    )
    metric: list[str] | None = option(
        None,
        "One metric, or a list such as [bleu,chrf]. m2 is MaxMatch F0.5. ter is an error rate, so lower is better and "
        "it can exceed 100. Unset: bleu, or m2 if ref is an M2 file.",
        choices=tuple(METRICS),
    )
    sentence_level: bool = option(
        False,
        "Print scores for each line instead of the corpus, with the signatures on stderr. A line without a reference "
        "gets nan, or null in JSON. GLEU is smoothed like sentence BLEU and averaged over the references, and "
        "MaxMatch uses the line's best annotator.",
    )
    by_type: bool = option(False, "Add m2's precision, recall and F0.5 for each error type. In JSON, they are types.")
    tokenize: str | None = option(None, f"{TOKENIZE_DOC} It also applies to gleu and m2.")
    lowercase: bool = option(False, "Ignore case in BLEU and chrF. TER always ignores it.")
    join_subwords: bool | None = option(
        None,
        "Join subword-nmt's @@ and SentencePiece's pieces into words before scoring. Unset: in each file that looks "
        "segmented.",
    )
    paired_test: str = option(
        "bootstrap",
        "Significance test for a list of systems: sacrebleu's --paired-bs with 1,000 samples, or its --paired-ar with "
        "10,000.",
        choices=tuple(PAIRED_TESTS),
    )
    format: str = option(
        "text",
        "json prints an object with metric, score, signature and summary. A list of systems gives signature and "
        "systems, each of which adds hyp, interval and p_value (null for the baseline). Groups give signature, test "
        "and groups, each with name, mean, std, difference, p_value and runs. Several metrics give a list of objects. "
        "sentence_level gives one object per line, keyed by metric.",
        choices=("text", "json"),
    )
    input_format: str = option(
        "auto",
        "Whether ref and src are tables of pairs or plain text. auto detects CSV and JSON Lines by their content, "
        "but TSV only by a name that ends in .tsv, because a sentence may contain tabs.",
        choices=INPUT_FORMATS,
    )
    columns: list[Any] | None = option(None, COLUMNS_DOC)
    encoding: str = option("utf-8", ENCODING_DOC)
