"""Set up Hydra's config loader: a command's defaults, then groups, a recipe, the user's file and the overrides.

Values are untyped here, and sections accept any key. compose.py checks both.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import hydra
import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from nmt.cli.runner.schema import Schema, is_under
from nmt.errors import UserError
from nmt.models.custom.config import TARGET_KEY
from nmt.options import takes_text
from nmt.train.run.config_yaml import to_plain

BASE = "_base"  # the config that holds a command's defaults
# The scalars that are not read as strings. YAML would also convert no, 010, 1:30 and 2024.10.
_NON_STRING = re.compile(r"true|false|-?(0|[1-9]\d*)(\.0|\.\d*[1-9])?|-?[\d.]+e[-+]?\d+", re.IGNORECASE)
# Hydra leaves logging alone, and writes nothing unless the user names a folder for it.
_NO_LOGGING = [{"override hydra/job_logging": "none"}, {"override hydra/hydra_logging": "none"}]
_OUTPUT_DIRS = {
    "run": {"dir": "."},
    "sweep": {"dir": ".", "subdir": "${if_equal:${hydra.sweep.dir},.,.,${hydra.job.num}}"},
    "output_subdir": "${if_equal:${hydra.runtime.output_dir},${hydra.runtime.cwd},null,.hydra}",
}


def make_loader(schema: Schema, name: str, config_dir: str | None, config_name: str | None) -> ConfigLoader:
    _register_plugins(schema, config_dir, config_name)
    OmegaConf.register_new_resolver("if_equal", lambda a, b, then, other: then if a == b else other, replace=True)
    _store_defaults(schema)
    with hydra.initialize("pkg://nmt.configs" if schema.groups else None, name, version_base="1.3"):
        return GlobalHydra.instance().config_loader()


def _store_defaults(schema: Schema) -> None:
    store, values = ConfigStore.instance(), OmegaConf.create(to_plain(schema.schema()))
    for key in list(filter(schema.find_field, store.repo)):  # a group of a command that ran in this process before
        del store.repo[key]
    for key, group in schema.groups.items():
        for choice, cls in group.schemas.items():
            store.store(choice, to_plain(cls()), group=key)
            values[key] = {}
    for section in filter(OmegaConf.is_dict, values.values()):
        OmegaConf.set_struct(section, False)
    picks = [{key: group.default} for key, group in schema.groups.items()]
    store.store(BASE, OmegaConf.merge(values, {"defaults": ["_self_", *picks, *_NO_LOGGING], "hydra": _OUTPUT_DIRS}))


def config_sources(loader: ConfigLoader, config: DictConfig) -> tuple[list[str], dict[str, str]]:
    """Return the names of the composed configs (such as recipe/gec), and the file, if any, of each key the user set."""
    typed: Any = OmegaConf.to_container(config.hydra.overrides)  # with ${...} unresolved
    overrides = typed["hydra"] + typed["task"]
    defaults = loader.compute_defaults_list(config.hydra.job.config_name, overrides, RunMode.RUN).defaults
    user_keys: dict[str, str] = {}
    for default in (one for one in defaults if one.config_path in UserConfigSource.read):
        file, values = UserConfigSource.read[default.config_path]
        groups = [group for entry in values.get("defaults", ()) if isinstance(entry, dict) for group in entry]
        keys = [*_keys(values, default.package), *(group.split()[-1].strip("/") for group in groups)]
        user_keys |= dict.fromkeys(keys, os.path.relpath(file))
    for one in OverridesParser.create().parse_overrides(overrides):
        if one.is_delete():
            user_keys = {key: file for key, file in user_keys.items() if not is_under(key, one.key_or_group)}
        else:
            user_keys |= dict.fromkeys(_keys(one.value(), one.key_or_group), "")
    return [one.config_path for one in defaults], user_keys


def _keys(value: Any, key: str) -> Iterator[str]:
    if not (isinstance(value, dict) and value):
        yield key
        return
    for name, one in value.items():
        if name != "defaults":
            yield from _keys(one, f"{key}.{name}".lstrip("."))


def _register_plugins(schema: Schema, config_dir: str | None, config_name: str | None) -> None:
    folder = Path(config_dir or ".").resolve()
    file = folder / _file_name(config_name) if config_name else None
    if not folder.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder")
    if file and not file.is_file():
        if file.with_suffix("").is_file():
            raise UserError(f"Hydra reads only files whose names end in .yaml; rename {config_name}")
        raise UserError(f"there is no {file.name} in {file.parent}; check --config-dir")
    UserConfigSource.settings, UserConfigSource.read = (schema, file), {}
    _SearchPath.folder = folder if config_dir or config_name else None
    for plugin in (UserConfigSource, _SearchPath):
        Plugins.instance().register(plugin)


class UserConfigSource(ConfigSource):
    """Reads users' YAML files. Hydra's own reader would turn `tag: no` into False."""

    settings: ClassVar[tuple[Schema, Path | None]]  # the command's options, and the file of --config-name
    read: ClassVar[dict[str, tuple[Path, dict[str, Any]]]] = {}  # each file with its values, by Hydra's name for it

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.schema, self.primary = self.settings  # a launcher sends the instance to other processes

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, _file_name(config_path))
        try:
            text = file.read_text(encoding="utf-8-sig")
            header = {"package": "_global_"} if file == self.primary else self._get_header_dict(text)
            package = header["package"] or config_path.rpartition("/")[0].replace("/", ".")
            values = _parse(text, package.removeprefix("_global_").lstrip("."), self.schema)
            if file == self.primary:
                defaults = values.get("defaults") or []
                values["defaults"] = [f"/{BASE}@_global_", *defaults, *["_self_"] * ("_self_" not in defaults)]
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise UserError(f"line {line} of {file} is not UTF-8; save the file in that encoding") from None
        except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
            cause = " ".join(str(error).split()).replace('in "<unicode string>", ', "at ")
            raise UserError(f"cannot read {file}: {cause}") from None
        self.read[config_path] = file, values
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), dict(header))

    @staticmethod
    def scheme() -> str:
        return "nmt"

    def available(self) -> bool:
        return True

    def is_config(self, config_path: str) -> bool:
        return Path(self.path, _file_name(config_path)).is_file()

    def is_group(self, config_path: str) -> bool:
        """A folder that happens to be called out must not make out=x a choice among its files."""
        return not self.schema.find_field(config_path) and Path(self.path, config_path).is_dir()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return sorted(file.stem for file in Path(self.path, config_path).glob("*.yaml"))


class _SearchPath(SearchPathPlugin):
    folder: ClassVar[Path | None]

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.folder:
            search_path.append("command-line", f"{UserConfigSource.scheme()}://{self.folder}")


class _StringLoader(yaml.SafeLoader):
    """Reads every scalar except null as a string."""

    yaml_constructors = yaml.SafeLoader.yaml_constructors | {
        f"tag:yaml.org,2002:{cls}": yaml.SafeLoader.construct_scalar for cls in ("bool", "int", "float", "timestamp")
    }


def _file_name(config_name: str) -> str:
    return f"{config_name.removesuffix('.yaml')}.yaml"


def _parse(text: str, package: str, schema: Schema) -> dict[str, Any]:
    """Parse the file both by Hydra's rules and as strings, and pick between the two by each option's type."""

    def choose(typed: Any, written: Any, key: str) -> Any:
        section, _, setting = key.partition(".")
        is_mapping = isinstance(written, dict)
        if (section in schema.groups and setting) or (is_mapping and TARGET_KEY in written):
            return typed  # only YAML can tell the type of a class's argument
        if is_mapping:
            pairs = zip(typed.values(), written.items(), strict=True)
            return {name: choose(one, other, f"{key}.{name}".lstrip(".")) for one, (name, other) in pairs}
        if section in schema.groups:
            raise ValueError(f"in a config file, choose the {key} by `defaults: [override /{key}: NAME]`")
        if isinstance(written, list):
            return [choose(one, other, key) for one, other in zip(typed, written, strict=True)]
        is_text = (spec := schema.find_field(key)) and takes_text(spec)
        return written if is_text or not _NON_STRING.fullmatch(str(written)) else typed

    if not isinstance(written := yaml.load(text, _StringLoader) or {}, dict):
        raise ValueError("it must hold lines of KEY: VALUE, with a space after the colon")
    values: dict[str, Any] = choose(OmegaConf.to_container(OmegaConf.create(text)), written, package)
    return values
