"""The keys of `nmt-score`."""

from dataclasses import dataclass
from typing import Any

from nmt.data.config import ENCODING_DOC
from nmt.io.input_format import COLUMNS_DOC, INPUT_FORMATS
from nmt.options import Paths, option, path_option

TOKENIZE_DOC = (
    "sacrebleu's tokenizer for BLEU, such as 13a, intl, zh, char or none. Unset, the references' script chooses it."
)
CORRECTION_METRICS = ("gleu", "m2")
PAIRED_TESTS = {"bootstrap": "bs", "randomization": "ar"}  # with sacrebleu's names


@dataclass(kw_only=True)
class ScoreConfig:
    hyp: Paths = path_option(
        "-",
        "The translations or corrections, one a line. - is standard input. A list, as [a.de] or [a.de,b.de], adds a "
        "95% confidence interval for each, and tests the others against the first.",
    )
    ref: list[str] | None = path_option(
        None, "A file of references, several as [a.de,b.de], a table of pairs or an M2 file. Required."
    )
    src: str | None = path_option(None, "The text before correction, for gleu and m2, unless ref has it.")
    metric: list[str] | None = option(
        None,
        "One metric, or several as [bleu,chrf]. m2 is MaxMatch's F0.5. Unset, it is bleu, or m2 if ref is an M2 file.",
        choices=("bleu", "chrf", "chrf++", "ter", *CORRECTION_METRICS),
    )
    sentence_level: bool = option(False, "Print a score for each line, in place of one for the whole file.")
    tokenize: str | None = option(None, TOKENIZE_DOC)
    lowercase: bool = option(False, "Ignore letter case.")
    paired_test: str = option("bootstrap", "What gives the p-values for a list.", choices=tuple(PAIRED_TESTS))
    format: str = option("text", "How to print the result.", choices=("text", "json"))
    input_format: str = option(
        "auto", "Whether ref and src are tables of pairs, or each whole line is a sentence.", choices=INPUT_FORMATS
    )
    columns: list[Any] | None = option(None, COLUMNS_DOC)
    encoding: str = option("utf-8", ENCODING_DOC)
