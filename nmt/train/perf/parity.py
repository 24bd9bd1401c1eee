"""Holding each part of a GPU's fast path to the plain path's loss and gradients, before the first step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from nmt.data.batch import Batch, TokenPairs
from nmt.data.store import Sentences
from nmt.ops.parity import MismatchError

_TOKENS, _LENGTH = 512, 40
_NOISE_FACTOR, _OWN_SHARE, _WHOLE_SHARE = 4, 0.01, 1e-4  # of the plain path's error, a gradient's norm, and all's


class ParityCheck:
    """Without dropout, on the starts of the first few pairs, so that it takes less memory than a step."""

    def __init__(
        self, model: nn.Module, dtype: torch.dtype, device: torch.device, pairs: TokenPairs, micro_tokens: int
    ) -> None:
        """The model must still be plain."""
        self._dtype, self._device = dtype, device
        self._rows = np.arange(min(len(pairs), max(min(micro_tokens, _TOKENS) // _LENGTH, 1)))
        self._pairs = TokenPairs(*(_starts(side, self._rows) for side in (pairs.source, pairs.target)))
        self._exact = [one.cpu() for one in loss_and_gradients(model, self._batch(False), torch.float32)]
        norms = torch.stack([one.norm() for one in self._exact])
        noise = self._errors(model, self._batch(False))
        self._allowed = _NOISE_FACTOR * noise + _OWN_SHARE * norms + _WHOLE_SHARE * norms[1:].norm()

    def __call__(self, model: nn.Module, is_varlen: bool, warm_up_passes: int = 0) -> None:
        """Raises unless it comes about as close to fp32 as the plain path does.

        The warm-up has other tokens, so a CUDA graph that keeps its first input fails.
        """
        batch = self._batch(is_varlen)
        other = replace(batch, source=batch.source * 0, target=batch.target * 0, labels=batch.labels * 0)
        for _ in range(warm_up_passes):
            loss_and_gradients(model, other, self._dtype)
        is_close = self._errors(model, batch) <= self._allowed
        if not (is_close | ~self._allowed.isfinite()).all():  # the plain path may overflow too
            raise MismatchError("the loss or the gradients differ from the plain path's")

    def _batch(self, is_varlen: bool) -> Batch:
        return self._pairs.batch(self._rows, self._device, is_varlen=is_varlen)

    def _errors(self, model: nn.Module, batch: Batch) -> Tensor:
        found = loss_and_gradients(model, batch, self._dtype)
        return torch.stack([(ours.cpu() - exact).norm() for ours, exact in zip(found, self._exact, strict=True)])


def _starts(side: Sentences, rows: np.ndarray) -> Sentences:
    return Sentences.from_ids([ids[:_LENGTH] for ids in side.lists(rows)], side.vocabulary)


def loss_and_gradients(model: nn.Module, batch: Batch, dtype: torch.dtype) -> list[Tensor]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with _without_dropout(model.train()):
        with torch.autocast(batch.source.device.type, dtype, enabled=dtype != torch.float32):
            loss = model(batch, 0.1).total
        return [loss.detach(), *torch.autograd.grad(loss, weights, materialize_grads=True)]


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """For a built-in model, whose rates are in its modules and its config. In `eval` it would run other code."""
    owners = [vars(one) for module in model.modules() for one in (module, getattr(module, "config", module))]
    rates = [(owner, name, rate) for owner in owners for name, rate in owner.items() if name.endswith("dropout")]
    try:
        for owner, name, _ in rates:
            owner[name] = 0.0
        yield
    finally:
        for owner, name, rate in rates:
            owner[name] = rate
