"""The architecture of a run with `init`: that of its parent model, with the changes that the user asks for."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from nmt.errors import UserError, describe_changes
from nmt.formats.model_folder import ModelSpec, reject_custom_code
from nmt.log import log
from nmt.models.base_config import ModelConfig
from nmt.models.config import DEFAULT_PRESET, TransformerConfig, load_preset, preset_names
from nmt.models.custom.config import TARGET_KEY, CustomConfig
from nmt.options import check_options
from nmt.train.config import TrainConfig, recipe_names
from nmt.train.init.weights import check_init_weights

_ADDITIVE = {"copy", "encoder_layers", "decoder_layers"}  # they leave the meaning of the other weights as it was


def choose_model(
    config: TrainConfig, parent: ModelSpec | None, folder: Path | None, overrides: Collection[str]
) -> ModelConfig:
    """Return the model to train. `parent`, in `folder`, is that of `init`, or the run's own once it has one.

    `overrides` names the options that the user set. They count as a choice even if they equal the default.
    """
    requested: ModelConfig = config.model
    if not (parent and folder and config.init):
        return requested.with_defaults()
    is_new_run = folder != Path(str(config.out))
    if isinstance(requested, CustomConfig):
        model: ModelConfig = requested.replace(**_inherited_options(requested, parent.config) | requested.arguments)
    else:
        model = _with_parent_architecture(requested, parent.config, overrides)
        if not config.allow_code:
            reject_custom_code(model, Path(config.init))
    check_options(model := model.with_defaults(), "model.")
    if is_new_run:
        _check_changes(requested, model, parent, folder)
    return model


def _inherited_options(requested: CustomConfig, parent: ModelConfig) -> dict[str, Any]:
    """The parent's sizes that the class takes. What the class itself chooses beats a built-in parent."""
    options, defaults = parent.shape_options(), TransformerConfig().options()
    if options.get(TARGET_KEY) == requested.target:
        return options
    takes = {key for key, value in requested.implied_options().items() if value == defaults[key]}
    takes |= requested.own_parameters().keys() if isinstance(parent, CustomConfig) else set()
    return {key: value for key, value in options.items() if key in takes}


def _with_parent_architecture(requested: ModelConfig, parent: ModelConfig, overrides: Collection[str]) -> ModelConfig:
    options, shape = requested.options(), requested.shape_options().keys()
    explicit = {key for key in options if f"model.{key}" in overrides}
    if explicit >= shape:  # a whole config, from run.yaml or --cfg job: either a default, or chosen as it is
        if requested.architecture == parent.architecture and not _matching_default(requested, set()):
            return requested
        explicit -= shape
    if not (mismatches := _mismatches(requested, parent)):
        return requested
    default = _matching_default(requested, ignored=explicit | {"copy"} if options["copy"] else explicit)
    if not default:  # the user chose a whole model
        if mismatches.keys() <= _ADDITIVE | explicit:
            return requested
        details = ", ".join(f"{_option(key)}={value}" for key, value in mismatches.items())
        raise UserError(
            f"the model of init has another architecture ({details}); leave out model to take it as it is, and set "
            "only the model.* options to change"
        )
    defaults = default.options()
    chosen = {key: value for key, value in options.items() if key in explicit or value != defaults[key]}
    if requested.architecture == parent.architecture:
        return requested.replace(**parent.shape_options() | chosen)
    chosen = {key: value for key, value in chosen.items() if key in parent.options() or value != defaults[key]}
    if unknown_options := chosen.keys() - parent.options().keys():
        raise UserError(f"the {parent.architecture} model of init has no model.{min(unknown_options)}; leave it out")
    return parent.replace(**chosen)


def _matching_default(requested: ModelConfig, ignored: set[str]) -> ModelConfig | None:
    """Find the default or recipe model with this shape. A recipe's does not count if a user can name it as a preset."""
    presets = [load_preset(name) for name in preset_names()]
    models = [TrainConfig.from_recipe(name).model for name in recipe_names()]
    unnamed = [model for model in models if all(_mismatches(model, preset) for preset in presets)]
    defaults = (load_preset(DEFAULT_PRESET), *unnamed)
    return next((model for model in defaults if _mismatches(requested, model).keys() <= ignored), None)


def _mismatches(requested: ModelConfig, other: ModelConfig) -> dict[str, Any]:
    """Return the options of `other` that give it other weights than `requested`."""
    if requested.architecture != other.architecture:
        return {"": other.architecture}
    ours, theirs = requested.options(), other.options()
    return {key: theirs[key] for key in requested.shape_options() if ours[key] != theirs[key]}


def _option(key: str) -> str:
    return f"model.{key}".rstrip(".")


def _check_changes(requested: ModelConfig, model: ModelConfig, parent: ModelSpec, folder: Path) -> None:
    """Refuse a model that init does not fit, before the data is read. Say where else the two differ."""
    before, after = parent.config.shape_options(), model.shape_options() | model.base.shape_options()
    changed = [key for key in before if key in after and before[key] != after[key] and key != TARGET_KEY]
    changes = describe_changes(*({_option(key): side[key] for key in changed} for side in (before, after)))
    if requested.options().get("copy") and not after.get("copy", True):
        log.warning("The recipe's copy head is left out, since init has none. model.copy=true adds one.")
    if changed or isinstance(model, CustomConfig):
        try:
            check_init_weights(folder, parent, replace(parent, config=model, size_limit=None).build_empty())
        except UserError as error:
            raise UserError(f"{changes}, so {error}" if changes else str(error)) from None
    if "heads" in changed:  # the tensors would have the same shapes, and be split into other heads
        raise UserError(f"the weights of init are for model.heads={before['heads']}; leave out model.heads")
    if changed:
        (log.info if _ADDITIVE.issuperset(changed) else log.warning)(f"The model differs from init: {changes}.")
