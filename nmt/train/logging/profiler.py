"""`train.profile`: a trace of a few steps, for Perfetto or chrome://tracing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from nmt.errors import UserError, one_line
from nmt.io.files import atomic_path
from nmt.log import log
from nmt.train.config import LoopConfig
from nmt.train.optim.schedule import Progress

_TRACED_STEPS = 5
_WARMUP_STEPS = {"cpu": 10, "cuda": 200}  # a GPU first captures a graph for each shape


class Profiler:
    """Traces the steps after a warm-up, or the last steps of a run that is too short for one."""

    def __init__(self, path: Path | None, loop: LoopConfig, progress: Progress, device: torch.device) -> None:
        """Without a path, it does nothing."""
        self._path, self._loop, self._progress, self._device = path, loop, progress, device
        self._profile: profile | None = None
        self._steps = self._first_step = self._traced = 0
        self.seconds = 0.0  # spent starting and writing the trace, which does not count toward max_minutes

    @contextmanager
    def step(self) -> Iterator[None]:
        if self._path and not self._profile and self._is_due:
            on_gpu = [ProfilerActivity.CUDA] * (self._device.type == "cuda")
            self._profile = profile(activities=[ProfilerActivity.CPU, *on_gpu], record_shapes=True, acc_events=True)
            with self._timed():
                self._profile.start()
            self._first_step = self._progress.step + 1
        with record_function(f"step {self._progress.step + 1}"):
            yield
        self._steps, self._traced = self._steps + 1, self._traced + bool(self._profile)
        if self._traced == _TRACED_STEPS:
            self.finish()

    @property
    def _is_due(self) -> bool:
        progress = self._progress
        growth = (progress.step + _TRACED_STEPS) / max(progress.step, 1)
        later = Progress(progress.step + _TRACED_STEPS, progress.epochs * growth, progress.seconds * growth)
        return self._steps >= _WARMUP_STEPS[self._device.type] or later.budget_used(self._loop) >= 1

    def finish(self) -> None:
        """Write the trace, if there is one."""
        if not (self._profile and self._path):
            return
        trace, path, self._profile, self._path = self._profile, self._path, None, None
        try:
            with self._timed():
                trace.stop()
                _export(trace, path)
        except (UserError, RuntimeError) as error:
            log.warning(f"The run goes on without its trace: {one_line(error)}")
            return
        log.info(f"{path} has a trace of {self._traced} step(s), from step {self._first_step}.")

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - started

    def close(self) -> None:
        if self._path and not self._profile:
            log.warning("train.profile has traced nothing, since the run stopped during its warm-up.")
        self.finish()


def _export(trace: profile, path: Path) -> None:
    with atomic_path(path) as partial:
        trace.export_chrome_trace(str(partial))
        if not partial.stat().st_size:  # torch only logs a failure
            raise RuntimeError(f"torch could not write {path}")
