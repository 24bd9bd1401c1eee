"""Named sets of keys that suit a task, read without Hydra."""

from importlib.resources import files
from typing import Any

import yaml

from nmt.errors import unknown

_FOLDER = files("nmt.configs") / "recipe"


def recipe_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _FOLDER.iterdir() if file.name.endswith(".yaml"))


def read_recipe(name: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """What it chooses for `model` and `optim`, and the keys that it sets in each section."""
    if name not in recipe_names():
        raise unknown("recipe", str(name), recipe_names())
    sections = yaml.safe_load((_FOLDER / f"{name}.yaml").read_bytes())
    choices = [choice for entry in sections.pop("defaults") for choice in entry.items()]
    return {group.removeprefix("override /"): chosen for group, chosen in choices}, sections
