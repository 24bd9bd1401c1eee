"""The training loop, which every rank runs in step.

What the loop knows of a way to learn vectors.
"""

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

_LAST_RATE = 1e-4  # of the first


class Round(NamedTuple):
    loss: float  # on a sample of this rank's share
    amount: int  # of all ranks' work, in the method's unit


class Method(Protocol):
    """Every rank makes the same calls. Between two of them, all is at rest, and can be saved."""

    unit: str

    @property
    def spent(self) -> float:
        """The share of the training that is done."""

    def describe(self) -> str:
        """The work ahead."""

    def advance(self) -> Round: ...

    def position(self) -> dict[str, Any]:
        """The same on every rank."""

    def tensors(self) -> dict[str, Tensor]:
        """This rank's part of a checkpoint."""

    def restore(self, position: dict[str, Any], saved: dict[str, Tensor]) -> None:
        """From a checkpoint of any number of ranks. Its tensors are mapped from disk, so they must be copied."""


def rate_factor(spent: float) -> float:
    return max(1 - spent, _LAST_RATE)


@lru_cache(2)
def shuffled(count: int, *seed: int) -> np.ndarray:
    """An order of `count` items, which many rounds take parts of."""
    return np.random.default_rng(list(seed)).permutation(count)


_SECONDS_BETWEEN_LINES = 10  # where there is no terminal for a bar


class Loop:
    def __init__(self, config: EmbedConfig, method: Method, work: WorkFolder, identity: Any, ranks: Ranks) -> None:
        self._config, self._method, self._work, self._identity, self._ranks = config, method, work, identity, ranks
        self._rounds, self._amount, self._seconds = 0, 0, 0.0

    def run(self) -> None:
        """Train to the end or to a signal, from the checkpoint if there is one, and leave a checkpoint."""
        if self._ranks.run_on_main(self._work.checkpoints.latest):
            self._ranks.run_and_gather(self._restore)
            log.info(f"Resuming at {self._method.spent:.0%}.")
        if self._method.spent >= 1:
            return
        log.info(f"Training {self._config.method} on {self._ranks}. {self._method.describe()}")
        # One stop may reach a rank twice: from a job scheduler, and by way of whatever started the rank.
        with deferred_signals(only_first=self._ranks.world_size == 1) as signals:
            with progress_bar(self._ranks.is_main) as bar:
                self._train(signals, bar)
            self._save()
            if self._method.spent < 1:
                log.info(f"Stopped and saved at {self._method.spent:.0%}. The same command resumes the run.")
            else:
                speed = f"{self._amount / self._seconds:,.0f} {self._method.unit}/s"
                log.info(f"Trained {self._config.epochs} epoch(s) in {self._seconds:.2f} s, at {speed}.")

    def _train(self, signals: list[int], bar: tqdm) -> None:
        origin, saved_at, shown_at = time.perf_counter() - self._seconds, self._seconds, self._seconds
        while self._method.spent < 1:
            loss, amount = self._method.advance()
            self._rounds, self._amount = self._rounds + 1, self._amount + amount
            own = time.perf_counter() - origin, max(signals, default=0), not math.isfinite(loss)
            self._seconds, signal, has_diverged = self._ranks.all_reduce_max(*own)
            if has_diverged:
                raise diverged(self._work)
            if not bar.disable:
                bar.set_description_str(self._status(loss), refresh=False)
                bar.update(self._method.spent - bar.n)
            elif self._seconds - shown_at > _SECONDS_BETWEEN_LINES:
                log.info(self._status(loss))
                shown_at = self._seconds
            if signal:
                signals.append(int(signal))
                return
            if self._seconds - saved_at >= 60 * self._config.save_minutes and self._method.spent < 1:
                self._save()
                saved_at = self._seconds

    def _status(self, loss: float) -> str:
        spent, speed = self._method.spent, tqdm.format_sizeof(self._amount / self._seconds)
        left = tqdm.format_interval(self._seconds * (1 / spent - 1))
        epoch = spent * (self._config.epochs or 1)
        return f"epoch {epoch:.2f}, loss {loss:.3f}, {speed} {self._method.unit}/s, {left} left"

    def _save(self) -> None:
        state = {"position": self._method.position(), "amount": self._amount, "seconds": self._seconds}
        state["is_finished"] = self._method.spent >= 1
        self._work.save(self._rounds, self._method.tensors(), state, self._identity, self._ranks)

    def _restore(self) -> None:
        state, tensors = self._work.latest()
        self._rounds, self._amount, self._seconds = state["step"], state["amount"], state["seconds"]
        self._method.restore(state["position"], tensors)


def diverged(work: WorkFolder) -> UserError:
    return UserError(f"training has diverged; lower lr, and delete {work.checkpoints.folder} if it is there")
