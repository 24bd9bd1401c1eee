"""The model folder: config.json, the weights and the tokenizers. Nothing in it is pickled.

The same functions read a Hugging Face folder. They also take one of a run's checkpoints, for its weights.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import DamagedFileError, UserError, shorten, unknown
from nmt.formats.checkpoints import Checkpoint, CheckpointManager, is_checkpoint
from nmt.formats.huggingface.families import find_family
from nmt.formats.huggingface.files import blame, read_json
from nmt.formats.huggingface.loader import Loader
from nmt.formats.huggingface.lora import Adapter, is_adapter
from nmt.formats.resolve import find_base_model
from nmt.formats.size_limit import SizeLimit
from nmt.formats.usage import Usage
from nmt.io.checksums import file_checksums, read_manifest, verify_files, write_manifest
from nmt.io.files import catch_write_errors
from nmt.io.lazy_tensors import LazyTensor, load_all
from nmt.io.migrations import migrate_model_manifest, migrate_run_identity, migrate_training_state
from nmt.io.tensors import open_tensors, write_tensors
from nmt.log import log
from nmt.models.base_config import ModelConfig
from nmt.models.build import build_model
from nmt.models.config import TransformerConfig, config_from_json
from nmt.models.contract import Model
from nmt.models.custom.code_digest import code_digest
from nmt.models.custom.config import ARCHITECTURES, CustomConfig
from nmt.models.overrides import is_stock
from nmt.models.weights import SkipInit, Unread, distinct_weights, load_weights, match_parameters

FORMAT_VERSION = 5  # io/migrations.py upgrades older ones
FACTORED_VERSION = 6  # only for a model with source factors, which older releases would misread
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_RESTORE = "copy it again, or repeat the nmt-train command of its run, which restores it"
_REWRITE = f"copy it again, or delete {CONFIG} and repeat the nmt-train command of its run"


@dataclass(frozen=True)
class ModelSpec:
    """Everything about a model except its weights."""

    config: ModelConfig
    tokenizers: Tokenizers
    max_input_length: int  # longer inputs are split, because the model was not trained on any
    corrects: bool = False  # a GEC model: text that it does not edit is kept byte for byte
    is_huggingface: bool = False  # its folder has the Hugging Face layout
    usage: Usage = field(default=Usage(), kw_only=True)
    family: str | None = field(default=None, kw_only=True)  # the model_type of the import that it is, or came from
    code_digest: str | None = field(default=None, kw_only=True)  # of a custom model's code at training time
    size_limit: SizeLimit | None = field(default=None, compare=False, kw_only=True)  # if it was read from a folder

    def build(self) -> Model:
        source, target = self.tokenizers.source_vocabulary, self.tokenizers.target.vocabulary
        with self.size_limit.enforce() if self.size_limit else nullcontext():
            return build_model(self.config, source, target, self.tokenizers.joint)

    def build_empty(self) -> Model:
        """Build a model to load weights into, without advancing the caller's RNG."""
        # A custom model may read its parameters in __init__, so it gets real initial values.
        with torch.random.fork_rng(devices=[]), nullcontext() if isinstance(self.config, CustomConfig) else SkipInit():
            return self.build()

    def attach_weights(self, model: Model, weights: dict[str, LazyTensor]) -> Unread:
        """Load the weights, except those that can be read later, as the model moves to its device or backend."""
        if isinstance(self.config, CustomConfig) or not is_stock(model):  # a user's code may keep views of them
            self.warn_if_code_changed(model)
            load_weights(model, load_all(weights))
            return {}
        return match_parameters(model, weights)

    def warn_if_code_changed(self, model: Model) -> None:
        if self.code_digest and code_digest(type(model)) not in (None, self.code_digest):
            log.warning(
                f"The code of {type(model).__name__} has changed since this model was trained, so it may compute "
                "something else now. Put the old code back, or train the model again."
            )

    def build_with(self, weights: dict[str, torch.Tensor]) -> Model:
        load_weights(model := self.build_empty(), weights)
        return model


def save_model(folder: Path, spec: ModelSpec, model: Model) -> None:
    """Write a new model folder, with the weights of `model`."""
    weights, expected = distinct_weights(model), distinct_weights(spec.build_empty())
    shapes = ({(name, tensor.shape) for name, tensor in side.items()} for side in (weights, expected))
    if changed := set.symmetric_difference(*shapes):
        raise UserError(f"the model's {min(changed)[0]} differs from what its class builds; change it in a subclass")
    with catch_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UserError(f"{folder} is not empty; choose a new folder")
    write_tensors(folder / WEIGHTS, weights)
    save_spec(folder, spec)


def save_spec(folder: Path, spec: ModelSpec) -> None:
    """Call this after saving the weights, because config.json marks the folder as complete."""
    tokenizer = spec.tokenizers.save(folder)
    manifest = {
        "format_version": FACTORED_VERSION if spec.tokenizers.factors else FORMAT_VERSION,
        "architecture": spec.config.architecture,
        "model": spec.config.options(),
        "tokenizer": tokenizer,
        "max_input_length": spec.max_input_length,
        "corrects": spec.corrects,
        **asdict(spec.usage),
        **({"family": spec.family} if spec.family else {}),
        **({"code_digest": spec.code_digest} if spec.code_digest else {}),
        "file_checksums": file_checksums(
            folder, [tokenizer[key] for key in ("source", "target", "factors") if key in tokenizer]
        ),
    }
    write_manifest(folder / CONFIG, manifest)


def load_spec(folder: Path, allow_code: bool = False) -> ModelSpec:
    """Read a folder's spec. This runs no user code, but building a custom model does, so that needs `allow_code`."""
    if weights_file(folder) == folder:
        return _load_checkpoint_spec(folder, allow_code)
    if is_adapter(folder):
        return _load_pretrained_spec(folder)
    path = folder / CONFIG
    if not path.is_file():
        if (kept := CheckpointManager(folder).paths()) and (folder / ".." / CONFIG).is_file():
            raise UserError(f"{folder} is not a model folder; name one checkpoint, such as {kept[-1]}")
        raise UserError(f"{folder} is not a model folder: it has no {CONFIG}; give the out folder of a training run")
    try:
        fields = read_json(path)
    except UserError as error:
        raise DamagedFileError(f"{error}; {_REWRITE}") from None
    if "format_version" not in fields and fields.keys() & {"model_type", "architectures"}:  # the Hugging Face layout
        return _load_pretrained_spec(folder)
    hint = f'if you edited it, take out its "checksum" line; else {_REWRITE}'
    manifest = migrate_model_manifest(read_manifest(path, FACTORED_VERSION, hint))
    with blame(path):
        if manifest["architecture"] not in ARCHITECTURES:
            raise unknown(f"architecture in {path}:", str(manifest["architecture"]), ARCHITECTURES)
        config = config_from_json(ARCHITECTURES[manifest["architecture"]], manifest["model"])
        if not allow_code:
            reject_custom_code(config, folder)
        for name in (manifest["tokenizer"][side] for side in ("source", "target")):
            if not (folder / name).is_file():
                raise UserError(f"{folder} lacks the tokenizer {name!r} that its {CONFIG} names; copy the whole folder")
        verify_files(folder, manifest["file_checksums"], _REWRITE)
        tokenizers = Tokenizers.load(folder, manifest["tokenizer"])
        if (max_length := int(manifest["max_input_length"])) < 1:
            raise ValueError(f"max_input_length must be at least 1, not {max_length}")
        usage = Usage.from_json(manifest)
    origin: dict[str, Any] = {key: manifest.get(key) for key in ("family", "code_digest")}
    limit = _size_limit(folder, config)
    return ModelSpec(
        config, tokenizers, max_length, manifest["corrects"] is True, usage=usage, size_limit=limit, **origin
    )


def _open_pretrained(folder: Path) -> Loader:
    adapter = Adapter(folder) if is_adapter(folder) else None
    base = find_base_model(adapter) if adapter else folder
    fields = read_json(base / CONFIG)
    return find_family(fields, base)(base, fields, adapter)


def _load_pretrained_spec(folder: Path) -> ModelSpec:
    loader = _open_pretrained(folder)
    config, tokenizers, max_length, usage = loader.read_spec()
    limit = SizeLimit(loader.folder / CONFIG, [tensor.shape for tensor in loader.stored.values()])
    family = loader.config["model_type"]
    return ModelSpec(config, tokenizers, max_length, is_huggingface=True, usage=usage, family=family, size_limit=limit)


def _load_checkpoint_spec(path: Path, allow_code: bool) -> ModelSpec:
    folder = Path(os.path.normpath(path.parent / ".."))
    if not (folder / CONFIG).is_file():
        raise UserError(
            f"{path} needs the {CONFIG} and the tokenizers of its run; put it back in the run's checkpoints"
        )
    return load_spec(folder, allow_code)


def _read_checkpoint(path: Path, spec: ModelSpec) -> dict[str, torch.Tensor]:
    identity, state = CheckpointManager(path.parent).read(path)
    checkpoint = Checkpoint(migrate_run_identity(identity), migrate_training_state(state))
    settings, shape = checkpoint.identity["settings"], spec.config.shape_options()
    has_same_shape = all(settings.get(f"model.{key}", value) == value for key, value in shape.items())
    if not (has_same_shape and checkpoint.identity["tokenizers"] in (None, spec.tokenizers.digest())):
        raise UserError(f"{path} is from another run than the {CONFIG} above it; put it back in its own run")
    return checkpoint.weights


def weights_file(folder: Path) -> Path:
    return folder if is_checkpoint(folder) and not folder.is_dir() else folder / WEIGHTS


def reject_custom_code(config: ModelConfig, folder: Path) -> None:
    if isinstance(config, CustomConfig):
        raise UserError(
            f"{folder} holds a custom model, and loading it runs the code of {config.target!r}; "
            "if you trust that, add allow_code=true"
        )


def read_tensors(folder: Path, spec: ModelSpec) -> dict[str, torch.Tensor]:
    return load_all(open_weights(folder, spec))


def open_weights(folder: Path, spec: ModelSpec) -> dict[str, LazyTensor]:
    """The weights under our names, and in their stored dtype."""
    if weights_file(folder) == folder:
        return {name: LazyTensor.of(tensor) for name, tensor in _read_checkpoint(folder, spec).items()}
    if spec.is_huggingface:
        assert isinstance(spec.config, TransformerConfig)
        return _open_pretrained(folder).open_weights(spec.config, spec.tokenizers)
    return open_tensors(folder / WEIGHTS, _RESTORE)


@contextmanager
def explain_load_errors(folder: Path) -> Iterator[None]:
    """Turn unreadable or mismatched weights into a UserError."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        raise UserError(f"cannot load {weights_file(folder)}: {shorten(error)}") from None


def _size_limit(folder: Path, config: ModelConfig) -> SizeLimit | None:
    """None if the weights are unreadable: the caller may want only the tokenizers, and `read_tensors` reports it."""
    if isinstance(config, CustomConfig):  # it may create any number of tensors that are not stored
        return None
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            return SizeLimit(folder / CONFIG, [file.get_slice(name).get_shape() for name in file.keys()])  # noqa: SIM118
    except (OSError, SafetensorError):
        return None
