"""Readying a loaded model for decoding on a CPU. Afterwards it can be neither trained nor saved."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nmt.models.contract import Model
from nmt.models.head import SoftmaxHead
from nmt.models.layers import Attention, Projection
from nmt.ops.native import kernels
from nmt.ops.packed import PackedLinear
from nmt.ops.quantise import MOST_INPUTS, QuantisedLinear

_FEWEST_OUTPUTS = 16  # a gate or a halting unit costs nothing, and decides much


@torch.no_grad()
def pack(model: Model, int8: bool) -> None:
    """Give each linear layer a faster stand-in. All else, such as a recurrent cell, stays in floating point."""
    if not (int8 or kernels()):
        return
    cached = {block.key_value for block in model.modules() if isinstance(block, Attention)}
    for module in model.modules():
        # Only our own layers are sure not to have their weights read, so the others are not worth a copy in fp32.
        is_ours = type(module) is Projection
        if isinstance(module, SoftmaxHead) and _is_packable(module.weight):
            module._logits = _stand_in(module.weight, module.bias, int8)  # type: ignore[method-assign, assignment]
        elif isinstance(module, nn.Linear) and (is_ours or (int8 and type(module) is nn.Linear)):
            if not _is_packable(module.weight):
                continue
            module.forward = _stand_in(module.weight, module.bias, int8, module in cached)  # type: ignore[method-assign]
            if is_ours:
                del module.weight


def _is_packable(weight: Tensor) -> bool:
    """A weight that is not a parameter is worked out anew for each call."""
    return isinstance(weight, nn.Parameter) and len(weight) >= _FEWEST_OUTPUTS and 0 < weight.size(1) <= MOST_INPUTS


def _stand_in(weight: Tensor, bias: Tensor | None, int8: bool, is_cached: bool = False) -> Callable[..., Tensor]:
    """Beside int8's rounding, keys and values lose nothing in bf16, and each step reads half as much."""
    if found := kernels():
        return PackedLinear(found, weight, bias, int8, gives_bf16=int8 and is_cached)
    return QuantisedLinear(weight, bias)
