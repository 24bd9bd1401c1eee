"""Mapping a checkpoint's tensors to our names. Nothing is read yet, except to see which tensors are tied."""

from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.io.lazy_tensors import LazyTensor, concatenate
from nmt.models.config import TransformerConfig

SHARED, DECODER, ENCODER = "shared.weight", "decoder.embed_tokens.weight", "encoder.embed_tokens.weight"
HEAD, HEAD_BIAS = "lm_head.weight", "final_logits_bias"
TIED_NAMES = (SHARED, DECODER, ENCODER, HEAD)
# Any family's checkpoint may hold these unused: tied copies, sinusoidal positions, and leftovers of old converters.
_IGNORED = {*TIED_NAMES, HEAD_BIAS, "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"}
_LEFTOVERS = ("embed_positions.weight", "embed_positions.weights", "embed_positions._float_tensor", "version")
_IGNORED |= {f"{stack}.{name}" for stack in ("encoder", "decoder") for name in _LEFTOVERS}

Stored = dict[str, LazyTensor]


class WeightMap(NamedTuple):
    ours: str
    theirs: list[str]  # concatenated along the first dimension
    shape: tuple[int, ...]  # of each of theirs
    unused_rows: int = 0  # at the start of theirs


def convert(folder: Path, stored: Stored, maps: list[WeightMap]) -> Stored:
    """Every stored tensor must be mapped with the right shape, or be in `_IGNORED`."""
    shapes = {name: weight.shape for weight in maps for name in weight.theirs}
    mismatch = f"the weights in {folder} do not fit its config.json"
    for name, shape in shapes.items():
        if (tensor := stored.get(name)) is None:
            raise UserError(f"{mismatch}: they lack {name}")
        if not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1:
            cause = f"{name} is {tensor.dtype}"
            raise UserError(f"the weights in {folder} are quantized ({cause}); use the original model")
        if tensor.shape != shape:
            raise UserError(f"{mismatch}: {name} has the shape {list(tensor.shape)}, not {list(shape)}")
    if unused := stored.keys() - shapes.keys() - _IGNORED:
        raise UserError(f"{mismatch}, which has no place for {min(unused)}")
    weights = {ours: reduce(concatenate, map(stored.__getitem__, theirs)).skip(rows) for ours, theirs, _, rows in maps}
    return weights | {name: LazyTensor.of(weights[name].load()[0]) for name in weights.keys() & {"head.bias"}}


def attention_maps(config: TransformerConfig, ours: str, q: str, k: str, v: str, out: str) -> Iterator[WeightMap]:
    inner = config.heads * config.head_width if config.head_width else config.width
    yield WeightMap(f"{ours}.query", [q], (inner, config.width))
    yield WeightMap(f"{ours}.key_value", [k, v], (inner, config.width))
    yield WeightMap(f"{ours}.output", [out], (config.width, inner))


def embedding_maps(stored: Stored, config: TransformerConfig, tokenizers: Tokenizers) -> Iterator[WeightMap]:
    (source, target), size = embedding_names(stored, config.shared_embeddings), tokenizers.target.vocabulary.size
    yield WeightMap("target_embedding.weight", [target], (size, config.width))
    if not (tokenizers.joint and config.shared_embeddings):
        yield WeightMap("source_embedding.weight", [source], (tokenizers.source.vocabulary.size, config.width))
    if not config.tied_output:
        yield WeightMap("head.weight", [HEAD], (size, config.width))
    if config.output_bias:
        yield WeightMap("head.bias", [HEAD_BIAS], (1, size))


def embedding_names(stored: Stored, is_shared: bool) -> tuple[str, str]:
    """Find the source and target embeddings. A tied tensor may be stored under any of its names."""
    aliases = TIED_NAMES if is_shared else (SHARED,)
    sides = [(ENCODER, *aliases), (DECODER, *aliases, HEAD)]
    source, target = (next((name for name in names if name in stored), None) for names in sides)
    if not (source and target):
        raise ValueError(f"the weights lack {SHARED}")
    return source, target


def tying_options(folder: Path, config: dict[str, Any], stored: Stored) -> dict[str, Any]:
    """Embeddings with equal values are tied, whatever config.json says."""
    may_share = config.get("share_encoder_decoder_embeddings", True) is not False
    says_tied = config.get("tie_word_embeddings") is not False
    source, target = embedding_names(stored, may_share)
    fallback = SHARED if may_share and SHARED in stored else target
    head = HEAD if HEAD in stored else fallback
    is_tied = stored[head].equals(stored[target]) and (says_tied or head == HEAD)
    # transformers 5 marks every T5 as tied, and tells T5 1.1 apart by scale_decoder_outputs.
    if says_tied and not is_tied and (head != HEAD or config.get("scale_decoder_outputs") is not False):
        raise UserError(
            f"the config.json in {folder} ties {head} to {target}, but their values differ, so one is stale; "
            "delete that one, or set tie_word_embeddings to false if the model was trained with both"
        )
    return {
        "shared_embeddings": may_share and stored[source].equals(stored[target]),
        "tied_output": is_tied,
        "output_bias": HEAD_BIAS in stored and bool(stored[HEAD_BIAS].load().any()),
    }
