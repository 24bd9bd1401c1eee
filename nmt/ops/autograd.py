"""Helpers for custom autograd functions, and for primitives that handle autocast themselves."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from nmt.errors import UserError


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Reject double backward. torch's `once_differentiable` only notices if the incoming gradient has a graph."""

    @wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise UserError("nmt's loss and kernels have no second derivatives, which create_graph=True asks for")
        return backward(*arguments)

    return checked


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The dtype of GEMMs with `weight`: autocast's if it is on, and otherwise the weight's own."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def cast_once(x: Tensor) -> Tensor:
    """Cast an input that several GEMMs read. On a GPU, autocast would cast it again for each."""
    return x.to(compute_dtype(x)) if x.is_cuda else x
