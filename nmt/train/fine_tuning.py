"""Which model a run with `init` trains."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from nmt.errors import UserError
from nmt.models.base_config import ModelConfig
from nmt.models.config import DEFAULT_PRESET, load_preset, preset_names
from nmt.models.folder import refuse_code
from nmt.train.config import TrainConfig
from nmt.train.recipes import recipe_names


def inherit(
    asked: ModelConfig, parent: ModelConfig, folder: Path, allow_code: bool, given: Collection[str] = ()
) -> ModelConfig:
    """The architecture of the model in `folder`, with the dropout that this run asks for.

    `given` has the keys that the user has set, which count even where they equal the default.
    """
    if not (differences := _differences(asked, parent)):
        return asked
    typed = {key for key in asked.settings() if f"model.{key}" in given}
    # What --cfg job prints sets every key, and chooses nothing.
    has_chosen = not typed.issuperset(asked.shape()) and not differences.keys().isdisjoint(set(given) - {"model"})
    if has_chosen or not (default := next((model for model in _unchosen() if not _differences(asked, model)), None)):
        named = ", ".join(f"{key}={value}" for key, value in differences.items())
        raise UserError(f"the model of init has another architecture ({named}); leave out model to take it as it is")
    # The default model, or a recipe's, stands for no choice, so the parent's is taken.
    if asked.architecture == parent.architecture:
        return asked.changed(**parent.shape())
    if not allow_code:
        refuse_code(parent, folder)
    typed &= parent.settings().keys() - parent.shape().keys()
    chosen = {key: value for key, value in asked.settings().items() if key in typed or value != default.settings()[key]}
    if strange := chosen.keys() - parent.settings().keys():
        raise UserError(f"the {parent.architecture} model of init has no model.{min(strange)}; leave it out")
    return parent.changed(**chosen).completed()


def _unchosen() -> list[ModelConfig]:
    """A recipe's model that has a preset's shape may have been asked for by that preset's name."""
    presets = [load_preset(name) for name in preset_names()]
    models = [TrainConfig.from_recipe(name).model for name in recipe_names()]
    return [load_preset(DEFAULT_PRESET), *(one for one in models if all(_differences(one, other) for other in presets))]


def _differences(asked: ModelConfig, other: ModelConfig) -> dict[str, Any]:
    """The other's keys, where its weights would not fit `asked`."""
    if asked.architecture != other.architecture:
        return {"model": other.architecture}
    ours, theirs = asked.settings(), asked.defaults() | other.settings()
    return {
        f"model.{key}": theirs.get(key) for key in asked.shape() | other.shape() if ours.get(key) != theirs.get(key)
    }
