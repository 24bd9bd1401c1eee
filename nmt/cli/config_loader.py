"""Hydra's loader for one command: its defaults, then the groups, a recipe, the user's file, and the arguments.

The values have no types here, and sections take any key. `build_config` checks both.
"""

import os
from collections.abc import Iterator
from typing import Any

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from nmt.cli.config_files import BASE, ConfigFiles, install
from nmt.cli.keys import Schema, is_under
from nmt.train.config_yaml import to_plain

# Hydra leaves logging alone, and writes nothing unless the user names a folder for it.
_QUIET = [{"override hydra/job_logging": "none"}, {"override hydra/hydra_logging": "none"}]
_TIDY = {
    "run": {"dir": "."},
    "sweep": {"dir": ".", "subdir": "${if_equal:${hydra.sweep.dir},.,.,${hydra.job.num}}"},
    "output_subdir": "${if_equal:${hydra.runtime.output_dir},${hydra.runtime.cwd},null,.hydra}",
}


def make_loader(schema: Schema, name: str, config_dir: str | None, config_name: str | None) -> ConfigLoader:
    install(schema, config_dir, config_name)
    OmegaConf.register_new_resolver("if_equal", lambda a, b, then, other: then if a == b else other, replace=True)
    _store_defaults(schema)
    with hydra.initialize("pkg://nmt.configs" if schema.groups else None, name, version_base="1.3"):
        return GlobalHydra.instance().config_loader()


def _store_defaults(schema: Schema) -> None:
    store, values = ConfigStore.instance(), OmegaConf.create(to_plain(schema.schema()))
    for key in list(filter(schema.option, store.repo)):  # a group of a command that ran in this process before
        del store.repo[key]
    for key, group in schema.groups.items():
        for choice, kind in group.schemas.items():
            store.store(choice, to_plain(kind()), group=key)
            values[key] = {}
    for section in filter(OmegaConf.is_dict, values.values()):
        OmegaConf.set_struct(section, False)
    picks = [{key: group.default} for key, group in schema.groups.items()]
    store.store(BASE, OmegaConf.merge(values, {"defaults": ["_self_", *picks, *_QUIET], "hydra": _TIDY}))


def origins(loader: ConfigLoader, config: DictConfig) -> tuple[list[str], dict[str, str]]:
    """The configs that went into this one, as recipe/gec, and each key that the user set, with its file if any."""
    typed: Any = OmegaConf.to_container(config.hydra.overrides)  # with ${...} unresolved
    overrides = typed["hydra"] + typed["task"]
    defaults = loader.compute_defaults_list(config.hydra.job.config_name, overrides, RunMode.RUN).defaults
    given: dict[str, str] = {}
    for default in (one for one in defaults if one.config_path in ConfigFiles.read):
        file, values = ConfigFiles.read[default.config_path]
        groups = [group for entry in values.get("defaults", ()) if isinstance(entry, dict) for group in entry]
        keys = [*_keys(values, default.package), *(group.split()[-1].strip("/") for group in groups)]
        given |= dict.fromkeys(keys, os.path.relpath(file))
    for one in OverridesParser.create().parse_overrides(overrides):
        if one.is_delete():
            given = {key: file for key, file in given.items() if not is_under(key, one.key_or_group)}
        else:
            given |= dict.fromkeys(_keys(one.value(), one.key_or_group), "")
    return [one.config_path for one in defaults], given


def _keys(value: Any, key: str) -> Iterator[str]:
    if not (isinstance(value, dict) and value):
        yield key
        return
    for name, one in value.items():
        if name != "defaults":
            yield from _keys(one, f"{key}.{name}".lstrip("."))
