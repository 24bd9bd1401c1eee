"""Where tensors' memory comes from, on a CPU."""

import ctypes
import math
import mmap
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def retain_freed_memory() -> None:
    """By default glibc hands large blocks back to the kernel, and every step pays page faults to get them again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that glibc allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def zero_pages(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Zeros that take memory only where they are written, and pin no freed neighbours, as they would on the heap."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.zeros(shape, dtype=dtype)
    try:
        return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes") from error
