"""A device's peak FLOP/s in GEMMs, which MFU is a share of."""

import re
import time
from collections.abc import Callable
from functools import partial

import torch

from nmt.ops.finish import Finish
from nmt.ops.native import training_kernels
from nmt.ops.products import Matrix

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
