"""MFU, or model FLOPs utilisation: the share of its devices' peak arithmetic that a run's real tokens take.

A device's peak FLOP/s in GEMMs, which MFU is a share of.
"""

import math
import re
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from nmt.data.batch import TokenPairs
from nmt.data.store import Sentences
from nmt.formats.model_folder import ModelSpec
from nmt.log import log
from nmt.models.contract import Model
from nmt.models.weights import distinct_weights
from nmt.ops.cpu.epilogue import Finish
from nmt.ops.cpu.gemm import Matrix
from nmt.ops.cpu.native import training_kernels, using
from nmt.parallel.ranks import Ranks
from nmt.train.logging.statistics import Totals

# By compute capability, the dense FLOPs of an SM in a cycle: in 16 bits with fp32 sums, in TF32, and in fp32.
_SM_FLOPS = {
    (6, 0): (256, 128, 128),
    (6, 1): (256, 256, 256),
    (7, 0): (1024, 128, 128),
    (7, 5): (1024, 128, 128),
    (8, 0): (2048, 1024, 128),
    (8, 6): (1024, 512, 256),
    (8, 9): (1024, 512, 256),
    (9, 0): (4096, 2048, 256),
    (10, 0): (8192, 4096, 256),
    (10, 3): (8192, 4096, 256),
    (12, 0): (1024, 512, 256),
}
_RATED_KHZ = {9: 1_830_000, 10: 1_860_000}  # NVIDIA rates these tensor cores below the chip's highest clock
_SLOWER_TENSOR_CORES = {r"GeForce|\bL40\b|\bA10G\b": 2, r"\bH20\b": 4}

_SIDES = (128, 256, 512, 1024, 2048, 4096)  # of the matrices that are timed
_SECONDS_FOR_A_SIDE = 0.02
_FEWEST_TIMINGS = 3


def rated_peak(device: torch.device, dtype: torch.dtype) -> float | None:
    """A GPU's, as its data sheet gives it. Timing one that is busy would give too little. None for an unknown kind."""
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip or not (flops := _SM_FLOPS.get((gpu.major, gpu.minor))):
        return None
    (half, tf32, fp32), clock = flops, gpu.clock_rate
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        return gpu.multi_processor_count * fp32 * clock * 1e3
    slowdown = next((factor for name, factor in _SLOWER_TENSOR_CORES.items() if re.search(name, gpu.name)), 1)
    cycle = max((tf32 if dtype == torch.float32 else half) // slowdown, fp32)
    return gpu.multi_processor_count * cycle * min(clock, _RATED_KHZ.get(gpu.major, clock)) * 1e3


def timed_peak(dtype: torch.dtype) -> float:
    """A CPU's best in a square product, which grows for as long as it is quick to time."""
    best, generator = 0.0, torch.Generator()
    for side in _SIDES:
        left, right = torch.empty(2, side, side, dtype=dtype).uniform_(-1, 1, generator=generator)
        routes = {None, training_kernels(left)}  # torch's product, and ours where it serves
        products = [
            partial(Matrix(route, right.T, dtype).after, left, Finish(torch.empty_like(left))) for route in routes
        ]
        seconds = min(map(_shortest_time, products))
        best = max(best, 2 * side**3 / seconds)
        if seconds > _SECONDS_FOR_A_SIDE / _FEWEST_TIMINGS:
            break
    return best


def _shortest_time(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_TIMINGS or sum(times) < _SECONDS_FOR_A_SIDE:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


_LENGTH = 3  # tokens in the sentences that are counted; attention between so few costs next to nothing

# Both last for the process, which may train many times.
_counts: dict[Hashable, tuple[int, int] | None] = {}
_peaks: dict[Hashable, float] = {}


class MFUEstimator(NamedTuple):
    source_token: int  # operations, forward and backward; a multiplication and an addition are two
    target_token: int
    peak: float  # operations a second, on all ranks together

    def share(self, totals: Totals) -> float:
        operations = self.source_token * totals.source_tokens + self.target_token * totals.target_tokens
        return operations / totals.seconds / self.peak


def make_mfu_estimator(
    model: Model, spec: ModelSpec, pairs: TokenPairs, dtype: torch.dtype, ranks: Ranks
) -> MFUEstimator | None:
    """Every rank must call it. Gives None for a model that cannot be counted, or an unknown kind of GPU."""
    device = ranks.device
    if device.type == "cpu" and spec.config.options().get("act"):  # its work changes as it learns to halt
        return None
    weights = tuple((weight.shape, weight.requires_grad) for weight in model.parameters())
    architecture = (type(model), repr(spec.config), weights)

    def own_peak() -> float:
        if device.type == "cuda":
            return rated_peak(device, dtype) or math.nan
        if (hardware := (dtype, torch.get_num_threads())) not in _peaks:
            _peaks[hardware] = timed_peak(dtype)
        return _peaks[hardware]

    if math.isnan(peak := sum(ranks.run_and_gather(own_peak))):  # all at once, since ranks may share a processor
        return None
    if architecture not in _counts:
        try:  # on a copy, whose buffers and gradients do not matter
            _counts[architecture] = flops_per_token(spec.build_with(distinct_weights(model)).to(device), pairs)
        except Exception as error:
            log.debug(f"Cannot count the model's operations: {error!r}")
            _counts[architecture] = None
    counts = _counts[architecture]
    return MFUEstimator(*counts, peak) if counts and min(counts) >= 0 else None


def flops_per_token(model: Model, pairs: TokenPairs) -> tuple[int, int]:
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
