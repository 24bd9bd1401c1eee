"""The training loop, which every rank runs in step."""

import math
import time
from contextlib import closing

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
from nmt.train.run.best_model import BestModel, ValidationHistory
from nmt.train.run.folder import RunFolder
from nmt.train.run.rng_state import RNGState
from nmt.train.updater import Updater
from nmt.train.validation import AbandonedError, Validator, ValidSet, describe

_FEWEST_TOKENS_FOR_A_GPU = 2048  # with fewer, it waits for Python, and more GPUs are no faster
_SYNC_EVERY_STEP = {"cpu"}  # a GPU is asked for results only when they are needed, since asking stalls it
_SECONDS_BETWEEN_SAVES = 600
_SECONDS_FOR_THE_BAR = 1  # between its updates, for each of which the ranks exchange their totals
_FEWEST_PAIRS_FOR_BLEU = 200  # on fewer, it varies by more than fine-tuning gains
_MOST_FAILED_UPDATES = 25  # in a row; fp16's loss scale may need 16 to come down


class Trainer:
    def __init__(
        self,
        plan: TrainPlan,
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
        self._updater = Updater(model, config.optim, config.train.label_smoothing, plan.dtype, use_graphs)
        if ranks.device_group:
            self._updater.distribute(ranks, config.model.uses_every_parameter)
        self._average = EMA(model, config.train.average_decay)
        self._feed, self._ledger = (
            Prefetcher(batches, batching, ranks, config.train.edit_weight),
            RunningStatistics(ranks),
        )
        prefix = config.data.valid_corpus().source_prefix()
        valid = ValidSet("data.valid", data.valid, data.gold, prefix, config.train.valid_tokenize)
        self._validator = Validator(valid, plan.valid_sets, plan.spec, config, batching.micro_tokens, ranks)
        self._has_few_held_out = not config.data.valid.files() and len(data.valid) < _FEWEST_PAIRS_FOR_BLEU
        self._best = BestModel(folder, plan.spec, config.train.valid_metric)  # only the first rank uses it
        self._clock, self._standings = Progress(), ValidationHistory(config.train)
        self._report = Reporter(folder if ranks.is_main else None, config.train, self._clock)
        trace = folder.trace if config.train.profile and ranks.is_main else None
        self._profiler = Profiler(trace, config.train, self._clock, ranks.device)
        self._failed_updates, self._is_told_to_stop = 0, False
        self._parts: dict[str, Stateful] = {
            "updater": self._updater,
            "average": self._average,
            "batches": self._feed,
            "random": RNGState(ranks, config.seed),
            "clock": self._clock,
            "standings": self._standings,
            "report": self._report,
        }

    def run(self, frozen_rows: dict[str, torch.Tensor]) -> None:
        """Train until the budget or the patience ends, from the latest checkpoint if there is one."""
        self._updater.freeze(frozen_rows)
        if self._plan.checkpoint:
            self._folder.checkpoints.restore(self._parts)
            self._ranks.run_on_main(self._best.recover)
            self._ranks.run_on_main(self._best.save_spec)  # with the keys that have changed
            changes = f", with changes: {self._plan.changes}" if self._plan.changes else ""
            log.info(f"Resuming from step {self._clock.step}{changes}.")
        try:
            with torch.random.fork_rng([self._updater.device] if self._updater.device.type == "cuda" else []):
                batching = enable_fast_path(
                    self._updater, self._loop, self._pairs, self._tokens, self._ranks, self._spent
                )
                self._feed.batching = batching
                dry_run_largest_batch(self._updater, self._average, self._pairs, batching, self._tokens, self._ranks)
            model, dtype = self._updater.model, self._updater.dtype
            arithmetic = make_mfu_estimator(model, self._plan.spec, self._pairs, dtype, self._ranks)
            # One stop may reach a rank twice: from a job scheduler, and by way of whatever started the rank.
            with deferred_signals(only_first=self._ranks.world_size == 1) as signals:
                self._announce()
                with self._report.opened(arithmetic), closing(self._feed), closing(self._profiler):
                    self._train(signals)
                self._ranks.run_on_main(self._conclude)
        except (RuntimeError, MemoryError, UserError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"a batch of {self._feed.batching.micro_tokens} tokens does not fit in memory; lower "
                "train.micro_batch_tokens, which leaves the size of an update as it is, or data.max_length, or "
                "choose a smaller model"
            ) from None

    @property
    def _spent(self) -> float:
        return self._clock.budget_used(self._loop)

    @property
    def _is_over(self) -> bool:
        return self._standings.is_over(self._clock)

    @property
    def _has_finished(self) -> bool:
        return self._standings.has_finished(self._clock)

    @property
    def _should_log(self) -> bool:
        return self._is_over or self._clock.step % self._loop.log_every == 0

    @property
    def _should_validate(self) -> bool:
        return self._is_over or self._standings.is_due(self._clock.step, self._clock.epochs)

    @property
    def _should_save(self) -> bool:
        clock, every = self._clock, self._loop.save_every
        is_due = clock.step % every == 0 if every else clock.seconds - self._saved_at > _SECONDS_BETWEEN_SAVES
        return is_due or self._is_told_to_stop or self._should_validate

    def _train(self, signals: list[int]) -> None:
        clock = self._clock
        self._origin, self._saved_at = time.perf_counter() - clock.seconds, clock.seconds
        # Fine-tuning must beat the weights that it starts from. A later validation may have been cut short.
        if (self._should_validate if clock.step else self._plan.config.init) and not self._standings.at(clock.step):
            self._validate(signals)
            self._save()
            self._origin = time.perf_counter() - clock.seconds  # it must not use up a budget in minutes
        while not (self._is_over or self._is_told_to_stop):
            self._report.steps(self._advance(signals), self._spent)
            if self._should_log:
                self._ranks.run_on_main(self._folder.check_lock)
                self._report.log(self._updater.logged(), self._spent)
            should_save = self._should_save
            if self._should_validate:
                self._validate(signals)
            if should_save:
                self._save()

    def _advance(self, signals: list[int]) -> Totals:
        """Take steps until there is something else to do."""
        started, clock = time.perf_counter() - self._profiler.seconds, self._clock
        reads_always, report_at = self._ranks.device.type in _SYNC_EVERY_STEP, clock.seconds + _SECONDS_FOR_THE_BAR
        while True:
            with self._profiler.step():
                self._update()
            self._keep_time(signals)
            is_due = self._should_log or self._should_save
            if reads_always or is_due:
                self._take_back(skips := self._ledger.read())
                if not any(skips) and (is_due or clock.seconds > report_at):
                    return self._ledger.take_totals(time.perf_counter() - self._profiler.seconds - started)

    def _update(self) -> None:
        with record_function("data"):
            share, clock = next(self._feed), self._clock
        clock.step, clock.epochs = clock.step + 1, share.epochs
        rate = self._optim.lr * lr_factor(self._optim, clock.step, self._spent)
        self._ledger.add(share, self._updater.update(share.micro_batches, rate, share.weight))
        self._average.update()

    def _keep_time(self, signals: list[int]) -> None:
        """All ranks take one time, which the rate may follow, and all stop for a signal to any."""
        own = time.perf_counter() - self._origin, self._profiler.seconds, max(signals, default=0)
        elapsed, profiling, signal = self._ranks.all_reduce_max(*own)
        self._clock.seconds = elapsed - profiling
        if signal:
            self._is_told_to_stop = True
            signals.append(int(signal))

    def _take_back(self, skips: list[bool]) -> None:
        """An update that was skipped counts as no step."""
        self._clock.step -= len(skips)
        for was_skipped in skips:
            if not was_skipped:
                self._clock.step, self._failed_updates = self._clock.step + 1, 0
                continue
            log.warning(f"Skipped a batch at step {self._clock.step + 1}: its gradient is not finite.")
            self._failed_updates += 1
            if self._failed_updates == _MOST_FAILED_UPDATES:
                raise self._diverged(f"{_MOST_FAILED_UPDATES} gradients in a row were not finite")

    def _validate(self, signals: list[int]) -> None:
        self._profiler.finish()  # a search's many small operations would bury the steps
        try:
            result = self._validator(self._updater.model, self._average.means, self._updater.dtype, signals)
        except AbandonedError:  # whatever sent the signal may not wait long for the save
            self._keep_time(signals)
            return
        except Exception:
            self._save()  # the training so far is sound
            raise
        if self._ranks.device.type == "cpu":
            prefer_huge_pages()  # readying the model to decode has trimmed the heap
        if not math.isfinite(result.loss):
            raise self._diverged("the validation loss is not finite")
        step, margin = self._clock.step, 0.0
        if not step and self._has_few_held_out and self._loop.valid_metric == "bleu":
            margin = max(2.0, result.bleu / 5)  # else chance could throw all the fine-tuning away
            log.info(f"So few pairs are held out that the loss decides within {margin:.1f} BLEU of step 0.")
        self._report.validation(result, self._standings.add(step, self._clock.epochs, result, margin))

    def _diverged(self, sign: str) -> UserError:
        return UserError(
            f"training has diverged at step {self._clock.step}: {sign}; lower optim.lr or set precision=fp32, and if "
            f"it fails again at once, delete the newest file in {self._folder.checkpoints.folder} or use another out"
        )

    def _save(self) -> None:
        states = {name: part.state_dict() for name, part in self._parts.items()}
        identity = self._plan.identity | {"has_finished": self._has_finished}

        def write() -> None:
            self._folder.check_lock()
            keep, best_step = self._loop.keep_checkpoints, self._best.step_after(Checkpoint(identity, states))
            self._folder.checkpoints.save(self._clock.step, states, identity, keep, best_step)
            self._best.offer(Checkpoint(identity, states))

        self._ranks.run_on_main(write)
        self._saved_at = self._clock.seconds

    def _announce(self) -> None:
        updater, ranks = self._updater, self._ranks
        weights = sum(weight.numel() for weight in updater.model.parameters())
        log.info(
            f"Training {weights / 1e6:.1f}M parameters on {len(self._pairs)} pairs, on {ranks} in "
            f"{str(updater.dtype).removeprefix('torch.')}, with optim={self._optim.name}, "
            f"data.batch_tokens={self._tokens} and optim.lr={self._optim.lr:g}."
        )
        if (
            ranks.world_size > 1
            and ranks.device.type == "cuda"
            and self._tokens < ranks.world_size * _FEWEST_TOKENS_FOR_A_GPU
        ):
            log.warning(
                f"Each GPU gets {self._tokens // ranks.world_size} tokens of an update, too few to keep it busy. "
                "For speed, start with a larger data.batch_tokens, or use fewer devices."
            )

    def _conclude(self) -> None:
        if not self._has_finished:
            log.info(f"Stopped and saved at step {self._clock.step}. The same command resumes the run.")
            return
        self._best.recover()  # the model may have been damaged or deleted since it was saved
        best, start, out = self._best.entry or {}, self._standings.at(0), self._folder.path
        early = f"Stopped early, after {self._loop.patience} validations with no gain. " * (self._spent < 1)
        if (self._optim.warmup_steps or 0) > self._clock.step:
            log.warning(f"The run ended inside optim.warmup_steps={self._optim.warmup_steps}, below its peak rate.")
        log.info(f"{early}{out} holds the best model: step {best['step']}, {describe(best)}.")
        if best.get("code_digest") not in (None, self._plan.spec.code_digest):
            log.warning("That score is from the model's earlier code, which no step with the new code has beaten.")
        if best["step"] == 0:
            log.warning("No step did better than init, so the model has its weights. Try a lower optim.lr.")
        for name in self._plan.valid_sets:
            before = f", against {describe(start, name)} at step 0" if start and describe(start, name) else ""
            if scores := describe(best, name):
                log.info(f"On {name}: {scores}{before}.")
