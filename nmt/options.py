"""Fields of config dataclasses, each with its default, its documentation and its valid values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import Field, field, fields, is_dataclass
from numbers import Integral, Real
from typing import Any, get_args

from nmt.errors import UserError, unknown

Paths = Any  # str | list[str], a union that OmegaConf cannot hold; the commands give a field of this type nothing else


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
        else:
            yield prefix + spec.name, spec, value


def check_options(config: Any) -> None:
    for key, spec, value in walk_options(config):
        if value is None and type(None) in get_args(spec.type):
            continue
        low, below, choices = (spec.metadata.get(name) for name in ("low", "below", "choices"))
        if choices and value not in choices:
            raise unknown(key, str(value), choices)
        if low is None:
            continue
        if not isinstance(value, Integral if base_type(spec) is int else Real):
            raise UserError(f"{key} must be of type {base_type(spec).__name__}, not {value!r}")
        if not low <= value < below:
            upper = f" and below {below}" if below != math.inf else ""
            raise UserError(f"{key} must be at least {low}{upper}, not {value}")
