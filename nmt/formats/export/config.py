"""The options of `nmt-export`."""

from dataclasses import dataclass

from nmt.errors import UserError
from nmt.options import check_options, option, path_option

FORMATS = {"transformers": "transformers", "ctranslate2": "CTranslate2"}  # and their names in messages


@dataclass(kw_only=True)
class ExportConfig:
    model: str | None = path_option(None, "A model folder, one of its checkpoints, or a pretrained model. Required.")
    format: str | None = option(None, "The library that will read the model. Required.", choices=tuple(FORMATS))
    out: str | None = path_option(None, "A new or empty folder for the exported model. Required.")
    precision: str = option(
        "fp32", "Type of the stored weights. int8 is for ctranslate2.", choices=("fp32", "fp16", "bf16", "int8")
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.precision == "int8" and self.format == "transformers":
            raise UserError("format=transformers cannot store precision=int8; choose fp32, fp16 or bf16")


def cannot_express(format: str, what: str) -> UserError:
    return UserError(f"{FORMATS[format]} cannot express {what}, so this model cannot be exported with format={format}")
