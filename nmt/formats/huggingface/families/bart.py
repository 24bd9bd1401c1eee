"""BART: a post-norm Transformer with learned positions, and a byte-level BPE tokenizer."""

from collections.abc import Iterator
from typing import Any, ClassVar

from nmt.data.tokenizers.tokenizer import Tokenizer
from nmt.formats.huggingface.loader import Loader, activation, activation_name
from nmt.formats.huggingface.weights import WeightMap, attention_maps
from nmt.formats.usage import Usage
from nmt.models.config import TransformerConfig

_SIDES = {"encoder": "source", "decoder": "target"}
_POSITION_OFFSET = 2  # BART never reads the first rows of its position embeddings


class BartLoader(Loader):
    name = "BART"
    classes: ClassVar[tuple[str, ...]] = ("BartForConditionalGeneration", "BartModel")
    tokenizer_files: ClassVar[tuple[tuple[str, ...], ...]] = (("tokenizer.json",), ("vocab.json", "merges.txt"))
    special_ids = (1, 2, 2)
    weight_prefix, has_output_bias = "model.", True
    post_norm: ClassVar[bool] = True

    @classmethod
    def model_options(cls, fields: dict[str, Any]) -> dict[str, Any]:
        positions = {"positions": "learned", "max_positions": fields.get("max_position_embeddings", 1024)}
        return cls.layer_options(fields) | positions | {"embedding_norm": True}

    @classmethod
    def config_fields(cls, config: TransformerConfig) -> dict[str, Any]:
        sizes = {"ffn_dim": config.feed_forward, "attention_heads": config.heads, "layerdrop": 0.0}
        same = ("encoder_layers", "decoder_layers", "dropout", "attention_dropout", "activation_dropout")
        return {
            "d_model": config.width,
            **{f"{stack}_{key}": value for stack in _SIDES for key, value in sizes.items()},
            **{key: getattr(config, key) for key in (*same, "scale_embedding")},
            "activation_function": activation_name(config.activation),
            "max_position_embeddings": config.max_positions,
            "forced_eos_token_id": None,
        }

    @classmethod
    def layer_options(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The options that subclasses share with BART: all but its positions and embedding norm."""
        get = fields.get
        return {
            "width": get("d_model", 1024),
            "feed_forward": _shared_size(fields, "ffn_dim", 4096),
            "heads": _shared_size(fields, "attention_heads", 16),
            "encoder_layers": get("encoder_layers", 12),
            "decoder_layers": get("decoder_layers", 12),
            "dropout": get("dropout", 0.1),
            "attention_dropout": get("attention_dropout", 0.0),
            "activation_dropout": get("activation_dropout", 0.0),
            "post_norm": cls.post_norm,
            "bias": True,
            "activation": activation(get("activation_function", "gelu")),
            "scale_embedding": bool(get("scale_embedding")),
        }

    @classmethod
    def weight_maps(cls, config: TransformerConfig) -> Iterator[WeightMap]:
        if config.positions == "learned":
            shape, rows = (config.max_positions + _POSITION_OFFSET, config.width), _POSITION_OFFSET
            for stack, side in _SIDES.items():
                yield WeightMap(f"{side}_positions.weight", [f"{stack}.embed_positions.weight"], shape, rows)
        yield from super().weight_maps(config)

    @classmethod
    def stack_modules(cls, config: TransformerConfig, stack: str, layers: int) -> Iterator[WeightMap]:
        width, inner = config.width, config.feed_forward
        blocks = {"self_attention": "self_attn"} | ({"cross_attention": "encoder_attn"} if stack == "decoder" else {})
        if config.embedding_norm:
            yield WeightMap(f"{_SIDES[stack]}_norm", [f"{stack}.layernorm_embedding"], (width,))
        if not config.post_norm:
            yield WeightMap(f"{stack}_norm", [f"{stack}.layer_norm"], (width,))
        for layer in range(layers):
            ours, theirs = f"{stack}.{layer}", f"{stack}.layers.{layer}"
            for block, name in blocks.items():
                yield WeightMap(f"{ours}.{block}.norm", [f"{theirs}.{name}_layer_norm"], (width,))
                projections = [f"{theirs}.{name}.{part}_proj" for part in ("q", "k", "v", "out")]
                yield from attention_maps(config, f"{ours}.{block}", *projections)
            yield WeightMap(f"{ours}.feed_forward.norm", [f"{theirs}.final_layer_norm"], (width,))
            yield WeightMap(f"{ours}.feed_forward.expand", [f"{theirs}.fc1"], (inner, width))
            yield WeightMap(f"{ours}.feed_forward.output", [f"{theirs}.fc2"], (width, inner))

    def usage(self, source: Tokenizer) -> Usage:
        tasks = self.config.get("task_specific_params") or {}
        return self.task_usage(needs_prefix=True, summarises="summarization" in tasks)


def _shared_size(fields: dict[str, Any], key: str, default: int) -> Any:
    encoder, decoder = (fields.get(f"{stack}_{key}", default) for stack in _SIDES)
    if encoder != decoder:
        raise ValueError(f"encoder_{key} is {encoder} and decoder_{key} is {decoder}, and they must be equal")
    return encoder
