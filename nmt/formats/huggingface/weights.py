"""A checkpoint's tensors under our names. Only keys and values are copied, since we keep them in one matrix."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from nmt.errors import UserError
from nmt.formats.huggingface.bart import HEAD, HEAD_BIAS, SHARED_TABLES, table_names
from nmt.formats.huggingface.files import StoredTensors
from nmt.models.config import TransformerConfig

_STACKS = {"encoder": "source", "decoder": "target"}
_BART_OFFSET = 2  # rows of its tables of positions that are never read
# Copies of tied tables, Marian's sinusoids, and what early converters wrote and nothing reads.
_SPARE = {*SHARED_TABLES, HEAD, HEAD_BIAS, "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"}
_SPARE |= {f"{stack}.{name}" for stack in _STACKS for name in ("embed_positions.weight", "version")}


class _Part(NamedTuple):
    """One of our tensors, or a module with a weight and perhaps a bias."""

    ours: str
    theirs: tuple[str, ...]  # whose rows follow each other in ours
    shape: tuple[int, ...]  # of each of theirs


def renamed(folder: Path, config: TransformerConfig, sizes: tuple[int, int], joint: bool) -> dict[str, Tensor]:
    """`sizes` are those of the source's vocabulary and the target's."""
    stored = StoredTensors(folder)
    parts = [*_tables(stored, config, sizes, joint), *_modules(config)]
    _check(folder, stored, parts)
    tensors = {
        ours: torch.cat([*map(stored.borrow, theirs)]) if len(theirs) > 1 else stored.borrow(theirs[0])
        for ours, theirs, _ in parts
    }
    if config.shared_embeddings and not joint:  # one table served two vocabularies, and we keep one for each
        tensors["source_embedding.weight"] = tensors["source_embedding.weight"].clone()
    if config.output_bias:
        tensors["head.bias"] = tensors["head.bias"][0]
    if config.positions == "learned":
        for side in _STACKS.values():
            tensors[f"{side}_positions.weight"] = tensors[f"{side}_positions.weight"][_BART_OFFSET:]
    return tensors


def _check(folder: Path, stored: StoredTensors, parts: list[_Part]) -> None:
    shapes = {name: part.shape for part in parts for name in part.theirs}
    misfit = f"the weights in {folder} do not fit its config.json"
    for name, shape in shapes.items():
        if (tensor := stored.tensors.get(name)) is None:
            raise UserError(f"{misfit}: they lack {name}")
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise UserError(f"the weights in {folder} are quantised ({name} is {tensor.dtype}); use the original model")
        if tensor.shape != shape:
            raise UserError(f"{misfit}: {name} has the shape {list(tensor.shape)}, not {list(shape)}")
    if unused := stored.tensors.keys() - shapes.keys() - _SPARE:
        raise UserError(f"{misfit}, which has no place for {min(unused)}")


def _tables(stored: StoredTensors, config: TransformerConfig, sizes: tuple[int, int], joint: bool) -> Iterator[_Part]:
    source, target = table_names(stored, config.shared_embeddings)
    yield _Part("target_embedding.weight", (target,), (sizes[1], config.width))
    if not (joint and config.shared_embeddings):
        yield _Part("source_embedding.weight", (source,), (sizes[0], config.width))
    if not config.tied_output:
        yield _Part("head.weight", (HEAD,), (sizes[1], config.width))
    if config.output_bias:
        yield _Part("head.bias", (HEAD_BIAS,), (1, sizes[1]))
    for stack, side in _STACKS.items() if config.positions == "learned" else ():
        shape = (config.max_positions + _BART_OFFSET, config.width)
        yield _Part(f"{side}_positions.weight", (f"{stack}.embed_positions.weight",), shape)


def _modules(config: TransformerConfig) -> Iterator[_Part]:
    for stack, layers in zip(_STACKS, (config.encoder_layers, config.decoder_layers), strict=True):
        for ours, theirs, shape in (_post_norm_stack if config.post_norm else _t5_stack)(config, stack, layers):
            yield _Part(f"{ours}.weight", tuple(f"{name}.weight" for name in theirs), shape)
            if config.bias:
                yield _Part(f"{ours}.bias", tuple(f"{name}.bias" for name in theirs), shape[:1])


def _t5_stack(config: TransformerConfig, stack: str, layers: int) -> Iterator[_Part]:
    width, inner = config.width, config.feed_forward
    attentions = {"self_attention": "SelfAttention"} | (
        {"cross_attention": "EncDecAttention"} if stack == "decoder" else {}
    )
    table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
    yield _Part(f"{stack}_distances", (table,), (config.relative_buckets, config.heads))
    yield _Part(f"{stack}_norm", (f"{stack}.final_layer_norm",), (width,))
    for layer in range(layers):
        ours, theirs = f"{stack}.{layer}", f"{stack}.block.{layer}.layer"
        for place, (block, name) in enumerate(attentions.items()):
            yield _Part(f"{ours}.{block}.norm", (f"{theirs}.{place}.layer_norm",), (width,))
            yield from _attention(config, f"{ours}.{block}", [f"{theirs}.{place}.{name}.{one}" for one in "qkvo"])
        ours, theirs = f"{ours}.feed_forward", f"{theirs}.{len(attentions)}"
        yield _Part(f"{ours}.norm", (f"{theirs}.layer_norm",), (width,))
        yield _Part(f"{ours}.output", (f"{theirs}.DenseReluDense.wo",), (width, inner))
        for block, name in ({"gate": "wi_0", "expand": "wi_1"} if config.gated else {"expand": "wi"}).items():
            yield _Part(f"{ours}.{block}", (f"{theirs}.DenseReluDense.{name}",), (inner, width))


def _post_norm_stack(config: TransformerConfig, stack: str, layers: int) -> Iterator[_Part]:
    width, inner = config.width, config.feed_forward
    attentions = {"self_attention": "self_attn"} | ({"cross_attention": "encoder_attn"} if stack == "decoder" else {})
    if config.embedding_norm:
        yield _Part(f"{_STACKS[stack]}_norm", (f"{stack}.layernorm_embedding",), (width,))
    for layer in range(layers):
        ours, theirs = f"{stack}.{layer}", f"{stack}.layers.{layer}"
        for block, name in attentions.items():
            yield _Part(f"{ours}.{block}.norm", (f"{theirs}.{name}_layer_norm",), (width,))
            projections = [f"{theirs}.{name}.{one}_proj" for one in ("q", "k", "v", "out")]
            yield from _attention(config, f"{ours}.{block}", projections)
        yield _Part(f"{ours}.feed_forward.norm", (f"{theirs}.final_layer_norm",), (width,))
        yield _Part(f"{ours}.feed_forward.expand", (f"{theirs}.fc1",), (inner, width))
        yield _Part(f"{ours}.feed_forward.output", (f"{theirs}.fc2",), (width, inner))


def _attention(config: TransformerConfig, ours: str, projections: list[str]) -> Iterator[_Part]:
    query, key, value, output = projections
    inner = config.heads * config.head_width if config.head_width else config.width
    yield _Part(f"{ours}.query", (query,), (inner, config.width))
    yield _Part(f"{ours}.key_value", (key, value), (inner, config.width))
    yield _Part(f"{ours}.output", (output,), (config.width, inner))
