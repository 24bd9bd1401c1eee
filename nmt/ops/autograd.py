"""For a `backward` whose own derivative autograd cannot see."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from nmt.errors import UserError


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `once_differentiable` drops terms silently, unless the incoming gradient has a graph."""

    @wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise UserError("nmt's loss and kernels have no second derivatives, which create_graph=True asks for")
        return backward(*arguments)

    return checked
