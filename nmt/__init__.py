"""Train translation models and translate with them. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from nmt.version import __version__ as __version__

if TYPE_CHECKING:  # `X as X` tells a type checker that X is exported
    from nmt.cleaning.api import clean as clean
    from nmt.cleaning.report import CleanReport as CleanReport
    from nmt.data.config import CorpusConfig as CorpusConfig
    from nmt.data.config import DataConfig as DataConfig
    from nmt.data.config import NoiseConfig as NoiseConfig
    from nmt.data.tokenizers.vocabulary import Vocabulary as Vocabulary
    from nmt.decode.alignment.plot import plot_alignments as plot_alignments
    from nmt.decode.inspection.attention import AttentionWeights as AttentionWeights
    from nmt.decode.inspection.tokenizer import Tokenizer as Tokenizer
    from nmt.decode.processing.hypotheses import Hypothesis as Hypothesis
    from nmt.decode.processing.pairs import PairScore as PairScore
    from nmt.decode.translator import Translator as Translator
    from nmt.documents.api import translate_document as translate_document
    from nmt.embed.config import EmbedConfig as EmbedConfig
    from nmt.embed.config import SkipGramConfig as SkipGramConfig
    from nmt.embed.config import SwivelConfig as SwivelConfig
    from nmt.embed.fit import fit_vectors as fit_vectors
    from nmt.errors import UserError as UserError
    from nmt.formats.export.api import export as export
    from nmt.metrics.api import score as score
    from nmt.metrics.report import Scores as Scores
    from nmt.models.config import LSTMConfig as LSTMConfig
    from nmt.models.config import TransformerConfig as TransformerConfig
    from nmt.models.config import UniversalConfig as UniversalConfig
    from nmt.models.contract import Decoded as Decoded
    from nmt.models.contract import Model as Model
    from nmt.models.custom.check import check_model as check_model
    from nmt.models.custom.config import CustomConfig as CustomConfig
    from nmt.models.layers.attention import CrossAttention as CrossAttention
    from nmt.models.layers.attention import SelfAttention as SelfAttention
    from nmt.models.layers.blocks import FeedForward as FeedForward
    from nmt.models.layers.head import CopyHead as CopyHead
    from nmt.models.layers.head import SoftmaxHead as SoftmaxHead
    from nmt.models.layers.transformer_layers import DecoderLayer as DecoderLayer
    from nmt.models.layers.transformer_layers import EncoderLayer as EncoderLayer
    from nmt.models.state import DecodeState as DecodeState
    from nmt.models.state import Memory as Memory
    from nmt.models.transformer import Transformer as Transformer
    from nmt.text.correction.edits import Edit as Edit
    from nmt.train.config import DistillationConfig as DistillationConfig
    from nmt.train.config import LoopConfig as LoopConfig
    from nmt.train.config import TrainConfig as TrainConfig
    from nmt.train.config import VectorsConfig as VectorsConfig
    from nmt.train.fit import fit as fit
    from nmt.train.hooks.callback import Callback as Callback
    from nmt.train.hooks.callback import TrainState as TrainState
    from nmt.train.optim.config import AdamConfig as AdamConfig
    from nmt.train.optim.config import CustomOptimizerConfig as CustomOptimizerConfig
    from nmt.train.optim.config import MuonConfig as MuonConfig
    from nmt.train.optim.config import SGDConfig as SGDConfig
    from nmt.train.optim.config import YellowFinConfig as YellowFinConfig
    from nmt.train.optim.yellowfin import YellowFin as YellowFin
else:  # imported on first use, so that `--help` and `nmt-score` never wait for torch
    _EXPORTS = {
        "nmt.cleaning.api": ["clean"],
        "nmt.cleaning.report": ["CleanReport"],
        "nmt.data.config": ["CorpusConfig", "DataConfig", "NoiseConfig"],
        "nmt.data.tokenizers.vocabulary": ["Vocabulary"],
        "nmt.decode.alignment.plot": ["plot_alignments"],
        "nmt.decode.inspection.attention": ["AttentionWeights"],
        "nmt.decode.inspection.tokenizer": ["Tokenizer"],
        "nmt.decode.processing.hypotheses": ["Hypothesis"],
        "nmt.decode.processing.pairs": ["PairScore"],
        "nmt.decode.translator": ["Translator"],
        "nmt.documents.api": ["translate_document"],
        "nmt.embed.config": ["EmbedConfig", "SkipGramConfig", "SwivelConfig"],
        "nmt.embed.fit": ["fit_vectors"],
        "nmt.errors": ["UserError"],
        "nmt.formats.export.api": ["export"],
        "nmt.metrics.api": ["score"],
        "nmt.metrics.report": ["Scores"],
        "nmt.models.config": ["LSTMConfig", "TransformerConfig", "UniversalConfig"],
        "nmt.models.contract": ["Decoded", "Model"],
        "nmt.models.custom.check": ["check_model"],
        "nmt.models.custom.config": ["CustomConfig"],
        "nmt.models.layers.attention": ["CrossAttention", "SelfAttention"],
        "nmt.models.layers.blocks": ["FeedForward"],
        "nmt.models.layers.head": ["CopyHead", "SoftmaxHead"],
        "nmt.models.layers.transformer_layers": ["DecoderLayer", "EncoderLayer"],
        "nmt.models.state": ["DecodeState", "Memory"],
        "nmt.models.transformer": ["Transformer"],
        "nmt.text.correction.edits": ["Edit"],
        "nmt.train.config": ["DistillationConfig", "LoopConfig", "TrainConfig", "VectorsConfig"],
        "nmt.train.fit": ["fit"],
        "nmt.train.hooks.callback": ["Callback", "TrainState"],
        "nmt.train.optim.config": ["AdamConfig", "CustomOptimizerConfig", "MuonConfig", "SGDConfig", "YellowFinConfig"],
        "nmt.train.optim.yellowfin": ["YellowFin"],
    }
    _MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'nmt' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return __all__
