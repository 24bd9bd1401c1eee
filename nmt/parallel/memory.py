"""How much memory is to be had. Linux grants any request, and kills the process that then uses too much."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # a container's
        with suppress(OSError, ValueError):
            available = min(available, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return available


def free_memory(device: torch.device) -> int:
    """On a GPU, with what torch holds and does not use."""
    if device.type != "cuda":
        return available_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
