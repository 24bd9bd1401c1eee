"""Mixed precision for primitives that do their own casting."""

import torch
from torch import Tensor


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The type in which products with `weight` run: autocast's, or else its own."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def cast_once(x: Tensor) -> Tensor:
    """For several GEMMs to read, where on a GPU autocast would cast it for each."""
    return x.to(compute_dtype(x)) if x.is_cuda else x
