"""Free memory. Linux overcommits and then kills the process, so callers check before they allocate."""

import psutil
import torch

from nmt.cgroups import memory_left


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *memory_left()])


def free_memory(device: torch.device) -> int:
    """On a GPU, this includes the unused part of torch's caching allocator."""
    if device.type != "cuda":
        return available_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
