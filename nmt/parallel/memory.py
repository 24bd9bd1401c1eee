"""How much memory is to be had. Linux grants any request, and kills the process that then uses too much."""

from contextlib import suppress
from pathlib import Path

import psutil


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # a container's
        with suppress(OSError, ValueError):
            available = min(available, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return available
