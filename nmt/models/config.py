"""The `model.*` options of the built-in architectures, and the presets. Importing this does not import torch."""

import sys
from abc import abstractmethod
from dataclasses import dataclass, fields
from importlib.resources import files
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import yaml

from nmt.errors import UserError, unknown
from nmt.io.migrations import migrate_model_options
from nmt.log import log
from nmt.models.base_config import ModelConfig
from nmt.options import base_type, check_options, option

if TYPE_CHECKING:
    import torch

DEFAULT_PRESET = "transformer_small"
POSITIONS = ("sinusoid", "fairseq_sinusoid", "distance", "learned", "relative", "rotary")
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "swish")
_MAX_STEPS = 100_000  # steps add no weights, so the size limit cannot catch a damaged count
_Config = TypeVar("_Config", bound=ModelConfig)


@dataclass(kw_only=True)
class BuiltInConfig(ModelConfig):
    """Options of all built-in architectures, for tasks whose target mostly copies the source."""

    copy: bool = option(False, "Add a copy head that points at source tokens. It needs a joint vocabulary.")
    source_word_dropout: float = option(0.0, "Dropout on whole source embeddings.", low=0, below=1)
    target_word_dropout: float = option(0.0, "Dropout on whole target embeddings.", low=0, below=1)

    def __post_init__(self) -> None:
        check_options(self, "model.", types_only=True)

    def check_before_training(self) -> None:
        from nmt.parallel.memory import available_memory

        if (needed := 4 * self.min_parameters()) > (available := available_memory()):
            raise UserError(
                f"this model's layers alone take {needed / 2**30:,.1f} GiB, and {available / 2**30:,.1f} GiB of memory "
                "are free; lower its model.* sizes"
            )

    @abstractmethod
    def min_parameters(self) -> int:
        """A lower bound on the parameter count, without the embeddings."""


@dataclass(kw_only=True)
class AttentionConfig(BuiltInConfig):
    """Options of both kinds of Transformer."""

    width: int = option(256, "Size of embeddings and hidden states.", low=2)
    feed_forward: int = option(1024, "Inner size of the feed-forward blocks.", low=1)
    heads: int = option(4, "Number of attention heads.", low=1)
    dropout: float = option(0.1, "Dropout on the embeddings and on each block's output.", low=0, below=1)
    attention_dropout: float = option(0.0, "Dropout on the attention weights.", low=0, below=1)
    activation_dropout: float = option(0.0, "Dropout inside the feed-forward blocks.", low=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        splits_width = not getattr(self, "head_width", None)
        if self.heads > 0 and ((splits_width and self.width % self.heads) or self.width % 2):
            raise UserError(f"model.width={self.width} must be even, and a multiple of model.heads={self.heads}")

    def default_learning_rate(self) -> float:
        return min(0.512 / self.width, 0.004)


@dataclass(kw_only=True)
class TransformerConfig(AttentionConfig):
    """A Transformer. The defaults are transformer_small. Other options give the imported families."""

    architecture: ClassVar[str] = "transformer"

    encoder_layers: int = option(3, "Number of encoder layers.", low=1)
    decoder_layers: int = option(3, "Number of decoder layers.", low=1)
    positions: str = option(
        "sinusoid",
        "Position encoding. fairseq_sinusoid is NLLB's, distance is ALiBi-style, relative is T5's bias, and rotary is "
        "RoPE.",
        choices=POSITIONS,
    )
    max_positions: int = option(1024, "With learned positions, the maximum input and output length.", low=4)
    relative_buckets: int = option(32, "With relative positions, the number of distance buckets.", low=4)
    relative_reach: int = option(128, "With relative positions, the maximum distance.", low=1, below=2**20)
    norm: str = option("layer", "LayerNorm or RMSNorm.", choices=("layer", "rms"))
    norm_epsilon: float = option(1e-5, "Added to the variance in each norm.", low=0)
    post_norm: bool = option(False, "Normalize after each block instead of before it.")
    embedding_norm: bool = option(False, "Normalize the embeddings.")
    bias: bool = option(False, "Add biases to the blocks' linear layers.")
    activation: str = option("relu", "Activation of the feed-forward blocks.", choices=ACTIVATIONS)
    gated: bool = option(False, "Use gated feed-forward blocks (GLU).")
    head_width: int | None = option(None, "Size of an attention head. Unset: width / heads.", low=1)
    scale_attention: bool = option(True, "Divide attention scores by sqrt(head_width).")
    scale_embedding: bool = option(True, "Multiply the embeddings by sqrt(width).")
    scale_output: bool = option(False, "Divide the final hidden states by sqrt(width).")
    shared_embeddings: bool = option(True, "With a joint vocabulary, share the embeddings of both sides.")
    tied_output: bool = option(True, "Tie the output layer to the target embeddings.")
    output_bias: bool = option(False, "Add a bias to the output layer.")
    fits_fp16: bool = option(True, "Set to false if the activations overflow fp16. fp32 is then used instead.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.relative_reach <= self.relative_buckets // 2:
            raise UserError(f"model.relative_reach={self.relative_reach} must exceed half of model.relative_buckets")
        if self.positions == "rotary" and self.heads > 0 and (self.head_width or self.width // self.heads) % 2:
            raise UserError("rotary positions need heads of an even width; change model.heads, or model.positions")

    def min_parameters(self) -> int:
        attention = 4 * (self.head_width * self.heads if self.head_width else self.width)
        layers = (self.encoder_layers + self.decoder_layers) * (attention + 2 * self.feed_forward)
        return self.width * (layers + (self.position_limit or 0))

    @property
    def position_limit(self) -> int | None:
        return self.max_positions if self.positions == "learned" else None

    @property
    def can_rewind(self) -> bool:
        return True

    def usable_dtype(self, dtype: "torch.dtype") -> "torch.dtype":
        import torch

        if dtype != torch.float16 or self.fits_fp16:
            return dtype
        log.warning("This model overflows fp16, so it runs in fp32.")
        return torch.float32


@dataclass(kw_only=True)
class UniversalConfig(AttentionConfig):
    """A Universal Transformer. The defaults are universal_small."""

    architecture: ClassVar[str] = "universal"

    encoder_steps: int = option(3, "Times the encoder layer is applied.", low=1, below=_MAX_STEPS)
    decoder_steps: int = option(3, "Times the decoder layer is applied.", low=1, below=_MAX_STEPS)
    transition: str = option(
        "dense",
        "dense is a feed-forward block. convolution is two depthwise-separable convolutions of widths 3 and 5, causal "
        "in the decoder.",
        choices=("dense", "convolution"),
    )
    step_signal: str = option("learned", "Encoding of the step number.", choices=("learned", "sinusoid"))
    act: bool = option(False, "Use adaptive computation time (ACT), with up to twice the steps.")
    ponder_cost: float = option(0.01, "With act, the loss weight of each side's mean steps plus remainder.", low=0)

    def min_parameters(self) -> int:
        return self.width * (12 * self.width + 4 * self.feed_forward)

    @property
    def can_rewind(self) -> bool:
        return self.transition == "dense"


@dataclass(kw_only=True)
class LSTMConfig(BuiltInConfig):
    """A recurrent model with a bidirectional encoder and Luong attention. The defaults are the lstm preset."""

    architecture: ClassVar[str] = "lstm"

    encoder_layers: int = option(2, "Number of encoder layers.", low=1)
    decoder_layers: int = option(2, "Number of decoder layers.", low=1)
    width: int = option(512, "Size of hidden states. Each direction of the encoder has half.", low=2)
    embedding_width: int = option(300, "Size of embeddings.", low=1)
    cell: str = option("lstm", "The recurrent unit.", choices=("lstm", "gru"))
    input_feeding: bool = option(True, "Feed each step the previous attention output. false trains faster.")
    tied_output: bool = option(True, "Tie the output layer to the embeddings. false is slower, and scores higher.")
    dropout: float = option(0.2, "Dropout between layers and on the attention output.", low=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 2:
            raise UserError(f"model.width={self.width} must be even, since the encoder's two directions share it")

    def min_parameters(self) -> int:
        return self.width * ((self.encoder_layers + self.decoder_layers) * self.width + self.embedding_width)

    def default_learning_rate(self) -> float:
        return min(2.048 / self.width, 0.004)


BUILT_IN: dict[str, type[ModelConfig]] = {c.architecture: c for c in (TransformerConfig, UniversalConfig, LSTMConfig)}


def config_from_json(cls: type[_Config], options: dict[str, Any]) -> _Config:
    """Build a config from untrusted JSON. Raises ValueError or TypeError, so that the caller can blame the file."""
    if cls in BUILT_IN.values():
        types = {spec.name: base_type(spec) for spec in fields(cls)}
        for name, expected in types.items():
            _check_json_value(name, options.get(name), expected)
        options = migrate_model_options(options, flags=[name for name in types if types[name] is bool])
    try:
        check_options(config := cls(**options))
    except UserError as error:
        raise ValueError(str(error)) from None
    return config


def preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in (files("nmt.configs") / "model").iterdir())


def load_preset(name: str) -> ModelConfig:
    """Read a preset without Hydra. The first entry of its `defaults` names its architecture's schema."""
    if name not in preset_names():
        raise unknown("model", name, preset_names())
    values = yaml.safe_load((files("nmt.configs") / "model" / f"{name}.yaml").read_bytes())
    return BUILT_IN[values.pop("defaults")[0].removeprefix("_")](**values)


def _check_json_value(name: str, value: Any, expected: type) -> None:
    # No other string may become a flag, because bool("false") is true.
    if expected is bool and not (isinstance(value, int | float | None) or value in ("true", "True")):
        raise TypeError(f"{name} must be true or false, not {value!r}")
    if expected in (int, float) and isinstance(value, str):
        raise TypeError(f"{name} must be a number, not the text {value!r}")
    if expected is not bool and isinstance(value, int) and abs(value) > sys.maxsize:
        raise ValueError(f"{name} is too large")
