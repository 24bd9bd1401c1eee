"""Fine-tuning (`init`): choosing the architecture, and loading the weights."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.formats.model_folder import ModelSpec, explain_load_errors, load_spec, read_tensors, reject_custom_code
from nmt.models.base_config import ModelConfig
from nmt.models.config import DEFAULT_PRESET, load_preset, preset_names
from nmt.models.contract import Model
from nmt.models.weights import distinct_weights, load_weights
from nmt.train.config import TrainConfig, recipe_names
from nmt.train.vocabulary_growth import grow_tables


def choose_model(
    config: TrainConfig, parent: ModelSpec | None, folder: Path | None, overrides: Collection[str]
) -> ModelConfig:
    """Return the model to train. `parent`, in `folder`, is that of `init`, or the run's own once it has one."""
    if not (parent and config.init):
        return config.model
    return fine_tuning_config(config.model, parent.config, Path(config.init), config.allow_code, overrides)


def fine_tuning_config(
    requested: ModelConfig, parent: ModelConfig, folder: Path, allow_code: bool, overrides: Collection[str] = ()
) -> ModelConfig:
    """Return the architecture of the `parent` model in `folder`, with this run's dropout.

    `overrides` names the options that the user set. They count as a choice even if they equal the default.
    """
    if not (mismatches := _mismatches(requested, parent)):
        return requested
    explicit = {key for key in requested.options() if f"model.{key}" in overrides}
    # A config printed by --cfg job sets every option, which is not a choice of architecture.
    is_explicit = not explicit.issuperset(requested.shape_options()) and mismatches.keys() & ({*overrides} - {"model"})
    if is_explicit or not (default := _matching_default(requested)):
        details = ", ".join(f"{key}={value}" for key, value in mismatches.items())
        raise UserError(f"the model of init has another architecture ({details}); leave out model to take it as it is")
    # The user did not choose a model, so use the parent's.
    if requested.architecture == parent.architecture:
        return requested.replace(**parent.shape_options())
    if not allow_code:
        reject_custom_code(parent, folder)
    explicit &= parent.options().keys() - parent.shape_options().keys()
    options, defaults = requested.options(), default.options()
    chosen = {key: value for key, value in options.items() if key in explicit or value != defaults[key]}
    if unknown_options := chosen.keys() - parent.options().keys():
        raise UserError(f"the {parent.architecture} model of init has no model.{min(unknown_options)}; leave it out")
    return parent.replace(**chosen).with_defaults()


def _matching_default(requested: ModelConfig) -> ModelConfig | None:
    """Find the default or recipe model with this shape. A recipe's does not count if a user can name it as a preset."""
    presets = [load_preset(name) for name in preset_names()]
    models = [TrainConfig.from_recipe(name).model for name in recipe_names()]
    unnamed = [model for model in models if all(_mismatches(model, preset) for preset in presets)]
    return next((model for model in (load_preset(DEFAULT_PRESET), *unnamed) if not _mismatches(requested, model)), None)


def _mismatches(requested: ModelConfig, other: ModelConfig) -> dict[str, Any]:
    """Return the options of `other` that make its weights incompatible with `requested`."""
    if requested.architecture != other.architecture:
        return {"model": other.architecture}
    ours, theirs = requested.options(), requested.defaults() | other.options()
    keys = requested.shape_options() | other.shape_options()
    return {f"model.{key}": theirs.get(key) for key in keys if ours.get(key) != theirs.get(key)}


def load_init_weights(folder: Path, model: Model, tokenizers: Tokenizers) -> None:
    """Load the weights in `folder`. `tokenizers` belong to `model`, and may have more tokens than the folder's."""
    spec = load_spec(folder, allow_code=True)  # loading a spec runs no code
    spec.warn_if_code_changed(model)
    tensors = grow_tables(read_tensors(folder, spec), distinct_weights(model), spec.tokenizers, tokenizers)
    with explain_load_errors(folder):
        load_weights(model, tensors)
