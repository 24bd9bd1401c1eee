"""Converts a Transformer with nmt's default options to CTranslate2, so that both can run the same weights."""

import shutil
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from nmt.formats.model_folder import load_spec, read_tensors
from nmt.models.layers.embeddings import sinusoids

_POSITIONS = 1024


def write_ctranslate2_model(folder: Path, converted: Path) -> None:
    spec = load_spec(folder)
    model: Any = spec.build_with(read_tensors(folder, spec)).requires_grad_(False)
    config, specs = model.config, import_module("ctranslate2.specs")
    theirs = specs.TransformerSpec.from_config((config.encoder_layers, config.decoder_layers), config.heads)
    for side, layers, norm in (
        (theirs.encoder, model.encoder, model.encoder_norm),
        (theirs.decoder, model.decoder, model.decoder_norm),
    ):
        side.position_encodings.encodings = sinusoids(torch.arange(_POSITIONS), config.width).numpy()
        _copy_norm(side.layer_norm, norm)
        for their_layer, layer in zip(side.layer, layers, strict=True):
            _copy_layer(their_layer, layer)
    theirs.encoder.embeddings[0].weight = model.source_embedding.weight.numpy()
    theirs.decoder.embeddings.weight = model.target_embedding.weight.numpy()
    theirs.decoder.projection.weight = model.head.weight.numpy()

    pieces = list(spec.tokenizers.target.id_to_token().values())
    theirs.register_source_vocabulary(pieces)
    theirs.register_target_vocabulary(pieces)
    theirs.config.layer_norm_epsilon = config.norm_epsilon
    theirs.validate()
    theirs.optimize()
    converted.mkdir()
    theirs.save(str(converted))
    shutil.copy(folder / "tokenizer.model", converted / "spiece.model")


def _copy_layer(theirs: Any, layer: Any) -> None:
    own, feed_forward = layer.self_attention, layer.feed_forward
    joined = torch.cat([own.query.weight, own.key_value.weight])
    _copy_block(theirs.self_attention, theirs.self_attention.linear, own, [joined])
    _copy_block(theirs.ffn, [theirs.ffn.linear_0, theirs.ffn.linear_1], feed_forward, [feed_forward.expand.weight])
    if cross := getattr(layer, "cross_attention", None):
        _copy_block(theirs.attention, theirs.attention.linear, cross, [cross.query.weight, cross.key_value.weight])


def _copy_block(theirs: Any, linears: list[Any], block: Any, input_weights: list[torch.Tensor]) -> None:
    _copy_norm(theirs.layer_norm, block.norm)
    for linear, weight in zip(linears, [*input_weights, block.output.weight], strict=True):
        linear.weight = weight.numpy()


def _copy_norm(theirs: Any, norm: Any) -> None:
    theirs.gamma, theirs.beta = norm.weight.numpy(), norm.bias.numpy()
