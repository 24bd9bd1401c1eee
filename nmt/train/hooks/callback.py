"""The public face of callbacks: `Callback`, the `TrainState` that its hooks get, and the check of a user's objects."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from nmt.errors import UserError
from nmt.models.contract import Model

HOOKS = ("on_train_begin", "on_step_end", "on_validation_end", "on_train_end")
_ARGUMENTS = dict.fromkeys(HOOKS, ("state",)) | {"state_dict": (), "load_state_dict": ("saved",)}
# The names in Lightning and transformers, and other guesses that spelling alone would not lead to.
_OTHER_NAMES = {
    "on_train_begin": ("on_train_start", "on_fit_start", "on_start", "on_begin"),
    "on_step_end": ("on_train_batch_end", "on_batch_end", "on_step", "after_step"),
    "on_validation_end": ("on_evaluate", "on_validation_epoch_end", "after_validation"),
    "on_train_end": ("on_fit_end", "on_end", "after_train"),
}
_EVENT_FIELDS = ("event", "step", "epoch", "seconds")


@dataclass
class Requests:
    """What this rank's hooks have asked for, until the ranks next agree."""

    values: dict[str, float] = field(default_factory=dict)
    should_stop: bool = False


@dataclass(frozen=True, kw_only=True)
class TrainState:
    """The argument of every hook. Its numbers are the same on all ranks."""

    step: int  # the updates so far, without skipped ones
    epoch: float  # the epochs so far, with their fraction
    loss: float | None  # of the last update, per target token of all ranks; None until this start has made one
    grad_norm: float | None  # of the last update, before clipping; the gradients themselves are gone by then
    scores: Mapping[str, float]  # of the last validation, named as in metrics.jsonl; empty before the first
    is_best: bool  # whether the last validation was the best so far
    model: Model = field(repr=False)  # this rank's, without DDP's wrapper
    optimizer: Optimizer = field(repr=False)
    out: Path
    rank: int
    world_size: int
    _requests: Requests = field(repr=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def log(self, values: Mapping[str, Any] | str | None = None, value: Any = None, /, **named: Any) -> None:
        """Log numbers, as `log(norm=0.5)`, `log("norm", 0.5)` or `log({"norm": 0.5})`."""
        if not isinstance(values, Mapping | str | None):
            raise UserError(f"state.log needs a name for each number, as in state.log(norm=0.5), not {values!r}")
        for name, one in {**({values: value} if isinstance(values, str) else values or {}), **named}.items():
            if name in _EVENT_FIELDS or not (name and isinstance(name, str) and name.isprintable()):
                raise UserError(
                    f"state.log cannot use the name {name!r}; give text, but not {', '.join(_EVENT_FIELDS)}"
                )
            if (number := as_number(one)) is None:
                raise UserError(f"state.log takes single numbers, and {name} is a {type(one).__name__}")
            self._requests.values[name] = number

    def stop(self) -> None:
        """End the run on all ranks at this step, after validating and saving it."""
        self._requests.should_stop = True


def as_number(value: Any) -> float | None:
    """Python's number for one of its own, or of NumPy or torch. None for anything else."""
    try:
        value = value.item() if hasattr(value, "item") else value
        return int(value) if isinstance(value, int) else float(value) if hasattr(value, "__float__") else None
    except (RuntimeError, TypeError, ValueError):  # it has several elements
        return None


class Callback:
    """Subclass this for `nmt.fit(config, callbacks=[...])`, and override any of its methods. They run on every rank."""

    def on_train_begin(self, state: TrainState) -> None:
        """Called at each start of the run, so also on resuming, after `load_state_dict`."""

    def on_step_end(self, state: TrainState) -> None:
        """Called after each update. To give it the loss, the loop syncs with a GPU at every step."""

    def on_validation_end(self, state: TrainState) -> None:
        """Called after each validation, when the best model so far is in `state.out`."""

    def on_train_end(self, state: TrainState) -> None:
        """Called when the run has finished or `stop` has ended it, and the best model is in `state.out`."""

    def state_dict(self) -> dict[str, Any]:
        """Return what to keep in each checkpoint. Rank 0's is kept, and all ranks load it."""
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Called on resuming, if the checkpoint has this callback."""


def defines(callback: object, name: str) -> bool:
    """Whether it has this method, other than the one of `Callback` that does nothing."""
    method = getattr(callback, name, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, name)


def check_callbacks(callbacks: Any) -> list[object]:
    """Return them as a list. Refuse one with a method that would never be called."""
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    for callback in listed:
        if isinstance(callback, type):
            raise UserError(f"callbacks takes objects, so write {callback.__name__}() in place of the class")
        _check_methods(callback, getattr(callback, "__name__", type(callback).__name__))
    return listed


def _check_methods(callback: object, title: str) -> None:
    hooks = f"{', '.join(HOOKS[:-1])} or {HOOKS[-1]}"
    for name in dir(callback):
        if name not in _ARGUMENTS and not name.startswith("_") and _is_method(callback, name):
            meant = [hook for hook, others in _OTHER_NAMES.items() if name in others]
            meant += difflib.get_close_matches(name.lower(), _ARGUMENTS, cutoff=0.85)
            if name.startswith("on_") or (meant and not defines(callback, meant[0])):
                fix = f"did you mean {meant[0]}?" if meant else f"use {hooks}, or start a helper's name with _"
                raise UserError(f"nmt would never call {title}.{name}; {fix}")
    if not any(defines(callback, name) for name in HOOKS):
        raise UserError(f"the callback {title} has no hook; subclass nmt.Callback, and define {hooks}")
    if defines(callback, "state_dict") != defines(callback, "load_state_dict"):
        raise UserError(f"the callback {title} must define both state_dict and load_state_dict, or neither")
    for name, arguments in _ARGUMENTS.items():
        if defines(callback, name) and not accepts(getattr(callback, name), *arguments):
            raise UserError(f"nmt cannot call {title}.{name}; define it as {name}({', '.join(['self', *arguments])})")


def _is_method(callback: object, name: str) -> bool:
    """This runs no property."""
    return callable(member := inspect.getattr_static(callback, name, None)) or isinstance(member, classmethod)


def accepts(function: Any, *arguments: object, **keywords: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # a built-in function may have no signature
        return not keywords
    return True
