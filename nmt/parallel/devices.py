"""Choosing the device and the number format."""

import re
from collections.abc import Sequence

import torch

from nmt.errors import UserError, unknown
from nmt.parallel.config import PRECISIONS

Devices = str | int | Sequence[str]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(devices: Devices) -> torch.device:
    """The device, made ready for batches whose shape changes at every step."""
    device = _parse_device(devices)
    if device.type == "cuda":
        # On Hopper torch prefers cuDNN's attention, which stops to build a plan for each new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def _parse_device(devices: Devices) -> torch.device:
    names = [str(name).lower() for name in (devices if isinstance(devices, list | tuple) else [devices])]
    if names in (["auto"], ["1"]):
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if len(names) != 1 or not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", names[0])):
        raise UserError(f"devices={devices} is not supported; name one device, as in auto, cpu or [cuda:0]")
    if names == ["cpu"]:
        return torch.device("cpu")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise UserError(f"there is no {names[0]}: torch sees {torch.cuda.device_count()} GPU(s); try devices=auto")
    return torch.device("cuda", index)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    # Without these instructions bf16 is emulated, several times slower than fp32.
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if features.get("avx512_bf16") or features.get("amx_bf16") else torch.float32


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this error, or the one that caused it, is a failed allocation."""
    if error.__cause__ and is_out_of_memory(error.__cause__):
        return True
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
