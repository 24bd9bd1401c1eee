"""Keeping freed tensors' memory in the process."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def retain_freed_memory() -> None:
    """By default glibc hands large blocks back to the kernel, and every step pays page faults to get them again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that glibc allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
