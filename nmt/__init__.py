"""Train translation models and translate with them. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nmt.data.config import CorpusConfig, DataConfig
    from nmt.decode.translator import Hypothesis, Translator
    from nmt.errors import UserError
    from nmt.models.config import TransformerConfig
    from nmt.train.config import AdamConfig, LoopConfig, TrainConfig
    from nmt.train.fit import fit

__all__ = [
    "AdamConfig",
    "CorpusConfig",
    "DataConfig",
    "Hypothesis",
    "LoopConfig",
    "TrainConfig",
    "TransformerConfig",
    "Translator",
    "UserError",
    "fit",
]

# Imported on first use, so that `--help` and `nmt-score` never wait for torch.
_MODULES = {
    "AdamConfig": "nmt.train.config",
    "CorpusConfig": "nmt.data.config",
    "DataConfig": "nmt.data.config",
    "Hypothesis": "nmt.decode.translator",
    "LoopConfig": "nmt.train.config",
    "TrainConfig": "nmt.train.config",
    "TransformerConfig": "nmt.models.config",
    "Translator": "nmt.decode.translator",
    "UserError": "nmt.errors",
    "fit": "nmt.train.fit",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'nmt' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
