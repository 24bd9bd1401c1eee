"""The model folder: config.json, the weights and the tokenizers. Nothing in it is pickled.

A pretrained checkpoint in the Hugging Face layout is read through the same calls.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import DamagedFileError, UserError, unknown
from nmt.formats.huggingface.files import read_json, reading
from nmt.formats.huggingface.loader import read_checkpoint
from nmt.formats.huggingface.weights import renamed
from nmt.formats.size_limit import Allowance
from nmt.formats.usage import Usage
from nmt.io.checksums import file_checksums, read_manifest, verify_files, write_manifest
from nmt.io.tensors import load_tensors
from nmt.log import log
from nmt.models.base_config import ModelConfig
from nmt.models.build import build_model
from nmt.models.config import ARCHITECTURES, TransformerConfig, config_from_json
from nmt.models.contract import Model
from nmt.models.custom.code_digest import code_digest
from nmt.models.custom.config import CustomConfig
from nmt.models.weights import SkipInit, assign_weights, load_weights

# 1 lacks "corrects" and the keys for copying, and 2 those for pretrained models. Their defaults mean what it meant.
# 3 has no rotary positions, and 4 none of the keys of Usage and no checksums.
FORMAT_VERSION = 5
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_RESTORE = "copy it again, or repeat the nmt-train command of its run, which restores it"
_REWRITE = f"copy it again, or delete {CONFIG} and repeat the nmt-train command of its run"


@dataclass(frozen=True)
class ModelSpec:
    """All of a model but its weights."""

    config: ModelConfig
    tokenizers: Tokenizers
    max_input_length: int  # longer lines are split, because the model has never seen their like
    corrects: bool = False  # its output is its input with edits, so what it leaves alone is kept byte for byte
    is_huggingface: bool = False  # its folder has the Hugging Face layout
    usage: Usage = field(default=Usage(), kw_only=True)
    code_digest: str | None = field(default=None, kw_only=True)  # of a custom model, as it was trained
    allowance: Allowance | None = field(default=None, compare=False, kw_only=True)  # if it was read from a folder

    def build(self) -> Model:
        source, target = self.tokenizers.source, self.tokenizers.target
        with self.allowance.building() if self.allowance else nullcontext():
            return build_model(self.config, source.vocabulary, target.vocabulary, self.tokenizers.joint)

    def build_empty(self) -> Model:
        """A model to load weights into. Building it leaves the caller's random stream alone."""
        with torch.random.fork_rng(devices=[]), nullcontext() if self._is_custom else SkipInit():
            return self.build()

    def attach_weights(self, model: Model, weights: dict[str, torch.Tensor]) -> set[int]:
        """Load the weights, without a copy if that is safe. Returns what `clone_assigned_weights` takes."""
        if self._is_custom:
            self.warn_if_code_changed(model)
            load_weights(model, weights)
            return set()
        return assign_weights(model, weights)

    def warn_if_code_changed(self, model: Model) -> None:
        if self.code_digest and code_digest(type(model)) not in (None, self.code_digest):
            log.warning(
                f"The code of {type(model).__name__} has changed since this model was trained, so it may compute "
                "something else now. Put the old code back, or train the model again."
            )

    @property
    def _is_custom(self) -> bool:
        """Users' code may read its parameters as it builds them, or keep views of them."""
        return isinstance(self.config, CustomConfig)

    def build_with(self, weights: dict[str, torch.Tensor]) -> Model:
        load_weights(model := self.build_empty(), weights)
        return model


def save_spec(folder: Path, spec: ModelSpec) -> None:
    """After the weights, since a folder with a config is taken for whole."""
    tokenizer = spec.tokenizers.save(folder)
    description = {
        "format_version": FORMAT_VERSION,
        "architecture": spec.config.architecture,
        "model": spec.config.options(),
        "tokenizer": tokenizer,
        "max_input_length": spec.max_input_length,
        "corrects": spec.corrects,
        **asdict(spec.usage),
        **({"code_digest": spec.code_digest} if spec.code_digest else {}),
        "file_checksums": file_checksums(folder, (tokenizer["source"], tokenizer["target"])),
    }
    write_manifest(folder / CONFIG, description)


def _is_pretrained(description: dict[str, Any]) -> bool:
    return "format_version" not in description and not description.keys().isdisjoint({"model_type", "architectures"})


def load_spec(folder: Path, allow_code: bool = False) -> ModelSpec:
    """Imports nothing. But building a custom model will, so its spec is given out only with `allow_code`."""
    path = folder / CONFIG
    if not path.is_file():
        raise UserError(f"{folder} is not a model folder: it has no {CONFIG}; give the out folder of a training run")
    try:
        given = read_json(path)
    except UserError as error:
        raise DamagedFileError(f"{error}; {_REWRITE}") from None
    if _is_pretrained(given):
        return _checkpoint_spec(folder, given)
    description = read_manifest(
        path, FORMAT_VERSION, f'if you edited it, take out its "checksum" line; else {_REWRITE}'
    )
    with reading(path):
        if description["architecture"] not in ARCHITECTURES:
            raise unknown(f"architecture in {path}:", str(description["architecture"]), ARCHITECTURES)
        config = config_from_json(ARCHITECTURES[description["architecture"]], description["model"])
        if not allow_code:
            reject_custom_code(config, folder)
        for name in (description["tokenizer"][side] for side in ("source", "target")):
            if not (folder / name).is_file():
                raise UserError(f"{folder} lacks the tokenizer {name!r} that its {CONFIG} names; copy the whole folder")
        verify_files(folder, description.get("file_checksums", {}), _REWRITE)
        tokenizers = Tokenizers.load(folder, description["tokenizer"])
        if (longest := int(description["max_input_length"])) < 1:
            raise ValueError(f"max_input_length must be at least 1, not {longest}")
        usage = Usage.from_json(description)
    corrects, digest = description.get("corrects") is True, description.get("code_digest")
    allowance = _allowance(folder, config)
    return ModelSpec(config, tokenizers, longest, corrects, usage=usage, code_digest=digest, allowance=allowance)


def _checkpoint_spec(folder: Path, given: dict[str, Any]) -> ModelSpec:
    config, tokenizers, longest, usage, shapes = read_checkpoint(folder, given)
    allowance = Allowance.for_weights(folder / CONFIG, shapes)
    return ModelSpec(config, tokenizers, longest, is_huggingface=True, usage=usage, allowance=allowance)


def _allowance(folder: Path, config: ModelConfig) -> Allowance | None:
    """None without readable weights. The tokenizers alone may be wanted, and `read_tensors` explains the fault."""
    if isinstance(config, CustomConfig):  # users' code may make any masks and tables that are not stored
        return None
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
    except (OSError, SafetensorError):
        return None
    return Allowance.for_weights(folder / CONFIG, shapes)


def reject_custom_code(config: ModelConfig, folder: Path) -> None:
    if isinstance(config, CustomConfig):
        raise UserError(
            f"{folder} holds a custom model, and loading it runs the code of {config.target!r}; "
            "if you trust that, add allow_code=true"
        )


def read_tensors(folder: Path, spec: ModelSpec) -> dict[str, torch.Tensor]:
    """The weights under our names, in the type that they are stored in, and mapped from disk wherever they can be."""
    if spec.is_huggingface:
        assert isinstance(spec.config, TransformerConfig)
        source, target = spec.tokenizers.source.vocabulary, spec.tokenizers.target.vocabulary
        return renamed(folder, spec.config, (source.size, target.size), spec.tokenizers.joint)
    return load_tensors(folder / WEIGHTS, _RESTORE)[0]


def read_weights(folder: Path, model: Model) -> None:
    """Copy the weights into a model that has been built."""
    tensors = read_tensors(folder, load_spec(folder, allow_code=True))  # a spec alone runs no code
    with explain_load_errors(folder):
        load_weights(model, tensors)


@contextmanager
def explain_load_errors(folder: Path) -> Iterator[None]:
    """Explains weights that cannot be read, or that do not fit the model."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        raise UserError(f"cannot load {folder / WEIGHTS}: {' '.join(str(error).split())[:200]}") from None
