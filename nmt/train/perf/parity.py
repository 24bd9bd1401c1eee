"""Checks the loss and gradients of each part of the GPU fast path against the eager path, before the first step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from nmt.data.batch import Batch, TokenPairs
from nmt.data.store import Sentences
from nmt.ops.parity import MismatchError

_MAX_TOKENS, _MAX_LENGTH = 512, 40
# A gradient's tolerance is a sum of multiples of the eager path's error, its own norm, and the norm of all gradients.
_NOISE_FACTOR, _NORM_FACTOR, _TOTAL_NORM_FACTOR = 4, 0.01, 1e-4


class ParityCheck:
    """Runs without dropout on prefixes of the first few pairs, so it needs less memory than a step."""

    def __init__(
        self, model: nn.Module, dtype: torch.dtype, device: torch.device, pairs: TokenPairs, micro_tokens: int
    ) -> None:
        """`model` must still be on the eager path."""
        rows = np.arange(min(len(pairs), max(min(micro_tokens, _MAX_TOKENS) // _MAX_LENGTH, 1)))
        short = TokenPairs(*(_prefixes(side, rows) for side in (pairs.source, pairs.target)))
        self._dtype, self._batch = dtype, partial(short.batch, rows, device)
        self._expected = [tensor.cpu() for tensor in loss_and_gradients(model, self._batch(), torch.float32)]
        norms = torch.stack([tensor.norm() for tensor in self._expected])
        noise = self._errors(model, self._batch())
        self._tolerance = _NOISE_FACTOR * noise + _NORM_FACTOR * norms + _TOTAL_NORM_FACTOR * norms[1:].norm()

    def __call__(self, model: nn.Module, is_varlen: bool, warmup_passes: int = 0) -> None:
        """Raise unless `model` is about as close to the fp32 results as the eager path is.

        The warm-up passes use other tokens, which catches a CUDA graph that keeps its first input.
        """
        batch = self._batch(is_varlen=is_varlen)
        zeros = replace(batch, source=batch.source * 0, target=batch.target * 0, labels=batch.labels * 0)
        for _ in range(warmup_passes):
            loss_and_gradients(model, zeros, self._dtype)
        is_close = self._errors(model, batch) <= self._tolerance
        if not (is_close | ~self._tolerance.isfinite()).all():  # the eager path may overflow too
            raise MismatchError("the loss or the gradients differ from the eager path's")

    def _errors(self, model: nn.Module, batch: Batch) -> Tensor:
        results = loss_and_gradients(model, batch, self._dtype)
        return torch.stack([(actual.cpu() - fp32).norm() for actual, fp32 in zip(results, self._expected, strict=True)])


def _prefixes(side: Sentences, rows: np.ndarray) -> Sentences:
    return Sentences.from_ids([ids[:_MAX_LENGTH] for ids in side.lists(rows)], side.vocabulary)


def loss_and_gradients(model: nn.Module, batch: Batch, dtype: torch.dtype) -> list[Tensor]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with _without_dropout(model.train()):
        with torch.autocast(batch.source.device.type, dtype, enabled=dtype != torch.float32):
            loss = model(batch, 0.1).total
        return [loss.detach(), *torch.autograd.grad(loss, weights, materialize_grads=True)]


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Zero the rates in a built-in model's modules and config. `eval()` would also switch to other code."""
    owners = [vars(obj) for module in model.modules() for obj in (module, getattr(module, "config", module))]
    rates = [(owner, name, rate) for owner in owners for name, rate in owner.items() if name.endswith("dropout")]
    try:
        for owner, name, _ in rates:
            owner[name] = 0.0
        yield
    finally:
        for owner, name, rate in rates:
            owner[name] = rate
