"""Converting a checkpoint's tensors to our names. Only keys and values are copied, since we join their matrices."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.formats.huggingface.files import StoredTensors
from nmt.models.config import TransformerConfig

_SHARED, _DECODER, _ENCODER = "shared.weight", "decoder.embed_tokens.weight", "encoder.embed_tokens.weight"
_HEAD, _HEAD_BIAS = "lm_head.weight", "final_logits_bias"
# Any family's checkpoint may hold these unused: tied copies, sinusoidal positions, and leftovers of old converters.
_IGNORED = {_SHARED, _DECODER, _ENCODER, _HEAD, _HEAD_BIAS}
_IGNORED |= {f"{stack}.{name}" for stack in ("encoder", "decoder") for name in ("embed_positions.weight", "version")}
_IGNORED |= {"decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"}


class WeightMap(NamedTuple):
    ours: str
    theirs: list[str]  # concatenated along the first dimension
    shape: tuple[int, ...]  # of each of theirs
    rows: int | slice = slice(None)  # the part to keep


def convert(stored: StoredTensors, maps: list[WeightMap]) -> dict[str, Tensor]:
    """Every stored tensor must be mapped with the right shape, or be in `_IGNORED`."""
    shapes = {name: weight.shape for weight in maps for name in weight.theirs}
    mismatch = f"the weights in {stored.folder} do not fit its config.json"
    for name, shape in shapes.items():
        if (tensor := stored.tensors.get(name)) is None:
            raise UserError(f"{mismatch}: they lack {name}")
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            cause = f"{name} is {tensor.dtype}"
            raise UserError(f"the weights in {stored.folder} are quantized ({cause}); use the original model")
        if tensor.shape != shape:
            raise UserError(f"{mismatch}: {name} has the shape {list(tensor.shape)}, not {list(shape)}")
    if unused := stored.tensors.keys() - shapes.keys() - _IGNORED:
        raise UserError(f"{mismatch}, which has no place for {min(unused)}")
    return {
        ours: torch.cat([*map(stored.load, theirs)]) if len(theirs) > 1 else stored.load(theirs[0])[rows]
        for ours, theirs, _, rows in maps
    }


def attention_maps(config: TransformerConfig, ours: str, q: str, k: str, v: str, out: str) -> Iterator[WeightMap]:
    inner = config.heads * config.head_width if config.head_width else config.width
    yield WeightMap(f"{ours}.query", [q], (inner, config.width))
    yield WeightMap(f"{ours}.key_value", [k, v], (inner, config.width))
    yield WeightMap(f"{ours}.output", [out], (config.width, inner))


def embedding_maps(stored: StoredTensors, config: TransformerConfig, tokenizers: Tokenizers) -> Iterator[WeightMap]:
    (source, target), size = embedding_names(stored, config.shared_embeddings), tokenizers.target.vocabulary.size
    yield WeightMap("target_embedding.weight", [target], (size, config.width))
    if not (tokenizers.joint and config.shared_embeddings):
        yield WeightMap("source_embedding.weight", [source], (tokenizers.source.vocabulary.size, config.width))
    if not config.tied_output:
        yield WeightMap("head.weight", [_HEAD], (size, config.width))
    if config.output_bias:
        yield WeightMap("head.bias", [_HEAD_BIAS], (1, size), rows=0)


def embedding_names(stored: StoredTensors, is_shared: bool) -> tuple[str, str]:
    """Find the source and target embeddings. A tied tensor may be stored under any of its names."""
    aliases = (_SHARED, _DECODER, _ENCODER, _HEAD) if is_shared else (_SHARED,)
    sides = [(_ENCODER, *aliases), (_DECODER, *aliases, _HEAD)]
    source, target = (next((name for name in names if name in stored.tensors), None) for names in sides)
    if not (source and target):
        raise ValueError(f"the weights lack {_SHARED}")
    return source, target


def tying_options(config: dict[str, Any], stored: StoredTensors) -> dict[str, Any]:
    """Embeddings with equal values are tied, whatever config.json says."""
    may_share = config.get("share_encoder_decoder_embeddings", True) is not False
    says_tied = config.get("tie_word_embeddings") is not False
    source, target = embedding_names(stored, may_share)
    fallback = _SHARED if may_share and _SHARED in stored.tensors else target
    head = _HEAD if _HEAD in stored.tensors else fallback
    is_tied = not stored.differ(head, target) and (says_tied or head == _HEAD)
    # transformers 5 marks every T5 as tied, and tells T5 1.1 apart by scale_decoder_outputs.
    if says_tied and not is_tied and (head != _HEAD or config.get("scale_decoder_outputs") is not False):
        raise UserError(
            f"the config.json in {stored.folder} ties {head} to {target}, but their values differ, so one is stale; "
            "delete that one, or set tie_word_embeddings to false if the model was trained with both"
        )
    return {
        "shared_embeddings": may_share and not stored.differ(source, target),
        "tied_output": is_tied,
        "output_bias": _HEAD_BIAS in stored.tensors and bool(stored.tensors[_HEAD_BIAS].any()),
    }
