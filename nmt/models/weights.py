"""A model's weights: taking them out, and putting them in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def distinct_weights(model: nn.Module) -> dict[str, Tensor]:
    """The model's state, with each tied tensor under its first name only."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first_names.values())


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """The inverse of `distinct_weights`."""
    if odd_names := weights.keys() ^ distinct_weights(model).keys():
        raise RuntimeError(f"the weights and the architecture differ in {min(odd_names)}")
    model.load_state_dict(weights, strict=False)


def assign_weights(model: nn.Module, weights: dict[str, Tensor]) -> set[int]:
    """`load_weights` without a copy, wherever the types allow. Returns the addresses, for `clone_assigned_weights`."""
    for name, parameter in model.named_parameters():
        given = weights.get(name)
        if given is not None and (given.shape, given.dtype) == (parameter.shape, parameter.dtype):
            parameter.data = given
    load_weights(model, weights)
    return {tensor.data_ptr() for tensor in weights.values()}


def clone_assigned_weights(model: nn.Module, borrowed: set[int]) -> None:
    """Copy what the model still borrows. It may be mapped from a file, which would stay in memory, and could change."""
    for parameter in model.parameters():
        if parameter.data_ptr() in borrowed:
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)


class SkipInit(TorchFunctionMode):
    """Drawing random weights takes longer than loading the real ones."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_draw = func in (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_)
        if is_draw and isinstance(tensor := kwargs.get("tensor"), nn.Parameter):
            return tensor
        return func(*args, **(kwargs or {}))
