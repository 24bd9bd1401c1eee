"""The options of `nmt-shortlist`."""

from dataclasses import dataclass
from typing import Any

from nmt.data.config import COLUMNS_DOC, ENCODING_DOC, INPUT_FORMATS
from nmt.decode.config import BEAM_BOUND
from nmt.options import Paths, check_options, option, path_option
from nmt.parallel.config import decoding_precision_option, devices_option


@dataclass(kw_only=True)
class ShortlistConfig:
    model: Paths = path_option(None, "The model or ensemble, as in nmt-translate. Required.")
    input: str | None = path_option(None, "Source text, or a table of pairs. Required.")
    target: str | None = path_option(
        None, "The translations of input, or the same table again. Unset: the model translates input."
    )
    output: str | None = path_option(None, "File to write. Unset: shortlist.safetensors in the model's folder.")
    frequent: int | None = option(
        None, "Number of tokens that all sentences share. Unset: enough to cover 99.7% of held-out text.", low=1
    )
    beam: int | None = option(None, "Beam size for the model's translations. Unset: 4.", low=1, below=BEAM_BOUND)
    source_lang: str | None = option(None, "As in nmt-translate.")
    target_lang: str | None = option(None, "As in nmt-translate. A shortlist serves only its own languages.")
    source_prefix: str = option("", "As in nmt-translate.")
    input_format: str = option("auto", "As in nmt-translate.", choices=INPUT_FORMATS)
    columns: list[Any] | None = option(None, COLUMNS_DOC)
    encoding: str = option("utf-8", ENCODING_DOC)
    devices: Any = devices_option()
    precision: str = decoding_precision_option()
    allow_code: bool = option(False, "As in nmt-translate.")

    def __post_init__(self) -> None:
        check_options(self)
