"""The keys under `model`, and the presets."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from importlib.resources import files
from typing import TYPE_CHECKING, Any, ClassVar

import yaml

from nmt.errors import UserError, unknown
from nmt.options import option

if TYPE_CHECKING:
    from nmt.data.tokenizer import Vocabulary
    from nmt.models.contract import Model

DEFAULT_PRESET = "transformer_small"


@dataclass(kw_only=True)
class ModelConfig(ABC):
    """An architecture's settings. They are stored in the model folder, and build the model."""

    architecture: ClassVar[str]

    @abstractmethod
    def build(self, source: "Vocabulary", target: "Vocabulary", joint: bool) -> "Model": ...

    @abstractmethod
    def default_learning_rate(self) -> float:
        """Adam's peak rate for a model of this size."""

    def shape(self) -> dict[str, Any]:
        """The settings that weights are bound to. Dropout may change from one run to the next."""
        return {key: value for key, value in asdict(self).items() if not key.endswith("dropout")}


@dataclass(kw_only=True)
class TransformerConfig(ModelConfig):
    """A pre-norm Transformer. The defaults are transformer_small."""

    architecture: ClassVar[str] = "transformer"

    encoder_layers: int = option(3, "Layers of the encoder.", low=1)
    decoder_layers: int = option(3, "Layers of the decoder.", low=1)
    width: int = option(256, "Size of embeddings and hidden states.", low=2)
    feed_forward: int = option(1024, "Inner size of the feed-forward blocks.", low=1)
    heads: int = option(4, "Attention heads.", low=1)
    dropout: float = option(0.1, "On the embeddings and on each block's output.", low=0, below=1)
    attention_dropout: float = option(0.0, "On the attention weights.", low=0, below=1)
    activation_dropout: float = option(0.0, "Inside the feed-forward blocks.", low=0, below=1)

    def __post_init__(self) -> None:
        if self.heads > 0 and (self.width % self.heads or self.width % 2):
            raise UserError(f"model.width={self.width} must be even, and a multiple of model.heads={self.heads}")

    def build(self, source: "Vocabulary", target: "Vocabulary", joint: bool) -> "Model":
        from nmt.models.transformer import Transformer  # late, so that configs load without torch

        return Transformer(self, source, target, joint)

    def default_learning_rate(self) -> float:
        return min(0.512 / self.width, 0.004)


ARCHITECTURES: dict[str, type[ModelConfig]] = {TransformerConfig.architecture: TransformerConfig}


def preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in (files("nmt.configs") / "model").iterdir())


def load_preset(name: str) -> ModelConfig:
    """Read a preset without Hydra. The first of its `defaults` is its architecture's schema."""
    if name not in preset_names():
        raise unknown("model", name, preset_names())
    values = yaml.safe_load((files("nmt.configs") / "model" / f"{name}.yaml").read_bytes())
    return ARCHITECTURES[values.pop("defaults")[0].removeprefix("_")](**values)
