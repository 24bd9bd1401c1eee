"""The config of every job. All are composed before any runs, so that a sweep's mistakes show at once."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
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
from nmt.cli.keys import Schema
from nmt.cli.loading import Loader, is_under
from nmt.errors import UserError, unknown


@dataclass
class Plan:
    loader: Loader
    master: DictConfig  # with the hydra node, and without the swept values
    batches: list[list[list[str]]]  # each job's overrides, as a launcher takes them; empty outside a sweep
    jobs: list[Job]


def compose_jobs(schema: Schema, loader: Loader, config_name: str | None, arguments: list[str], multirun: bool) -> Plan:
    try:
        overrides = [to_override(argument, schema, multirun) for argument in arguments]
        master = loader.load_configuration(config_name or BASE, overrides, RunMode.MULTIRUN, True, False)
        if master.hydra.mode == RunMode.MULTIRUN and not multirun:
            return compose_jobs(schema, loader, config_name, arguments, True)
        master.hydra.mode = RunMode.MULTIRUN if multirun else RunMode.RUN
        _check_hydra(master.hydra, overrides, multirun)
        if multirun:
            return _sweep(schema, loader, master)
        return Plan(loader, master, [], [_job(schema, loader, master, "", 0)])
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise _explain(error, schema) from None


def _check_hydra(hydra: DictConfig, overrides: list[str], multirun: bool) -> None:
    if not hydra.sweeper._target_.endswith(".BasicSweeper"):
        raise UserError("hydra/sweeper must be basic, since the jobs are planned before any runs; list the values")
    if any(value != "???" for value in _plain(hydra.help).values()):
        raise UserError("hydra.help has no effect, since --help does not read config files; leave it out")
    for override in OverridesParser.create().parse_overrides(overrides):
        if override.is_sweep_override() and (override.is_hydra_override() or not multirun):
            advice = "give one" if multirun else "give one, a list as [a,b], or add --multirun to run each"
            raise UserError(f"{override.input_line} has several values; {advice}")


def _sweep(schema: Schema, loader: Loader, master: DictConfig) -> Plan:
    sweeper = _plain(master.hydra.sweeper)
    swept = [to_override(f"{key}={values}", schema, True) for key, values in (sweeper["params"] or {}).items()]
    parsed = OverridesParser.create(loader).parse_overrides(swept + _plain(master.hydra.overrides.task))
    tasks = [list(task) for task in dict.fromkeys(map(tuple, BasicSweeper.split_arguments(parsed, None)[0]))]
    if not tasks:
        raise UserError("this --multirun has no jobs; check its range or glob")
    jobs = []
    for number, (name, task) in enumerate(zip(job_names(tasks), tasks, strict=True)):
        config = loader.load_sweep_config(master, task)
        config.hydra.mode = RunMode.MULTIRUN
        jobs.append(_job(schema, loader, config, name, number))
        OmegaConf.copy_cache(config, master)  # so that all jobs have one ${now:...}
    return Plan(loader, master, list(BasicSweeper.split_overrides_to_chunks(tasks, sweeper["max_batch_size"])), jobs)


def _job(schema: Schema, loader: Loader, config: DictConfig, name: str, number: int) -> Job:
    hydra = config.hydra
    hydra.job.id = hydra.job.num = number
    HydraConfig.instance().set_config(config)
    OmegaConf.set_readonly(hydra, False)
    folder = Path(hydra.run.dir) if hydra.mode == RunMode.RUN else Path(hydra.sweep.dir, hydra.sweep.subdir)
    hydra.runtime.output_dir = os.path.abspath(folder)  # noqa: PTH100 (Hydra does not follow links)
    HydraConfig.instance().set_config(config)
    # A key of the user's own is a variable if something refers to it, and else a mistake.
    variables = set(re.findall(r"\$\{\s*([\w-]+)\s*[.}\[]", str(config))) - vars(schema.schema()).keys()
    values = {str(key): _plain(config[key], True) for key in config if key not in (*variables, "hydra")}
    if "out" in schema.options and not values.get("out") and hydra.runtime.output_dir != hydra.runtime.cwd:
        values["out"] = hydra.runtime.output_dir
    try:
        built = build_config(schema, values, loader.built_in, loader.given)
    except UserError as error:
        words = re.findall(r"[\w.-]+", str(error))[:4]  # a message names its key early
        file = next((file for word in words for key, file in loader.given.items() if is_under(key, word)), "")
        raise UserError(f"{file}: {error}" if file else str(error)) from None
    return Job(name, built, set(loader.given), Path(hydra.runtime.output_dir if hydra.job.chdir else hydra.runtime.cwd))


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
