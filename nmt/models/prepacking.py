"""Readying a loaded model for a backend. Afterwards it can be neither trained nor saved."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from nmt.models.contract import Model
from nmt.models.layers.attention import Attention, SelfAttention
from nmt.models.layers.blocks import BackendModule, Projection
from nmt.models.layers.head import SoftmaxHead
from nmt.models.transformer import Transformer
from nmt.models.universal import UniversalTransformer
from nmt.ops.backend import Backend, Linear, PackedBlock, Stack
from nmt.ops.cpu.allocator import release_freed_memory
from nmt.ops.cpu.backend import CpuBackend
from nmt.ops.cpu.native import kernels
from nmt.ops.linear import MOST_INPUTS

_FEWEST_OUTPUTS = 16  # a gate or a halting unit costs nothing, and decides much
_SMALLEST_SPREAD = 1e-12


def cpu_backend(model: Model, dtype: torch.dtype) -> Backend:
    # Prepacking leaves all else in fp32, so in bf16, recurrent cells would lose more than is gained.
    packs_bf16 = type(model) in (Transformer, UniversalTransformer)
    return CpuBackend(found, dtype, packs_bf16) if (found := kernels()) else Backend(dtype)


@torch.no_grad()
def use_backend(model: nn.Module, backend: Backend) -> None:
    """The model is on its device. A backend that keeps the weights can be exchanged for another later."""
    model.to(backend.model_dtype)
    cached = {block.key_value for block in model.modules() if isinstance(block, Attention)}
    owns_residuals = type(model) is Transformer  # a Universal Transformer reads a step's input again
    # Heads go first, because they take a passing copy, and the other weights are not in memory yet.
    for module in sorted(model.modules(), key=lambda module: not isinstance(module, SoftmaxHead)):
        if isinstance(module, BackendModule):
            module.backend = backend
        if isinstance(module, SelfAttention):
            module.fused_projection = _fuse_projections(module, backend) if backend.fuses_projections else None
        elif isinstance(module, SoftmaxHead) and _is_packable(module.weight):
            weight, bias, is_int8 = module.weight, module.bias, backend.dtype == torch.int8
            module.prepacked_output = _EvenLogits(weight, bias, backend) if is_int8 else backend.prepack(weight, bias)
        elif type(module) is Projection and _is_packable(module.weight):
            module.packed = backend.prepack(module.weight, module.bias, module in cached, owns_residuals)
            if module.packed and not backend.keeps_weights:
                del module.weight
                release_freed_memory()  # or the gaps that each layer's temporaries leave add up, to 100 MB for t5-small
    if backend.dtype == torch.int8:  # others' layers may have their weights read, so only int8 is worth a copy
        _quantise_plain_layers(model, backend)
    if type(model) is Transformer:
        model.fused_encoder = None if model.neighbours else _fuse_layers(model.encoder, backend)
        model.fused_decoder = _fuse_layers(model.decoder, backend)


def _is_packable(weight: Tensor) -> bool:
    """A weight that is not a parameter is worked out anew for each call."""
    return isinstance(weight, nn.Parameter) and len(weight) >= _FEWEST_OUTPUTS and 0 < weight.size(1) <= MOST_INPUTS


def _fuse_projections(block: SelfAttention, backend: Backend) -> Linear | None:
    """The two layers' weights become views of the joined one."""
    layers = (block.query, block.key_value)
    weight = torch.cat([layer.weight for layer in layers])
    block.query.weight.data, block.key_value.weight.data = weight.split([layer.out_features for layer in layers])
    return backend.prepack(weight, torch.cat([layer.bias for layer in layers]) if block.style.bias else None)


def _quantise_plain_layers(model: nn.Module, backend: Backend) -> None:
    """Each `nn.Linear` is exchanged for a `Projection` that has its parameters and hooks."""
    exchanged: dict[nn.Module, Projection] = {}
    for parent in list(model.modules()):
        for name, layer in parent._modules.items():
            if type(layer) is nn.Linear and _is_packable(layer.weight):
                if layer not in exchanged:
                    exchanged[layer] = Projection.around(layer, backend.prepack(layer.weight, layer.bias))
                setattr(parent, name, exchanged[layer])


class _EvenLogits:
    """An output layer in int8, right up to a constant in each row, which the softmax ignores.

    In trained models, a few inputs are huge where the weights hardly vary by token, and would set each row's step.
    So the weights lose their mean over the vocabulary, and each input is scaled by how far its weights vary.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, backend: Backend) -> None:
        centred = weight - weight.mean(0)
        self._spreads = torch.linalg.vector_norm(centred, dim=0).clamp(min=_SMALLEST_SPREAD)
        self._layer = cast(Linear, backend.prepack(centred.div_(self._spreads), bias))

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        return self._layer(x * self._spreads, activation, residual)


def _fuse_layers(layers: nn.ModuleList, backend: Backend) -> Stack | None:
    if not all(module.packed for module in layers.modules() if isinstance(module, Projection)):
        return None
    first = cast(Attention, layers[0].self_attention)
    blocks = [[_block(block) for block in layer.children()] for layer in layers]
    return backend.fuse(blocks, first.heads, first.scale, first.style.post_norm, first.style.activation)


def _block(block: Any) -> PackedBlock:
    first, second = (block.query, block.key_value) if hasattr(block, "query") else (block.expand, block.gate)
    norm = torch.stack([*block.norm.parameters()])
    return PackedBlock(norm, block.norm.eps, first.packed, second and second.packed, block.output.packed)
