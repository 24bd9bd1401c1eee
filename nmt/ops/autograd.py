"""For a `backward` whose own derivative autograd cannot see.

Mixed precision for primitives that do their own casting.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from nmt.errors import UserError


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `once_differentiable` drops terms silently, unless the incoming gradient has a graph."""

    @wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise UserError("nmt's loss and kernels have no second derivatives, which create_graph=True asks for")
        return backward(*arguments)

    return checked


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The type in which products with `weight` run: autocast's, or else its own."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def cast_once(x: Tensor) -> Tensor:
    """For several GEMMs to read, where on a GPU autocast would cast it for each."""
    return x.to(compute_dtype(x)) if x.is_cuda else x
