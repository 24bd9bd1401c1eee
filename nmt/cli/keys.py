"""Keys as they are shown to the user, by --help and by the manual's reference."""

import math
from dataclasses import Field, dataclass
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


def keys_of(config: Any, prefix: str = "") -> list[Key]:
    return [_key(*option) for option in walk_options(config, prefix)]


def as_typed(value: Any) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _key(name: str, spec: Field[Any], default: Any) -> Key:
    if spec.metadata.get("is_named"):
        members = keys_of(get_args(spec.type)[1](), f"{name}.NAME.")
        return Key(f"{name}.NAME.*", "", spec.metadata["doc"], members=tuple(members))
    return Key(name, as_typed(default), spec.metadata["doc"], tuple(spec.metadata["choices"]), _values(spec))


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
