"""BART: a post-norm Transformer with learned positions, and a byte-level BPE tokenizer."""

from collections.abc import Iterator
from typing import Any, ClassVar

from nmt.data.tokenizers.tokenizer import Tokenizer
from nmt.formats.huggingface.loader import Loader, activation
from nmt.formats.huggingface.weights import WeightMap, attention_maps
from nmt.formats.usage import Usage
from nmt.models.config import TransformerConfig

_SIDES = {"encoder": "source", "decoder": "target"}
_POSITION_OFFSET = 2  # BART never reads the first rows of its position embeddings


class BartLoader(Loader):
    name = "BART"
    classes = ("BartForConditionalGeneration", "BartModel")
    tokenizer_files: ClassVar[tuple[tuple[str, ...], ...]] = (("tokenizer.json",), ("vocab.json", "merges.txt"))
    special_ids = (1, 2, 2)

    def model_options(self) -> dict[str, Any]:
        max_positions = self.config.get("max_position_embeddings", 1024)
        return self.layer_options() | {"positions": "learned", "max_positions": max_positions, "embedding_norm": True}

    def layer_options(self) -> dict[str, Any]:
        """The options that subclasses share with BART: all but its positions and embedding norm."""
        get = self.config.get
        return {
            "width": get("d_model", 1024),
            "feed_forward": self._shared_size("ffn_dim", 4096),
            "heads": self._shared_size("attention_heads", 16),
            "encoder_layers": get("encoder_layers", 12),
            "decoder_layers": get("decoder_layers", 12),
            "dropout": get("dropout", 0.1),
            "attention_dropout": get("attention_dropout", 0.0),
            "activation_dropout": get("activation_dropout", 0.0),
            "post_norm": True,
            "bias": True,
            "activation": activation(get("activation_function", "gelu")),
            "scale_embedding": bool(get("scale_embedding")),
        }

    def weight_maps(self, config: TransformerConfig) -> Iterator[WeightMap]:
        if config.positions == "learned":
            shape, rows = (config.max_positions + _POSITION_OFFSET, config.width), slice(_POSITION_OFFSET, None)
            for stack, side in _SIDES.items():
                yield WeightMap(f"{side}_positions.weight", [f"{stack}.embed_positions.weight"], shape, rows)
        yield from super().weight_maps(config)

    def stack_modules(self, config: TransformerConfig, stack: str, layers: int) -> Iterator[WeightMap]:
        width, inner = config.width, config.feed_forward
        blocks = {"self_attention": "self_attn"} | ({"cross_attention": "encoder_attn"} if stack == "decoder" else {})
        if config.embedding_norm:
            yield WeightMap(f"{_SIDES[stack]}_norm", [f"{stack}.layernorm_embedding"], (width,))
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

    def _shared_size(self, key: str, default: int) -> Any:
        encoder, decoder = (self.config.get(f"{stack}_{key}", default) for stack in _SIDES)
        if encoder != decoder:
            raise ValueError(f"encoder_{key} is {encoder} and decoder_{key} is {decoder}, and they must be equal")
        return encoder
