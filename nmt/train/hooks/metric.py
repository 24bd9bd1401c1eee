"""`train.valid_metric`: one of nmt's metrics or a user's function, and how its scores compare."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import torch

from nmt.errors import UserError
from nmt.io.checksums import checksum
from nmt.log import log
from nmt.metrics.config import METRICS
from nmt.models.custom.importing import describe, import_object
from nmt.train.config import LoopConfig
from nmt.train.hooks.callback import accepts, as_number

MetricFunction = Callable[..., Any]

# The other fields of a validation, in metrics.jsonl and in a checkpoint.
_TAKEN_NAMES = {"event", "step", "epoch", "epochs", "seconds", "loss", "valid_loss", "bleu", "best", "is_best"}
_TAKEN_NAMES |= {"samples", "margin", "code_digest", "custom"}


class ValidMetric(NamedTuple):
    name: str  # in the logs
    lower_is_better: bool
    digest: str | None = None  # of a user's function

    @classmethod
    def built_in(cls, name: str) -> "ValidMetric":
        return cls(name, name == "loss" or METRICS[name].is_error_rate)

    def mark(self) -> dict[str, Any]:
        """The field that says which function a stored score came from."""
        return {"custom": {self.name: self.digest}} if self.digest else {}

    def merit(self, entry: Mapping[str, Any]) -> float | None:
        """A validation's score, negated if lower is better. None if that validation used another metric."""
        if self.name not in entry or entry.get("custom", {}).get(self.name) != self.digest:
            return None
        score = entry[self.name]
        return -math.inf if not math.isfinite(score) else -score if self.lower_is_better else score


def resolve_metric(loop: LoopConfig) -> tuple[LoopConfig, ValidMetric, MetricFunction | None]:
    """Return the options with the metric as text, the metric, and the user's function if it is one."""
    given = loop.valid_metric
    if isinstance(given, str) and "." not in given:
        return loop, ValidMetric.built_in(given), None
    function: Any = import_object(given, "metric") if isinstance(given, str) else given
    text = given if isinstance(given, str) else describe(given)
    if isinstance(function, type) or not callable(function):
        raise UserError(f"train.valid_metric must be a function or a callable object, and {text} is neither")
    if not _bind(function, [], [], []):
        raise UserError(f"train.valid_metric={text} must take (hypotheses, references), and may also take sources")
    inner = function.func if isinstance(function, partial) else function
    name = getattr(inner, "__name__", type(inner).__name__)
    name = "metric" if not name.isidentifier() else f"custom_{name}" if name in _TAKEN_NAMES else name
    return replace(loop, valid_metric=text), ValidMetric(name, loop.lower_is_better, _digest(function)), function


def call_metric(
    function: Any, name: str, hypotheses: Sequence[str], references: Sequence[str], sources: Sequence[str]
) -> float:
    """Like nmt's own metrics, it leaves out the lines that have no reference."""
    rows = [row for row, reference in enumerate(references) if reference.strip()]
    call = _bind(function, *([lines[row] for row in rows] for lines in (hypotheses, references, sources)))
    assert call
    with torch.random.fork_rng(devices=[]):  # loading a neural metric must not change the run's dropout
        result = call()
    if (score := as_number(result)) is None:
        raise UserError(f"train.valid_metric must return one number, and {name} returned a {type(result).__name__}")
    if not math.isfinite(score):
        log.warning(f"{name} returned {score}, which counts as the worst score.")
    return score


def _bind(function: MetricFunction, hypotheses: list[str], references: list[str], sources: list[str]) -> Any:
    """Return the call to make, or None. Names count before places, since libraries differ in their order."""
    calls = [partial(function, hypotheses, references), partial(function, hypotheses, references, sources)]
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a built-in function may have no signature
        return calls[0]
    wanted = {"sources": sources} if "sources" in parameters else {}
    calls.insert(0, partial(function, hypotheses, references, **wanted))
    if {"hypotheses", "references"} <= parameters.keys():
        calls.insert(0, partial(function, hypotheses=hypotheses, references=references, **wanted))
    return next((call for call in calls if accepts(function, *call.args, **call.keywords)), None)


def _digest(function: Any) -> str:
    """Of its own bytecode and arguments. That needs no source file, and tells two lambdas apart."""
    bound: tuple[Any, ...] = ()
    if isinstance(function, partial):
        bound, function = (*function.args, *sorted(function.keywords.items())), function.func
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    code, defaults, keywords = (getattr(function, f"__{name}__", None) for name in ("code", "defaults", "kwdefaults"))
    return checksum([_fingerprint((code, defaults, *(keywords or {}).items(), *bound)).encode()])


def _fingerprint(value: Any) -> str:
    """Text that is the same in every process. Mutable values count only by type, since they may collect results."""
    if isinstance(value, CodeType):
        value = value.co_code, value.co_names, value.co_consts
    if isinstance(value, tuple | frozenset):
        parts = list(map(_fingerprint, value))
        return f"({','.join(sorted(parts) if isinstance(value, frozenset) else parts)})"
    return repr(value) if isinstance(value, int | float | str | bytes | None) else type(value).__name__
