"""From the values that Hydra has composed to a command's config dataclass."""

from collections.abc import Collection
from dataclasses import Field, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args

from omegaconf import BooleanNode, FloatNode, IntegerNode, ValidationError

from nmt.cli.keys import Schema, as_typed
from nmt.errors import UserError, unknown
from nmt.log import log
from nmt.models.custom import TARGET_KEY
from nmt.options import Paths, base_type, check_options, holds_text, takes_list
from nmt.train.recipes import read_recipe, recipe_names

_NODES: dict[type, Any] = {int: IntegerNode, float: FloatNode, bool: BooleanNode}


def build_config(schema: Schema, values: dict[str, Any], used: Collection[str], given: Collection[str]) -> Any:
    """`used` and `given` are what `origins` finds."""
    values = {name: value for name, value in values.items() if value != {}}  # which ~optim leaves
    for name, group in schema.groups.items():
        if not (group.schemas and name in values):
            continue
        kinds = [kind for choice, kind in group.schemas.items() if f"{name}/{choice}" in used]
        if group.custom and TARGET_KEY in values[name]:
            if kinds and name in given:
                raise UserError(f"{name}.{TARGET_KEY} takes the place of a preset; leave out {name}=")
            own = {key.split(".")[1] for key in given if key.startswith(f"{name}.")}
            _warn_of_recipe(name, own, used)
            values[name] = group.custom(**{key: value for key, value in values[name].items() if key in own})
        elif kinds:
            values[name] = _build(kinds[-1], values[name], f"{name}.", schema)
        else:
            raise UserError(f"the file of this {name} must begin with a preset, as in `defaults: [{group.default}]`")
    check_options(config := _build(schema.schema, values, "", schema))
    return config


def refuse_key(key: str, schema: Schema, nearby: Collection[str] = ()) -> UserError:
    name, _, setting = key.partition(".")
    always, *by_choice = ([one.name for one in keys] for keys in schema.keys().values())
    in_groups = [one for keys in by_choice for one in keys]
    if name in schema.groups and setting.strip("_") == TARGET_KEY.strip("_"):
        return UserError(f"a class of your own is named by model.{TARGET_KEY}=module.Class, with no model=")
    if key in in_groups:
        return UserError(f"{key} belongs to another {name} than the one chosen; --help lists the keys of each")
    return unknown("key", key, dict.fromkeys([*nearby, *always, *in_groups]))


def _warn_of_recipe(name: str, own: Collection[str], used: Collection[str]) -> None:
    for recipe in (one for one in recipe_names() if f"recipe/{one}" in used):
        settings = read_recipe(recipe)[1].get(name, {})
        if idle := [f"{name}.{key}={as_typed(value)}" for key, value in settings.items() if key not in own]:
            log.warning(
                f"These keys of recipe={recipe} do not apply to a class of your own: {' '.join(idle)}. "
                "Give those that it takes yourself."
            )


def _build(kind: Any, values: Any, prefix: str, schema: Schema) -> Any:
    specs = {spec.name: spec for spec in fields(kind)}
    keys = [prefix + name for name in specs]
    if not isinstance(values, dict):
        raise UserError(f"{prefix[:-1]} takes no value itself; choose from {', '.join(keys)}")
    for name in (str(name) for name in values if name not in specs):
        if "." in name:
            nested = name.replace(".", ": {") + ": ..." + "}" * name.count(".")
            raise UserError(f"{prefix}{name} has a dot, but Hydra's files nest their keys; write `{nested}`")
        raise refuse_key(prefix + name, schema, keys if prefix else ())
    return kind(**{name: _value(specs[name], value, prefix + name, schema) for name, value in values.items()})


def _value(spec: Field[Any], value: Any, key: str, schema: Schema) -> Any:
    if is_dataclass(spec.type):
        return _build(spec.type, value, f"{key}.", schema)
    if spec.metadata.get("is_named"):
        if not (isinstance(value, dict) and all(isinstance(one, dict) for one in value.values())):
            raise UserError(f"write {key}'s keys as {key}.NAME.KEY, where NAME is a word of your choice")
        return {str(name): _build(get_args(spec.type)[1], one, f"{key}.{name}.", schema) for name, one in value.items()}
    if takes_list(spec) and isinstance(value, list):
        return [_item(spec, one, key) for one in value]
    item = _item(spec, value, key)
    return [item] if takes_list(spec) and spec.type is not Paths and value is not None else item


def _item(spec: Field[Any], value: Any, key: str) -> Any:
    """What cannot be converted is left for check_options to refuse."""
    if not isinstance(value, str | int | float):
        return value
    if spec.metadata.get("choices"):
        return str(value).lower()
    if "is_path" in spec.metadata and str(value).startswith("~/"):  # a shell expands it only after a plain key
        return str(Path(str(value)).expanduser())
    if holds_text(spec):
        return str(value)
    if base_type(spec) is int and isinstance(value, float) and value.is_integer():  # 1e5
        return int(value)
    try:
        return _NODES[base_type(spec)]().validate_and_convert(value) if base_type(spec) in _NODES else value
    except ValidationError:
        raise UserError(f"bad value for {key}: {value!r} is not of type {base_type(spec).__name__}") from None
