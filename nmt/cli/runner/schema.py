"""A command's options, as --help, docs/keys.md and the config loader need them."""

from collections.abc import Callable
from dataclasses import Field, dataclass, field
from functools import cache
from typing import Any, get_args

from nmt.options import walk_options


@dataclass(frozen=True)
class Option:
    name: str
    default: str  # as it would be typed; empty if it is unset
    doc: str
    choices: tuple[str, ...] = ()
    members: tuple["Option", ...] = ()  # the options behind a wildcard, such as data.mix.NAME.*
    spec: Field[Any] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Group:
    """A Hydra config group: an option that picks a whole config, as `model=transformer_base` does."""

    default: str | None
    doc: str
    schemas: dict[str, type] = field(default_factory=dict)  # by name; a base schema of presets starts with _
    custom: Callable[..., Any] | None = None  # builds the config when _target_ is given


@dataclass(frozen=True, kw_only=True)
class Schema:
    schema: type
    groups: dict[str, Group] = field(default_factory=dict)

    def options(self) -> dict[str, list[Option]]:
        """The options by the group choice that adds them, such as model=lstm*. The common ones are under ""."""
        always = [Option(name, format_value(group.default), group.doc) for name, group in self.groups.items()]
        always += [one for one in options_of(self.schema()) if one.name.partition(".")[0] not in self.groups]
        return {"": always} | {
            f"{name}={choice[1:] + '*' if choice.startswith('_') else choice}": options_of(schema(), f"{name}.")
            for name, group in self.groups.items()
            for choice, schema in group.schemas.items()
        }

    def find_field(self, key: str) -> Field[Any] | None:
        """The dataclass field of a dotted key, or None if it is unknown or belongs to a config group."""
        options, parts = _options(self.schema), key.split(".")
        names = [key, *(".".join([*parts[:at], "NAME", *parts[at + 1 :]]) for at in range(len(parts)))]
        return None if parts[0] in self.groups else next((options[name] for name in names if name in options), None)


@cache
def _options(schema: type) -> dict[str, Field[Any] | None]:
    return {option.name: option.spec for one in options_of(schema()) for option in one.members or [one]}


def options_of(config: Any, prefix: str = "") -> list[Option]:
    options = walk_options(config, prefix)
    return [_describe(name, spec, default) for name, spec, default in options if "is_python_only" not in spec.metadata]


def is_under(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def format_value(value: Any) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _describe(name: str, spec: Field[Any], default: Any) -> Option:
    if spec.metadata.get("is_named"):
        members = options_of(get_args(spec.type)[1](), f"{name}.NAME.")
        return Option(f"{name}.NAME.*", "", spec.metadata["doc"], members=tuple(members))
    return Option(name, format_value(default), spec.metadata["doc"], tuple(spec.metadata["choices"]), spec=spec)
