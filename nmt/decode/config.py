"""The keys of `nmt-translate`."""

from dataclasses import dataclass
from typing import Any

from nmt.data.config import ENCODING_DOC
from nmt.errors import UserError
from nmt.options import check_options, option, path_option
from nmt.parallel.config import decoding_precision_option, devices_option

_DEFAULT_BEAM = 4


@dataclass(kw_only=True)
class SearchConfig:
    """The keyword arguments of `Translator.translate`."""

    beam: int | None = option(None, "Hypotheses kept for a sentence; 1 is greedy. Unset: 4, or 1 with draft.", low=1)
    nbest: int = option(1, "Hypotheses returned for each line, at most beam.", low=1)
    length_penalty: float = option(1.0, "A score is the log-probability over length to this power.", low=-10, below=10)
    max_output_length: int | None = option(None, "Most tokens in a translation. Unset: 3 x the source's + 10.", low=1)
    max_input_length: int | None = option(None, "Lines with more tokens are split. Unset: the model's limit.", low=1)
    batch_tokens: int = option(4096, "Padded source tokens in a batch.", low=1)
    batch_size: int | None = option(None, "Most sentences in a batch. Unset: by the device and the beam.", low=1)
    source_prefix: str = option("", "Text put before each source.")
    draft: str = option("none", "source speeds up a corrector's greedy search.", choices=("none", "source"))
    keep_bias: float = option(0.0, "Cost of leaving the source: fewer, surer corrections.", low=-100, below=10_000)
    rounds: int = option(1, "Correct the output again until it stays as it is, up to this many times in all.", low=1)

    def __post_init__(self) -> None:
        check_options(self)
        if self.draft != "none" and max(self.width, self.nbest) > 1:
            raise UserError(f"draft={self.draft} is a greedy search; leave out beam and nbest, or else draft")
        if self.nbest > self.width:
            raise UserError(f"nbest={self.nbest} needs a beam at least as wide; set beam={self.nbest}")

    @property
    def width(self) -> int:
        return self.beam or (_DEFAULT_BEAM if self.draft == "none" else 1)

    @property
    def asks_for_edits(self) -> bool:
        """Whether these keys make sense only if the output is a correction of the input."""
        return self.draft != "none" or self.keep_bias != 0 or self.rounds > 1


@dataclass(kw_only=True)
class TranslateConfig(SearchConfig):
    model: str | None = path_option(None, "The out folder of a training run, or a pretrained model. Required.")
    input: str = path_option("-", "Text to translate, one sentence a line. - is standard input.")
    output: str = path_option("-", "Where translations go. - is standard output.")
    format: str = option(
        "text", "jsonl adds scores, and diff and m2 show a corrector's edits.", choices=("text", "jsonl", "diff", "m2")
    )
    stats: str | None = path_option(None, "A JSON file for the counts of sentences and tokens, and the time taken.")
    encoding: str = option("utf-8", ENCODING_DOC)
    devices: Any = devices_option()
    precision: str = decoding_precision_option()
    allow_code: bool = option(False, "Let the folder of a custom model name a Python class to import.")

    @property
    def asks_for_edits(self) -> bool:
        return super().asks_for_edits or self.format in ("diff", "m2")
