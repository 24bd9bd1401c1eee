"""format=ctranslate2, which is written through that library's model specs."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from nmt.errors import UserError
from nmt.formats.export.config import cannot_express
from nmt.formats.export.tokenizer_files import token_names, write_tokenizer
from nmt.formats.export.transformers_model import choose_family
from nmt.formats.model_folder import ModelSpec
from nmt.models.config import TransformerConfig
from nmt.models.layers.embeddings import sinusoids
from nmt.models.transformer import Transformer

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "swish": "SWISH"}
_QUANTIZATIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8"}
_POSITIONS = 2048  # it stores sinusoids as a table, and by default reads at most 1,024 tokens
_SUPPRESSED = -1e4  # a bias, since its folder cannot list suppressed tokens


def write_ctranslate2(folder: Path, spec: ModelSpec, model: Transformer, precision: str) -> None:
    """Like CTranslate2's own converters, an import takes the tokens of its transformers tokenizer, EOS included."""
    config, tokenizers = model.config, spec.tokenizers
    if config.positions == "distance":
        raise cannot_express("ctranslate2", "model.positions=distance")
    try:
        specs = import_module("ctranslate2.specs")
    except ImportError:
        raise UserError("format=ctranslate2 needs the package ctranslate2; run: pip install 'nmt[export]'") from None
    theirs = specs.TransformerSpec(_encoder(specs, model), _decoder(specs, model))
    vocabulary, names = tokenizers.target.vocabulary, token_names(tokenizers.target)
    bias = torch.zeros(vocabulary.size) if model.head.bias is None else model.head.bias.clone()
    theirs.decoder.projection.bias = bias.index_fill_(0, torch.tensor(vocabulary.suppressed_tokens).long(), _SUPPRESSED)
    theirs.register_source_vocabulary(token_names(tokenizers.source))
    theirs.register_target_vocabulary(names)
    # mBART's decoder starts with the language token, which callers give as the target prefix.
    theirs.config.decoder_start_token = None if vocabulary.ends_with_language else names[vocabulary.bos]
    theirs.config.eos_token, theirs.config.add_source_eos = names[vocabulary.eos], not tokenizers.are_imported
    theirs.config.layer_norm_epsilon = config.norm_epsilon
    theirs.validate()
    theirs.optimize(quantization=_QUANTIZATIONS[precision])
    theirs.save(str(folder))
    if tokenizers.are_imported:
        write_tokenizer(folder, spec, choose_family(spec))
    elif not tokenizers.are_segmented:
        tokenizers.save(folder)


def _encoder(specs: Any, model: Transformer) -> Any:
    stack = specs.TransformerEncoderSpec(len(model.encoder), **_stack_options(specs, model.config))
    stack.embeddings[0].weight = model.source_embedding.weight.data
    parts = model.source_positions, model.source_norm, model.encoder_distances, model.encoder_norm
    _fill_stack(stack, model.config, model.encoder, *parts)
    return stack


def _decoder(specs: Any, model: Transformer) -> Any:
    stack = specs.TransformerDecoderSpec(len(model.decoder), **_stack_options(specs, model.config))
    stack.embeddings.weight, stack.projection.weight = model.target_embedding.weight.data, model.head.weight.data
    if model.config.scale_output:
        stack.scale_outputs = model.config.width**-0.5
    parts = model.target_positions, model.target_norm, model.decoder_distances, model.decoder_norm
    _fill_stack(stack, model.config, model.decoder, *parts)
    return stack


def _stack_options(specs: Any, config: TransformerConfig) -> dict[str, Any]:
    rotary = {"rotary_dim": config.head_width or config.width // config.heads, "rotary_interleave": False}
    return {
        "num_heads": config.heads,
        "pre_norm": not config.post_norm,
        "activation": getattr(specs.Activation, _ACTIVATIONS[config.activation]),
        "layernorm_embedding": config.embedding_norm,
        "relative_attention_bias": config.positions == "relative",
        "ffn_glu": config.gated,
        "rms_norm": config.norm == "rms",
        **(rotary if config.positions == "rotary" else {}),
    }


def _fill_stack(
    stack: Any,
    config: TransformerConfig,
    layers: nn.ModuleList,
    positions: Any,
    first_norm: Any,
    distances: Any,
    last_norm: Any,
) -> None:
    stack.scale_embeddings = config.scale_embedding
    if positions:
        stack.position_encodings.encodings = positions.weight.data
    elif hasattr(stack, "position_encodings"):  # its encoder adds them even with RoPE
        table = sinusoids(torch.arange(_POSITIONS), config.width, config.positions == "fairseq_sinusoid")
        stack.position_encodings.encodings = table * (config.positions != "rotary")
    for name, norm in (("layernorm_embedding", first_norm), ("layer_norm", last_norm)):
        if hasattr(stack, name):
            _fill_norm(getattr(stack, name), norm)
    for theirs, layer in zip(stack.layer, layers, strict=True):
        _fill_layer(theirs, layer)
        if distances:
            theirs.self_attention.relative_attention_bias = distances.weight.data
            theirs.self_attention.relative_attention_max_distance = np.int32(config.relative_reach)


def _fill_layer(theirs: Any, layer: Any) -> None:
    own, feed_forward = layer.self_attention, layer.feed_forward
    _fill_attention(theirs.self_attention, own, [[own.query, own.key_value], [own.output]])
    if cross := getattr(layer, "cross_attention", None):
        _fill_attention(theirs.attention, cross, [[cross.query], [cross.key_value], [cross.output]])
    _fill_norm(theirs.ffn.layer_norm, feed_forward.norm)
    _fill_linear(theirs.ffn.linear_0, [feed_forward.gate or feed_forward.expand])
    _fill_linear(theirs.ffn.linear_1, [feed_forward.output])
    if feed_forward.gate:
        _fill_linear(theirs.ffn.linear_0_noact, [feed_forward.expand])


def _fill_attention(theirs: Any, block: Any, projections: Sequence[Sequence[nn.Linear]]) -> None:
    theirs.queries_scale = float(block.scale)
    _fill_norm(theirs.layer_norm, block.norm)
    for linear, layers in zip(theirs.linear, projections, strict=True):
        _fill_linear(linear, layers)


def _fill_linear(theirs: Any, layers: Sequence[nn.Linear]) -> None:
    theirs.weight = torch.cat([layer.weight for layer in layers])
    if layers[0].bias is not None:
        theirs.bias = torch.cat([layer.bias for layer in layers])


def _fill_norm(theirs: Any, norm: Any) -> None:
    theirs.gamma = norm.weight.data
    if norm.bias is not None:
        theirs.beta = norm.bias.data
