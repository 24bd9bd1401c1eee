"""The training loop, which all ranks run in lockstep."""

import math
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import torch
from torch.profiler import record_function

from nmt.data.batch import TokenPairs
from nmt.data.prepared import PreparedData
from nmt.data.sampler import BatchSampler
from nmt.errors import UserError
from nmt.formats.checkpoints import Checkpoint, Stateful
from nmt.log import log
from nmt.models.contract import Model
from nmt.ops.cpu.allocator import prefer_huge_pages
from nmt.parallel.devices import is_out_of_memory
from nmt.parallel.ranks import Ranks
from nmt.parallel.signals import deferred_signals
from nmt.train.hooks.metric import MetricFunction
from nmt.train.hooks.runner import CallbackRunner, hooks_in_use
from nmt.train.loader import Prefetcher
from nmt.train.logging.mfu import make_mfu_estimator
from nmt.train.logging.profiler import Profiler
from nmt.train.logging.report import Reporter
from nmt.train.logging.statistics import RunningStatistics, Totals
from nmt.train.optim.ema import EMA
from nmt.train.optim.schedule import Progress, lr_factor
from nmt.train.perf.fast_path import default_batching, enable_fast_path, should_use_graphs
from nmt.train.perf.memory import dry_run_largest_batch
from nmt.train.plan import TrainPlan
from nmt.train.run.best_model import BestModel
from nmt.train.run.early_stopping import ValidationHistory
from nmt.train.run.folder import RunFolder
from nmt.train.run.rng_state import RNGState
from nmt.train.updater import Updater, with_validated_weights
from nmt.train.validation import ValidationInterruptedError, Validator, ValidSet, format_scores

_MIN_GPU_TOKENS = 2048  # with fewer per update, a GPU waits for Python and more GPUs are no faster
_SYNC_EVERY_STEP = {"cpu"}  # reading a result stalls a GPU, so it syncs only when it must
_SAVE_SECONDS = 600
_PROGRESS_BAR_SECONDS = 1  # between refreshes, each of which needs an all-gather
_MIN_PAIRS_FOR_BLEU = 200  # with fewer, BLEU's noise exceeds the gain from fine-tuning
_MAX_SKIPPED_UPDATES = 25  # in a row; fp16's loss scale may need 16 to come down


class UserCode(NamedTuple):
    """It is not part of the plan, since under torchrun each rank has its own, which need not be picklable."""

    callbacks: Sequence[object] = ()
    metric: MetricFunction | None = None


class Trainer:
    def __init__(
        self,
        plan: TrainPlan,
        code: UserCode,
        model: Model,
        batches: BatchSampler,
        data: PreparedData,
        folder: RunFolder,
        ranks: Ranks,
    ) -> None:
        config, tokens = plan.config, batches.max_tokens
        self._plan, self._folder, self._ranks = plan, folder, ranks
        self._loop, self._optim = config.train, config.optim
        self._pairs, self._tokens = TokenPairs(data.source, data.target), tokens
        batching = default_batching(config.train, tokens, ranks.device)
        use_graphs = should_use_graphs(config.train, model, plan.dtype, ranks.device)
        has_hooks = bool(hooks := hooks_in_use(code.callbacks, ranks))
        self._updater = Updater(model, config.optim, config.train.label_smoothing, plan.dtype, use_graphs, has_hooks)
        if ranks.device_group:
            self._updater.distribute(ranks, config.model.uses_every_parameter)
        self._ema = EMA(model, config.train.average_decay, may_unfreeze=has_hooks)
        self._prefetcher = Prefetcher(batches, batching, ranks, config.train.edit_weight)
        self._statistics = RunningStatistics(ranks)
        valid = ValidSet("data.valid", data.valid, data.gold, config.data.valid_corpus(), config.train.valid_tokenize)
        self._validator = Validator(
            valid, plan.valid_sets, plan.spec, config, plan.metric, code.metric, batching.micro_tokens, ranks
        )
        self._has_small_holdout = not config.data.valid.is_given and len(data.valid) < _MIN_PAIRS_FOR_BLEU
        self._best = BestModel(folder, plan.spec, plan.metric)  # used by rank 0 only
        self._progress, self._history = Progress(), ValidationHistory(config.train, plan.metric)
        self._reporter = Reporter(folder if ranks.is_main else None, config.train, plan.metric, self._progress)
        self._callbacks = CallbackRunner(
            code.callbacks, hooks, self._updater, self._progress, self._history, folder.path, config.seed, ranks
        )
        self._has_step_hook = "on_step_end" in hooks
        trace = folder.trace if config.train.profile and ranks.is_main else None
        self._profiler = Profiler(trace, config.train, self._progress, ranks.device)
        self._skipped_updates, self._is_stopping = 0, False
        self._parts: dict[str, Stateful] = {  # by their names in a checkpoint
            "updater": self._updater,
            "average": self._ema,
            "batches": self._prefetcher,
            "random": RNGState(ranks, config.seed),
            "clock": self._progress,
            "standings": self._history,
            "report": self._reporter,
            "callbacks": self._callbacks,
        }

    def run(self, frozen_rows: dict[str, torch.Tensor]) -> None:
        """Train until the budget is used or early stopping triggers. Resume from the latest checkpoint, if any."""
        updater, ranks = self._updater, self._ranks
        updater.freeze(frozen_rows)
        if self._plan.checkpoint:
            self._folder.checkpoints.restore(self._parts)
            ranks.run_on_main(self._best.recover)
            ranks.run_on_main(self._best.save_spec)  # with the options that changed
            changes = f", with changes: {self._plan.changes}" if self._plan.changes else ""
            log.info(f"Resuming from step {self._progress.step}{changes}.")
        try:
            with torch.random.fork_rng([updater.device] if updater.device.type == "cuda" else []):
                self._callbacks.begin()  # the fast path depends on what they do to the model
                batching = enable_fast_path(updater, self._loop, self._pairs, self._tokens, ranks, self._budget_used)
                self._prefetcher.batching = batching
                dry_run_largest_batch(updater, self._ema, self._pairs, batching, self._tokens, ranks)
            mfu = make_mfu_estimator(updater.model, self._plan.spec, self._pairs, updater.dtype, ranks)
            # A rank may get one stop request twice: from a job scheduler, and forwarded by its launcher.
            with deferred_signals(only_first=ranks.world_size == 1) as signals:
                self._log_start()
                with self._reporter.open(mfu), closing(self._prefetcher), closing(self._profiler):
                    self._reporter.callback_values(self._callbacks.values)
                    self._train(signals)
                    ranks.run_on_main(self._log_result)
                    if self._has_ended:
                        self._call_hook("on_train_end")
        except (RuntimeError, MemoryError, UserError) as error:
            if self._callbacks.has_failed or not is_out_of_memory(error):
                raise
            raise UserError(
                f"a batch of {self._prefetcher.batching.micro_tokens} tokens does not fit in memory; lower "
                "train.micro_batch_tokens, which does not change the update size, or data.max_length, or choose a "
                "smaller model"
            ) from None

    @property
    def _budget_used(self) -> float:
        return self._progress.budget_used(self._loop)

    @property
    def _is_over(self) -> bool:
        return self._callbacks.should_stop or self._history.is_over(self._progress)

    @property
    def _has_ended(self) -> bool:
        """Whether the run is over and validated, and not just interrupted by a signal."""
        return self._is_over and bool(self._history.at(self._progress.step))

    @property
    def _should_log(self) -> bool:
        return self._is_over or self._progress.step % self._loop.log_every == 0

    @property
    def _should_validate(self) -> bool:
        return self._is_over or self._history.is_due(self._progress.step, self._progress.epochs)

    @property
    def _should_save(self) -> bool:
        progress, every = self._progress, self._loop.save_every
        is_due = progress.step % every == 0 if every else progress.seconds - self._saved_at > _SAVE_SECONDS
        return is_due or self._is_stopping or self._should_validate

    def _train(self, signals: list[int]) -> None:
        progress = self._progress
        self._start_time, self._saved_at = time.perf_counter() - progress.seconds, progress.seconds
        # Fine-tuning must beat its initial weights. A resumed run repeats a validation that was interrupted.
        validates_init = self._plan.config.init and self._loop.valid_init
        is_due = self._should_validate if progress.step else validates_init or self._is_over
        if self._callbacks.pending_hook == "on_step_end":
            self._end_step(signals)
        elif self._callbacks.pending_hook == "on_validation_end":
            self._end_validation()
        elif is_due and not self._history.at(progress.step):
            self._validate_and_save(signals)
        self._start_time = time.perf_counter() - progress.seconds  # those do not count toward max_minutes
        while not (self._is_over or self._is_stopping):
            self._reporter.add_steps(self._run_steps(signals), self._budget_used)
            if (norm := self._updater.grad_norm) is not None:
                self._callbacks.loss, self._callbacks.grad_norm = self._statistics.last_loss(), norm.item()
            self._end_step(signals)

    def _end_step(self, signals: list[int]) -> None:
        try:
            self._call_hook("on_step_end")
        except Exception:
            if self._callbacks.pending_hook:
                with suppress(Exception):  # the hook's error may have broken its state_dict, and says more
                    self._save()
                    log.info(f"Saved step {self._progress.step}. Resuming repeats the callback that failed.")
            raise
        if self._should_log:
            self._ranks.run_on_main(self._folder.check_lock)
            self._reporter.log(self._updater.log_values(), self._budget_used)
        if self._should_validate:
            self._validate_and_save(signals)
        elif self._should_save:
            self._save()

    def _end_validation(self) -> None:
        """The hook may change the weights, so it runs once the validated ones are saved."""
        self._call_hook("on_validation_end")
        self._save(again=True)

    def _call_hook(self, hook: str) -> None:
        try:
            self._callbacks.call(hook)
        finally:
            self._reporter.callback_values(self._callbacks.values)

    def _run_steps(self, signals: list[int]) -> Totals:
        """Take steps until it is time to log, validate, save, call a hook or refresh the progress bar."""
        started, progress = time.perf_counter() - self._profiler.seconds, self._progress
        always_syncs, report_at = self._ranks.device.type in _SYNC_EVERY_STEP, progress.seconds + _PROGRESS_BAR_SECONDS
        while True:
            with self._profiler.step():
                self._update()
            self._sync_time_and_signals(signals)
            is_due = self._has_step_hook or self._should_log or self._should_save
            if always_syncs or is_due:
                self._discount_skips(skips := self._statistics.sync())
                if not any(skips) and (is_due or progress.seconds > report_at):
                    return self._statistics.reduce_totals(time.perf_counter() - self._profiler.seconds - started)

    def _update(self) -> None:
        with record_function("data"):
            batch, progress = next(self._prefetcher), self._progress
        progress.step, progress.epochs = progress.step + 1, batch.epochs
        lr = self._optim.lr * lr_factor(self._optim, progress.step, self._budget_used)
        self._statistics.add(batch, self._updater.update(batch.micro_batches, lr, batch.weight))
        self._ema.update()

    def _sync_time_and_signals(self, signals: list[int]) -> None:
        """Agree on the elapsed time, which the learning rate may depend on. A signal to any rank stops all."""
        local = time.perf_counter() - self._start_time, self._profiler.seconds, max(signals, default=0)
        elapsed, profiling, signal = self._ranks.all_reduce_max(*local)
        self._progress.seconds = elapsed - profiling
        if signal:
            self._is_stopping = True
            signals.append(int(signal))

    def _discount_skips(self, skips: list[bool]) -> None:
        """Undo the step count for updates that were skipped because of a non-finite gradient."""
        self._progress.step -= len(skips)
        for was_skipped in skips:
            if not was_skipped:
                self._progress.step, self._skipped_updates = self._progress.step + 1, 0
                continue
            log.warning(f"Skipped a batch at step {self._progress.step + 1}: its gradient is not finite.")
            self._skipped_updates += 1
            if self._skipped_updates == _MAX_SKIPPED_UPDATES:
                raise self._diverged(f"{_MAX_SKIPPED_UPDATES} gradients in a row were not finite")

    def _validate_and_save(self, signals: list[int]) -> None:
        self._profiler.finish()  # beam search's many small operators would swamp the trace
        try:
            result = self._validator(self._updater.model, self._ema.weights, self._updater.dtype, signals)
        except ValidationInterruptedError:  # the sender of the signal may not wait long for the save
            self._sync_time_and_signals(signals)
            self._save()
            return
        except Exception:
            self._save()  # keep the training so far
            raise
        if self._ranks.device.type == "cpu":
            prefer_huge_pages()  # preparing the model for decoding trimmed the heap
        if not math.isfinite(result.loss):
            raise self._diverged("the validation loss is not finite")
        step, margin = self._progress.step, 0.0
        if not step and self._has_small_holdout and self._plan.metric.name == "bleu":
            margin = max(2.0, result.bleu / 5)  # otherwise noise could discard all the fine-tuning
            log.info(f"Few pairs are held out, so the loss breaks ties within {margin:.1f} BLEU of step 0.")
        self._reporter.validation(result, self._history.add(step, self._progress.epochs, result, margin))
        if "on_validation_end" in self._callbacks.hooks:
            self._callbacks.pending_hook = "on_validation_end"
        self._save()
        if self._callbacks.pending_hook:
            self._end_validation()

    def _diverged(self, symptom: str) -> UserError:
        return UserError(
            f"training has diverged at step {self._progress.step}: {symptom}; lower optim.lr or set precision=fp32, "
            f"and if it fails again at once, delete the newest file in {self._folder.checkpoints.folder} or use "
            "another out"
        )

    def _save(self, again: bool = False) -> None:
        """With `again`, it replaces this step's checkpoint, and keeps the weights that were validated."""
        states = {name: part.state_dict() for name, part in self._parts.items()}
        if not states["callbacks"]:
            del states["callbacks"]
        identity = self._plan.identity | {"has_finished": self._history.has_finished(self._progress)}

        def write() -> None:
            self._folder.check_lock()
            if again:
                validated = self._folder.checkpoints.state()["updater"]["weights"]
                states["updater"] = with_validated_weights(states["updater"], validated)
            keep, best_step = self._loop.keep_checkpoints, self._best.step_after(Checkpoint(identity, states))
            self._folder.checkpoints.save(self._progress.step, states, identity, keep, best_step)
            self._best.offer(Checkpoint(identity, states))

        self._ranks.run_on_main(write)
        self._saved_at = self._progress.seconds

    def _log_start(self) -> None:
        updater, ranks = self._updater, self._ranks
        weights = sum(weight.numel() for weight in updater.model.parameters())
        log.info(
            f"Training {weights / 1e6:.1f}M parameters on {len(self._pairs)} pairs, on {ranks} in "
            f"{str(updater.dtype).removeprefix('torch.')}, with optim={self._optim.label}, "
            f"data.batch_tokens={self._tokens} and optim.lr={self._optim.lr:g}."
        )
        if ranks.world_size > 1 and ranks.device.type == "cuda" and self._tokens < ranks.world_size * _MIN_GPU_TOKENS:
            log.warning(
                f"Each GPU gets {self._tokens // ranks.world_size} tokens of an update, too few to keep it busy. For "
                "speed, start with a larger data.batch_tokens, or use fewer devices."
            )

    def _log_result(self) -> None:
        has_finished = self._history.has_finished(self._progress)
        if not has_finished:
            cause = ", as a callback asked" * self._callbacks.should_stop
            log.info(f"Stopped and saved at step {self._progress.step}{cause}. The same command resumes the run.")
        if not self._has_ended:
            return
        self._best.recover()  # the model may have been damaged or deleted since it was saved
        best, start, out = self._best.entry or {}, self._history.at(0), self._folder.path
        early = f"Stopped early, after {self._loop.patience} validations with no gain. "
        early *= has_finished and self._budget_used < 1
        if (self._optim.warmup_steps or 0) > self._progress.step:
            log.warning(f"The run ended inside optim.warmup_steps={self._optim.warmup_steps}, below its peak rate.")
        log.info(f"{early}{out} holds the best model: step {best['step']}, {format_scores(best)}.")
        if best.get("code_digest") not in (None, self._plan.spec.code_digest):
            log.warning("That score is from the model's earlier code, which no step with the new code has beaten.")
        if best["step"] == 0 and self._plan.config.init:
            log.warning("No step did better than init, so the model has its weights. Try a lower optim.lr.")
        for name in self._plan.valid_sets:
            before = f", against {format_scores(start, name)} at step 0" if start and format_scores(start, name) else ""
            if scores := format_scores(best, name):
                log.info(f"On {name}: {scores}{before}.")
