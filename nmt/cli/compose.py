"""The config of every job. All are composed before any runs, so that a sweep's mistakes show at once."""

import os
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from nmt.cli.arguments import to_override
from nmt.cli.building import build_config, refuse_key
from nmt.cli.config_files import BASE
from nmt.cli.jobs import Job, job_names
from nmt.cli.keys import Schema, is_under
from nmt.cli.loading import origins
from nmt.errors import UserError, unknown

_UNSUPPORTED = {
    "hydra.help": "--help reads no config file",
    "hydra.searchpath": "all config files must be under --config-dir",
    "hydra.sweeper.max_batch_size": "the launcher gets all jobs at once",
}


@dataclass
class Plan:
    loader: ConfigLoader
    master: DictConfig  # with the hydra node, and without the swept values
    sweep: list[list[str]]  # each job's overrides; empty for a plain run
    jobs: list[Job]


def plan_jobs(schema: Schema, loader: ConfigLoader, config_name: str | None, typed: list[str], multirun: bool) -> Plan:
    try:
        overrides = [to_override(argument, schema, multirun) for argument in typed]
        master = loader.load_configuration(config_name or BASE, overrides, RunMode.MULTIRUN)
        if multirun:
            return _plan_sweep(schema, loader, master)
        if master.hydra.mode == RunMode.MULTIRUN:
            return plan_jobs(schema, loader, config_name, typed, multirun=True)
        if swept := [one for one in OverridesParser.create().parse_overrides(overrides) if one.is_sweep_override()]:
            advice = "give one, a list as [a,b], or add --multirun to run each"
            raise UserError(f"{swept[0].input_line} has several values; {advice}")
        return Plan(loader, master, [], [_job(schema, loader, master, RunMode.RUN)])
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise _explain(error, schema) from None


def _plan_sweep(schema: Schema, loader: ConfigLoader, master: DictConfig) -> Plan:
    """Hydra's sweeper would leave a multirun.yaml in the current folder, and start before all jobs are known."""
    sweeper = _plain(master.hydra.sweeper)
    if not sweeper["_target_"].endswith(".BasicSweeper"):
        raise UserError("hydra/sweeper must be basic, since the jobs are planned before any runs; list the values")
    params = [to_override(f"{key}={values}", schema, True) for key, values in (sweeper["params"] or {}).items()]
    choices: dict[str, list[str]] = {}
    for one in OverridesParser.create(loader).parse_overrides(params + _plain(master.hydra.overrides.task)):
        key = one.get_key_element()
        values = dict.fromkeys(one.sweep_string_iterator()) if one.is_sweep_override() else None
        choices[key] = [str(one.input_line)] if values is None else [f"{key}={value}" for value in values]
    if not (sweep := [list(overrides) for overrides in product(*choices.values())]):
        raise UserError("this --multirun has no jobs; check its range or glob")
    master.hydra.mode, jobs = RunMode.MULTIRUN, []
    for number, (name, overrides) in enumerate(zip(job_names(sweep), sweep, strict=True)):
        config = loader.load_sweep_config(master, overrides)
        jobs.append(_job(schema, loader, config, RunMode.MULTIRUN, name, number))
        OmegaConf.copy_cache(config, master)  # so that all jobs have one ${now:...}
    return Plan(loader, master, sweep, jobs)


def _job(
    schema: Schema, loader: ConfigLoader, config: DictConfig, mode: RunMode, name: str = "", number: int = 0
) -> Job:
    used, given = origins(loader, config)
    for section, reason in _UNSUPPORTED.items():
        if any(is_under(key, section) for key in given):
            raise UserError(f"{section} is not supported, since {reason}; leave it out")
    hydra = _at_run_time(config, mode, number)
    # A key of the user's own is a variable if something refers to it, and else a mistake.
    variables = set(re.findall(r"\$\{\s*([\w-]+)\s*[.}\[]", str(config))) - vars(schema.schema()).keys()
    values = {str(key): _plain(config[key], resolve=True) for key in config if key not in (*variables, "hydra")}
    if schema.option("out") and not values.get("out") and hydra.runtime.output_dir != hydra.runtime.cwd:
        values["out"] = hydra.runtime.output_dir
    try:
        built = build_config(schema, values, used, given)
    except UserError as error:
        words = re.findall(r"[\w.-]+", str(error))[:4]  # a message names its key early
        file = next((file for word in words for key, file in given.items() if is_under(key, word)), "")
        raise UserError(f"{file}: {error}" if file else str(error)) from None
    return Job(name, built, set(given), Path(hydra.runtime.output_dir if hydra.job.chdir else hydra.runtime.cwd))


def _at_run_time(config: DictConfig, mode: RunMode, number: int) -> DictConfig:
    """The hydra node as the running job will have it, so that ${hydra:...} can be resolved now."""
    hydra: DictConfig = config.hydra
    hydra.mode, hydra.job.id, hydra.job.num = mode, number, number
    HydraConfig.instance().set_config(config)
    folder = Path(hydra.run.dir) if mode == RunMode.RUN else Path(hydra.sweep.dir, hydra.sweep.subdir)
    OmegaConf.set_readonly(hydra, False)
    hydra.runtime.output_dir = os.path.abspath(folder)  # noqa: PTH100 (Hydra does not follow links)
    HydraConfig.instance().set_config(config)
    return hydra


def _plain(value: Any, resolve: bool = False) -> Any:
    is_node = OmegaConf.is_config(value)
    return OmegaConf.to_container(value, resolve=resolve, throw_on_missing=resolve) if is_node else value


def _explain(error: BaseException, schema: Schema) -> UserError:
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group.startswith("model/"):
            return UserError("model= names a preset; to fine-tune a model folder or a hub's model, give it as init=")
        if "." in name and group == "model":
            return refuse_key("model._target_", schema)
        return unknown(group, name, [option for option in error.options if not option.startswith("_")])
    while cause := error.__cause__ or (None if isinstance(error, OmegaConfBaseException) else error.__context__):
        error = cause
    if not isinstance(error, OmegaConfBaseException):
        return UserError(" ".join(str(error).partition("Config search path")[0].split()))
    key = str(error.full_key)
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return UserError(f"Hydra has no key {key}") if key.startswith("hydra.") else refuse_key(key, schema)
    return UserError(f"bad value for {key}: {str(error).splitlines()[0]}")
