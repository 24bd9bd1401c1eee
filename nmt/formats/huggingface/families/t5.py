"""T5, T5 1.1, Flan-T5 and MADLAD-400: a pre-norm Transformer with RMSNorm and relative position biases."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch

from nmt.data.tokenizers.tokenizer import Tokenizer, Tokenizers
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.formats.huggingface.files import TOKENIZER_CONFIG, blame
from nmt.formats.huggingface.loader import Loader, activation, activation_name
from nmt.formats.huggingface.tokenizers import (
    from_sentencepiece,
    read_added_tokens,
    read_pieces,
    special_token,
    unique_by_id,
)
from nmt.formats.huggingface.weights import WeightMap, attention_maps
from nmt.formats.usage import Usage
from nmt.models.config import TransformerConfig

_DEFAULT_SENTINELS = 100
_MADLAD_TAG = re.compile(r"<2[a-z]{2,3}([-_]\w+)*>")


class T5Loader(Loader):
    name = "T5, MADLAD-400"
    classes: ClassVar[tuple[str, ...]] = ("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model")
    tokenizer_files = (("tokenizer.json",), ("spiece.model",), ("vocab.json", "merges.txt"))
    special_ids = (0, 0, 1)

    @classmethod
    def model_options(cls, fields: dict[str, Any]) -> dict[str, Any]:
        get = fields.get
        feed_forward, dropout, layers = get("feed_forward_proj", "relu"), get("dropout_rate", 0.1), get("num_layers", 6)
        default_activation = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
        return {
            "width": get("d_model", 512),
            "feed_forward": get("d_ff", 2048),
            "heads": get("num_heads", 8),
            "head_width": get("d_kv", 64),
            "encoder_layers": layers,
            "decoder_layers": get("num_decoder_layers") or layers,
            **dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), dropout),
            "positions": "relative",
            "relative_buckets": get("relative_attention_num_buckets", 32),
            "relative_reach": get("relative_attention_max_distance", 128),
            "norm": "rms",
            "norm_epsilon": get("layer_norm_epsilon", 1e-6),
            "activation": activation(get("dense_act_fn", default_activation)),
            "gated": feed_forward.startswith("gated-"),
            "scale_attention": False,
            "scale_embedding": False,
            "scale_output": bool(get("scale_decoder_outputs", get("tie_word_embeddings") is not False)),
            "fits_fp16": False,
        }

    @classmethod
    def config_fields(cls, config: TransformerConfig) -> dict[str, Any]:
        """transformers derives the activation from feed_forward_proj, where gated-gelu means the tanh form."""
        name = {"gelu": "gelu_python", "gelu_tanh": "gelu"}.get(config.activation) if config.gated else None
        return {
            "d_model": config.width,
            "d_ff": config.feed_forward,
            "num_heads": config.heads,
            "d_kv": config.head_width or config.width // config.heads,
            "num_layers": config.encoder_layers,
            "num_decoder_layers": config.decoder_layers,
            "dropout_rate": config.dropout,
            "relative_attention_num_buckets": config.relative_buckets,
            "relative_attention_max_distance": config.relative_reach,
            "layer_norm_epsilon": config.norm_epsilon,
            "feed_forward_proj": "gated-" * config.gated + (name or activation_name(config.activation)),
            "tie_word_embeddings": config.scale_output,  # which is all that the field means in T5
        }

    @classmethod
    def stack_modules(cls, config: TransformerConfig, stack: str, layers: int) -> Iterator[WeightMap]:
        width, inner = config.width, config.feed_forward
        blocks = {"self_attention": "SelfAttention"}
        blocks |= {"cross_attention": "EncDecAttention"} if stack == "decoder" else {}
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        yield WeightMap(f"{stack}_distances", [bias], (config.relative_buckets, config.heads))
        yield WeightMap(f"{stack}_norm", [f"{stack}.final_layer_norm"], (width,))
        for layer in range(layers):
            ours, theirs = f"{stack}.{layer}", f"{stack}.block.{layer}.layer"
            for i, (block, name) in enumerate(blocks.items()):
                yield WeightMap(f"{ours}.{block}.norm", [f"{theirs}.{i}.layer_norm"], (width,))
                yield from attention_maps(config, f"{ours}.{block}", *(f"{theirs}.{i}.{name}.{p}" for p in "qkvo"))
            ours, theirs = f"{ours}.feed_forward", f"{theirs}.{len(blocks)}"
            yield WeightMap(f"{ours}.norm", [f"{theirs}.layer_norm"], (width,))
            yield WeightMap(f"{ours}.output", [f"{theirs}.DenseReluDense.wo"], (width, inner))
            for part, name in ({"gate": "wi_0", "expand": "wi_1"} if config.gated else {"expand": "wi"}).items():
                yield WeightMap(f"{ours}.{part}", [f"{theirs}.DenseReluDense.{name}"], (inner, width))

    def read_tokenizers(self, source_size: int, target: Vocabulary) -> Tokenizers:
        if "spiece.model" not in self.tokenizer_names:
            return super().read_tokenizers(source_size, target)
        folder, path = self.tokenizer_folder, self.tokenizer_folder / "spiece.model"
        ids = {piece: i for i, piece in enumerate(read_pieces(path))}
        with blame(folder / TOKENIZER_CONFIG):
            if (count := self.tokenizer_config.get("extra_ids", _DEFAULT_SENTINELS)) > target.size + _DEFAULT_SENTINELS:
                raise ValueError(f"extra_ids is {count}, and the model has only {target.size} embeddings")
            names = [name for i in range(count) if (name := f"<extra_id_{i}>") not in ids]
        sentinels = [special_token(i, name) for i, name in enumerate(names[::-1], len(ids))]
        added = unique_by_id(read_added_tokens(folder, self.tokenizer_config) + sentinels)
        tokenizer = from_sentencepiece(path, ids, added, target)
        if not target.forced_bos:
            return Tokenizers(tokenizer, tokenizer)
        source = from_sentencepiece(path, ids, added, replace(target, forced_bos=()))
        return Tokenizers(source, tokenizer, share_ids=True)

    def usage(self, source: Tokenizer) -> Usage:
        if len(tags := sorted(filter(_MADLAD_TAG.fullmatch, source.id_to_token().values()))) > 1:
            return Usage(tags=tuple(f"{tag} " for tag in tags))
        return self.task_usage(needs_prefix=bool(self.config.get("task_specific_params")) and self._is_original())

    def _is_original(self) -> bool:
        """Fine-tuned models keep T5's task list in their config, so only the weights identify the original.

        T5 was trained in bf16 and published in fp32, so the low bits of its weights are zero. Any update sets them.
        """
        suffixes, dtypes = (".q.weight", ".v.weight", ".wo.weight"), (torch.float32, torch.float16)
        rows = [matrix[:1] for name, matrix in self.stored.items() if name.endswith(suffixes)]
        return all(row.dtype in dtypes and row.equal(row.bfloat16().to(row.dtype)) for row in rows)
