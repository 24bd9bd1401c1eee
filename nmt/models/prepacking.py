"""Weight prepacking: prepare a loaded model for an inference backend. It can then be neither trained nor saved."""

from types import MappingProxyType
from typing import Any, cast

import torch
from torch import Tensor, nn

from nmt.io.lazy_tensors import LazyTensor, Weight
from nmt.models.config import TransformerConfig
from nmt.models.contract import Model
from nmt.models.layers.attention import Attention, SelfAttention
from nmt.models.layers.blocks import BackendModule, Projection
from nmt.models.layers.embeddings import PrepackedEmbedding
from nmt.models.layers.head import SoftmaxHead
from nmt.models.layers.smoothed_logits import SmoothedLogits
from nmt.models.layers.transformer_layers import are_stock_layers
from nmt.models.overrides import is_stock
from nmt.models.transformer import Transformer
from nmt.models.universal import UniversalTransformer
from nmt.models.weights import Unread, read_parameters
from nmt.ops.backend import Backend, Linear, PrepackedBlock, Stack
from nmt.ops.cpu.allocator import release_freed_memory
from nmt.ops.cpu.backend import CpuBackend
from nmt.ops.cpu.linear import PrepackedLinear
from nmt.ops.cpu.native import kernels
from nmt.ops.cpu.quantization import MAX_INT8_INPUTS

_MIN_OUTPUTS = 16  # smaller layers, such as gates and ACT's halting unit, are cheap and sensitive to rounding
_MIN_PREPACKED_TABLE = 2**25  # elements; a smaller embedding stays in fp32, which is faster to look up


def cpu_backend(model: Model, dtype: torch.dtype) -> Backend:
    # Prepacking leaves everything else in fp32, so a recurrent model is faster in plain bf16.
    prepacks_bf16 = any(isinstance(module, Transformer | UniversalTransformer) for module in model.modules())
    return CpuBackend(native, dtype, prepacks_bf16) if (native := kernels()) else Backend(dtype)


@torch.no_grad()
def use_backend(model: nn.Module, backend: Backend, unread: Unread = MappingProxyType({})) -> None:
    """Switch a model, already on its device, to `backend`. If that keeps the weights, it can be switched again.

    A CPU's model may have `unread` parameters. Those that prepacking replaces go from their file to the backend a few
    rows at a time, and are never in memory in fp32.
    """
    frees_weights = is_stock(model) and not backend.keeps_weights
    layers = {module: module.weight for module in model.modules() if type(module) is Projection}
    layers = {layer: weight for layer, weight in layers.items() if _is_prepackable(weight)}
    tables = _large_tables(model, unread) if frees_weights else []
    replaced = {*tables, *layers.values()} if frees_weights else set()
    kept = {parameter: stored for parameter, stored in unread.items() if parameter not in replaced}
    read_parameters(kept, torch.device("cpu"), backend.model_dtype)
    model.to(backend.model_dtype)
    for table in tables:
        _prepack_table(model, table, unread[table], backend)
    stock_attention = [block for block in model.modules() if isinstance(block, Attention) and is_stock(block)]
    cached = {block.key_value for block in stock_attention}
    # A Universal Transformer reads a step's input again. A user's code may do that too, or read a layer's weight.
    owns_residuals = isinstance(model, Transformer) and model.is_unchanged
    for module in model.modules():
        if isinstance(module, BackendModule):
            module.backend = backend
        if isinstance(module, SelfAttention):
            may_fuse = backend.fuses_projections and module in stock_attention
            module.fused_projection = _fuse_projections(module, backend) if may_fuse else None
        elif isinstance(module, SoftmaxHead) and _is_prepackable(getattr(module, "weight", None)):
            module.prepacked_output = _prepack_output(module.weight, module.bias, backend)
        elif isinstance(module, Projection) and module in layers:
            weight = layers.pop(module)
            source = unread.get(weight, weight) if frees_weights else weight
            module.prepacked = backend.prepack(source, module.bias, module in cached, owns_residuals)
            if frees_weights:
                del module.weight
                release_freed_memory()  # otherwise heap fragmentation adds up, to 900 MB for NLLB-600M
    for module in model.modules():
        if isinstance(module, Transformer):
            module.fused_encoder = None if module.neighbours else _fuse_layers(module.encoder, module.config, backend)
            module.fused_decoder = _fuse_layers(module.decoder, module.config, backend)
    if backend.dtype == torch.int8:  # a plain nn.Linear must keep its weight, so only int8 is worth a second copy
        _quantize_linear_layers(model, backend)


def _large_tables(model: nn.Module, unread: Unread) -> list[Tensor]:
    """The embeddings and output layers that are kept only in prepacked form."""
    large = [weight for weight in unread if weight.numel() >= _MIN_PREPACKED_TABLE and _is_prepackable(weight)]
    return [
        weight
        for weight in large
        if all(type(owner) is nn.Embedding or isinstance(owner, SoftmaxHead) for owner in _owners(model, weight))
    ]


def _owners(model: nn.Module, weight: Tensor) -> list[nn.Module]:
    return [module for module in model.modules() if module._parameters.get("weight") is weight]


def _prepack_table(model: nn.Module, table: Tensor, stored: LazyTensor, backend: Backend) -> None:
    owners = _owners(model, table)
    head = next((owner for owner in owners if isinstance(owner, SoftmaxHead)), None)
    prepacked = cast(PrepackedLinear, _prepack_output(stored, head.bias if head else None, backend))
    if head:
        head.prepacked_output = prepacked
        del head.weight
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in owners and child is not head:
                setattr(parent, name, PrepackedEmbedding(prepacked.rows))


def _prepack_output(weight: Weight, bias: Tensor | None, backend: Backend) -> Linear | None:
    return SmoothedLogits(weight, bias, backend) if backend.dtype == torch.int8 else backend.prepack(weight, bias)


def _is_prepackable(weight: Tensor | None) -> bool:
    """A weight that is not a parameter is recomputed on each call, as with weight norm."""
    is_matrix = isinstance(weight, nn.Parameter) and weight.dim() == 2
    return weight is not None and is_matrix and len(weight) >= _MIN_OUTPUTS and 0 < weight.size(1) <= MAX_INT8_INPUTS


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
