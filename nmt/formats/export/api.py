"""`nmt.export`, which `nmt-export` calls too."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from nmt.errors import UserError
from nmt.formats.export.config import ExportConfig, cannot_express
from nmt.formats.export.ctranslate2_model import write_ctranslate2
from nmt.formats.export.transformers_model import write_transformers
from nmt.formats.model_folder import ModelSpec, explain_load_errors, load_spec, read_tensors
from nmt.formats.resolve import find_model
from nmt.io.files import catch_write_errors
from nmt.log import log
from nmt.models.config import TransformerConfig
from nmt.models.custom.config import CustomConfig
from nmt.models.transformer import Transformer

_WRITERS = {"transformers": write_transformers, "ctranslate2": write_ctranslate2}
_MAX_LISTED = 3


def export(model: str | Path, out: str | Path, *, format: str, precision: str = "fp32") -> Path:
    """Write `model` for "transformers" or "ctranslate2" into the new folder `out`, and return that."""
    ExportConfig(model=model, out=out, format=format, precision=precision)  # type: ignore[arg-type]  # validates them
    if not (model and out and format):
        raise UserError("give model=FOLDER, format=transformers or format=ctranslate2, and out=NEW_FOLDER")
    destination = Path(os.path.realpath(out))
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"out={out} exists, and is not an empty folder; choose another out")
    folder = find_model(model)
    spec = load_spec(folder, allow_code=True)  # a spec runs no code
    _check_model(spec, format, precision)
    with explain_load_errors(folder):
        built = spec.build_with(read_tensors(folder, spec)).requires_grad_(False)
    with catch_write_errors(out):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".nmt-export-", dir=destination.parent) as scratch:
            (written := Path(scratch, "model")).mkdir()
            _WRITERS[format](written, spec, cast(Transformer, built), precision)
            _move(written, destination)
    log.info(f"Wrote {out}.{_describe_input(spec)}")
    return Path(out)


def _check_model(spec: ModelSpec, format: str, precision: str) -> None:
    if not isinstance(config := spec.config, TransformerConfig):
        is_custom = isinstance(config, CustomConfig)
        raise cannot_express(format, "a custom model" if is_custom else f"the {config.architecture} architecture")
    if config.copy:
        raise cannot_express(format, "a copy head (model.copy=true)")
    if spec.tokenizers.factors:
        raise cannot_express(format, "nmt's source factors")
    if precision == "fp16" and not config.fits_fp16:
        raise UserError("this model overflows precision=fp16; choose bf16")


def _move(written: Path, destination: Path) -> None:
    """An existing folder stays, since it may be a mount point or the current one. config.json marks it as complete."""
    if not destination.exists():
        written.rename(destination)
        return
    for path in sorted(written.iterdir(), key=lambda path: path.name == "config.json"):
        shutil.move(path, destination)


def _describe_input(spec: ModelSpec) -> str:
    if not (tags := spec.usage.tags) or "" in tags:
        return ""
    listed = ", ".join(f'"{tag}"' for tag in tags[:_MAX_LISTED]) + " and so on" * (len(tags) > _MAX_LISTED)
    return f" Start each source with {'one of ' * (len(tags) > 1)}{listed}."
