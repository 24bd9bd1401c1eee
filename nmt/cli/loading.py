"""Hydra's loader for one command: its defaults, then the groups, a recipe, the user's file, and the arguments.

The values have no types here, and sections take any key. `build_config` checks both.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobRuntime, setup_globals
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from nmt.cli.config_files import BASE, FileConfigSource
from nmt.cli.keys import Schema
from nmt.errors import UserError
from nmt.train.config_yaml import to_plain

# Hydra leaves logging alone, and writes nothing unless the user names a folder for it.
_QUIET = {"hydra/job_logging": "none", "hydra/hydra_logging": "none", "hydra/help": None}
_TIDY = {
    "run": {"dir": "."},
    "sweep": {"dir": ".", "subdir": "${if_equal:${hydra.sweep.dir},.,.,${hydra.job.num}}"},
    "output_subdir": "${if_equal:${hydra.runtime.output_dir},${hydra.runtime.cwd},null,.hydra}",
}


class Loader(ConfigLoaderImpl):
    """It also tells where the values of the latest config came from."""

    built_in: dict[str, Any]  # the values of our own files, by names such as recipe/gec
    given: dict[str, str]  # each key that the user set, with its file, or "" for an argument

    def __init__(self, schema: Schema, name: str, config_dir: str | None, config_name: str | None) -> None:
        folder = Path(config_dir or ".").resolve()
        file = folder / f"{config_name.removesuffix('.yaml')}.yaml" if config_name else None
        if not folder.is_dir():
            raise UserError(f"--config-dir {config_dir} is not a folder")
        if file and not file.is_file():
            if (folder / str(config_name)).is_file():
                raise UserError(f"Hydra reads only files whose names end in .yaml; rename {config_name}")
            raise UserError(f"there is no {file.name} in {file.parent}; check --config-dir")
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", name)
        OmegaConf.register_new_resolver("if_equal", lambda a, b, then, other: then if a == b else other, replace=True)
        search_path = create_config_search_path("pkg://nmt.configs" if schema.groups else None)
        if config_dir or config_name:
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
        SourcesRegistry.instance().types["file"] = FileConfigSource
        FileConfigSource.schema, FileConfigSource.primary = schema, file
        _store_defaults(schema)
        super().__init__(search_path)

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *others: Any, **named: Any
    ) -> DictConfig:
        self.built_in, self.given = {}, {}
        config = super().load_configuration(config_name, overrides, run_mode, *others, **named)
        for one in OverridesParser.create().parse_overrides(overrides):
            if one.is_delete():
                self.given = {key: file for key, file in self.given.items() if not is_under(key, one.key_or_group)}
            else:
                self.given |= dict.fromkeys(_leaves(one.value(), one.key_or_group), "")
        return config

    def _load_single_config(self, default: Any, repo: Any) -> ConfigResult:
        found = super()._load_single_config(default, repo)
        values, path = OmegaConf.to_container(found.config), default.config_path.removesuffix(".yaml")
        if found.path.startswith("file://"):
            choices = [getattr(one, "group", "").strip("/") for one in found.defaults_list or ()]
            file = os.path.relpath(Path(found.path.removeprefix("file://"), f"{path}.yaml"))
            self.given |= dict.fromkeys(filter(None, [*_leaves(values, ""), *choices]), file)
        else:
            self.built_in[path] = values
        return found


def is_under(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _store_defaults(schema: Schema) -> None:
    store, values = ConfigStore.instance(), OmegaConf.create(to_plain(schema.schema()))
    for key in store.repo.keys() & schema.options.keys():  # a group of a command that ran in this process before
        del store.repo[key]
    for key, group in schema.groups.items():
        for choice, kind in group.schemas.items():
            store.store(choice, to_plain(kind()), group=key)
            values[key] = {}
    for section in filter(OmegaConf.is_dict, values.values()):
        OmegaConf.set_struct(section, False)
    picks = [{key: group.default} for key, group in schema.groups.items()]
    picks += [{f"override {key}": choice} for key, choice in _QUIET.items()]
    store.store(BASE, OmegaConf.merge(values, {"defaults": ["_self_", *picks], "hydra": _TIDY}))


def _leaves(value: Any, key: str) -> Iterator[str]:
    if not (isinstance(value, dict) and value):
        yield key
        return
    for name, one in value.items():
        if name != "defaults":
            yield from _leaves(one, f"{key}.{name}".lstrip("."))
