"""The keys of `nmt-score`."""

from dataclasses import dataclass

from nmt.data.config import ENCODING_DOC
from nmt.options import option, path_option

TOKENIZE_DOC = "sacrebleu's tokenizer for BLEU, such as 13a, intl, zh, char or none."


@dataclass(kw_only=True)
class ScoreConfig:
    hyp: str = path_option("-", "The translations, one a line. - is standard input.")
    ref: list[str] | None = path_option(None, "A file of references, or several as [a.de,b.de]. Required.")
    metric: str = option("bleu", "What to compute.", choices=("bleu", "chrf"))
    tokenize: str = option("13a", TOKENIZE_DOC)
    lowercase: bool = option(False, "Ignore letter case.")
    format: str = option("text", "How to print the result.", choices=("text", "json"))
    encoding: str = option("utf-8", ENCODING_DOC)
