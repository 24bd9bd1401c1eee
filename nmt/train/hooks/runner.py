"""Calling the callbacks' hooks on all ranks, and keeping their state in checkpoints."""

import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nmt.errors import UserError
from nmt.log import log
from nmt.parallel.ranks import Ranks, shared_rng
from nmt.train.hooks.callback import HOOKS, Requests, TrainState, defines
from nmt.train.hooks.changes import ChangeTracker, Settings
from nmt.train.optim.schedule import Progress
from nmt.train.run.early_stopping import ValidationHistory
from nmt.train.run.user_state import decode_state, encode_state
from nmt.train.updater import Updater


def by_key(callbacks: Sequence[object]) -> dict[str, Any]:
    """A checkpoint knows a callback by the name of its class, and its place among those of that class."""
    keyed, counts = {}, Counter[str]()
    for callback in callbacks:
        counts[name := type(callback).__name__] += 1
        keyed[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
    return keyed


def restore_callbacks(callbacks: Sequence[object], saved: dict[str, Any], device: torch.device) -> None:
    for key, callback in by_key(callbacks).items():
        if "state" in saved.get(key, {}) and defines(callback, "load_state_dict"):
            callback.load_state_dict(decode_state(saved[key]["state"], device))


def hooks_in_use(callbacks: Sequence[object], ranks: Ranks) -> set[str]:
    """Those of any rank, since a script under torchrun may give callbacks to only one."""
    return set().union(*ranks.all_gather({hook for hook in HOOKS for one in callbacks if defines(one, hook)}))


class CallbackRunner:
    """After each hook, the ranks agree on what to log, what has changed, whether to stop and whether one has failed."""

    def __init__(
        self,
        callbacks: Sequence[object],
        hooks: set[str],
        updater: Updater,
        progress: Progress,
        history: ValidationHistory,
        out: Path,
        seed: int,
        ranks: Ranks,
    ) -> None:
        self._callbacks, self.hooks, self._out, self._ranks = by_key(callbacks), hooks, out, ranks
        self._updater, self._progress, self._history, self._seed = updater, progress, history, seed
        self._tracker, self._requests = ChangeTracker(updater, ranks), Requests()
        self._settings: dict[str, Settings] = {key: {} for key in self._callbacks}  # what each was the last to change
        self._saved: dict[str, Any] | None = None
        self.loss: float | None = None
        self.grad_norm: float | None = None
        self.values: dict[str, float] = {}  # what the last hook has logged; of several ranks, the first one's counts
        self.pending_hook: str | None = None  # a run that resumes from a checkpoint of this moment must call it first
        self._done: set[str] = set()  # the callbacks that have already had that call
        self.should_stop = self.has_failed = False

    def begin(self) -> None:
        """Restore the callbacks, and call on_train_begin."""
        saved, callbacks = self._saved or {}, self._callbacks
        if removed := ", ".join(key for key in saved if key not in callbacks):
            log.warning(f"The run goes on without these callbacks of its checkpoint, and drops their state: {removed}.")
        if self._saved is not None and (added := ", ".join(key for key in callbacks if key not in saved)):
            log.info(f"These callbacks are new to the run: {added}.")
        if not self.hooks:
            return
        self._ranks.run_on_all(lambda: restore_callbacks(list(callbacks.values()), saved, self._updater.device))
        self.call("on_train_begin")
        # What later hooks have set comes second, since it may undo what on_train_begin has just done again.
        restored = self._ranks.run_on_main(lambda: {key: saved[key]["settings"] for key in callbacks if key in saved})
        for key, settings in restored.items():
            self._record(key, settings)
        self._tracker.apply({name: value for settings in restored.values() for name, value in settings.items()})
        for stored in saved.values():
            if "call" in stored:
                self.pending_hook, self.loss, self.grad_norm, self._updater.lr = stored["call"]
                self._done = {key for key in callbacks if saved.get(key, {}).get("is_done", True)}
        self.state_dict()  # a state that cannot be saved should fail now, and not at the first checkpoint

    def call(self, hook: str) -> None:
        """If on_step_end fails and leaves the weights as they were, it becomes the `pending_hook`."""
        ranks, requests, changes, failure = self._ranks, self._requests, {}, None
        done, self._done, self.pending_hook, self.values = self._done, set(), None, {}
        if hook not in self.hooks:
            return
        norms = self._tracker.weight_norms() if hook == "on_step_end" else None
        try:
            changes = self._call_locally(hook, done)
        except Exception as error:
            failure = error
        gather = ranks.fast_all_gather if hook == "on_step_end" else ranks.all_gather  # which waits for longer
        reports = gather((failure is not None, changes, requests.should_stop, requests.values))
        failures, all_changes, stops, logged = zip(*reports, strict=True)
        requests.values, self.should_stop, self.has_failed = {}, any(stops), any(failures)
        self.values = {name: value for values in reversed(logged) for name, value in values.items()}
        if self.has_failed:
            if norms is not None and all(ranks.all_gather(self._is_intact(norms))):
                self.pending_hook = hook
                self._done = done.difference(*ranks.all_gather(self._callbacks.keys() - done))
            ranks.run_on_all(lambda: _raise_if_any(failure))
        if any(other != changes for other in all_changes):
            raise UserError(
                f"{hook} has not frozen the same parameters, or set the same optimizer options, on all ranks; make "
                "such changes on every rank, and not only if state.is_main"
            )
        self._tracker.apply(changes)

    def _is_intact(self, norms: torch.Tensor) -> bool:
        return not self._tracker.structural_change() and torch.equal(norms, self._tracker.weight_norms())

    def _call_locally(self, hook: str, done: set[str]) -> Settings:
        """Call the callbacks that are not `done`, and add them to it."""
        updater, ranks, changes = self._updater, self._ranks, Settings()
        scores, is_best = self._history.latest()
        state = TrainState(
            step=self._progress.step,
            epoch=self._progress.epochs,
            loss=self.loss,
            grad_norm=self.grad_norm,
            scores=scores,
            is_best=is_best,
            model=updater.model,
            optimizer=updater.optimizer,
            out=self._out,
            rank=ranks.rank,
            world_size=ranks.world_size,
            _requests=self._requests,
        )
        self._tracker.show_learning_rates()
        for key, callback in self._callbacks.items():
            if key not in done and defines(callback, hook):
                self._tracker.watch()
                with shared_rng(updater.device, zlib.crc32(f"{self._seed} {state.step} {hook} {key}".encode())):
                    getattr(callback, hook)(state)
                changed = {} if hook == "on_train_end" else self._tracker.changes()  # nothing is saved after that
                self._record(key, {} if hook == "on_train_begin" else changed)  # a resumed run calls that again
                changes |= changed
            done.add(key)
        return changes

    def _record(self, key: str, changed: Settings) -> None:
        for settings in self._settings.values():
            for name in changed:
                settings.pop(name, None)
        self._settings.setdefault(key, {}).update(changed)

    def state_dict(self) -> dict[str, Any]:
        """All ranks must call this. Rank 0 gets the state, which is empty without callbacks."""
        states: dict[str, Any] = {}

        def collect() -> None:
            for key, callback in self._callbacks.items():
                states[key] = {"settings": self._settings[key]}
                if self.pending_hook:
                    call = [self.pending_hook, self.loss, self.grad_norm, self._updater.lr]
                    states[key] |= {"call": call, "is_done": key in self._done}
                if defines(callback, "state_dict"):
                    states[key]["state"] = encode_state(callback.state_dict(), f"the callback {key}")

        if self.hooks:
            self._ranks.run_on_main(collect)
        return states

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state


def _raise_if_any(error: Exception | None) -> None:
    if error is not None:
        raise error
