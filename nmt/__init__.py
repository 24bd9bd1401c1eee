"""Train translation models and translate with them. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nmt.data.config import CorpusConfig, DataConfig, NoiseConfig
    from nmt.data.tokenizers.vocabulary import Vocabulary
    from nmt.decode.processing.hypotheses import Hypothesis
    from nmt.decode.processing.pairs import PairScore
    from nmt.decode.translator import Translator
    from nmt.embed.config import EmbedConfig, SkipGramConfig, SwivelConfig
    from nmt.embed.fit import fit_vectors
    from nmt.errors import UserError
    from nmt.models.config import LSTMConfig, TransformerConfig, UniversalConfig
    from nmt.models.contract import Decoded, Model
    from nmt.models.custom.check import check_model
    from nmt.models.custom.config import CustomConfig
    from nmt.models.layers.head import SoftmaxHead
    from nmt.models.state import DecodeState, Memory
    from nmt.text.edits import Edit
    from nmt.train.config import LoopConfig, TrainConfig, VectorsConfig
    from nmt.train.fit import fit
    from nmt.train.optim.config import AdamConfig, MuonConfig, SGDConfig, YellowFinConfig
    from nmt.train.optim.yellowfin import YellowFin

__all__ = [
    "AdamConfig",
    "CorpusConfig",
    "CustomConfig",
    "DataConfig",
    "DecodeState",
    "Decoded",
    "Edit",
    "EmbedConfig",
    "Hypothesis",
    "LSTMConfig",
    "LoopConfig",
    "Memory",
    "Model",
    "MuonConfig",
    "NoiseConfig",
    "PairScore",
    "SGDConfig",
    "SkipGramConfig",
    "SoftmaxHead",
    "SwivelConfig",
    "TrainConfig",
    "TransformerConfig",
    "Translator",
    "UniversalConfig",
    "UserError",
    "VectorsConfig",
    "Vocabulary",
    "YellowFin",
    "YellowFinConfig",
    "check_model",
    "fit",
    "fit_vectors",
]

# Imported on first use, so that `--help` and `nmt-score` never wait for torch.
_MODULES = {
    "AdamConfig": "nmt.train.optim.config",
    "CorpusConfig": "nmt.data.config",
    "CustomConfig": "nmt.models.custom.config",
    "DataConfig": "nmt.data.config",
    "DecodeState": "nmt.models.state",
    "Decoded": "nmt.models.contract",
    "Edit": "nmt.text.edits",
    "EmbedConfig": "nmt.embed.config",
    "Hypothesis": "nmt.decode.processing.hypotheses",
    "LSTMConfig": "nmt.models.config",
    "LoopConfig": "nmt.train.config",
    "Memory": "nmt.models.state",
    "Model": "nmt.models.contract",
    "MuonConfig": "nmt.train.optim.config",
    "NoiseConfig": "nmt.data.config",
    "PairScore": "nmt.decode.processing.pairs",
    "SGDConfig": "nmt.train.optim.config",
    "SkipGramConfig": "nmt.embed.config",
    "SoftmaxHead": "nmt.models.layers.head",
    "SwivelConfig": "nmt.embed.config",
    "TrainConfig": "nmt.train.config",
    "TransformerConfig": "nmt.models.config",
    "Translator": "nmt.decode.translator",
    "UniversalConfig": "nmt.models.config",
    "UserError": "nmt.errors",
    "VectorsConfig": "nmt.train.config",
    "Vocabulary": "nmt.data.tokenizers.vocabulary",
    "YellowFin": "nmt.train.optim.yellowfin",
    "YellowFinConfig": "nmt.train.optim.config",
    "check_model": "nmt.models.custom.check",
    "fit": "nmt.train.fit",
    "fit_vectors": "nmt.embed.fit",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'nmt' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
