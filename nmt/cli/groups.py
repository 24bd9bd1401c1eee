"""Keys such as model.* and optim.*, which depend on what is chosen for their group."""

from collections.abc import Sequence
from dataclasses import Field, is_dataclass
from typing import Any

from hydra import compose
from omegaconf import DictConfig, OmegaConf

from nmt.cli.command import RECIPE_KEY, Command
from nmt.errors import UserError, unknown
from nmt.models.custom import TARGET_KEY
from nmt.options import walk_options

# The primary configs. In the open one, a group that takes a _target_ starts with no schema and no keys.
JOB, OPEN_JOB = "_job", "_open_job"


def section(argument: str) -> str:
    """model, for model.width=8 or model=lstm."""
    return _key(argument).partition(".")[0]


def group_keys(command: Command) -> list[str]:
    """The keys of every choice in every group."""
    schemas = [(name, schema) for name, group in command.groups.items() for schema in group.schemas.values()]
    return [key for name, schema in schemas for key in _options(name, schema())]


def compose_job(command: Command, overrides: Sequence[str], other_keys: list[str]) -> tuple[DictConfig, list[str]]:
    """One job's config, and its overrides as they were understood."""
    if not command.groups:  # the first pass, which finds what each group holds, would only delay the start
        return compose(JOB, list(overrides)), list(overrides)
    in_groups = [one for one in overrides if section(one) in command.groups and "." in _key(one)]
    undone = _undo_recipe(command, overrides)
    chosen = compose(OPEN_JOB, [*(one for one in overrides if one not in in_groups), *undone])
    options: dict[str, Field[Any]] = {}
    custom_groups = set()
    for name in command.groups:
        if not isinstance(node := chosen[name], DictConfig):
            raise UserError(f"in a config file, {name} holds keys; choose one by `defaults: [override /{name}: NAME]`")
        given = [f"{name}.{key!s}" for key in node] + [_key(one) for one in in_groups if section(one) == name]
        schema = OmegaConf.get_type(node)
        if command.groups[name].custom and f"{name}.{TARGET_KEY}" in given:
            if schema is not dict:
                raise UserError(f"{name}.{TARGET_KEY} takes the place of a preset; leave out {name}=")
            custom_groups.add(name)
            continue
        options |= _options(name, schema() if schema and is_dataclass(schema) else getattr(command.schema(), name))
        if strange := [key for key in given if key not in options]:
            raise refuse_key(strange[0], command, [*options, *other_keys])
    has_choices = {key for key, spec in options.items() if spec.metadata["choices"]}
    overrides = [one.lower() if _key(one) in has_choices else one for one in overrides]
    added = [f"++{one}" if one in in_groups and section(one) in custom_groups else one for one in overrides]
    return compose(OPEN_JOB if custom_groups else JOB, [*undone, *added]), overrides


def _undo_recipe(command: Command, overrides: Sequence[str]) -> list[str]:
    """A class of the user's own takes neither a recipe's preset nor its keys for built-in models."""
    typed = {key: value for key, _, value in (one.partition("=") for one in overrides)}
    if not (recipe := command.recipes.get(typed.get(RECIPE_KEY, ""))):
        return []
    customs = [name for name in command.groups if f"{name}.{TARGET_KEY}" in typed and name not in typed]
    return [undo for name in customs for undo in (f"{name}=_open", *(f"~{name}.{key}" for key in recipe.get(name, ())))]


def refuse_key(key: str, command: Command, known: list[str]) -> UserError:
    name, _, setting = key.partition(".")
    if name in command.groups and setting.strip("_") == TARGET_KEY.strip("_"):
        return UserError(f"a class of your own is named by model.{TARGET_KEY}=module.Class, with no model=")
    if key == RECIPE_KEY and command.recipes:
        return UserError(f"in a config file, choose a recipe by `defaults: [override /{RECIPE_KEY}: NAME]`")
    if key in group_keys(command):
        return UserError(f"{key} belongs to another {name} than the one chosen; --help lists the keys of each")
    return unknown("key", key, known)


def _key(argument: str) -> str:
    return argument.partition("=")[0]


def _options(name: str, config: Any) -> dict[str, Field[Any]]:
    return {key: spec for key, spec, _ in walk_options(config, f"{name}.")}
