"""The model folder: config.json, the weights and the tokenizers. Nothing in it is pickled."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from nmt.data.tokenizer import Tokenizers
from nmt.errors import UserError, unknown
from nmt.files import parse_versioned, write_json
from nmt.models.base_config import ModelConfig
from nmt.models.config import ARCHITECTURES
from nmt.models.contract import Model
from nmt.models.custom import CustomConfig
from nmt.models.weights import distinct_weights, load_weights, write_tensors
from nmt.options import check_options

FORMAT_VERSION = 2  # 1 lacks "corrects" and the keys for copying, whose defaults mean what it meant
CONFIG = "config.json"
WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class ModelSpec:
    """All of a model but its weights."""

    config: ModelConfig
    tokenizers: Tokenizers
    max_input_length: int  # longer lines are split, because the model has never seen their like
    corrects: bool = False  # its output is its input with edits, so what it leaves alone is kept byte for byte

    def build(self) -> Model:
        source, target = self.tokenizers.source, self.tokenizers.target
        return self.config.build(source.vocabulary, target.vocabulary, self.tokenizers.joint)

    def build_blank(self) -> Model:
        """A model to load weights into. The random ones that it starts with leave the caller's stream alone."""
        with torch.random.fork_rng(devices=[]):
            return self.build()

    def build_with(self, weights: dict[str, torch.Tensor]) -> Model:
        load_weights(model := self.build_blank(), weights)
        return model


def save_model(folder: Path, spec: ModelSpec, model: Model) -> None:
    write_tensors(folder / WEIGHTS, distinct_weights(model))
    description = {
        "format_version": FORMAT_VERSION,
        "architecture": spec.config.architecture,
        "model": spec.config.settings(),
        "tokenizer": spec.tokenizers.save(folder),
        "max_input_length": spec.max_input_length,
        "corrects": spec.corrects,
    }
    write_json(folder / CONFIG, description)  # last: a folder with a config is whole


def load_spec(folder: Path, allow_code: bool = False) -> ModelSpec:
    """Imports nothing. But building a custom model will, so its spec is given out only with `allow_code`."""
    path = folder / CONFIG
    if not path.is_file():
        raise UserError(f"{folder} is not a model folder: it has no {CONFIG}; give the out folder of a training run")
    description = parse_versioned(path.read_bytes(), path, FORMAT_VERSION)
    try:
        if description["architecture"] not in ARCHITECTURES:
            raise unknown(f"architecture in {path}:", str(description["architecture"]), ARCHITECTURES)
        config = ARCHITECTURES[description["architecture"]](**description["model"])
        check_options(config)
        if not allow_code:
            refuse_code(config, folder)
        tokenizers = Tokenizers.load(folder, description["tokenizer"])
        return ModelSpec(config, tokenizers, int(description["max_input_length"]), description.get("corrects") is True)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged: {type(error).__name__}: {error}") from None


def refuse_code(config: ModelConfig, folder: Path) -> None:
    if isinstance(config, CustomConfig):
        raise UserError(
            f"{folder} holds a custom model, and loading it runs the code of {config.target!r}; "
            "if you trust that, add allow_code=true"
        )


def read_weights(folder: Path, model: Model) -> None:
    try:
        load_weights(model, load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise UserError(f"cannot load {folder / WEIGHTS}: {' '.join(str(error).split())[:200]}") from None
