"""`train.valid_metric`: one of nmt's metrics or a user's function, and how its scores compare."""

import dis
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import CellType, CodeType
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
_TAKEN_NAMES |= {"samples", "margin", "code_digest", "custom", "precision", "recall", *METRICS}
# The usual names of a metric's arguments, without a plural's s, in the order of those that have other names.
_SPELLINGS = {
    "hypotheses": "hypothese hypothesi hyp hypo prediction pred y_pred predicted candidate cand output translation",
    "references": "reference ref target tgt label gold y_true truth ground_truth",
    "sources": "source src original orig",
}
_ROLES = {name: role for role, names in _SPELLINGS.items() for name in names.split()}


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
    left = {"hypotheses": hypotheses, "references": references, "sources": sources}
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in function may have no signature
        return partial(function, hypotheses, references)
    bound, parameters = signature.bind_partial(), signature.parameters.values()
    single = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    required = [one for one in single if one.default is one.empty]
    optional = [one for one in single if isinstance(one.default, list | tuple | None) and not one.default]
    for group in (required, optional):  # so an option such as target="de" gets no list
        for one in group:
            if (role := _ROLES.get(one.name.lower().removesuffix("s"))) in left:
                bound.arguments[one.name] = left.pop(role)
        if group is optional:  # they get sources only by name
            left.pop("sources", None)
        for one in group:
            if left and one.name not in bound.arguments and one.kind is not one.KEYWORD_ONLY:
                bound.arguments[one.name] = left.pop(next(iter(left)))
    if rest := next((one.name for one in parameters if one.kind is one.VAR_POSITIONAL), None):
        bound.arguments[rest], left = tuple(left.values()), {}
    is_complete = not left or ("hypotheses" not in left and len(bound.arguments) > 1)  # sources may replace references
    is_usable = is_complete and accepts(function, *bound.args, **bound.kwargs)
    return partial(function, *bound.args, **bound.kwargs) if is_usable else None


def _digest(function: Any) -> str:
    """Of its own bytecode, arguments and closure. That needs no source file, and tells two lambdas apart."""
    bound: tuple[Any, ...] = ()
    if isinstance(function, partial):
        bound, function = (*function.args, *sorted(function.keywords.items())), function.func
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    code, defaults, keywords = (getattr(function, f"__{name}__", None) for name in ("code", "defaults", "kwdefaults"))
    constants = (*(keywords or {}).items(), *bound, *(_closure_constants(function) if code else ()))
    return checksum([_fingerprint((code, defaults, *constants)).encode()])


def _closure_constants(function: Any) -> list[Any]:
    """A variable that the function assigns, such as a count of its calls, is no part of its definition."""
    assigned = {one.argval for one in dis.get_instructions(function.__code__) if one.opname == "STORE_DEREF"}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    values = [cell.cell_contents for name, cell in cells if name not in assigned and cell != CellType()]
    return [value for value in values if isinstance(value, int | float | str | bytes | tuple | None)]


def _fingerprint(value: Any) -> str:
    """Text that is the same in every process. Mutable values count only by type, since they may collect results."""
    if isinstance(value, CodeType):
        value = value.co_code, value.co_names, value.co_consts
    if isinstance(value, tuple | frozenset):
        parts = list(map(_fingerprint, value))
        return f"({','.join(sorted(parts) if isinstance(value, frozenset) else parts)})"
    return repr(value) if isinstance(value, int | float | str | bytes | None) else type(value).__name__
