"""From a config to a trained model folder: all that `nmt-train` does."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nmt.data.prepare import check_data, prepare
from nmt.data.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.metrics.scores import Scorer
from nmt.models.config import DEFAULT_PRESET, ModelConfig, load_preset
from nmt.models.folder import ModelSpec, load_spec, read_weights
from nmt.ops.allocator import retain_freed_memory
from nmt.options import check_options
from nmt.parallel.devices import choose_device, choose_dtype
from nmt.train.config import TrainConfig
from nmt.train.run_folder import RunFolder
from nmt.train.trainer import Trainer

_SHORTEST_INPUT_LIMIT = 64  # tokens; below this, splitting a sentence does more harm than its length


def fit(config: TrainConfig) -> Path:
    """Train a model, or resume the run in `config.out`, and return that folder."""
    if not config.out:
        raise UserError("give out=FOLDER, where the model will be saved")
    _check(config)
    device = choose_device(config.devices)
    dtype = choose_dtype(config.precision, device)
    folder = RunFolder(Path(config.out))
    with folder.claimed():
        saved = folder.checkpoints.identity()
        # What the run builds on: its own model once there is one, so that it resumes even if `init` has gone.
        parent_folder = folder.path if folder.has_model else Path(config.init) if config.init else None
        parent = load_spec(parent_folder) if parent_folder else None
        model_config = _inherit(config.model, parent.config) if parent and config.init else config.model
        own_tokenizers = _own_tokenizers(config)
        settings = _settings(config, model_config, own_tokenizers)
        if saved:
            folder.refuse_changes(saved["settings"], settings)
        tokenizers = parent.tokenizers if parent else own_tokenizers
        data = prepare(config.data, folder.prepared, tokenizers, saved["texts"] if saved else None)

        input_limit = max(data.longest_source, parent.max_input_length if parent else _SHORTEST_INPUT_LIMIT)
        spec = ModelSpec(model_config, data.tokenizers, input_limit)
        retain_freed_memory()
        torch.manual_seed(config.seed)
        model = spec.build()
        if config.init and not saved:
            read_weights(Path(config.init), model)
        Trainer(config, spec, model.to(device), dtype, data, folder, {"settings": settings, "texts": data.texts}).run()
    return folder.path


def _check(config: TrainConfig) -> None:
    """Refuse bad settings before the data is read."""
    check_options(config)
    check_data(config.data)
    Scorer("bleu", config.train.valid_tokenize)
    if config.init and config.data.tokenizer:
        raise UserError("init brings its own tokenizer; leave out data.tokenizer")


def _inherit(asked: ModelConfig, parent: ModelConfig) -> ModelConfig:
    """The parent's architecture, with the dropout that this run asks for."""
    shape = parent.shape()
    if asked.shape() not in (shape, load_preset(DEFAULT_PRESET).shape()):
        changes = ", ".join(f"model.{key}={value}" for key, value in shape.items() if asked.shape().get(key) != value)
        raise UserError(f"the model of init has another architecture ({changes}); leave out model to take it as it is")
    return replace(asked, **shape)


def _own_tokenizers(config: TrainConfig) -> Tokenizers | None:
    source = config.data.tokenizer
    return Tokenizers.from_files(source, config.data.target_tokenizer or source) if source else None


def _settings(config: TrainConfig, model: ModelConfig, own_tokenizers: Tokenizers | None) -> dict[str, Any]:
    """What may not change when a run resumes."""
    return {
        "model": model.architecture,
        **{f"model.{key}": value for key, value in model.shape().items()},
        **{
            f"data.{key}": getattr(config.data, key)
            for key in ("vocab_size", "joint_vocab", "max_length", "batch_tokens")
        },
        "data.tokenizer": f"checksum {own_tokenizers.digest()}" if own_tokenizers else None,
        "init": str(Path(config.init)) if config.init else None,
        "seed": config.seed,
    }
