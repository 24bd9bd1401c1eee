"""The keys under `model`, and the presets."""

from dataclasses import dataclass
from importlib.resources import files
from typing import TYPE_CHECKING, Any, ClassVar

import yaml

from nmt.errors import UserError, unknown
from nmt.models.base_config import ModelConfig
from nmt.models.custom import CustomConfig
from nmt.options import option

if TYPE_CHECKING:
    from nmt.data.tokenizer import Vocabulary
    from nmt.models.contract import Model

DEFAULT_PRESET = "transformer_small"
POSITIONS = ("sinusoid", "distance")


@dataclass(kw_only=True)
class BuiltInConfig(ModelConfig):
    """What all our architectures offer for text that is mostly copied."""

    copy: bool = option(False, "Add a head that points at source tokens. It needs a joint vocabulary.")
    source_word_dropout: float = option(0.0, "On whole embeddings of the source.", low=0, below=1)
    target_word_dropout: float = option(0.0, "On whole embeddings of the target so far.", low=0, below=1)


@dataclass(kw_only=True)
class _AttentionConfig(BuiltInConfig):
    width: int = option(256, "Size of embeddings and hidden states.", low=2)
    feed_forward: int = option(1024, "Inner size of the feed-forward blocks.", low=1)
    heads: int = option(4, "Attention heads.", low=1)
    dropout: float = option(0.1, "On the embeddings and on each block's output.", low=0, below=1)
    attention_dropout: float = option(0.0, "On the attention weights.", low=0, below=1)
    activation_dropout: float = option(0.0, "Inside the feed-forward blocks.", low=0, below=1)

    def __post_init__(self) -> None:
        if self.heads > 0 and (self.width % self.heads or self.width % 2):
            raise UserError(f"model.width={self.width} must be even, and a multiple of model.heads={self.heads}")

    def default_learning_rate(self) -> float:
        return min(0.512 / self.width, 0.004)


@dataclass(kw_only=True)
class TransformerConfig(_AttentionConfig):
    """A pre-norm Transformer. The defaults are transformer_small."""

    architecture: ClassVar[str] = "transformer"

    encoder_layers: int = option(3, "Layers of the encoder.", low=1)
    decoder_layers: int = option(3, "Layers of the decoder.", low=1)
    positions: str = option("sinusoid", "distance suits a target that follows its source.", choices=POSITIONS)

    def build(self, source: "Vocabulary", target: "Vocabulary", joint: bool) -> "Model":
        from nmt.models.transformer import Transformer  # late, so that configs load without torch

        return Transformer(self, source, target, joint)


@dataclass(kw_only=True)
class UniversalConfig(_AttentionConfig):
    """A Universal Transformer. The defaults are universal_small."""

    architecture: ClassVar[str] = "universal"

    encoder_steps: int = option(3, "Times that the encoder's one layer runs.", low=1)
    decoder_steps: int = option(3, "Times that the decoder's one layer runs.", low=1)
    transition: str = option("dense", "The block that follows attention.", choices=("dense", "convolution"))
    step_signal: str = option("learned", "What tells the layer its step.", choices=("learned", "sinusoid"))
    act: bool = option(False, "Adaptive computation time: each position halts by itself, within twice the steps.")
    ponder_cost: float = option(0.01, "With act, the loss for each step that a position takes.", low=0)

    def build(self, source: "Vocabulary", target: "Vocabulary", joint: bool) -> "Model":
        from nmt.models.universal import UniversalTransformer

        return UniversalTransformer(self, source, target, joint)


@dataclass(kw_only=True)
class LSTMConfig(BuiltInConfig):
    """A recurrent model with a bidirectional encoder and Luong attention. The defaults are the lstm preset."""

    architecture: ClassVar[str] = "lstm"

    encoder_layers: int = option(2, "Layers of the encoder.", low=1)
    decoder_layers: int = option(2, "Layers of the decoder.", low=1)
    width: int = option(512, "Size of hidden states. Each direction of the encoder has half.", low=2)
    embedding_width: int = option(300, "Size of embeddings.", low=1)
    cell: str = option("lstm", "The recurrent unit.", choices=("lstm", "gru"))
    input_feeding: bool = option(True, "Give each step the last one's attention. Without it, training is faster.")
    tied_output: bool = option(True, "Use the embeddings as the output layer. false is slower, and learns more.")
    dropout: float = option(0.2, "Between layers, and on the attention's output.", low=0, below=1)

    def __post_init__(self) -> None:
        if self.width % 2:
            raise UserError(f"model.width={self.width} must be even, since the encoder's two directions share it")

    def build(self, source: "Vocabulary", target: "Vocabulary", joint: bool) -> "Model":
        from nmt.models.lstm import LSTM

        return LSTM(self, source, target, joint)

    def default_learning_rate(self) -> float:
        return min(2.048 / self.width, 0.004)


BUILT_IN: dict[str, type[ModelConfig]] = {
    kind.architecture: kind for kind in (TransformerConfig, UniversalConfig, LSTMConfig)
}
ARCHITECTURES = BUILT_IN | {CustomConfig.architecture: CustomConfig}


def as_config(model: Any) -> ModelConfig:
    """Models are chosen by a preset's name, a user's class or its dotted name, or a config."""
    if isinstance(model, str):
        return CustomConfig(model) if "." in model else load_preset(model)
    if isinstance(model, type):
        return CustomConfig(model)
    if not isinstance(model, ModelConfig):
        raise UserError(f"model must be a preset's name, a config or a model's class, not a {type(model).__name__}")
    return model


def preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in (files("nmt.configs") / "model").iterdir())


def load_preset(name: str) -> ModelConfig:
    """Read a preset without Hydra. The first of its `defaults` is its architecture's schema."""
    if name not in preset_names():
        raise unknown("model", name, preset_names())
    values = yaml.safe_load((files("nmt.configs") / "model" / f"{name}.yaml").read_bytes())
    return BUILT_IN[values.pop("defaults")[0].removeprefix("_")](**values)
