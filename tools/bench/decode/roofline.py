"""The roofline: how fast decoding could be if it were nothing but GEMMs at the CPU's peak rate."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from nmt.formats.model_folder import load_spec
from nmt.ops.cpu.linear import PrepackedLinear
from nmt.ops.cpu.native import kernels
from nmt.parallel.threads import set_intra_op_threads

_ROWS, _INPUTS, _OUTPUTS = 264, 1024, 1024  # a GEMM that fits in the cache
_SECONDS, _TRIES = 0.3, 5


def peak_operations_per_second(precision: str) -> float:
    """The best rate of torch's GEMM or nmt's kernel, with one running on each core."""
    x, weight = torch.randn(_ROWS, _INPUTS), torch.randn(_OUTPUTS, _INPUTS)
    is_int8, cores = precision == "int8", torch.get_num_threads()
    gemms: list[Callable[[], object]] = [
        partial(torch._int_mm, x.char(), weight.char().T) if is_int8 else partial(torch.mm, x, weight.T)
    ]
    if found := kernels():
        gemms.append(partial(PrepackedLinear(found, weight, None, torch.int8 if is_int8 else torch.float32), x))

    def repeat(gemm: Callable[[], object]) -> float:
        set_intra_op_threads(1)
        calls, started = 0, time.perf_counter()
        while (seconds := time.perf_counter() - started) < _SECONDS:
            gemm()
            calls += 1
        return calls / seconds

    def calls_per_second(gemm: Callable[[], object]) -> float:
        with ThreadPoolExecutor(cores) as pool:
            return sum(pool.map(repeat, [gemm] * cores))

    return 2 * _ROWS * _INPUTS * _OUTPUTS * max(map(calls_per_second, gemms * _TRIES))


def needed_operations(folder: Path, sources: list[str], beam_steps: int) -> int:
    """Counts a Transformer's linear layers, without padding. A beam step is one token of one hypothesis."""
    spec = load_spec(folder)
    model, source_tokens = spec.build_empty(), sum(len(ids) + 1 for ids in spec.tokenizers.source.encode(sources))
    multiplications = beam_steps * model.get_parameter("head.weight").numel()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            reads_the_source = name.startswith("encoder") or name.endswith("cross_attention.key_value")
            multiplications += layer.weight.numel() * (source_tokens if reads_the_source else beam_steps)
    return 2 * multiplications
