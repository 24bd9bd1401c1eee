"""format=transformers: an import goes back to its own family, and our own Transformer to one with the same layers."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nmt.formats.export.config import cannot_express
from nmt.formats.export.tokenizer_files import write_tokenizer
from nmt.formats.huggingface import files, weights
from nmt.formats.huggingface.families import FAMILIES
from nmt.formats.huggingface.families.marian import MarianLoader
from nmt.formats.huggingface.families.t5 import T5Loader
from nmt.formats.huggingface.loader import Loader
from nmt.formats.model_folder import ModelSpec
from nmt.io.files import write_json
from nmt.io.tensors import write_safetensors
from nmt.models.config import TransformerConfig
from nmt.models.layers.embeddings import sinusoids
from nmt.models.transformer import Transformer
from nmt.text.language_tags import language_tag

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_MAX_LENGTH = 512  # generate() would stop after 20 tokens
_FREE_OPTIONS = ("shared_embeddings", "tied_output", "output_bias", "fits_fp16")  # the weights express them


class _Pegasus(MarianLoader):
    """Marian's layers with pre-norm, which is nmt's default style."""

    classes = ("PegasusForConditionalGeneration",)
    post_norm = False


_FAMILIES = FAMILIES | {"pegasus": _Pegasus}


def choose_family(spec: ModelSpec) -> str:
    """The model_type. Folders of earlier releases do not store theirs, so the one that fits best is taken."""
    if spec.family in FAMILIES:
        return spec.family
    candidates = ("t5", "bart", "marian") if spec.tokenizers.are_imported else ("pegasus", "marian")
    return min(candidates, key=lambda name: len(_inexpressible(_FAMILIES[name], spec)))


def write_transformers(folder: Path, spec: ModelSpec, model: Transformer, precision: str) -> None:
    spec = _fold_output_scale(spec, model)
    family = _FAMILIES[model_type := choose_family(spec)]
    _check_expressible(model_type, spec)
    order = write_tokenizer(folder, spec, model_type)
    new_ids = {old: new for new, old in enumerate(order or ())}
    generation = _generation_config(spec, new_ids)
    tensors = _layer_tensors(family, model) | _embedding_tensors(model_type, model, order)
    fields = {
        "model_type": model_type,
        "architectures": family.classes[:1],
        "is_encoder_decoder": True,
        "dtype": _DTYPES[precision],
        **_embedding_fields(model_type, model),
        **family.config_fields(model.config),
        **{key: generation[key] for key in ("pad_token_id", "eos_token_id", "decoder_start_token_id")},
        "task_specific_params": _tasks(spec) or None,
    }
    dtype = getattr(torch, _DTYPES[precision])
    write_safetensors(folder / files.WEIGHT_FILES[0], _unshared(tensors, dtype), {"format": "pt"})
    write_json(folder / files.GENERATION_CONFIG, generation)
    write_json(folder / files.CONFIG, fields)


def _unshared(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """safetensors takes no tensors that share memory."""
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    return {name: one.to(dtype, copy=users[one.untyped_storage().data_ptr()] > 1) for name, one in tensors.items()}


def _fold_output_scale(spec: ModelSpec, model: Transformer) -> ModelSpec:
    """Only a tied T5 scales its last states. For another, the head takes the factor."""
    config = model.config
    if not config.scale_output or (spec.family != "mt5" and config.tied_output and _shares_embeddings(model)):
        return spec
    model.head.weight = nn.Parameter(model.head.weight * config.width**-0.5, requires_grad=False)
    model.config = config.replace(scale_output=False, tied_output=False)
    return replace(spec, config=model.config)


def _inexpressible(family: type[Loader], spec: ModelSpec) -> list[str]:
    """The options that would not survive being written and read again. Missing biases are written as zeros."""
    config = cast(TransformerConfig, spec.config)
    theirs = TransformerConfig().options() | family.model_options(family.with_defaults(family.config_fields(config)))
    ours, unused = config.shape_options(), {*_FREE_OPTIONS, *["bias"] * theirs["bias"]}
    unused |= {"max_positions"} if config.positions != "learned" else set()
    unused |= {"relative_buckets", "relative_reach"} if config.positions != "relative" else set()
    for options in (ours, theirs):
        options["head_width"] = options["head_width"] or config.width / config.heads
    return [f"model.{key}={str(ours[key]).lower()}" for key in ours if key not in unused and ours[key] != theirs[key]]


def _check_expressible(model_type: str, spec: ModelSpec) -> None:
    problems = _inexpressible(_FAMILIES[model_type], spec)
    if spec.config.options()["output_bias"] and not _FAMILIES[model_type].has_output_bias:
        problems.append("model.output_bias=true")
    if spec.tokenizers.are_segmented:
        problems.append("data.tokenizer=none")
    elif not spec.tokenizers.joint and model_type != "marian":
        problems.append("a vocabulary for each side")
    elif model_type == "pegasus" and not spec.config.options()["shared_embeddings"]:
        problems.append("model.shared_embeddings=false")
    if problems:
        raise cannot_express("transformers", f"{' and '.join(problems)} in its nearest family, {model_type}")


def _layer_tensors(family: type[Loader], model: Transformer) -> dict[str, Tensor]:
    ours, config, tensors = model.state_dict(), model.config, dict[str, Tensor]()
    has_bias = family.model_options(family.config_fields(config)).get("bias", False)
    for name, theirs, shape, unused_rows in family.weight_maps(config.replace(bias=has_bias)):
        tensor = ours[name] if name in ours else torch.zeros(len(theirs) * shape[0])
        tensor = F.pad(tensor, (0, 0, unused_rows, 0)) if unused_rows else tensor
        tensors |= dict(zip(theirs, tensor.chunk(len(theirs)), strict=True))
    if family is _Pegasus:  # it stores them, and Marian does not
        positions = sinusoids(torch.arange(config.max_positions), config.width)
        tensors |= {f"{stack}.embed_positions.weight": positions for stack in ("encoder", "decoder")}
    return {family.weight_prefix + name: tensor for name, tensor in tensors.items()}


def _embedding_tensors(model_type: str, model: Transformer, order: list[int] | None) -> dict[str, Tensor]:
    """`order` lists our ids in the order of the exported tokenizer, if that differs."""
    family, rows = _FAMILIES[model_type], slice(None) if order is None else torch.tensor(order)
    source, target, head = model.source_embedding.weight, model.target_embedding.weight, model.head.weight
    tables = {weights.SHARED: target} if _shares_embeddings(model) or model_type != "marian" else {}
    is_t5 = issubclass(family, T5Loader)  # it always ties its embeddings, and unties the head unless it is scaled
    is_tied = _shares_embeddings(model) and head is target and (model.config.scale_output or not is_t5)
    if not (is_tied or (is_t5 and _shares_embeddings(model))):
        tables |= {weights.ENCODER: source, weights.DECODER: target}
    tensors = {family.weight_prefix + name: table[rows] for name, table in tables.items()}
    if not is_tied:
        tensors[weights.HEAD] = head[rows]
    if family.has_output_bias:
        bias = torch.zeros(len(head)) if model.head.bias is None else model.head.bias
        tensors[weights.HEAD_BIAS] = bias[None, rows]
    return tensors


def _shares_embeddings(model: Transformer) -> bool:
    return model.source_embedding.weight is model.target_embedding.weight


def _embedding_fields(model_type: str, model: Transformer) -> dict[str, Any]:
    is_shared, sizes = _shares_embeddings(model), (len(model.source_embedding.weight), len(model.head.weight))
    fields = {"vocab_size": sizes[0], "tie_word_embeddings": is_shared and model.config.tied_output}
    if model_type == "marian":
        fields |= {"decoder_vocab_size": sizes[1], "share_encoder_decoder_embeddings": is_shared}
    return fields


def _generation_config(spec: ModelSpec, new_ids: dict[int, int]) -> dict[str, Any]:
    """As in nmt, no output is empty. A model with language tokens forces one only if it has a default."""
    usage, stored = spec.usage, spec.tokenizers.target.vocabulary
    vocabulary = spec.tokenizers.in_languages(None, usage.target_lang).target.vocabulary.for_search()
    has_language = usage.target_lang or not stored.languages

    def ids(*tokens: int) -> list[int]:
        return [new_ids.get(token, token) for token in tokens]

    start = vocabulary.bos if has_language else stored.bos
    forces_bos = vocabulary.search_forces_bos and has_language
    pad, start, eos = ids(vocabulary.pad, start, vocabulary.eos)
    fields = {
        "pad_token_id": pad,
        "decoder_start_token_id": start,
        "eos_token_id": eos,
        "forced_bos_token_id": ids(*vocabulary.forced_bos)[0] if forces_bos else None,
        "suppress_tokens": ids(*vocabulary.suppressed_tokens) or None,
        "begin_suppress_tokens": [eos],
        "bad_words_ids": [ids(*sequence) for sequence in vocabulary.suppressed_sequences] or None,
        "max_length": min(_MAX_LENGTH, spec.config.position_limit or _MAX_LENGTH),
    }
    return {key: value for key, value in fields.items() if value is not None}


def _tasks(spec: ModelSpec) -> dict[str, Any]:
    """T5's prefixes, under the names that transformers' pipelines look for."""
    tasks = {}
    for tag in (*spec.usage.inherited_tags, *spec.usage.tags):
        _, source, target = language_tag(tag) or (None, None, None)
        if tag.endswith(": "):
            tasks[f"translation_{source}_to_{target}" if source else tag.removesuffix(": ")] = {"prefix": tag}
    return tasks
