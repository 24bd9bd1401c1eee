"""Choosing devices and precision, and recognizing out-of-memory and CUDA errors."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from nmt.errors import UserError, unknown
from nmt.parallel.children import CAN_START_CHILDREN
from nmt.parallel.config import DECODING_PRECISIONS
from nmt.parallel.threads import apply_cpu_quota

Devices = str | int | Sequence[str]

_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MIN_PROCESS_LIMIT = 8  # this many are allowed even on a machine with fewer cores
_CUDA_ERROR = re.compile(r"CUDA (driver )?error|Triton Error \[CUDA\]|STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)")


def choose_devices(devices: Devices) -> list[torch.device]:
    """Return one device per process. They are all CPUs or all GPUs, and may repeat.

    Every job starts here, so this also limits torch's threads to the CPU quota.
    """
    apply_cpu_quota()
    names = [str(name).strip().lower() for name in (devices if isinstance(devices, list | tuple) else [devices])]
    gpus = torch.cuda.device_count()
    if names == ["auto"]:
        available = [torch.device("cuda", index) for index in range(gpus)] or [torch.device("cpu")]
        return available if CAN_START_CHILDREN else available[:1]
    # A list of bare numbers is rejected, because [1] could mean either cuda:1 or one process.
    is_count = len(names) == 1 and names[0].isdecimal() and (names == ["1"] or not isinstance(devices, list | tuple))
    count = int(names[0]) if is_count else len(names)
    if not count or not (is_count or all(re.fullmatch(r"cpu|cuda(:\d+)?", name) for name in names)):
        raise UserError(f"devices={devices} is not supported; give auto, a count from 1, cpu, or [cuda:0,cuda:2]")
    if count > 1 and not CAN_START_CHILDREN:
        raise UserError(f"devices={devices} is not supported on Windows; give one device, or run under WSL")
    if is_count and 0 < gpus < count:
        raise UserError(f"devices={count} needs {count} GPUs, and torch sees {gpus}; try devices=auto")
    if count > (limit := max(os.cpu_count() or 1, gpus, _MIN_PROCESS_LIMIT)):
        raise UserError(f"devices asks for {count} processes; this machine takes at most {limit}")
    if is_count:
        names = [f"cuda:{index}" if gpus else "cpu" for index in range(count)]
    if 0 < names.count("cpu") < count:
        raise UserError(f"devices={devices} mixes the CPU with GPUs, whose results differ; list one kind")
    return [_parse_device(name, gpus) for name in names]


def _parse_device(name: str, gpus: int) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if (index := int(name.partition(":")[2] or 0)) >= gpus:
        raise UserError(f"there is no {name}: torch sees {gpus} GPU(s); try devices=auto")
    return torch.device("cuda", index)


def choose_dtype(precision: str, devices: Sequence[torch.device]) -> torch.dtype:
    """Return one dtype for all devices, so that a result does not depend on which device computed it."""
    if precision not in DECODING_PRECISIONS:
        raise unknown("precision", precision, DECODING_PRECISIONS)
    if precision == "int8":
        if devices[0].type != "cpu":
            raise UserError("precision=int8 is for CPUs; add devices=cpu, or leave precision out")
        return torch.int8
    if precision != "auto":
        return _DTYPES[precision]
    if devices[0].type == "cuda":
        major, _ = min(torch.cuda.get_device_capability(device) for device in devices)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    # Without AVX512-BF16, which the AMX kernels also need, bf16 is emulated and several times slower than fp32.
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


@contextmanager
def use_device(device: torch.device, precision: str | None) -> Iterator[None]:
    """Make a GPU the current device. If a precision other than fp32 is given, fp32 GEMMs use TF32."""
    if device.type != "cuda":
        yield
        return
    # On Hopper, torch prefers cuDNN attention, which stalls to build an execution plan for each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as restore, torch.cuda.device(device):
        for backend in (torch.backends.cuda.matmul, cudnn.rnn, cudnn.conv) if precision else ():
            restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee" if precision == "fp32" else "tf32"
        yield


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this error, or the one that caused it, is a failed allocation."""
    if error.__cause__ and is_out_of_memory(error.__cause__):
        return True
    # The CPU allocator raises a plain RuntimeError, and so do the CUDA libraries that allocate for themselves.
    patterns = ("allocate memory", "CUDA error: out of memory", "STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(pattern in str(error) for pattern in patterns)


@contextmanager
def explain_cuda_errors() -> Iterator[None]:
    """Turn a CUDA error into advice to resume. It names the first error, because cleanup code then fails too."""
    try:
        yield
    except Exception as error:
        errors = list(filter(_is_cuda_error, _exception_chain(error)))
        if not errors or os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":  # its traceback shows the failing kernel
            raise
        cause = str(errors[-1]).strip().partition("\n")[0].partition(" when calling")[0]
        raise UserError(
            f"the GPU has failed ({cause}); run the same command again to resume from the last checkpoint, and if it "
            "fails again, set CUDA_LAUNCH_BLOCKING=1 and NMT_CUDA_GRAPHS=0 for a traceback"
        ) from error


def _is_cuda_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_CUDA_ERROR.search(str(error))) and not is_out_of_memory(error)


def _exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__
