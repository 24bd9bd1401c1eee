"""Run the composed jobs through Hydra's launcher, with its callbacks and output folders."""

import io
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from pathlib import Path

from hydra._internal.callbacks import Callbacks  # run_job and the launchers need it, and it has no public name
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, configure_log, run_job
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf.errors import OmegaConfBaseException

from nmt.cli.runner.compose import JobPlan
from nmt.cli.runner.sweep import Job
from nmt.errors import UserError, one_line
from nmt.log import log
from nmt.train.run.config_yaml import to_yaml


def launch(plan: JobPlan, run: Callable[[Job], None], summarize: Callable[[list[Job]], None] | None) -> None:
    """A job that fails does not stop the others. The first error is raised at the end."""
    jobs = plan.jobs

    def task(_: object) -> None:
        hydra = HydraConfig.get()
        job = jobs[hydra.job.num]
        if job.name:
            print(f"Job {job.name}", file=sys.stderr)
        if hydra.output_subdir:  # Hydra's own copy says neither which model nor which optimizer was chosen
            Path(hydra.runtime.output_dir, hydra.output_subdir, "config.yaml").write_bytes(to_yaml(job.config).encode())
        try:
            run(job)
        except Exception as error:
            if job.name and not isinstance(error, BrokenPipeError):
                log.warning(f"Job {job.name} failed. {one_line(error)}")
            raise

    try:
        results = _launch(plan, task)
    except (HydraException, OmegaConfBaseException, ValueError) as error:  # a job's own errors are in the results
        raise UserError(f"cannot apply the hydra.* options: {' '.join(str(error).split())}") from None
    if summarize and len(jobs) > 1:
        summarize([job for job, result in zip(jobs, results, strict=True) if result.status == JobStatus.COMPLETED])
    with redirect_stderr(io.StringIO()):  # reading a failed job's value prints a line, and raises its error
        for result in results:
            _ = result.return_value


def _launch(plan: JobPlan, task: Callable[[object], None]) -> Sequence[JobReturn]:
    config, name = plan.master, plan.master.hydra.job.config_name
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    context = HydraContext(plan.loader, callbacks := Callbacks(config))
    if not plan.sweep:
        callbacks.on_run_start(config, config_name=name)
        result = run_job(task, config, "hydra.run.dir", None, context)
        callbacks.on_run_end(config, config_name=name, job_return=result)
        return [result]
    callbacks.on_multirun_start(config, config_name=name)
    launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)
    results = launcher.launch(plan.sweep, initial_job_idx=0)
    callbacks.on_multirun_end(config, config_name=name)
    return results
