"""The training loop."""

import math
import time
from typing import Any

import numpy as np
import torch

from nmt.data.batch import Batch, TokenPairs
from nmt.data.buckets import ShuffledBatches, cut_batches
from nmt.data.prepare import PreparedData
from nmt.errors import UserError
from nmt.log import log
from nmt.models.contract import Model
from nmt.models.folder import ModelSpec, save_model
from nmt.parallel.devices import is_out_of_memory
from nmt.train.checkpoints import RandomStreams, Stateful
from nmt.train.config import TrainConfig
from nmt.train.memory import rehearse_largest_batch
from nmt.train.report import Report
from nmt.train.run_folder import RunFolder
from nmt.train.schedule import Clock, rate_factor
from nmt.train.signals import deferred_signals
from nmt.train.updater import Updater
from nmt.train.validation import Standings, Validator

_MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}
_SECONDS_BETWEEN_SAVES = 600
_MOST_FAILED_UPDATES = 25  # in a row; fp16's loss scale may need 16 to come down


class Trainer:
    def __init__(
        self,
        config: TrainConfig,
        spec: ModelSpec,
        model: Model,
        dtype: torch.dtype,
        data: PreparedData,
        folder: RunFolder,
        identity: dict[str, Any],
    ) -> None:
        self._loop, self._optim = config.train, config.optim
        self._spec, self._folder, self._identity = spec, folder, identity
        self._updater = Updater(model, config.optim, config.train.label_smoothing, dtype)
        device = self._updater.device
        tokens = config.data.batch_tokens
        assert tokens, "fit() chooses it where the user has not"
        self._micro_tokens = min(config.train.micro_batch_tokens or _MICRO_BATCH_TOKENS[device.type], tokens)
        self._batches = ShuffledBatches(
            TokenPairs(data.source, data.target), tokens, config.seed, config.data.batch_size
        )
        self._validator = Validator(data.valid, spec, config, self._micro_tokens)
        self._clock, self._standings = Clock(), Standings(config.train)
        self._report = Report(folder.metrics, self._clock)
        self._parts: dict[str, Stateful] = {
            "updater": self._updater,
            "batches": self._batches,
            "random": RandomStreams(device),
            "clock": self._clock,
            "standings": self._standings,
            "report": self._report,
        }

    def run(self) -> None:
        """Train until the budget or the patience ends, from the latest checkpoint if there is one."""
        if self._folder.checkpoints.paths():
            self._folder.checkpoints.restore(self._parts)
            self._publish()  # the last process may have been killed between its checkpoint and this
            if self._is_over and self._standings.has_seen(self._clock.step):
                key = "train.patience" if self._spent < 1 else "train.max_steps, max_epochs or max_minutes"
                log.info(
                    f"The run in {self._folder.path} has already finished, at step {self._clock.step}. To go on, raise "
                    f"{key}, or start a new run in another out with init={self._folder.path}."
                )
                return
            log.info(f"Resuming from step {self._clock.step}.")
        try:
            with torch.random.fork_rng([self._updater.device] if self._updater.device.type == "cuda" else []):
                rehearse_largest_batch(self._updater, self._batches.pairs, self._micro_tokens)
            self._announce()
            with deferred_signals() as signals:
                with self._report.opened():
                    self._train(signals)
                self._conclude()
        except (RuntimeError, MemoryError, UserError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"a batch of {self._micro_tokens} tokens does not fit in memory; lower train.micro_batch_tokens, "
                "which leaves the size of an update as it is, or data.max_length, or choose a smaller model"
            ) from None

    @property
    def _spent(self) -> float:
        return self._clock.spent(self._loop)

    @property
    def _is_over(self) -> bool:
        return self._spent >= 1 or self._standings.is_out_of_patience

    def _train(self, signals: list[int]) -> None:
        clock, save_every = self._clock, self._loop.save_every
        origin, saved_at = time.perf_counter() - clock.seconds, clock.seconds
        while not (self._is_over or signals):
            self._step(origin)
            validates = self._is_over or self._standings.is_due(clock.step, clock.epochs)
            if validates:
                self._validate()
            is_due = clock.step % save_every == 0 if save_every else clock.seconds - saved_at > _SECONDS_BETWEEN_SAVES
            if validates or is_due:
                self._save()
                saved_at = clock.seconds
        if self._is_over and not self._standings.has_seen(clock.step):  # it was resumed with its budget spent
            self._validate()
            self._save()
        elif saved_at != clock.seconds:
            self._save()

    def _step(self, origin: float) -> None:
        started = time.perf_counter()
        batches, metrics = self._update()
        self._clock.seconds = (now := time.perf_counter()) - origin
        self._report.step(batches, metrics, now - started, self._spent)
        if self._clock.step % self._loop.log_every == 0 or self._is_over:
            self._report.log(self._updater.logged(), self._spent)

    def _validate(self) -> None:
        try:
            result = self._validator(self._updater.model, self._updater.device, self._updater.dtype)
        except Exception:
            self._save()  # the training so far is sound
            raise
        if not math.isfinite(result.loss):
            raise self._diverged("the validation loss is not finite")
        self._report.validation(result, self._standings.add(self._clock.step, self._clock.epochs, result))

    def _save(self) -> None:
        self._folder.checkpoints.save(self._clock.step, self._parts, self._identity, self._loop.keep_checkpoints)
        self._publish()

    def _update(self) -> tuple[list[Batch], dict[str, float]]:
        """Take one step, passing over batches whose gradient is not finite. Returns its batches and metrics."""
        clock = self._clock
        clock.step += 1
        for _ in range(_MOST_FAILED_UPDATES):
            batches = self._micro_batches(next(self._batches))
            clock.epochs = self._batches.epochs
            rate = self._optim.lr * rate_factor(self._optim, clock.step, self._spent)
            if (metrics := self._updater.update(batches, rate)) is not None:
                return batches, metrics
            log.warning(f"Skipped a batch at step {clock.step}: its gradient is not finite.")
        raise self._diverged(f"{_MOST_FAILED_UPDATES} gradients in a row were not finite")

    def _diverged(self, sign: str) -> UserError:
        return UserError(
            f"training has diverged at step {self._clock.step}: {sign}; lower optim.lr or set precision=fp32, and if "
            f"it fails again at once, delete the newest file in {self._folder.checkpoints.folder} or use another out"
        )

    def _micro_batches(self, rows: np.ndarray) -> list[Batch]:
        pairs = self._batches.pairs
        widths = pairs.widths(rows)
        most_rows = math.ceil(len(rows) / math.ceil(len(rows) * widths[-1] / self._micro_tokens))  # even parts
        return [
            pairs.batch(part, self._updater.device) for part in cut_batches(rows, widths, self._micro_tokens, most_rows)
        ]

    def _publish(self) -> None:
        """The model folder holds the best validated weights, or the latest until there are any."""
        best = self._standings.best
        if best is None or best["step"] == self._clock.step:
            save_model(self._folder.path, self._spec, self._updater.model)

    def _announce(self) -> None:
        updater = self._updater
        weights = sum(weight.numel() for weight in updater.model.parameters())
        log.info(
            f"Training {weights / 1e6:.1f}M parameters on {len(self._batches.pairs)} pairs, on {updater.device} in "
            f"{str(updater.dtype).removeprefix('torch.')}, with data.batch_tokens={self._batches.tokens} "
            f"and optim.lr={self._optim.lr:g}."
        )

    def _conclude(self) -> None:
        if not self._is_over:
            log.info(f"Stopped and saved at step {self._clock.step}. The same command resumes the run.")
        elif best := self._standings.best:
            early = f"Stopped early, after {self._loop.patience} validations with no gain. " * (self._spent < 1)
            if (self._optim.warmup_steps or 0) > self._clock.step:
                log.warning(f"The run ended inside optim.warmup_steps={self._optim.warmup_steps}, below its peak rate.")
            log.info(f"{early}{self._folder.path} holds the best model: step {best['step']}, BLEU {best['bleu']:.2f}.")
