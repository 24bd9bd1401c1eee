"""A checkpoint's config.json as settings of our Transformer. Where a key is absent, transformers' default holds."""

from typing import Any

from nmt.errors import UserError
from nmt.formats.huggingface.files import StoredTensors

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "swish",
    "swish": "swish",
}
SHARED_TABLES = ("shared.weight", "decoder.embed_tokens.weight", "encoder.embed_tokens.weight")
HEAD, HEAD_BIAS = "lm_head.weight", "final_logits_bias"


def layer_settings(kind: str, given: dict[str, Any]) -> dict[str, Any]:
    return _t5(given) if kind == "t5" else _post_norm(given) | (_bart(given) if kind == "bart" else {})


def table_settings(given: dict[str, Any], stored: StoredTensors) -> dict[str, Any]:
    """Tables with equal values are tied, whatever the config says."""
    may_share = given.get("share_encoder_decoder_embeddings", True) is not False
    says_tied = given.get("tie_word_embeddings") is not False
    source, target = table_names(stored, may_share)
    stands_in = SHARED_TABLES[0] if may_share and SHARED_TABLES[0] in stored.tensors else target
    head = HEAD if HEAD in stored.tensors else stands_in
    is_tied = not stored.differ(head, target) and (says_tied or head == HEAD)
    # transformers 5 writes that every T5's output is tied, and marks those of T5 1.1 by this other key.
    if says_tied and not is_tied and (head != HEAD or given.get("scale_decoder_outputs") is not False):
        raise UserError(
            f"the config.json in {stored.folder} ties {head} to {target}, but their values differ, so one is stale; "
            "delete that one, or set tie_word_embeddings to false if the model was trained with both"
        )
    return {
        "shared_embeddings": may_share and not stored.differ(source, target),
        "tied_output": is_tied,
        "output_bias": HEAD_BIAS in stored.tensors and bool(stored.tensors[HEAD_BIAS].any()),
    }


def table_names(stored: StoredTensors, is_shared: bool) -> tuple[str, str]:
    """The source's embeddings and the target's. A tied table may be stored under any of its names."""
    shared, decoder, encoder = SHARED_TABLES
    spare = (*SHARED_TABLES, HEAD) if is_shared else (shared,)
    sides = [(encoder, *spare), (decoder, *spare, HEAD)]
    source, target = (next((name for name in names if name in stored.tensors), None) for names in sides)
    if not (source and target):
        raise ValueError(f"the weights lack {shared}")
    return source, target


def _t5(given: dict[str, Any]) -> dict[str, Any]:
    block, dropout = given.get("feed_forward_proj", "relu"), given.get("dropout_rate", 0.1)
    activation = "gelu_new" if block == "gated-gelu" else block.removeprefix("gated-")
    layers = given.get("num_layers", 6)
    return {
        "width": given.get("d_model", 512),
        "feed_forward": given.get("d_ff", 2048),
        "heads": given.get("num_heads", 8),
        "head_width": given.get("d_kv", 64),
        "encoder_layers": layers,
        "decoder_layers": given.get("num_decoder_layers") or layers,
        "dropout": dropout,
        "attention_dropout": dropout,
        "activation_dropout": dropout,
        "positions": "relative",
        "relative_buckets": given.get("relative_attention_num_buckets", 32),
        "relative_reach": given.get("relative_attention_max_distance", 128),
        "norm": "rms",
        "norm_epsilon": given.get("layer_norm_epsilon", 1e-6),
        "activation": _activation(given.get("dense_act_fn", activation)),
        "gated": block.startswith("gated-"),
        "scale_attention": False,
        "scale_embedding": False,
        "scale_output": bool(given.get("scale_decoder_outputs", given.get("tie_word_embeddings") is not False)),
        "fits_fp16": False,
    }


def _post_norm(given: dict[str, Any]) -> dict[str, Any]:
    """What Marian and BART have in common."""
    return {
        "width": given.get("d_model", 1024),
        "feed_forward": _on_both_sides(given, "ffn_dim", 4096),
        "heads": _on_both_sides(given, "attention_heads", 16),
        "encoder_layers": given.get("encoder_layers", 12),
        "decoder_layers": given.get("decoder_layers", 12),
        "dropout": given.get("dropout", 0.1),
        "attention_dropout": given.get("attention_dropout", 0.0),
        "activation_dropout": given.get("activation_dropout", 0.0),
        "post_norm": True,
        "bias": True,
        "activation": _activation(given.get("activation_function", "gelu")),
        "scale_embedding": bool(given.get("scale_embedding")),
    }


def _bart(given: dict[str, Any]) -> dict[str, Any]:
    return {"positions": "learned", "max_positions": given.get("max_position_embeddings", 1024), "embedding_norm": True}


def _on_both_sides(given: dict[str, Any], key: str, default: int) -> Any:
    encoder, decoder = given.get(f"encoder_{key}", default), given.get(f"decoder_{key}", default)
    if encoder != decoder:
        raise ValueError(f"encoder_{key} is {encoder} and decoder_{key} is {decoder}, and they must be equal")
    return encoder


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is none of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
