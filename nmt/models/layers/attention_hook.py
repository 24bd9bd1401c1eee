"""Recording attention weights, which the kernels never materialize. It is per thread, since engines share a model."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor


class _Current(threading.local):
    # Called with whether it is cross-attention, and a function that computes the weights.
    hook: Callable[[bool, Callable[[], Tensor]], None] | None = None


class _EnoughLayersError(Exception):
    """Ends a pass early."""


current = _Current()


@contextmanager
def recording_attention(
    length: int, own: list[Tensor] | None = None, max_layers: int | None = None
) -> Iterator[list[Tensor]]:
    """Collect each layer's cross-attention weights [sentences, heads, length, source], for `length` queries.

    Self-attention weights go to `own`, if that is given. After `max_layers` layers, the block is left.
    """
    layers: list[Tensor] = []
    steps: list[Tensor] = []  # an LSTM attends one step at a time

    def record(is_cross: bool, weights: Callable[[], Tensor]) -> None:
        if not is_cross:
            return None if own is None else own.append(weights())
        steps.append(weights())
        if len(steps) * steps[0].size(2) >= length:
            layers.append(torch.cat(steps, dim=2))
            steps.clear()
        if len(layers) == max_layers:
            raise _EnoughLayersError
        return None

    current.hook = record
    try:
        with suppress(_EnoughLayersError):
            yield layers
    finally:
        current.hook = None
