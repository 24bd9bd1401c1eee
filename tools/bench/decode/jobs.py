"""Running decoding jobs in subprocesses, and tuning CTranslate2. `decode` and `decode-gpu` share this."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from tools.bench.measure import median_rates
from tools.bench.peers import decoding
from tools.bench.peers.decoding import Job

BATCH_SIZES, GPU_WORKERS = (8, 16, 32, 64, 128), (1, 2, 4)
_SINGLE_TUNING_LINES = 48


class Case(NamedTuple):
    title: str
    beam: int
    callers: int = 0  # as in `Job`


CASES = {
    "beam": Case("beam 4", 4),
    "greedy": Case("beam 1", 1),
    "single": Case("beam 1, one sentence at a time", 1, callers=1),
    "single beam": Case("beam 4, one sentence at a time", 4, callers=1),
}


class Run(NamedTuple):
    texts: list[str]
    lengths: list[int]
    seconds: float
    load_seconds: float
    loading_megabytes: float  # the peak until the model is loaded
    peak_megabytes: float

    @property
    def rate(self) -> float:
        return sum(self.lengths) / self.seconds


def run_job(job: Job) -> Run:
    command, given = [sys.executable, decoding.__file__], json.dumps(job._asdict())
    env = os.environ | ({"PYTHONPATH": job.checkout} if job.checkout else {})
    printed = subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True, env=env)
    return Run(**json.loads(printed.stdout))


def run_jobs(jobs: Mapping[str, Job], repeats: int) -> tuple[dict[str, float], dict[str, list[Run]]]:
    """Each job's median rate, and all of its runs."""
    runs: dict[str, list[Run]] = {name: [] for name in jobs}

    def measure(name: str, repeat: int) -> float:
        runs[name].append(run_job(jobs[name]))
        return runs[name][-1].rate

    return median_rates({name: partial(measure, name) for name in jobs}, repeats), runs


def tuned(job: Job, batch_sizes: Sequence[int] = BATCH_SIZES) -> Job:
    """The job with its fastest number of workers, and then the fastest batch size for them."""
    lines = job.lines[:_SINGLE_TUNING_LINES] if job.callers else job.lines

    @cache
    def rate(**settings: Any) -> float:
        try:
            found = run_job(job._replace(lines=lines, **settings)).rate
        except subprocess.CalledProcessError:  # such as a GPU out of memory; the cause is on stderr
            found = 0.0
        print(f"{job.system} {job.precision} with {settings}: {found:.0f}", flush=True)
        return found

    divisors = [count for count in range(1, job.cores + 1) if job.cores % count == 0]
    counts = divisors if job.device == "cpu" else (1,) if job.callers else GPU_WORKERS
    workers = max(counts, key=lambda count: rate(workers=count, batch_size=job.batch_size))
    sizes = [job.batch_size] if job.callers else batch_sizes
    return job._replace(workers=workers, batch_size=max(sizes, key=lambda size: rate(workers=workers, batch_size=size)))


def torch_megabytes() -> float:
    """The memory that importing torch adds to a bare Python."""
    code = "from decoding import peak_megabytes as peak; bare = peak(); import torch; print(peak() - bare)"
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=Path(decoding.__file__).parent))
