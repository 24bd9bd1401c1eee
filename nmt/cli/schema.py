"""A command's keys, for --help, the manual's reference and the readers of arguments and files."""

import math
from collections.abc import Callable
from dataclasses import Field, dataclass, field
from functools import cache
from typing import Any, get_args, get_origin

from nmt.options import base_type, walk_options

_TYPE_NAMES = {int: "integer", float: "number", bool: "true or false", str: "text", list: "list"}


@dataclass(frozen=True)
class Key:
    name: str
    default: str  # as it would be typed; empty if the key is unset
    doc: str
    choices: tuple[str, ...] = ()
    values: str = ""  # the type and the range
    members: tuple["Key", ...] = ()  # of data.mix.NAME.*, which stands for them
    spec: Field[Any] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Group:
    """A key whose value picks a whole config, as `model=transformer_base` does."""

    default: str | None
    doc: str
    schemas: dict[str, type] = field(default_factory=dict)  # by name; those that only presets build on start with _
    custom: Callable[..., Any] | None = None  # makes the config from free keys, where one of them is _target_


@dataclass(frozen=True, kw_only=True)
class Schema:
    schema: type
    groups: dict[str, Group] = field(default_factory=dict)

    def keys(self) -> dict[str, list[Key]]:
        """Every key, by the choice that brings it, such as model=lstm*. Those that are always there come under ""."""
        always = [Key(name, as_typed(group.default), group.doc) for name, group in self.groups.items()]
        always += [key for key in keys_of(self.schema()) if key.name.partition(".")[0] not in self.groups]
        return {"": always} | {
            f"{name}={choice[1:] + '*' if choice.startswith('_') else choice}": keys_of(schema(), f"{name}.")
            for name, group in self.groups.items()
            for choice, schema in group.schemas.items()
        }

    def option(self, key: str) -> Field[Any] | None:
        """The field of a key that is there whatever the groups hold."""
        options, parts = _options(self.schema), key.split(".")
        names = [key, *(".".join([*parts[:at], "NAME", *parts[at + 1 :]]) for at in range(len(parts)))]
        return None if parts[0] in self.groups else next((options[name] for name in names if name in options), None)


@cache
def _options(schema: type) -> dict[str, Field[Any] | None]:
    return {key.name: key.spec for one in keys_of(schema()) for key in one.members or [one]}


def keys_of(config: Any, prefix: str = "") -> list[Key]:
    return [_key(*option) for option in walk_options(config, prefix)]


def is_under(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def as_typed(value: Any) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _key(name: str, spec: Field[Any], default: Any) -> Key:
    if spec.metadata.get("is_named"):
        members = keys_of(get_args(spec.type)[1](), f"{name}.NAME.")
        return Key(f"{name}.NAME.*", "", spec.metadata["doc"], members=tuple(members))
    return Key(name, as_typed(default), spec.metadata["doc"], tuple(spec.metadata["choices"]), _values(spec), spec=spec)


def _values(spec: Field[Any]) -> str:
    kind, low, below = base_type(spec), spec.metadata.get("low"), spec.metadata.get("below", math.inf)
    if spec.metadata.get("is_path"):
        return "path" if kind is str else "path or list"
    name = _TYPE_NAMES.get(get_origin(kind) or kind, "")
    if low is None:
        return name
    if below == math.inf:
        return f"{name} from {low}"
    return f"{name} from {low} to {below - 1}" if kind is int else f"{name} from {low} to below {below}"
