"""The options of `nmt-clean`."""

from dataclasses import dataclass, field
from typing import Any

from nmt.data.config import COLUMNS_DOC, ENCODING_DOC
from nmt.options import Paths, option, path_option

# In the order in which they apply. Pairs that are malformed or empty could not be trained on, so they always go.
RULES = ("overlap", "mojibake", "markup", "copy", "language", "misaligned", "truncated", "duplicate")


@dataclass(kw_only=True)
class InputConfig:
    path: str | None = path_option(None, "A TSV, CSV, JSON Lines, M2 or TMX file, or - for standard input.")
    src: str | None = path_option(None, "Source text, one sentence per line, instead of path.")
    tgt: str | None = path_option(None, "Target text, line-aligned with src.")
    columns: list[Any] | None = option(None, COLUMNS_DOC)
    encoding: str = option("utf-8", ENCODING_DOC)
    pairs: list[Any] | None = field(
        default=None, repr=False, metadata={"doc": "Pairs of texts.", "is_python_only": True}
    )


@dataclass(kw_only=True)
class CleanConfig:
    data: InputConfig = field(default_factory=InputConfig)
    source_lang: str | None = option(None, "Language of the sources. Unset: detected.")
    target_lang: str | None = option(None, "Language of the targets. Unset: detected.")
    output: str = path_option("-", "TSV file for the pairs that are kept, or - for standard output.")
    rejected: str | None = path_option(None, "TSV file for the others, each with its reason and line number.")
    test_sets: Paths = path_option(
        None, "UTF-8 files of text or of pairs, one or a list. A pair that shares a side with them is rejected."
    )
    skip: list[str] | None = option(None, "Rules to switch off.", choices=RULES)
    workers: int | None = option(None, "Processes that apply the rules. Unset: one for each core, up to 8.", low=1)
    model: str | None = path_option(None, "A translation model, to score the pairs that pass the rules.")
    min_score: float | None = option(
        None, "With model, reject pairs with a lower log-probability per token. Unset: chosen from a sample."
    )
    source_prefix: str = option("", "With model, text to put before each source, such as a tag or T5's task.")
    devices: Any = option("auto", "With model, where it runs, as in nmt-translate.")
