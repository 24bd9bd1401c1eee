"""The student's size, and its start from the teacher's layers."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from nmt.data.config import NO_TOKENIZER
from nmt.formats.model_folder import WEIGHTS, save_spec
from nmt.formats.stored_model import StoredModel
from nmt.io.lazy_tensors import load_all
from nmt.io.tensors import write_tensors
from nmt.log import log
from nmt.models.base_config import ModelConfig
from nmt.models.config import TransformerConfig, load_preset
from nmt.models.weights import distinct_weights
from nmt.train.config import TrainConfig
from nmt.train.run.folder import RunFolder

_SIZES, _DEPTHS = ("width", "feed_forward", "heads"), ("encoder_layers", "decoder_layers")
_TINY, _BASE = "student_tiny", "student_base"
_LAYER = re.compile(r"(encoder|decoder|neighbours)\.(\d+)(\..*)")


def sized_for(teacher: ModelConfig, student: ModelConfig, overrides: Collection[str]) -> ModelConfig:
    """The recipe's preset is for a small teacher. One that is twice as wide as the base preset gets that instead."""
    tiny, base = load_preset(_TINY).options(), load_preset(_BASE).options()
    is_chosen = not {"model", *(f"model.{key}" for key in _SIZES)}.isdisjoint(overrides)
    is_tiny = isinstance(student, TransformerConfig) and all(getattr(student, key) == tiny[key] for key in _SIZES)
    if is_chosen or not is_tiny or teacher.base.options().get("width", 0) < 2 * base["width"]:
        return student
    log.info(f"The teacher is large, so the student is model={_BASE}.")
    kept = {key for key in _DEPTHS if f"model.{key}" in overrides or getattr(student, key) != tiny[key]}
    return student.replace(**{key: base[key] for key in (*_SIZES, *_DEPTHS) if key not in kept})


def from_layers(config: TrainConfig, teacher: StoredModel, folder: RunFolder) -> TrainConfig:
    """If the sizes agree, make the student a shallower teacher, and write its initial weights for a new run."""
    data, parent, student = config.data, teacher.spec.config, config.model
    has_own_vocabulary = data.tokenizer not in (None, NO_TOKENIZER) or data.vocab_size or not data.joint_vocab
    if config.init or has_own_vocabulary or config.vectors.files():
        return config
    if not (isinstance(parent, TransformerConfig) and isinstance(student, TransformerConfig)):
        return config
    defaults, shape = TransformerConfig().options(), student.shape_options()
    chosen = [key for key in shape if key in _SIZES or (shape[key] != defaults[key] and key not in _DEPTHS)]
    if any(shape[key] != getattr(parent, key) for key in chosen):
        return config
    student = student.replace(**{key: value for key, value in parent.shape_options().items() if key not in _DEPTHS})
    if not folder.checkpoints.paths():
        _write_student(teacher, student, config.seed, folder.teacher_layers)
    return replace(config, model=student, init=str(folder.teacher_layers))


def _write_student(teacher: StoredModel, student: TransformerConfig, seed: int, folder: Path) -> None:
    spec = replace(teacher.spec, config=student, is_huggingface=False, size_limit=None)
    depths = [(getattr(teacher.spec.config, key), getattr(student, key)) for key in _DEPTHS]
    encoder, decoder = (_spaced_layers(*pair) for pair in depths)
    log.info(f"The student starts from the teacher's encoder layers {encoder} and decoder layers {decoder}.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        weights = distinct_weights(spec.build())
    stored = distinct_weights(teacher.spec.build_with(load_all(teacher.open())))
    for name, tensor in weights.items():
        origin = name
        if layer := _LAYER.fullmatch(name):
            origins = decoder if layer[1] == "decoder" else encoder
            if int(layer[2]) >= len(origins):  # a layer that the teacher lacks starts by adding nothing
                weights[name] = torch.zeros_like(tensor) if ".output." in name else tensor
                continue
            origin = f"{layer[1]}.{origins[int(layer[2])]}{layer[3]}"
        weights[name] = stored[origin]
    folder.mkdir(exist_ok=True)
    write_tensors(folder / WEIGHTS, weights)
    save_spec(folder, spec)


def _spaced_layers(available: int, wanted: int) -> list[int]:
    """Evenly spaced layers from the first to the last, as in Shleifer and Rush (2020)."""
    layers: list[int] = np.linspace(0, available - 1, min(available, wanted)).round().astype(int).tolist()
    return layers
