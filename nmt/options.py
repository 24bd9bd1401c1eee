"""Declare and validate options: the fields of config dataclasses, each with a default, help text and valid values."""

import math
import os
import reprlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import Field, field, fields, is_dataclass
from numbers import Integral, Real
from typing import Any, get_args, get_origin

from nmt.errors import UserError, unknown

Paths = Any  # one path, or a list of them
_TYPE_NAMES = {int: "of type int", float: "of type float", bool: "True or False", str: "a string of text"}


def option(
    default: Any, doc: str, *, low: float | None = None, below: float = math.inf, choices: Sequence[str] = ()
) -> Any:
    """A field whose value, unless it is None, must lie in [low, below) or among `choices`."""
    return field(default=default, metadata={"doc": doc, "low": low, "below": below, "choices": choices})


def path_option(default: Any, doc: str) -> Any:
    """A field for one or more paths. The commands expand a leading ~/ in them."""
    return field(default=default, metadata={"doc": doc, "choices": (), "is_path": True})


def path_list(paths: Paths) -> list[str]:
    """The value of a `Paths` field as a list, which is empty if it is unset."""
    return list(paths) if isinstance(paths, list | tuple) else [] if paths is None else [paths]


def named_configs(doc: str) -> Any:
    """A field for any number of configs, under names that the user chooses."""
    return field(default_factory=dict, metadata={"doc": doc, "choices": (), "is_named": True})


def base_type(spec: Field[Any]) -> Any:
    """X, for a field of type X or X | None."""
    members = get_args(spec.type)
    return members[0] if type(None) in members else spec.type


def walk_options(config: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """The dotted key, the field and the value of every option in a tree of configs."""
    for spec in fields(config):
        value = getattr(config, spec.name)
        if is_dataclass(value):
            yield from walk_options(value, f"{prefix}{spec.name}.")
        elif spec.metadata.get("is_named") and value:
            for name, one in value.items():
                yield from walk_options(one, f"{prefix}{spec.name}.{name}.")
        elif "is_derived" not in spec.metadata:
            yield prefix + spec.name, spec, value


def takes_list(spec: Field[Any]) -> bool:
    return get_origin(base_type(spec)) is list or (spec.type is Paths and "is_path" in spec.metadata)


def takes_text(spec: Field[Any]) -> bool:
    return base_type(spec) in (str, list[str]) or "is_path" in spec.metadata


def check_options(config: Any, prefix: str = "", *, types_only: bool = False) -> None:
    """Check each value's type, range and choices, and replace numpy's scalars by Python's."""
    if not is_dataclass(config) or isinstance(config, type):
        raise UserError(f"give a config, such as nmt.TrainConfig(...) or nmt.EmbedConfig(...), not {_show(config)}")
    for spec in fields(config):
        if (value := getattr(config, spec.name)) is spec.default:
            continue
        key = prefix + spec.name
        if spec.metadata.get("is_named"):
            if not (isinstance(value, dict) and all(isinstance(name, str) for name in value)):
                raise UserError(f"{key} must be a dict of configs by name, not {_show(value)}")
            for name, one in value.items():
                _check_section(f"{key}.{name}", one, get_args(spec.type)[1])
        elif "doc" in spec.metadata:
            _check_value(key, spec, value, types_only)
            if spec.type is not Any and hasattr(value, "item"):  # numpy's scalars suit neither JSON nor torch
                setattr(config, spec.name, value.item())
        elif is_dataclass(spec.type) or (is_dataclass(value) and not isinstance(value, type)):
            _check_section(key, value, spec.type if is_dataclass(spec.type) else object)


def _check_section(key: str, value: Any, cls: Any) -> None:
    if not isinstance(value, cls):
        raise UserError(f"{key} must be an nmt.{cls.__name__}, not {_show(value)}")
    check_options(value, f"{key}.")


def _check_value(key: str, spec: Field[Any], value: Any, types_only: bool) -> None:
    if value is None and type(None) in get_args(spec.type):
        return
    cls, items, is_path = base_type(spec), [value], "is_path" in spec.metadata
    low, below, choices = (spec.metadata.get(name) for name in ("low", "below", "choices"))
    if takes_list(spec):
        if isinstance(value, list | tuple) and (value or spec.type is not Paths):
            items = list(value)
        elif not (is_path or choices):
            raise UserError(f"{key} must be a list, not {_show(value)}")
        cls = next(iter(get_args(cls)), str)
    for item in items:
        if is_path and not isinstance(item, str | os.PathLike):
            expected = "one path, or a list of them" if takes_list(spec) else "a path"
            raise UserError(f"bad value for {key}: give {expected}, not {_show(item)}")
        if not (is_path or _has_type(item, cls)):
            raise UserError(f"{key} must be {_TYPE_NAMES[cls]}, not {_show(item)}")
        if choices and not types_only and item not in choices:
            raise unknown(key, item, choices)
        if low is not None and not types_only and not low <= item < below:
            upper = f" and below {below}" if below != math.inf else ""
            raise UserError(f"{key} must be at least {low}{upper}, not {_show(item)}")


def _has_type(value: Any, cls: Any) -> bool:
    """numpy's scalars count as Python's."""
    if cls is bool:
        return isinstance(value, Hashable) and value in (True, False)
    if cls in (int, float):
        return isinstance(value, Integral if cls is int else Real) and not isinstance(value, bool)
    return cls is not str or isinstance(value, str)


def _show(value: Any) -> str:
    return " ".join(reprlib.repr(value).split()) if not isinstance(value, Real) else str(value)
