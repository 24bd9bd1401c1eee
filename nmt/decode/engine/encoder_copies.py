"""Running a user's encoder in several engines at once. It may keep temporary values on its modules."""

import copy
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from nmt.models.contract import Model
from nmt.models.overrides import has_hooks


class EncoderCopies:
    """An engine that finds the model in use gets a copy of its modules, which shares their weights."""

    def __init__(self, model: Model) -> None:
        self._model, self._lock, self._local = model, threading.Lock(), threading.local()

    @contextmanager
    def borrow(self) -> Iterator[Model]:
        if self._lock.locked() and not hasattr(self._local, "copy"):
            with self._lock:
                self._local.copy = _copy_modules(self._model)
        if own := getattr(self._local, "copy", None):
            yield own
        else:
            with self._lock:
                yield self._model


def _copy_modules(model: Model) -> Model | None:
    """None if a hook or a closure could lead back to the original, or an attribute cannot be copied."""
    values = [value for module in model.modules() for value in vars(module).values()]
    if any(map(has_hooks, model.modules())) or any(map(inspect.isfunction, values)):
        return None
    ours = [one for one in values if type(one).__module__.startswith("nmt.") and not isinstance(one, nn.Module)]
    tensors = [*model.parameters(), *model.buffers(), *(one for one in values if isinstance(one, Tensor))]
    try:
        return copy.deepcopy(model, {id(one): one for one in (*ours, *tensors)})
    except (TypeError, ValueError, RuntimeError):
        return None
