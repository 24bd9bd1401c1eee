"""Getting and setting a model's weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def distinct_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with each tied tensor under its first name only."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first_names.values())


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """The inverse of `distinct_weights`."""
    if mismatched := weights.keys() ^ distinct_weights(model).keys():
        raise RuntimeError(f"the weights and the architecture differ in {min(mismatched)}")
    model.load_state_dict(weights, strict=False)


def assign_weights(model: nn.Module, weights: dict[str, Tensor]) -> set[int]:
    """Like `load_weights`, but share memory where dtypes match. Returns the addresses of the given tensors."""
    for name, parameter in model.named_parameters():
        weight = weights.get(name)
        if weight is not None and (weight.shape, weight.dtype) == (parameter.shape, parameter.dtype):
            parameter.data = weight
    load_weights(model, weights)
    return {tensor.data_ptr() for tensor in weights.values()}


def clone_assigned_weights(model: nn.Module, assigned: set[int]) -> None:
    """Copy the parameters that still share memory. It may map a file, which would stay resident and could change."""
    for parameter in model.parameters():
        if parameter.data_ptr() in assigned:
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)


class SkipInit(TorchFunctionMode):
    """Skip the random initialization of parameters, which takes longer than loading the real weights."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_init = func in (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_)
        if is_init and isinstance(tensor := kwargs.get("tensor"), nn.Parameter):
            return tensor
        return func(*args, **(kwargs or {}))
