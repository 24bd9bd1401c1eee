"""MFU, or model FLOPs utilisation: the share of its devices' peak arithmetic that a run's real tokens take."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from nmt.data.batch import TokenPairs
from nmt.data.store import Sentences
from nmt.log import log
from nmt.models.contract import Model
from nmt.models.folder import ModelSpec
from nmt.models.weights import distinct_weights
from nmt.ops.native import using
from nmt.parallel.ranks import Ranks
from nmt.train.ledger import Totals
from nmt.train.peak import rated_peak, timed_peak

_LENGTH = 3  # tokens in the sentences that are counted; attention between so few costs next to nothing

# Both last for the process, which may train many times.
_counts: dict[Hashable, tuple[int, int] | None] = {}
_peaks: dict[Hashable, float] = {}


class Arithmetic(NamedTuple):
    source_token: int  # operations, forward and backward; a multiplication and an addition are two
    target_token: int
    peak: float  # operations a second, on all ranks together

    def share(self, totals: Totals) -> float:
        operations = self.source_token * totals.source_tokens + self.target_token * totals.target_tokens
        return operations / totals.seconds / self.peak


def measure_arithmetic(
    model: Model, spec: ModelSpec, pairs: TokenPairs, dtype: torch.dtype, ranks: Ranks
) -> Arithmetic | None:
    """Every rank must call it. Gives None for a model that cannot be counted, or an unknown kind of GPU."""
    device = ranks.device
    if device.type == "cpu" and spec.config.settings().get("act"):  # its work changes as it learns to halt
        return None
    weights = tuple((weight.shape, weight.requires_grad) for weight in model.parameters())
    architecture = (type(model), repr(spec.config), weights)

    def own_peak() -> float:
        if device.type == "cuda":
            return rated_peak(device, dtype) or math.nan
        if (hardware := (dtype, torch.get_num_threads())) not in _peaks:
            _peaks[hardware] = timed_peak(dtype)
        return _peaks[hardware]

    if math.isnan(peak := sum(ranks.each(own_peak))):  # all at once, since ranks may share a processor
        return None
    if architecture not in _counts:
        try:  # on a copy, whose buffers and gradients do not matter
            _counts[architecture] = token_operations(spec.build_with(distinct_weights(model)).to(device), pairs)
        except Exception as error:
            log.debug(f"Cannot count the model's operations: {error!r}")
            _counts[architecture] = None
    counts = _counts[architecture]
    return Arithmetic(*counts, peak) if counts and min(counts) >= 0 else None


def token_operations(model: Model, pairs: TokenPairs) -> tuple[int, int]:
    """What one more source token, and one more target token, add to the products of a training pass."""
    device = next(model.parameters()).device

    def sentence(side: Sentences, length: int) -> Sentences:
        return Sentences.from_ids([[int(side.tokens[0])] * (length - 1)], side.vocabulary)

    def count(source: int, target: int) -> int:
        batch = TokenPairs(sentence(pairs.source, source), sentence(pairs.target, target)).batch(np.array([0]), device)
        with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: _added_product}) as counter:
            model(batch).total.backward()
        model.zero_grad()
        return counter.get_total_flops()

    model.train()
    with torch.random.fork_rng([device] if device.type == "cuda" else []), using(None), _without_fused_rnns():
        base = count(_LENGTH, _LENGTH)
        return count(_LENGTH + 1, _LENGTH) - base, count(_LENGTH, _LENGTH + 1) - base


def _added_product(total: Sequence[int], left: Sequence[int], right: Sequence[int], **_: Any) -> int:
    """The counter has no formula for the product in place."""
    return 2 * math.prod(left) * right[1]


@contextmanager
def _without_fused_rnns() -> Iterator[None]:
    """The counter cannot see inside them. The backends' own `flags` would also reset their precision."""
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    before = [backend.enabled for backend in backends]
    for backend in backends:
        backend.enabled = False
    try:
        yield
    finally:
        for backend, was_enabled in zip(backends, before, strict=True):
            backend.enabled = was_enabled
