"""What the loop knows of a way to learn vectors."""

from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

_LAST_RATE = 1e-4  # of the first


class Round(NamedTuple):
    loss: float  # on a sample of this rank's share
    amount: int  # of all ranks' work, in the method's unit


class Method(Protocol):
    """Every rank makes the same calls. Between two of them, all is at rest, and can be saved."""

    unit: str

    @property
    def spent(self) -> float:
        """The share of the training that is done."""

    def describe(self) -> str:
        """The work ahead."""

    def advance(self) -> Round: ...

    def position(self) -> dict[str, Any]:
        """The same on every rank."""

    def tensors(self) -> dict[str, Tensor]:
        """This rank's part of a checkpoint."""

    def restore(self, position: dict[str, Any], saved: dict[str, Tensor]) -> None:
        """From a checkpoint of any number of ranks. Its tensors are mapped from disk, so they must be copied."""


def rate_factor(spent: float) -> float:
    return max(1 - spent, _LAST_RATE)


@lru_cache(2)
def shuffled(count: int, *seed: int) -> np.ndarray:
    """An order of `count` items, which many rounds take parts of."""
    return np.random.default_rng(list(seed)).permutation(count)
