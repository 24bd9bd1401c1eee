"""A size limit for building a stored model: config.json may not describe one much larger than the stored weights.

A damaged size is then rejected before it allocates gigabytes, or builds a million layers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from nmt.errors import UserError, shorten

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_COPIES = 4  # an embedding may be created several times before it is tied
# A small mismatch still builds, so that loading the weights can name the tensor that does not fit.
_SPARE_TENSORS, _SPARE_ELEMENTS = 500, 2**24


class SizeLimit(NamedTuple):
    config_path: Path
    shapes: Sequence[Sequence[int]]  # of the stored weights

    @contextmanager
    def enforce(self) -> Iterator[None]:
        """The model was built once for training, so any failure to build it now is blamed on its config."""
        try:
            with _CountAllocations(self):
                yield
        except (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {shorten(error)}"
            raise UserError(f"cannot build the model that {self.config_path} describes: {cause}") from error


class _CountAllocations(TorchFunctionMode):
    def __init__(self, limit: SizeLimit) -> None:
        super().__init__()
        self._config_path = limit.config_path
        self._tensors_left = _COPIES * len(limit.shapes) + _SPARE_TENSORS
        self._elements_left = _COPIES * sum(map(math.prod, limit.shapes)) + _SPARE_ELEMENTS

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES:
            shape = args[0] if args and isinstance(args[0], tuple | list) else args
            self._tensors_left -= 1
            self._elements_left -= math.prod(size for size in shape if isinstance(size, int))
            if min(self._tensors_left, self._elements_left) < 0:
                raise UserError(
                    f"cannot load {self._config_path}: it describes a far larger model than the weights beside it; "
                    "put back the file that was saved with them"
                )
        return func(*args, **(kwargs or {}))
