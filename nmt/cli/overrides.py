"""From KEY=VALUE arguments to config dataclasses, through Hydra.

Paths and text never meet Hydra's grammar: they are set after it has composed the rest, exactly as typed.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import Field, fields, is_dataclass
from itertools import product
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from hydra import initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from nmt.cli.command import RECIPE_KEY, Command
from nmt.cli.groups import JOB, OPEN_JOB, compose_job, group_keys, refuse_key, section
from nmt.errors import UserError, unknown
from nmt.models.custom import TARGET_KEY
from nmt.options import Paths, base_type, walk_options


def compose_jobs(
    command: Command, arguments: list[str], multirun: bool, config_dir: str | None, config_name: str | None
) -> dict[str, Any]:
    """Each job's config, by a name made of its swept values. A lone job's name is empty."""
    defaults = _with_names(command, [argument.lstrip("+").partition("=")[0] for argument in arguments])
    options = {key: spec for key, spec, _ in walk_options(defaults) if section(key) not in command.groups}
    literals, choices = _sort_arguments(arguments, options, command, multirun)
    _register(command, defaults, config_dir, config_name)
    jobs = {}
    try:
        with initialize_config_module("nmt.configs", version_base="1.3"):
            for typed in product(*choices):
                config, overrides = compose_job(command, typed, list(options))
                swept = (one for one, among in zip(overrides, choices, strict=True) if len(among) > 1)
                jobs[re.sub(r"[^\w=,.-]", "_", ",".join(swept))] = _finish(config, literals, command)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise _explain(error, command, _known_keys(command, options)) from None
    return jobs


def _known_keys(command: Command, options: Iterable[str]) -> list[str]:
    return [*options, *command.groups, *group_keys(command), *[RECIPE_KEY] * bool(command.recipes)]


def _with_names(command: Command, keys: list[str]) -> Any:
    """The default config, with a member for each NAME that keys such as data.mix.NAME.src mention."""
    config = command.schema()
    for parent, spec, members in list(walk_options(config)):
        for key in keys if spec.metadata.get("is_named") else ():
            if named := re.fullmatch(rf"{re.escape(parent)}\.([A-Za-z_]\w*)\..+", key, re.ASCII):
                members[named[1]] = get_args(spec.type)[1]()
            elif f"{key}.".startswith(f"{parent}."):
                raise UserError(f"write {key} as {parent}.NAME.KEY, where NAME is a word of your choice in a-z and 0-9")
    return config


def _sort_arguments(
    arguments: list[str], options: dict[str, Field[Any]], command: Command, multirun: bool
) -> tuple[dict[str, Any], list[list[str]]]:
    """The literal values by key, and for each other argument the overrides that it stands for."""
    literals, choices = {}, []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        key = key.lstrip("+")
        if not equals:
            raise UserError(
                f"{argument!r} is not KEY=VALUE; quote a value that has spaces, and see --help for the keys"
            )
        if key in command.groups:
            choices.append(_expand(f"{key}={value}", multirun))
        elif key == RECIPE_KEY and command.recipes:
            choices.append(_expand(f"{key}={value.lower()}", multirun))
        elif section(key) in command.groups:
            choices.append(_expand(f"{key}={_quote_text(value)}", multirun))
        elif members := [one for one in options if one.rpartition(".")[:2] == (key, ".")]:
            raise UserError(f"{key} takes no value itself; choose from {', '.join(members)}")
        elif key not in options:
            raise unknown("key", key, _known_keys(command, options))
        elif options[key].metadata["choices"]:
            choices.append(_expand(f"{key}={value.lower()}", multirun))
        elif (kind := base_type(options[key])) in (str, Paths) or get_origin(kind) is list:
            is_unset = value == "null" and options[key].default is None
            literals[key] = None if is_unset else _parse_literal(value, kind)
        else:
            choices.append(_expand(f"{key}={value}", multirun))
    return literals, choices


def _parse_literal(value: str, kind: Any) -> str | list[Any]:
    """For a key that takes a list, [a,b] is one, unless a file has that name. Anything else is one item."""
    is_list = kind is not str and value.startswith("[") and value.endswith("]")
    if not is_list or os.path.exists(value):  # noqa: PTH110 (Path.exists raises if the list is too long for a name)
        return value if kind in (str, Paths) else [value]
    items = re.findall(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))\s*(?:,|$)""", value[1:-1])
    texts = [single or double or bare.strip() for single, double, bare in items]
    return texts if kind in (list[str], Paths) else [int(text) if text.isdecimal() else text for text in texts]


def _quote_text(value: str) -> str:
    """A custom model's keys have no types, so what Hydra cannot read is taken for text."""
    try:
        OverridesParser.create().parse_overrides([f"key={value}"])
    except HydraException:
        return QuotedString(_escape(value), Quote.single).with_quotes()
    return value


def _expand(argument: str, multirun: bool) -> list[str]:
    try:
        override = OverridesParser.create().parse_overrides([argument])[0]
        if not override.is_sweep_override():
            return [argument]
        if not multirun:
            raise UserError(f"{argument} has several values; give one, a list as [a,b], or add --multirun to run each")
        return [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
    except HydraException:
        raise UserError(f"cannot read the value in {argument}; --help says what the key takes") from None


def _register(command: Command, default_config: Any, config_dir: str | None, config_name: str | None) -> None:
    """Store the primary configs: the schema, then each group, then a recipe, then the user's file."""
    store, schema = ConfigStore.instance(), OmegaConf.structured(default_config)
    for key, group in command.groups.items():
        schema[key] = MISSING
        store.store("_open", {}, group=key)
        for name, node in group.schemas.items():
            store.store(name, node, group=key)
    store.store("_schema", schema)
    own_file = []
    folder = Path(config_dir or ".").resolve()
    if not folder.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder")
    if config_name:
        stem = config_name.removesuffix(".yaml")
        if not (folder / f"{stem}.yaml").is_file():
            if (folder / config_name).is_file():
                raise UserError(f"Hydra reads only files whose names end in .yaml; rename {config_name}")
            raise UserError(f"there is no {stem}.yaml in {folder}; check --config-dir")
        own_file.append(f"{stem}.yaml@_global_")
    search_path = [f"file://{folder}"] if config_dir or config_name else []
    for job, is_open in ((JOB, False), (OPEN_JOB, True)):
        picks = [{key: "_open" if is_open and group.custom else group.default} for key, group in command.groups.items()]
        defaults = ["_schema", *picks, "_self_", *[{RECIPE_KEY: None}] * bool(command.recipes), *own_file]
        store.store(job, {"defaults": defaults, "hydra": {"searchpath": _escape(search_path)}})


def _finish(config: DictConfig, literals: dict[str, Any], command: Command) -> Any:
    for key, value in literals.items():
        OmegaConf.update(config, key, _escape(value), merge=False)
    values: dict[Any, Any] = {
        key: OmegaConf.to_object(node) if OmegaConf.is_config(node) else node for key, node in config.items()
    }
    for key, group in command.groups.items():
        if isinstance(values[key], dict):
            if not (group.custom and TARGET_KEY in values[key]):
                raise UserError(f"the file of this {key} must begin with a preset, as in `defaults: [{group.default}]`")
            values[key] = group.custom(**values[key])
    finished = command.schema(**values)
    _expand_paths(finished)
    return finished


def _expand_paths(config: Any) -> None:
    for spec in fields(config):
        value = getattr(config, spec.name)
        if spec.type is Paths and spec.metadata.get("is_path") and value is not spec.default:
            value = _as_texts(spec.name, value)
        if spec.metadata.get("is_path") and value is not None:
            setattr(config, spec.name, _expand_home(value))
        for member in filter(is_dataclass, value.values() if spec.metadata.get("is_named") else [value]):
            _expand_paths(member)


def _as_texts(key: str, paths: Any) -> Paths:
    """OmegaConf neither checks nor converts a field of type Any, and YAML reads a name such as 2024 as a number."""
    items = paths if isinstance(paths, list) else [paths]
    if not items or any(one is None or isinstance(one, dict | list) for one in items):
        raise UserError(f"bad value for {key}: give one path, or a list of them as [a,b]")
    return [str(one) for one in paths] if isinstance(paths, list) else str(paths)


def _expand_home(paths: Any) -> Any:
    """A shell does this for out=~/x, but not after a dotted key."""
    if not isinstance(paths, str):
        return [_expand_home(path) for path in paths]
    return str(Path(paths).expanduser()) if paths.startswith("~/") else paths


def _escape(value: Any) -> Any:
    """Keep OmegaConf from taking ${...} in text for an interpolation."""
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _explain(error: BaseException, command: Command, keys: list[str]) -> UserError:
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group.startswith("model/"):
            return UserError("model= names a preset; to fine-tune a model folder or a hub's model, give it as init=")
        if "." in name and group == "model":
            return refuse_key(f"{group}.{TARGET_KEY}", command, keys)
        return unknown(group, name, [option for option in error.options if not option.startswith("_")])
    while cause := error.__cause__ or (None if isinstance(error, OmegaConfBaseException) else error.__context__):
        error = cause
    if not isinstance(error, OmegaConfBaseException):
        return UserError(" ".join(str(error).split()))
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return refuse_key(str(error.full_key), command, keys)
    return UserError(f"bad value for {error.full_key}: {str(error).splitlines()[0]}")
