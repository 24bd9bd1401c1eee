"""Which model a run with `init` trains.

Loading a model's weights into one whose vocabulary has been extended.
"""

import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nmt.data.tokenizers.tokenizer import Tokenizer, Tokenizers
from nmt.errors import UserError
from nmt.formats.model_folder import explain_load_errors, load_spec, read_tensors, reject_custom_code
from nmt.models.base_config import ModelConfig
from nmt.models.config import DEFAULT_PRESET, load_preset, preset_names
from nmt.models.contract import Model
from nmt.models.weights import distinct_weights, load_weights
from nmt.train.config import TrainConfig, recipe_names


def fine_tuning_config(
    asked: ModelConfig, parent: ModelConfig, folder: Path, allow_code: bool, given: Collection[str] = ()
) -> ModelConfig:
    """The architecture of the model in `folder`, with the dropout that this run asks for.

    `given` has the keys that the user has set, which count even where they equal the default.
    """
    if not (differences := _differences(asked, parent)):
        return asked
    typed = {key for key in asked.options() if f"model.{key}" in given}
    # What --cfg job prints sets every key, and chooses nothing.
    has_chosen = not typed.issuperset(asked.shape_options()) and not differences.keys().isdisjoint(
        set(given) - {"model"}
    )
    if has_chosen or not (default := next((model for model in _unchosen() if not _differences(asked, model)), None)):
        named = ", ".join(f"{key}={value}" for key, value in differences.items())
        raise UserError(f"the model of init has another architecture ({named}); leave out model to take it as it is")
    # The default model, or a recipe's, stands for no choice, so the parent's is taken.
    if asked.architecture == parent.architecture:
        return asked.replace(**parent.shape_options())
    if not allow_code:
        reject_custom_code(parent, folder)
    typed &= parent.options().keys() - parent.shape_options().keys()
    chosen = {key: value for key, value in asked.options().items() if key in typed or value != default.options()[key]}
    if strange := chosen.keys() - parent.options().keys():
        raise UserError(f"the {parent.architecture} model of init has no model.{min(strange)}; leave it out")
    return parent.replace(**chosen).with_defaults()


def _unchosen() -> list[ModelConfig]:
    """A recipe's model that has a preset's shape may have been asked for by that preset's name."""
    presets = [load_preset(name) for name in preset_names()]
    models = [TrainConfig.from_recipe(name).model for name in recipe_names()]
    return [load_preset(DEFAULT_PRESET), *(one for one in models if all(_differences(one, other) for other in presets))]


def _differences(asked: ModelConfig, other: ModelConfig) -> dict[str, Any]:
    """The other's keys, where its weights would not fit `asked`."""
    if asked.architecture != other.architecture:
        return {"model": other.architecture}
    ours, theirs = asked.options(), asked.defaults() | other.options()
    return {
        f"model.{key}": theirs.get(key)
        for key in asked.shape_options() | other.shape_options()
        if ours.get(key) != theirs.get(key)
    }


# Of the table's own spread. Fine-tuning moves a row little, so new rows must differ from the start.
_NOISE = 0.5


def load_init_weights(folder: Path, model: Model, tokenizers: Tokenizers) -> None:
    """`tokenizers` are the model's, and may have more pieces than the folder's."""
    spec = load_spec(folder, allow_code=True)  # a spec alone runs no code
    spec.warn_if_code_changed(model)
    tensors, wanted = read_tensors(folder, spec), distinct_weights(model)
    sides = {
        "source": (spec.tokenizers.source, tokenizers.source),
        "target": (spec.tokenizers.target, tokenizers.target),
    }
    generator = torch.Generator().manual_seed(torch.initial_seed())
    for name in [name for name in wanted if name in tensors and tensors[name].shape != wanted[name].shape]:
        for side in ("source", "target") if "source" in name else ("target", "source"):
            old, new = sides[side]
            if (len(tensors[name]), len(wanted[name])) == (old.vocabulary.size, new.vocabulary.size):
                tensors[name] = _grown(tensors[name].float(), _similar_rows(old, new), generator)
    with explain_load_errors(folder):
        load_weights(model, tensors)


def _similar_rows(old: Tokenizer, new: Tokenizer) -> list[int]:
    """For each new piece, the row of its letter without the accent, or else the row that it was read as until now."""
    ids, pieces = {piece: token for token, piece in old.id_to_token().items()}, new.id_to_token()
    added = [pieces[token] for token in range(old.vocabulary.size, new.vocabulary.size)]
    unknown = [(read or [old.vocabulary.pad])[-1] for read in old.encode(added)]
    return [ids.get(unicodedata.normalize("NFD", piece)[0], row) for piece, row in zip(added, unknown, strict=True)]


def _grown(table: Tensor, similar: list[int], generator: torch.Generator) -> Tensor:
    rows = table[similar]
    if table.dim() > 1:
        rows += _NOISE * table.std(0) * torch.randn(rows.shape, generator=generator)
    return torch.cat([table, rows])
