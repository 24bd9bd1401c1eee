"""The training loop, which all ranks run in lockstep, and the interface of the methods that it trains."""

import math
import time
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor
from tqdm import tqdm

from nmt.embed.config import EmbedConfig
from nmt.embed.work_folder import WorkFolder
from nmt.errors import UserError
from nmt.log import log, progress_bar
from nmt.parallel.ranks import Ranks
from nmt.parallel.signals import deferred_signals

_MIN_LR_FACTOR = 1e-4
_LOG_SECONDS = 10  # between log lines, when there is no terminal for a progress bar


class RoundResult(NamedTuple):
    loss: float  # on a sample of this rank's data
    processed: int  # by all ranks, in the method's unit


class EmbedMethod(Protocol):
    """Skip-gram or Swivel. All ranks make the same calls, and the state can be saved between any two rounds."""

    unit: str

    @property
    def progress(self) -> float:
        """The fraction of the training that is done."""

    def describe(self) -> str:
        """Describe the size of the run, for the log."""

    def train_round(self) -> RoundResult: ...

    def position(self) -> dict[str, Any]:
        """The data position for a checkpoint, which is the same on every rank."""

    def tensors(self) -> dict[str, Tensor]:
        """This rank's part of a checkpoint."""

    def restore(self, position: dict[str, Any], saved: dict[str, Tensor]) -> None:
        """Load a checkpoint from any number of ranks. Its tensors are memory-mapped, so copy them."""


def lr_factor(progress: float) -> float:
    return max(1 - progress, _MIN_LR_FACTOR)


@lru_cache(2)
def permutation(count: int, *seed: int) -> np.ndarray:
    """Cached, because many rounds read parts of the same permutation."""
    return np.random.default_rng(list(seed)).permutation(count)


class TrainingLoop:
    def __init__(self, config: EmbedConfig, method: EmbedMethod, work: WorkFolder, identity: Any, ranks: Ranks) -> None:
        self._config, self._method, self._work, self._identity, self._ranks = config, method, work, identity, ranks
        self._rounds, self._processed, self._seconds = 0, 0, 0.0

    def run(self) -> None:
        """Resume if there is a checkpoint, train until the end or a signal, and save a checkpoint."""
        if self._ranks.run_on_main(self._work.checkpoints.latest):
            self._ranks.run_and_gather(self._restore)
            log.info(f"Resuming at {self._method.progress:.0%}.")
        if self._method.progress >= 1:
            return
        log.info(f"Training {self._config.method} on {self._ranks}. {self._method.describe()}")
        # A rank may get one stop signal twice: from the job scheduler, and from its parent process.
        with deferred_signals(only_first=self._ranks.world_size == 1) as signals:
            with progress_bar(self._ranks.is_main) as bar:
                self._train(signals, bar)
            self._save()
            if self._method.progress < 1:
                log.info(f"Stopped and saved at {self._method.progress:.0%}. The same command resumes the run.")
            else:
                speed = f"{self._processed / self._seconds:,.0f} {self._method.unit}/s"
                log.info(f"Trained {self._config.epochs} epoch(s) in {self._seconds:.2f} s, at {speed}.")

    def _train(self, signals: list[int], bar: tqdm) -> None:
        start, saved_at, logged_at = time.perf_counter() - self._seconds, self._seconds, self._seconds
        while self._method.progress < 1:
            loss, processed = self._method.train_round()
            self._rounds, self._processed = self._rounds + 1, self._processed + processed
            local = time.perf_counter() - start, max(signals, default=0), not math.isfinite(loss)
            self._seconds, signal, has_diverged = self._ranks.all_reduce_max(*local)
            if has_diverged:
                raise divergence_error(self._work)
            if not bar.disable:
                bar.set_description_str(self._status(loss), refresh=False)
                bar.update(self._method.progress - bar.n)
            elif self._seconds - logged_at > _LOG_SECONDS:
                log.info(self._status(loss))
                logged_at = self._seconds
            if signal:
                signals.append(int(signal))
                return
            if self._seconds - saved_at >= 60 * self._config.save_minutes and self._method.progress < 1:
                self._save()
                saved_at = self._seconds

    def _status(self, loss: float) -> str:
        progress, speed = self._method.progress, tqdm.format_sizeof(self._processed / self._seconds)
        left = tqdm.format_interval(self._seconds * (1 / progress - 1))
        epoch = progress * (self._config.epochs or 1)
        return f"epoch {epoch:.2f}, loss {loss:.3f}, {speed} {self._method.unit}/s, {left} left"

    def _save(self) -> None:
        state = {"position": self._method.position(), "amount": self._processed, "seconds": self._seconds}
        state["is_finished"] = self._method.progress >= 1
        self._work.save(self._rounds, self._method.tensors(), state, self._identity, self._ranks)

    def _restore(self) -> None:
        state, tensors = self._work.latest()
        self._rounds, self._processed, self._seconds = state["step"], state["amount"], state["seconds"]
        self._method.restore(state["position"], tensors)


def divergence_error(work: WorkFolder) -> UserError:
    return UserError(f"training has diverged; lower lr, and delete {work.checkpoints.folder} if it is there")
