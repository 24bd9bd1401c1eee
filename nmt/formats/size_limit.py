"""How large a folder's config.json may make its model: not much larger than the weights beside it.

So a wrong size is refused before it takes gigabytes, or builds a million layers.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from nmt.errors import UserError

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_COPIES = 4  # a table may be made several times, and then tied


class Size(NamedTuple):
    tensors: int
    numbers: int


_MARGIN = Size(500, 2**24)  # within it a model is built, so that loading can name the tensor that does not fit


class Allowance(NamedTuple):
    config_path: Path
    most: Size

    @classmethod
    def for_weights(cls, config_path: Path, shapes: Iterable[Sequence[int]]) -> "Allowance":
        counts = list(map(math.prod, shapes))
        return cls(config_path, Size(_COPIES * len(counts) + _MARGIN.tensors, _COPIES * sum(counts) + _MARGIN.numbers))

    @contextmanager
    def building(self) -> Iterator[None]:
        """The model was built once, as it was trained, so a failure now is put down to its settings."""
        try:
            with _Spending(self):
                yield
        except (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            raise UserError(f"cannot build the model that {self.config_path} describes: {cause}") from error


class _Spending(TorchFunctionMode):
    def __init__(self, allowance: Allowance) -> None:
        super().__init__()
        self._config_path, self._left = allowance

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES:
            shape = args[0] if args and isinstance(args[0], tuple | list) else args
            numbers = math.prod(side for side in shape if isinstance(side, int))
            self._left = Size(self._left.tensors - 1, self._left.numbers - numbers)
            if min(self._left) < 0:
                raise UserError(
                    f"cannot load {self._config_path}: it describes a far larger model than the weights beside it; "
                    "put back the file that was saved with them"
                )
        return func(*args, **(kwargs or {}))
