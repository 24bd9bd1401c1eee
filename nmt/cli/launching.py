"""Hydra runs the planned jobs, with its launcher, callbacks and folders."""

import sys
from collections.abc import Callable

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, configure_log, run_job
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf.errors import OmegaConfBaseException

from nmt.cli.composing import Plan
from nmt.cli.jobs import Job
from nmt.errors import UserError, one_line
from nmt.log import log


def launch(plan: Plan, start: Callable[[Job, list[Job]], None], summarise: Callable[[list[Job]], None]) -> None:
    """A job that fails does not stop the others. The first error is raised at the end."""
    jobs = plan.jobs

    def task(_: object) -> None:
        job = jobs[HydraConfig.get().job.num]
        if job.name:
            print(f"Job {job.name}", file=sys.stderr)
        try:
            start(job, [other for other in jobs if other is not job])
        except Exception as error:
            if job is not jobs[-1] and not isinstance(error, BrokenPipeError):
                log.warning(f"Job {job.name} failed, and the others go on. {one_line(error)}")
            raise

    try:
        results = _launch(plan, task)
    except (HydraException, OmegaConfBaseException, ValueError) as error:  # a job's own errors are in the results
        raise UserError(f"cannot apply the hydra.* keys: {' '.join(str(error).split())}") from None
    if plan.batches:
        summarise([job for job, result in zip(jobs, results, strict=True) if result.status == JobStatus.COMPLETED])
    for result in results:
        if result.status == JobStatus.FAILED:
            raise result._return_value  # its public name would print a line first


def _launch(plan: Plan, task: Callable[[object], None]) -> list[JobReturn]:
    config, name = plan.master, plan.master.hydra.job.config_name
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    context = HydraContext(plan.loader, callbacks := Callbacks(config))
    if not plan.batches:
        callbacks.on_run_start(config, config_name=name)
        results = [run_job(task, config, "hydra.run.dir", None, context)]
        callbacks.on_run_end(config, config_name=name, job_return=results[0])
        return results
    callbacks.on_multirun_start(config, config_name=name)
    launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)
    results = []
    for batch in plan.batches:
        results += launcher.launch(batch, initial_job_idx=len(results))
    callbacks.on_multirun_end(config, config_name=name)
    return results
