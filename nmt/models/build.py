"""From a config to its model. Configs do not import the models, so that they load without torch."""

from collections.abc import Callable

from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.models.base_config import ModelConfig
from nmt.models.contract import Model
from nmt.models.custom.config import CustomConfig
from nmt.models.lstm import LSTM
from nmt.models.transformer import Transformer
from nmt.models.universal import UniversalTransformer

_MODELS: dict[str, Callable[..., Model]] = {"transformer": Transformer, "universal": UniversalTransformer, "lstm": LSTM}


def build_model(config: ModelConfig, source: Vocabulary, target: Vocabulary, joint: bool) -> Model:
    """Build a model with random weights. `joint` says that both sides share one vocabulary."""
    if isinstance(config, CustomConfig):
        return config.instantiate(source, target, joint)
    return _MODELS[config.architecture](config, source, target, joint)
