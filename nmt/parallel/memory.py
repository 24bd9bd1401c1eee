"""How much memory is to be had. Linux grants any request, and kills the process that then uses too much."""

import psutil
import torch

from nmt.cgroups import memory_left


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *memory_left()])


def free_memory(device: torch.device) -> int:
    """On a GPU, with what torch holds and does not use."""
    if device.type != "cuda":
        return available_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
