"""From a config to its model. Configs do not import the models, so that they load without torch."""

from collections.abc import Callable

from torch import nn

from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.errors import UserError
from nmt.models.base_config import ModelConfig
from nmt.models.contract import Model
from nmt.models.custom.config import CustomConfig
from nmt.models.layers.head import CopyHead, OutputHead, SoftmaxHead
from nmt.models.lstm import LSTM
from nmt.models.overrides import overrides
from nmt.models.transformer import Transformer
from nmt.models.universal import UniversalTransformer

_MODELS: dict[str, Callable[..., Model]] = {"transformer": Transformer, "universal": UniversalTransformer, "lstm": LSTM}


def build_model(config: ModelConfig, source: Vocabulary, target: Vocabulary, joint: bool) -> Model:
    """Build a model with random weights. `joint` says that both sides share one vocabulary."""
    if not isinstance(config, CustomConfig):
        return _MODELS[config.architecture](source, target, joint, **config.options())
    model = config.instantiate(source, target, joint)
    if not isinstance(getattr(model, "head", None), OutputHead):
        raise UserError(f"{config.target} has no output head; set self.head = nmt.SoftmaxHead(weight) in __init__")
    if isinstance(model.head, CopyHead) and not joint:
        raise UserError(f"the copy head of {config.target} needs one vocabulary for both sides")
    head, base = model.head, CopyHead if isinstance(model.head, CopyHead) else SoftmaxHead
    if overrides(head, nn.Module, "forward") and not overrides(head, base, "log_probs", "logits"):
        raise UserError(f"nothing calls the forward of the head of {config.target}; override logits or log_probs")
    return model
