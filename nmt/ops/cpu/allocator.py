"""Where tensors' memory comes from, on a CPU."""

import ctypes
import math
import mmap
import platform
from contextlib import suppress

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_LARGEST_BLOCK = 32 * 2**20  # the most that glibc will take from the heap
_MOST_RETAINED = 2**30


def retain_freed_memory() -> None:
    """By default glibc hands large blocks back to the kernel, and every step pays page faults to get them again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_RETAINED)


def prefer_huge_pages() -> None:
    """Marks the room that the heap will grow into, which takes no memory until it is used. In small pages, a product's
    rows miss the address cache. The mark lasts until `release_freed_memory`."""
    if platform.libc_ver()[0] == "glibc" and hasattr(mmap, "MADV_HUGEPAGE"):
        libc, pointer, size = ctypes.CDLL(None), ctypes.c_void_p, _LARGEST_BLOCK - 2**20
        libc.malloc.restype = pointer
        blocks = list(filter(None, (libc.malloc(size) for _ in range(_MOST_RETAINED // _LARGEST_BLOCK - 2))))
        for block in blocks:
            libc.madvise(pointer(block - block % mmap.PAGESIZE), size + mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        for block in blocks:
            libc.free(pointer(block))


def release_freed_memory() -> None:
    """By itself glibc gives back only the heap's end, not the gaps that large temporaries have left."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def zero_pages(shape: tuple[int, ...], dtype: torch.dtype, is_sparse: bool = False) -> torch.Tensor:
    """Zeros off the heap, where they would pin freed neighbours.

    Huge pages make the first writes cheap, unless the tensor `is_sparse`: most of it is never written.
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
