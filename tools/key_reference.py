"""Write docs/keys.md, the reference of every command's options, from the dataclasses, presets and recipes."""

import math
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_origin

from nmt.cli.command import FLAGS, Command
from nmt.cli.runner.schema import Option, format_value
from nmt.models.config import load_preset, preset_names
from nmt.options import base_type
from nmt.train.config import read_recipe, recipe_names

_ROOT = Path(__file__).parents[1]
PAGE = _ROOT / "docs" / "keys.md"
_TYPE_NAMES = {int: "integer", float: "number", bool: "true or false", str: "text", list: "list"}
_INTRODUCTION = f"""<!-- `make docs` writes this page. To change an option's help, edit its dataclass. -->
# Options

Every command takes `KEY=VALUE` arguments, and its `--help` lists the same options as this page. An option with no
default is unset, and `null` unsets it again. A list is written `[a,b]`. The flags serve
[config files and sweeps](configs.md).

```text
{FLAGS}
```"""


def commands() -> list[Command]:
    """Those that pip installs, so that a new one needs no entry here."""
    scripts = tomllib.loads((_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["scripts"]
    return [resolve_name(main).__self__ for main in scripts.values()]


def reference() -> str:
    return "\n\n".join([_INTRODUCTION, *(part for command in commands() for part in _chapter(command))]) + "\n"


def _chapter(command: Command) -> Iterator[str]:
    yield f"## {command.name}\n\n{command.summary}"
    by_choice = command.options()
    for prefixes, keys in _alike(_by_prefix(by_choice.pop(""))):
        if len(prefixes) > 1:  # as for the corpora
            yield f"### {_listed(f'{prefix}.*' for prefix in prefixes)}"
            yield _key_table(keys)
        else:
            yield from [f"### `{prefixes[0]}.*`"] * bool(prefixes[0])
            yield _key_table(replace(key, name=f"{prefixes[0]}.{key.name}".lstrip(".")) for key in keys)
    for group in (name for name in command.groups if command.groups[name].schemas):
        yield from _group(group, {one: keys for one, keys in by_choice.items() if one.startswith(f"{group}=")})
    if "model" in command.groups:
        yield "### Presets\n\nEach is an architecture's defaults, with these changes."
        yield _table(["`model=`", "changes"], ([f"`{name}`", _preset_changes(name)] for name in preset_names()))
    if "recipe" in command.groups:
        yield "### Recipes\n\nEach sets these options, unless you give them."
        yield _table(["`recipe=`", "sets"], ([f"`{name}`", _recipe_settings(name)] for name in recipe_names()))


def _by_prefix(keys: Iterable[Option]) -> dict[str, list[Option]]:
    """Each under what comes before its name's last dot, and with the rest of its name."""
    sections: dict[str, list[Option]] = {}
    for key in (member for one in keys for member in one.members or [one]):
        prefix, _, name = key.name.rpartition(".")
        sections.setdefault(prefix, []).append(replace(key, name=name))
    order = sorted(sections, key=lambda prefix: (prefix.partition(".")[0], "." in prefix))  # data before data.train
    return {prefix: sections[prefix] for prefix in order}


def _alike(sections: dict[str, list[Option]]) -> list[tuple[list[str], Sequence[Option]]]:
    """The names of the sections that have the same keys, and those keys."""
    names: dict[tuple[Option, ...], list[str]] = {}
    for name, keys in sections.items():
        names.setdefault(tuple(keys), []).append(name)
    return [(alike, keys) for keys, alike in names.items()]


def _group(name: str, by_choice: dict[str, list[Option]]) -> Iterator[str]:
    first, *others = by_choice.values()
    shared = [key for key in first if all(key in keys for keys in others)]
    yield f"### `{name}.*`"
    yield _key_table(shared)
    for choices, keys in _alike(by_choice):
        yield f"With {_listed(choices)}, also:"
        yield _key_table(key for key in keys if key not in shared)


def _preset_changes(name: str) -> str:
    preset = load_preset(name)
    changes = {key: value for key, value in preset.options().items() if value != preset.defaults()[key]}
    return _settings(changes, "model.") or "none"


def _recipe_settings(name: str) -> str:
    choices, sections = read_recipe(name)
    nested = {section: values for section, values in sections.items() if isinstance(values, dict)}
    top = {key: value for key, value in sections.items() if key not in nested}
    return " ".join([_settings(choices | top), *(_settings(values, f"{name}.") for name, values in nested.items())])


def _settings(values: dict[str, Any], prefix: str = "") -> str:
    return " ".join(f"`{prefix}{key}={format_value(value)}`" for key, value in values.items())


def _key_table(keys: Iterable[Option]) -> str:
    rows = (
        [f"`{key.name}`", key.default and f"`{key.default}`", _listed(key.choices) or _values(key), _escaped(key.doc)]
        for key in keys
    )
    return _table(["option", "default", "takes", "meaning"], rows)


def _values(option: Option) -> str:
    """The type and the range. A config group has neither."""
    if not (spec := option.spec):
        return ""
    cls, low, below = base_type(spec), spec.metadata.get("low"), spec.metadata.get("below", math.inf)
    if spec.metadata.get("is_path"):
        return "path" if cls is str else "path or list"
    name = _TYPE_NAMES.get(get_origin(cls) or cls, "")
    if low is None:
        return name
    if below == math.inf:
        return f"{name} from {low}"
    return f"{name} from {low} to {below - 1}" if cls is int else f"{name} from {low} to below {below}"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _escaped(text: str) -> str:
    """Else Markdown would take <bt> for HTML, and ._target_ for emphasis."""
    return text.translate({ord(mark): f"\\{mark}" for mark in "<*|"}).replace("._", ".\\_")


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
