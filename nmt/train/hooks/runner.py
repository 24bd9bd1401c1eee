"""Calling the callbacks' hooks on all ranks, and keeping their state in checkpoints."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nmt.errors import UserError
from nmt.log import log
from nmt.parallel.ranks import Ranks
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
        ranks: Ranks,
    ) -> None:
        self._callbacks, self.hooks, self._out, self._ranks = by_key(callbacks), hooks, out, ranks
        self._updater, self._progress, self._history = updater, progress, history
        self._tracker, self._requests = ChangeTracker(updater, ranks), Requests()
        self._settings: dict[str, Settings] = {key: {} for key in self._callbacks}  # what each was the last to change
        self._saved: dict[str, Any] | None = None
        self.loss: float | None = None
        self.should_stop = self.has_failed = False

    def begin(self) -> dict[str, float]:
        """Restore the callbacks, and call on_train_begin. Return the values to log."""
        saved, callbacks = self._saved or {}, self._callbacks
        if removed := ", ".join(key for key in saved if key not in callbacks):
            log.warning(f"The run goes on without these callbacks of its checkpoint, and drops their state: {removed}.")
        if self._saved is not None and (added := ", ".join(key for key in callbacks if key not in saved)):
            log.info(f"These callbacks are new to the run: {added}.")
        if not self.hooks:
            return {}
        self._ranks.run_on_all(lambda: restore_callbacks(list(callbacks.values()), saved, self._updater.device))
        values = self.call("on_train_begin")
        # These come second, since a later hook may have undone what on_train_begin has just done again.
        restored = self._ranks.run_on_main(lambda: {key: saved[key]["settings"] for key in callbacks if key in saved})
        for key, settings in restored.items():
            self._record(key, settings)
        self._tracker.apply({name: value for settings in restored.values() for name, value in settings.items()})
        self.state_dict()  # a state that cannot be saved should fail now, and not at the first checkpoint
        return values

    def call(self, hook: str) -> dict[str, float]:
        """Return the values to log. Where several ranks log a name, the first rank's value counts."""
        if hook not in self.hooks:
            return {}
        ranks, requests, changes, failure = self._ranks, self._requests, {}, None
        try:
            changes = self._call_locally(hook)
        except Exception as error:
            if ranks.world_size == 1:
                self.has_failed = True
                raise
            failure = error
        gather = ranks.fast_all_gather if hook == "on_step_end" else ranks.all_gather  # which waits for longer
        reports = gather((bool(failure), changes, requests.should_stop, requests.values))
        failures, all_changes, stops, logged = zip(*reports, strict=True)
        requests.values, self.should_stop, self.has_failed = {}, any(stops), any(failures)
        if self.has_failed:
            ranks.run_on_all(lambda: _raise_if_any(failure))
        if any(other != changes for other in all_changes):
            raise UserError(
                f"{hook} has not frozen the same parameters, or set the same learning rates, on all ranks; make such "
                "changes on every rank, and not only if state.is_main"
            )
        self._tracker.apply(changes)
        return {name: value for values in reversed(logged) for name, value in values.items()}

    def _call_locally(self, hook: str) -> Settings:
        updater, ranks, changes = self._updater, self._ranks, Settings()
        scores, is_best = self._history.latest()
        state = TrainState(
            step=self._progress.step,
            epoch=self._progress.epochs,
            loss=self.loss,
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
            if defines(callback, hook):
                self._tracker.watch()
                getattr(callback, hook)(state)
                self._record(key, changed := self._tracker.changes())
                changes |= changed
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
                if defines(callback, "state_dict"):
                    states[key]["state"] = encode_state(callback.state_dict(), f"the callback {key}")

        if self.hooks:
            self._ranks.run_on_main(collect)
        return states

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state


def _raise_if_any(error: Exception | None) -> None:
    if error:
        raise error
