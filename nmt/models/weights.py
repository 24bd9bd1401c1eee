"""Getting and setting a model's weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nmt.io.lazy_tensors import LazyTensor

Unread = Mapping[Tensor, LazyTensor]  # parameters that have no values yet, and where those are stored


def distinct_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with each tied tensor under its first name only."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first_names.values())


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """The inverse of `distinct_weights`."""
    _check_names(model, weights)
    model.load_state_dict(weights, strict=False)


def match_parameters(model: nn.Module, weights: Mapping[str, LazyTensor]) -> Unread:
    """Like `load_weights`, but load only the buffers. The parameters are left for `read_parameters`."""
    _check_names(model, weights)
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if (shape := weights[name].shape) != parameter.shape:
            raise RuntimeError(f"size mismatch for {name}: {list(shape)} is stored, not {list(parameter.shape)}")
    model.load_state_dict({name: weights[name].load() for name in weights.keys() - parameters}, strict=False)
    return {parameter: weights[name] for name, parameter in parameters.items()}


def read_parameters(unread: Unread, device: torch.device, dtype: torch.dtype) -> None:
    """Read a tensor at a time, so that the host never holds a GPU's model, nor fp32 copies of a bf16 one."""
    for parameter, stored in unread.items():
        parameter.data = stored.load().to(device, dtype)


def _check_names(model: nn.Module, weights: Mapping[str, object]) -> None:
    if mismatched := weights.keys() ^ distinct_weights(model).keys():
        raise RuntimeError(f"the weights and the architecture differ in {min(mismatched)}")


class SkipInit(TorchFunctionMode):
    """Skip the random initialization of parameters, which takes longer than loading the real weights."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_init = func in (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_)
        if is_init and isinstance(tensor := kwargs.get("tensor"), nn.Parameter):
            return tensor
        return func(*args, **(kwargs or {}))
