"""Named sets of keys that suit a task, read without Hydra."""

from importlib.resources import files
from typing import Any

import yaml

from nmt.errors import unknown

_FOLDER = files("nmt.configs") / "recipe"


def recipe_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _FOLDER.iterdir() if file.name.endswith(".yaml"))


def read_recipe(name: str) -> tuple[str, dict[str, dict[str, Any]]]:
    """The preset that it chooses for `model`, and the keys that it sets in each section."""
    if name not in recipe_names():
        raise unknown("recipe", name, recipe_names())
    sections = yaml.safe_load((_FOLDER / f"{name}.yaml").read_bytes())
    return sections.pop("defaults")[0]["override /model"], sections
