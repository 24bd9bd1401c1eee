"""MFU (model FLOPs utilization): the FLOP/s spent on real tokens, as a fraction of the devices' peak in GEMMs."""

import math
import re
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from nmt.data.batch import TokenPairs
from nmt.data.store import Sentences
from nmt.formats.model_folder import ModelSpec
from nmt.log import log
from nmt.models.contract import Model
from nmt.models.weights import distinct_weights
from nmt.ops.cpu.epilogue import Epilogue
from nmt.ops.cpu.gemm import PrepackedMatrix
from nmt.ops.cpu.native import training_kernels, using
from nmt.parallel.ranks import Ranks
from nmt.train.logging.statistics import Totals

# Dense FLOPs per SM per cycle, by compute capability: 16-bit with fp32 accumulation, TF32, and fp32.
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
_TENSOR_CORE_SLOWDOWN = {r"GeForce|\bL40\b|\bA10G\b": 2, r"\bH20\b": 4}

_GEMM_SIZES = (128, 256, 512, 1024, 2048, 4096)
_SECONDS_PER_SIZE = 0.02
_MIN_TIMINGS = 3
_PROBE_LENGTH = 3  # FLOPs are counted on sentences this short, so attention adds almost nothing

# One process may train many times.
_flops_cache: dict[Hashable, tuple[int, int] | None] = {}
_peak_cache: dict[Hashable, float] = {}


def rated_peak(device: torch.device, dtype: torch.dtype) -> float | None:
    """A GPU's peak FLOP/s from its data sheet, or None if unknown. Timing a busy GPU would underestimate it."""
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip or not (flops := _SM_FLOPS.get((gpu.major, gpu.minor))):
        return None
    (half, tf32, fp32), clock = flops, gpu.clock_rate
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        return gpu.multi_processor_count * fp32 * clock * 1e3
    slowdown = next((factor for name, factor in _TENSOR_CORE_SLOWDOWN.items() if re.search(name, gpu.name)), 1)
    per_cycle = max((tf32 if dtype == torch.float32 else half) // slowdown, fp32)
    return gpu.multi_processor_count * per_cycle * min(clock, _RATED_KHZ.get(gpu.major, clock)) * 1e3


def timed_peak(dtype: torch.dtype) -> float:
    """Measure a CPU's peak FLOP/s on square GEMMs, of growing size for as long as they are quick to time."""
    best, generator = 0.0, torch.Generator()
    for size in _GEMM_SIZES:
        left, right = torch.empty(2, size, size, dtype=dtype).uniform_(-1, 1, generator=generator)
        backends = {None, training_kernels(left)}  # torch's GEMM, and ours if it is available
        matrices = [PrepackedMatrix(kernels, right.T, dtype) for kernels in backends]
        gemms = [partial(matrix.gemm, left, Epilogue(torch.empty_like(left))) for matrix in matrices]
        seconds = min(map(_shortest_time, gemms))
        best = max(best, 2 * size**3 / seconds)
        if seconds > _SECONDS_PER_SIZE / _MIN_TIMINGS:
            break
    return best


def _shortest_time(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _MIN_TIMINGS or sum(times) < _SECONDS_PER_SIZE:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


class MFUEstimator(NamedTuple):
    source_flops: int  # per token, forward and backward; a multiply-add counts as two
    target_flops: int
    peak: float  # FLOP/s of all ranks together

    def utilization(self, totals: Totals) -> float:
        flops = self.source_flops * totals.source_tokens + self.target_flops * totals.target_tokens
        return flops / totals.seconds / self.peak


def make_mfu_estimator(
    model: Model, spec: ModelSpec, pairs: TokenPairs, dtype: torch.dtype, ranks: Ranks
) -> MFUEstimator | None:
    """All ranks must call this. It returns None if the model's FLOPs or the GPU's peak are unknown."""
    device = ranks.device
    if device.type == "cpu" and spec.config.options().get("act"):  # with ACT, the FLOPs change as it learns
        return None
    weights = tuple((weight.shape, weight.requires_grad) for weight in model.parameters())
    architecture = (type(model), repr(spec.config), weights)

    def local_peak() -> float:
        if device.type == "cuda":
            return rated_peak(device, dtype) or math.nan
        if (hardware := (dtype, torch.get_num_threads())) not in _peak_cache:
            _peak_cache[hardware] = timed_peak(dtype)
        return _peak_cache[hardware]

    if math.isnan(peak := sum(ranks.run_and_gather(local_peak))):  # timed together, since ranks may share a CPU
        return None
    if architecture not in _flops_cache:
        try:  # on a copy, whose buffers and gradients do not matter
            _flops_cache[architecture] = flops_per_token(spec.build_with(distinct_weights(model)).to(device), pairs)
        except Exception as error:
            log.debug(f"Cannot count the model's operations: {error!r}")
            _flops_cache[architecture] = None
    counts = _flops_cache[architecture]
    return MFUEstimator(*counts, peak) if counts and min(counts) >= 0 else None


def flops_per_token(model: Model, pairs: TokenPairs) -> tuple[int, int]:
    """Count the GEMM FLOPs that one more source token, and one more target token, add to a training pass."""
    device = next(model.parameters()).device

    def sentence(side: Sentences, length: int) -> Sentences:
        return Sentences.from_ids([[int(side.tokens[0])] * (length - 1)], side.vocabulary)

    def count(source: int, target: int) -> int:
        batch = TokenPairs(sentence(pairs.source, source), sentence(pairs.target, target)).batch(np.array([0]), device)
        with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: _addmm_flops}) as counter:
            model(batch).total.backward()
        model.zero_grad()
        return counter.get_total_flops()

    model.train()
    with torch.random.fork_rng([device] if device.type == "cuda" else []), using(None), ExitStack() as restore:
        # FlopCounterMode cannot see inside fused RNNs. The backends' `flags` would also reset their precision.
        for backend in cast(list[Any], [torch.backends.mkldnn, torch.backends.cudnn]):
            restore.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        base = count(_PROBE_LENGTH, _PROBE_LENGTH)
        return count(_PROBE_LENGTH + 1, _PROBE_LENGTH) - base, count(_PROBE_LENGTH, _PROBE_LENGTH + 1) - base


def _addmm_flops(total: Sequence[int], left: Sequence[int], right: Sequence[int], **_: Any) -> int:
    """FlopCounterMode has no formula for the in-place addmm."""
    return 2 * math.prod(left) * right[1]
