"""The limits that Linux's control groups (cgroups) put on this process, as in a container or a SLURM job.

The OS reports the whole machine's cores and memory. Each group from the process's own up to the root may set a limit.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP, ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))  # of version 2, and of version 1
_MEMORY_FILES = (  # the limit, the use, and how memory.stat marks the figures that include subgroups
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def usable_cores() -> int:
    """The number of cores in the process's affinity mask, capped by its CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(cores, cpu_quota()))


def cpu_quota() -> float:
    """The quota in whole cores, or infinity."""
    counts = [math.inf]
    for group in _groups("cpu"):
        for names in _CPU_FILES:
            with suppress(OSError, ValueError):  # no limit is "max", or -1
                quota, period = (int(word) for name in names for word in (group / name).read_bytes().split())
                counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(counts)


def memory_left() -> Iterator[int]:
    """Yield the free bytes under each limit. The page cache counts as free, since the kernel can drop it."""
    for group in _groups("memory"):
        for limit, use, mark in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                left = int((group / limit).read_bytes()) - int((group / use).read_bytes())
                figures = dict(map(str.split, (group / "memory.stat").read_text("ascii").splitlines()))
                yield max(left + sum(int(figures.get(f"{mark}{kind}_file", 0)) for kind in ("active", "inactive")), 0)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the process's group and its parents. In a container, the host's part of the path may not exist."""
    with suppress(OSError):
        for line in os.fsdecode(MEMBERSHIP.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, own = ROOT / controller if controllers else ROOT, Path(path.lstrip("/"))
                yield from (root / group for group in (own, *own.parents))
