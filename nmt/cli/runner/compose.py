"""Compose each job's config with Hydra, and convert it to the command's dataclass.

All jobs are composed before any runs, so that a mistake in a sweep is reported at once.
"""

import os
import re
from collections.abc import Collection
from dataclasses import Field, dataclass, fields, is_dataclass
from itertools import product
from pathlib import Path
from typing import Any, get_args

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import BooleanNode, DictConfig, FloatNode, IntegerNode, OmegaConf, ValidationError
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from nmt.cli.runner.config_loader import BASE, config_sources
from nmt.cli.runner.overrides import to_override
from nmt.cli.runner.schema import Schema, is_under
from nmt.cli.runner.sweep import Job, job_names
from nmt.errors import UserError, unknown
from nmt.models.custom.config import TARGET_KEY
from nmt.options import Paths, base_type, check_options, takes_list, takes_text

_NODES: dict[type, Any] = {int: IntegerNode, float: FloatNode, bool: BooleanNode}
_UNSUPPORTED = {
    "hydra.help": "--help reads no config file",
    "hydra.searchpath": "all config files must be under --config-dir",
    "hydra.sweeper.max_batch_size": "the launcher gets all jobs at once",
}


@dataclass
class JobPlan:
    loader: ConfigLoader
    master: DictConfig  # with the hydra node, and without the swept values
    sweep: list[list[str]]  # each job's overrides; empty for a plain run
    jobs: list[Job]


def plan_jobs(
    schema: Schema, loader: ConfigLoader, config_name: str | None, typed: list[str], multirun: bool
) -> JobPlan:
    try:
        overrides = [to_override(argument, schema, multirun) for argument in typed]
        master = loader.load_configuration(config_name or BASE, overrides, RunMode.MULTIRUN)
        if multirun:
            return _plan_sweep(schema, loader, master)
        if master.hydra.mode == RunMode.MULTIRUN:
            return plan_jobs(schema, loader, config_name, typed, multirun=True)
        if swept := [one for one in OverridesParser.create().parse_overrides(overrides) if one.is_sweep_override()]:
            hint = "give one, a list as [a,b], or add --multirun to run each"
            raise UserError(f"{swept[0].input_line} has several values; {hint}")
        return JobPlan(loader, master, [], [_job(schema, loader, master, RunMode.RUN)])
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise _to_user_error(error, schema) from None


def _plan_sweep(schema: Schema, loader: ConfigLoader, master: DictConfig) -> JobPlan:
    """Expand a sweep. Hydra's sweeper would write multirun.yaml, and start before all jobs are known."""
    sweeper = _to_container(master.hydra.sweeper)
    if not sweeper["_target_"].endswith(".BasicSweeper"):
        raise UserError("hydra/sweeper must be basic, since the jobs are planned before any runs; list the values")
    params = [to_override(f"{key}={values}", schema, True) for key, values in (sweeper["params"] or {}).items()]
    choices: dict[str, list[str]] = {}
    for one in OverridesParser.create(loader).parse_overrides(params + _to_container(master.hydra.overrides.task)):
        key = one.get_key_element()
        values = dict.fromkeys(one.sweep_string_iterator()) if one.is_sweep_override() else None
        choices[key] = [str(one.input_line)] if values is None else [f"{key}={value}" for value in values]
    if not (sweep := [list(overrides) for overrides in product(*choices.values())]):
        raise UserError("this --multirun has no jobs; check its range or glob")
    master.hydra.mode, jobs = RunMode.MULTIRUN, []
    for number, (name, overrides) in enumerate(zip(job_names(sweep), sweep, strict=True)):
        config = loader.load_sweep_config(master, overrides)
        jobs.append(_job(schema, loader, config, RunMode.MULTIRUN, name, number))
        OmegaConf.copy_cache(config, master)  # so that ${now:...} is the same in all jobs
    return JobPlan(loader, master, sweep, jobs)


def _job(schema: Schema, loader: ConfigLoader, config: DictConfig, mode: RunMode, name: str = "", num: int = 0) -> Job:
    config_names, user_keys = config_sources(loader, config)
    for section, reason in _UNSUPPORTED.items():
        if any(is_under(key, section) for key in user_keys):
            raise UserError(f"{section} is not supported, since {reason}; leave it out")
    hydra = _at_run_time(config, mode, num)
    # An unknown top-level key is allowed only if an interpolation refers to it.
    variables = set(re.findall(r"\$\{\s*([\w-]+)\s*[.}\[]", str(config))) - vars(schema.schema()).keys()
    values = {str(key): _to_container(config[key], resolve=True) for key in config if key not in (*variables, "hydra")}
    if schema.find_field("out") and not values.get("out") and hydra.runtime.output_dir != hydra.runtime.cwd:
        values["out"] = hydra.runtime.output_dir
    try:
        built = _build_config(schema, values, config_names, user_keys)
    except UserError as error:
        words = re.findall(r"[\w.-]+", str(error))[:4]  # a message names its key early
        file = next((file for word in words for key, file in user_keys.items() if is_under(key, word)), "")
        raise UserError(f"{file}: {error}" if file else str(error)) from None
    return Job(name, built, set(user_keys), Path(hydra.runtime.output_dir if hydra.job.chdir else hydra.runtime.cwd))


def _at_run_time(config: DictConfig, mode: RunMode, num: int) -> DictConfig:
    """The hydra node as the running job will have it, so that ${hydra:...} can be resolved now."""
    hydra: DictConfig = config.hydra
    hydra.mode, hydra.job.id, hydra.job.num = mode, num, num
    HydraConfig.instance().set_config(config)
    folder = Path(hydra.run.dir) if mode == RunMode.RUN else Path(hydra.sweep.dir, hydra.sweep.subdir)
    OmegaConf.set_readonly(hydra, False)
    hydra.runtime.output_dir = os.path.abspath(folder)  # noqa: PTH100 (Hydra does not follow links)
    HydraConfig.instance().set_config(config)
    return hydra


def _to_container(value: Any, resolve: bool = False) -> Any:
    is_node = OmegaConf.is_config(value)
    return OmegaConf.to_container(value, resolve=resolve, throw_on_missing=resolve) if is_node else value


def _to_user_error(error: BaseException, schema: Schema) -> UserError:
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group.startswith("model/"):
            return UserError("model= names a preset; to fine-tune a model folder or a hub's model, give it as init=")
        if "." in name and group in schema.groups and schema.groups[group].custom:
            return unknown_option(f"{group}.{TARGET_KEY}", schema)
        return unknown(group, name, [option for option in error.options if not option.startswith("_")])
    while cause := error.__cause__ or (None if isinstance(error, OmegaConfBaseException) else error.__context__):
        error = cause
    if not isinstance(error, OmegaConfBaseException):
        return UserError(" ".join(str(error).partition("Config search path")[0].split()))
    key = str(error.full_key)
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return UserError(f"Hydra has no option {key}") if key.startswith("hydra.") else unknown_option(key, schema)
    return UserError(f"bad value for {key}: {str(error).splitlines()[0]}")


def _build_config(schema: Schema, values: dict[str, Any], config_names: list[str], user_keys: Collection[str]) -> Any:
    """Convert composed values to the schema's dataclass. The last two arguments come from `config_sources`."""
    values = {name: value for name, value in values.items() if value != {}}  # ~optim leaves an empty section
    for name, group in schema.groups.items():
        if not (group.schemas and name in values):
            continue
        classes = [cls for choice, cls in group.schemas.items() if f"{name}/{choice}" in config_names]
        if group.custom and TARGET_KEY in values[name]:
            values[name] = group.custom(values, user_keys, config_names)
        elif classes:
            values[name] = _build(classes[-1], values[name], f"{name}.", schema)
        else:
            raise UserError(f"the file of this {name} must begin with a preset, as in `defaults: [{group.default}]`")
    check_options(config := _build(schema.schema, values, "", schema))
    return config


def unknown_option(key: str, schema: Schema, nearby: Collection[str] = ()) -> UserError:
    name, _, setting = key.partition(".")
    always, *by_choice = ([one.name for one in options] for options in schema.options().values())
    in_groups = [one for names in by_choice for one in names]
    if name in schema.groups and setting.strip("_") == TARGET_KEY.strip("_"):
        return UserError(f"a class of your own is named by {name}.{TARGET_KEY}=module.Class, with no {name}=")
    if key in in_groups:
        return UserError(f"{key} belongs to another {name} than the one chosen; --help lists the options of each")
    return unknown("option", key, dict.fromkeys([*nearby, *always, *in_groups]))


def _build(cls: Any, values: Any, prefix: str, schema: Schema) -> Any:
    specs = {spec.name: spec for spec in fields(cls) if "is_python_only" not in spec.metadata}
    keys = [prefix + name for name in specs]
    if not isinstance(values, dict):
        raise UserError(f"{prefix[:-1]} takes no value itself; choose from {', '.join(keys)}")
    for name in (str(name) for name in values if name not in specs):
        if "." in name:
            nested = name.replace(".", ": {") + ": ..." + "}" * name.count(".")
            raise UserError(f"{prefix}{name} has a dot, but Hydra's files nest their keys; write `{nested}`")
        raise unknown_option(prefix + name, schema, keys if prefix else ())
    return cls(**{name: _value(specs[name], value, prefix + name, schema) for name, value in values.items()})


def _value(spec: Field[Any], value: Any, key: str, schema: Schema) -> Any:
    if is_dataclass(spec.type):
        return _build(spec.type, value, f"{key}.", schema)
    if spec.metadata.get("is_named"):
        if not (isinstance(value, dict) and all(isinstance(one, dict) for one in value.values())):
            raise UserError(f"write {key}'s options as {key}.NAME.KEY, where NAME is a word of your choice")
        return {str(name): _build(get_args(spec.type)[1], one, f"{key}.{name}.", schema) for name, one in value.items()}
    if takes_list(spec) and isinstance(value, list):
        return [_item(spec, one, key) for one in value]
    item = _item(spec, value, key)
    return [item] if takes_list(spec) and spec.type is not Paths and value is not None else item


def _item(spec: Field[Any], value: Any, key: str) -> Any:
    """Convert a scalar to the type of its field. `check_options` rejects what cannot be converted."""
    if not isinstance(value, str | int | float):
        return value
    if spec.metadata.get("choices"):
        return str(value).lower()
    if "is_path" in spec.metadata and str(value).startswith("~/"):  # a shell expands it only after a plain key
        return str(Path(str(value)).expanduser())
    if takes_text(spec):
        return str(value)
    if base_type(spec) is int and isinstance(value, float) and value.is_integer():  # 1e5
        return int(value)
    try:
        return _NODES[base_type(spec)]().validate_and_convert(value) if base_type(spec) in _NODES else value
    except ValidationError:
        raise UserError(f"bad value for {key}: {value!r} is not of type {base_type(spec).__name__}") from None
