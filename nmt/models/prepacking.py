"""Weight prepacking: prepare a loaded model for an inference backend. It can then be neither trained nor saved."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from nmt.models.config import TransformerConfig
from nmt.models.contract import Model
from nmt.models.layers.attention import Attention, SelfAttention
from nmt.models.layers.blocks import BackendModule, Projection
from nmt.models.layers.head import SoftmaxHead
from nmt.models.layers.transformer_layers import are_stock_layers
from nmt.models.overrides import is_stock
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
    prepacks_bf16 = any(isinstance(module, Transformer | UniversalTransformer) for module in model.modules())
    return CpuBackend(native, dtype, prepacks_bf16) if (native := kernels()) else Backend(dtype)


@torch.no_grad()
def use_backend(model: nn.Module, backend: Backend) -> None:
    """Switch a model, already on its device, to `backend`. If that keeps the weights, it can be switched again."""
    model.to(backend.model_dtype)
    stock_attention = [block for block in model.modules() if isinstance(block, Attention) and is_stock(block)]
    cached = {block.key_value for block in stock_attention}
    # A Universal Transformer reads a step's input again. A user's code may do that too, or read a layer's weight.
    owns_residuals = isinstance(model, Transformer) and model.is_unchanged
    frees_weights = is_stock(model) and not backend.keeps_weights
    # Heads go first: they need a temporary copy, and the other weights are not paged in yet.
    for module in sorted(model.modules(), key=lambda module: not isinstance(module, SoftmaxHead)):
        if isinstance(module, BackendModule):
            module.backend = backend
        if isinstance(module, SelfAttention):
            may_fuse = backend.fuses_projections and module in stock_attention
            module.fused_projection = _fuse_projections(module, backend) if may_fuse else None
        elif isinstance(module, SoftmaxHead) and _is_prepackable(module.weight):
            _prepack_head(module, backend)
        elif type(module) is Projection and _is_prepackable(module.weight):
            module.prepacked = backend.prepack(module.weight, module.bias, module in cached, owns_residuals)
            if module.prepacked and frees_weights:
                del module.weight
                release_freed_memory()  # otherwise heap fragmentation adds up, to 100 MB for t5-small
    for module in model.modules():
        if isinstance(module, Transformer):
            module.fused_encoder = None if module.neighbours else _fuse_layers(module.encoder, module.config, backend)
            module.fused_decoder = _fuse_layers(module.decoder, module.config, backend)
    if backend.dtype == torch.int8:  # a plain nn.Linear must keep its weight, so only int8 is worth a second copy
        _quantize_linear_layers(model, backend)


def _prepack_head(head: SoftmaxHead, backend: Backend) -> None:
    if backend.dtype == torch.int8:
        head.mean_weight = head.weight.mean(0)
        head.prepacked_output = _SmoothedLogits(head.weight - head.mean_weight, head.bias, backend)
    else:
        head.prepacked_output = backend.prepack(head.weight, head.bias)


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
    # A user's nn.Linear in place of keys and values must stay as it is, or the block would pass for a stock one.
    for parent in [module for module in model.modules() if not isinstance(module, Attention)]:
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

    def __init__(self, centered: Tensor, bias: Tensor | None, backend: Backend) -> None:
        self._scales = torch.linalg.vector_norm(centered, dim=0).clamp(min=_MIN_SCALE)
        self._layer = cast(Linear, backend.prepack(centered.div_(self._scales), bias))

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        return self._layer(x * self._scales, activation, residual)


def _fuse_layers(layers: nn.ModuleList, config: TransformerConfig, backend: Backend) -> Stack | None:
    are_prepacked = all(module.prepacked for module in layers.modules() if isinstance(module, Projection))
    if not (are_prepacked and are_stock_layers(layers, config)):
        return None
    first = cast(Attention, layers[0].self_attention)
    blocks = [[_prepacked_block(block) for block in layer.children()] for layer in layers]
    return backend.fuse(blocks, first.heads, first.scale, first.options.post_norm, first.options.activation)


def _prepacked_block(block: Any) -> PrepackedBlock:
    first, second = (block.query, block.key_value) if hasattr(block, "query") else (block.expand, block.gate)
    norm = torch.stack([*block.norm.parameters()])
    return PrepackedBlock(norm, block.norm.eps, first.prepacked, second and second.prepacked, block.output.prepacked)
