"""Tunes CPU memory allocation: freed memory stays in the process, on huge pages, to avoid page faults."""

import ctypes
import math
import mmap
import platform
from contextlib import suppress

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_MAX_BLOCK = 32 * 2**20  # glibc's upper limit for an allocation from the heap
_MAX_RETAINED = 2**30


def retain_freed_memory() -> None:
    """By default glibc returns large blocks to the OS, and every step pays page faults to get them back."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED)


def prefer_huge_pages() -> None:
    """Request huge pages for the range that the heap will grow into. With small pages, a GEMM's rows miss the TLB.

    The range takes no memory until it is used. The request lasts until `release_freed_memory`.
    """
    if platform.libc_ver()[0] == "glibc" and hasattr(mmap, "MADV_HUGEPAGE"):
        libc, pointer, size = ctypes.CDLL(None), ctypes.c_void_p, _MAX_BLOCK - 2**20
        libc.malloc.restype = pointer
        blocks = list(filter(None, (libc.malloc(size) for _ in range(_MAX_RETAINED // _MAX_BLOCK - 2))))
        for block in blocks:
            libc.madvise(pointer(block - block % mmap.PAGESIZE), size + mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        for block in blocks:
            libc.free(pointer(block))


def release_freed_memory() -> None:
    """By itself glibc returns only the end of the heap, not the gaps that large temporaries leave."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def zero_pages(shape: tuple[int, ...], dtype: torch.dtype, is_sparse: bool = False) -> torch.Tensor:
    """Allocate zeros with mmap, because on the heap they would keep freed neighbors from being released.

    Huge pages make the first writes cheap. They are not used if the tensor `is_sparse`: mostly never written.
    """
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.zeros(shape, dtype=dtype, device="cpu")
    try:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes") from error
    with suppress(AttributeError, OSError):  # not every system has huge pages
        pages.madvise(mmap.MADV_NOHUGEPAGE if is_sparse else mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
