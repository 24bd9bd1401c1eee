"""Weight prepacking: prepare a loaded model for an inference backend. It can then be neither trained nor saved."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from nmt.models.contract import Model
from nmt.models.layers.attention import Attention, SelfAttention
from nmt.models.layers.blocks import BackendModule, Projection
from nmt.models.layers.head import SoftmaxHead
from nmt.models.transformer import Transformer
from nmt.models.universal import UniversalTransformer
from nmt.ops.backend import Backend, Linear, PrepackedBlock, Stack
from nmt.ops.cpu.allocator import release_freed_memory
from nmt.ops.cpu.backend import CpuBackend
from nmt.ops.cpu.native import kernels
from nmt.ops.cpu.quantization import MAX_INT8_INPUTS

_MIN_OUTPUTS = 16  # smaller layers, such as gates and ACT's halting unit, are cheap and sensitive to rounding
_MIN_SCALE = 1e-12


def cpu_backend(model: Model, dtype: torch.dtype) -> Backend:
    # Prepacking leaves everything else in fp32, so a recurrent model is faster in plain bf16.
    prepacks_bf16 = type(model) in (Transformer, UniversalTransformer)
    return CpuBackend(native, dtype, prepacks_bf16) if (native := kernels()) else Backend(dtype)


@torch.no_grad()
def use_backend(model: nn.Module, backend: Backend) -> None:
    """Switch a model, already on its device, to `backend`. If that keeps the weights, it can be switched again."""
    model.to(backend.model_dtype)
    cached = {block.key_value for block in model.modules() if isinstance(block, Attention)}
    owns_residuals = type(model) is Transformer  # a Universal Transformer reads a step's input again
    # Heads go first: they need a temporary copy, and the other weights are not paged in yet.
    for module in sorted(model.modules(), key=lambda module: not isinstance(module, SoftmaxHead)):
        if isinstance(module, BackendModule):
            module.backend = backend
        if isinstance(module, SelfAttention):
            module.fused_projection = _fuse_projections(module, backend) if backend.fuses_projections else None
        elif isinstance(module, SoftmaxHead) and _is_prepackable(module.weight):
            prepack = partial(_SmoothedLogits, backend=backend) if backend.dtype == torch.int8 else backend.prepack
            module.prepacked_output = prepack(module.weight, module.bias)
        elif type(module) is Projection and _is_prepackable(module.weight):
            module.prepacked = backend.prepack(module.weight, module.bias, module in cached, owns_residuals)
            if module.prepacked and not backend.keeps_weights:
                del module.weight
                release_freed_memory()  # otherwise heap fragmentation adds up, to 100 MB for t5-small
    if backend.dtype == torch.int8:  # a plain nn.Linear must keep its weight, so only int8 is worth a second copy
        _quantize_linear_layers(model, backend)
    if type(model) is Transformer:
        model.fused_encoder = None if model.neighbours else _fuse_layers(model.encoder, backend)
        model.fused_decoder = _fuse_layers(model.decoder, backend)


def _is_prepackable(weight: Tensor) -> bool:
    """A weight that is not a parameter is recomputed on each call, as with weight norm."""
    return isinstance(weight, nn.Parameter) and len(weight) >= _MIN_OUTPUTS and 0 < weight.size(1) <= MAX_INT8_INPUTS


def _fuse_projections(block: SelfAttention, backend: Backend) -> Linear | None:
    """Make one QKV projection. The two layers' weights become views of its weight."""
    layers = (block.query, block.key_value)
    weight = torch.cat([layer.weight for layer in layers])
    block.query.weight.data, block.key_value.weight.data = weight.split([layer.out_features for layer in layers])
    return backend.prepack(weight, torch.cat([layer.bias for layer in layers]) if block.options.bias else None)


def _quantize_linear_layers(model: nn.Module, backend: Backend) -> None:
    """Replace each `nn.Linear` with a `Projection` that keeps its parameters and hooks."""
    replacements: dict[nn.Module, Projection] = {}
    for parent in list(model.modules()):
        for name, layer in parent._modules.items():
            if type(layer) is nn.Linear and _is_prepackable(layer.weight):
                if layer not in replacements:
                    replacements[layer] = Projection.from_linear(layer, backend.prepack(layer.weight, layer.bias))
                setattr(parent, name, replacements[layer])


class _SmoothedLogits:
    """An int8 output layer whose logits are right up to a constant per row, which the softmax ignores.

    Trained models have a few outlier activations, in channels whose weights barely vary across the vocabulary. They
    would set the quantization scale of the whole row. So the weights are centered over the vocabulary, and each
    channel's scale moves from the weights to the activations.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, backend: Backend) -> None:
        centered = weight - weight.mean(0)
        self._scales = torch.linalg.vector_norm(centered, dim=0).clamp(min=_MIN_SCALE)
        self._layer = cast(Linear, backend.prepack(centered.div_(self._scales), bias))

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        return self._layer(x * self._scales, activation, residual)


def _fuse_layers(layers: nn.ModuleList, backend: Backend) -> Stack | None:
    if not all(module.prepacked for module in layers.modules() if isinstance(module, Projection)):
        return None
    first = cast(Attention, layers[0].self_attention)
    blocks = [[_prepacked_block(block) for block in layer.children()] for layer in layers]
    return backend.fuse(blocks, first.heads, first.scale, first.options.post_norm, first.options.activation)


def _prepacked_block(block: Any) -> PrepackedBlock:
    first, second = (block.query, block.key_value) if hasattr(block, "query") else (block.expand, block.gate)
    norm = torch.stack([*block.norm.parameters()])
    return PrepackedBlock(norm, block.norm.eps, first.prepacked, second and second.prepacked, block.output.prepacked)
