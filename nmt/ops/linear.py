"""A linear layer with what follows it: activation(x @ weight.T + bias) + residual."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional as F

# In the order of `Activation` in kernels/activation.h.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "swish": F.silu,
}


def linear_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    y = ACTIVATIONS[activation](F.linear(x, weight, bias))
    return y if residual is None else residual + y
