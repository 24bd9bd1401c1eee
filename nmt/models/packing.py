"""Readying a loaded model for decoding. Afterwards it can be neither trained nor saved."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from nmt.models.contract import Model
from nmt.models.head import SoftmaxHead
from nmt.models.layers import Attention, Projection
from nmt.models.transformer import Transformer
from nmt.models.universal import UniversalTransformer
from nmt.ops.allocator import release_freed_memory
from nmt.ops.attention import HEAD_WIDTH_UNIT
from nmt.ops.native import kernels
from nmt.ops.packed import PackedLinear
from nmt.ops.quantise import MOST_INPUTS, QuantisedLinear
from nmt.ops.stack import PackedBlock, PackedStack

_FEWEST_OUTPUTS = 16  # a gate or a halting unit costs nothing, and decides much
_SMALLEST_SPREAD = 1e-12


def ready_to_decode(model: Model, device: torch.device, dtype: torch.dtype) -> Model:
    if device.type == "cpu":
        pack(model, dtype)
    else:
        model.to(device, dtype)
    return model


def _is_worth_packing(model: Model, dtype: torch.dtype) -> bool:
    if dtype == torch.int8:
        return True
    if not (found := kernels()):
        return False
    # In bf16, recurrent cells would lose more than is gained.
    return found.decodes_in(dtype) and (dtype == torch.float32 or type(model) in (Transformer, UniversalTransformer))


@torch.no_grad()
def pack(model: Model, dtype: torch.dtype) -> None:
    """Give each linear layer a stand-in that multiplies in `dtype`. All else, such as a recurrent cell, is in fp32."""
    if not _is_worth_packing(model, dtype):
        model.to("cpu", dtype)
        return
    model.to("cpu", torch.float32)
    cached = {block.key_value for block in model.modules() if isinstance(block, Attention)}
    # Heads go first, because they take a passing copy, and the other weights are not in memory yet.
    for module in sorted(model.modules(), key=lambda module: not isinstance(module, SoftmaxHead)):
        # Only our own layers are sure not to have their weights read, so the others are not worth a copy in fp32.
        is_ours = type(module) is Projection
        if isinstance(module, SoftmaxHead) and _is_packable(module.weight):
            weight, bias = module.weight, module.bias
            logits = _EvenLogits(weight, bias) if dtype == torch.int8 else _stand_in(weight, bias, dtype)
            SoftmaxHead._use_packed(module, logits)
        elif isinstance(module, nn.Linear) and (is_ours or (dtype == torch.int8 and type(module) is nn.Linear)):
            if not _is_packable(module.weight):
                continue
            module.forward = _stand_in(module.weight, module.bias, dtype, module in cached)  # type: ignore[method-assign]
            if is_ours:
                del module.weight
            release_freed_memory()  # or the gaps that each layer's temporaries leave add up, to 100 MB for t5-small
    if type(model) is Transformer:
        model.packed_encoder = None if model.neighbours else _stack(model.encoder)
        model.packed_decoder = _stack(model.decoder)


def _is_packable(weight: Tensor) -> bool:
    """A weight that is not a parameter is worked out anew for each call."""
    return isinstance(weight, nn.Parameter) and len(weight) >= _FEWEST_OUTPUTS and 0 < weight.size(1) <= MOST_INPUTS


def _stand_in(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype, is_cached: bool = False
) -> Callable[..., Tensor]:
    """Beside int8's rounding, keys and values lose nothing in bf16, and each step reads half as much."""
    if found := kernels():
        return PackedLinear(found, weight, bias, dtype, gives_bf16=is_cached and dtype != torch.float32)
    return QuantisedLinear(weight, bias)


class _EvenLogits:
    """An output layer in int8, right up to a constant in each row, which the softmax ignores.

    In trained models, a few inputs are huge where the weights hardly vary by token, and would set each row's step.
    So the weights lose their mean over the vocabulary, and each input is scaled by how far its weights vary.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        centred = weight - weight.mean(0)
        self._spreads = torch.linalg.vector_norm(centred, dim=0).clamp(min=_SMALLEST_SPREAD)
        self._layer = _stand_in(centred.div_(self._spreads), bias, torch.int8)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._layer(hidden * self._spreads)


def _stack(layers: nn.ModuleList) -> PackedStack | None:
    found, projections = kernels(), [module for module in layers.modules() if isinstance(module, Projection)]
    if not (found and all(isinstance(projection.forward, PackedLinear) for projection in projections)):
        return None
    first = cast(Attention, layers[0].self_attention)
    if first.query.out_features % (first.heads * HEAD_WIDTH_UNIT):
        return None
    blocks = [[_block(block) for block in layer.children()] for layer in layers]
    return PackedStack(found, blocks, first.heads, first.scale, first.style.post_norm, first.style.activation)


def _block(block: Any) -> PackedBlock:
    first, second = (block.query, block.key_value) if hasattr(block, "query") else (block.expand, block.gate)
    norm = torch.stack([*block.norm.parameters()])
    return PackedBlock(norm, block.norm.eps, first.forward, second and second.forward, block.output.forward)
