"""The keys of `nmt-train`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from nmt.data.config import DataConfig
from nmt.errors import unknown
from nmt.metrics.config import TOKENIZE_DOC
from nmt.models.config import TransformerConfig, load_preset
from nmt.options import option, path_option
from nmt.parallel.config import devices_option, precision_option


@dataclass(kw_only=True)
class AdamConfig:
    """The keys under `optim`."""

    name: ClassVar[str] = "adam"

    lr: float | None = option(None, "Peak learning rate. Unset: 0.512 / model.width, at most 0.004.", low=0)
    schedule: str = option(
        "linear", "After warm-up; linear reaches 0 as the budget ends.", choices=("linear", "inverse_sqrt")
    )
    warmup_steps: int | None = option(None, "Unset: a fifth of the budget, at most 4,000.", low=0)
    beta1: float = option(0.9, "Decay of the mean gradient.", low=0, below=1)
    beta2: float = option(0.98, "Decay of the mean squared gradient.", low=0, below=1)
    eps: float = option(1e-8, "Added to Adam's denominator.", low=0)
    weight_decay: float = option(0.0, "Decoupled, as in AdamW, and on matrices only.", low=0)
    clip_norm: float = option(1.0, "Largest norm of the gradient. 0 turns clipping off.", low=0)


OPTIMIZERS: dict[str, type] = {AdamConfig.name: AdamConfig}


@dataclass(kw_only=True)
class LoopConfig:
    """The keys under `train`."""

    max_steps: int | None = option(None, "Budget in updates. With no budget given: 100,000, or 30 epochs.", low=1)
    max_epochs: float | None = option(None, "Budget in passes over the data.", low=1e-6)
    max_minutes: float | None = option(None, "Budget in minutes, summed over restarts.", low=1e-6)
    label_smoothing: float = option(0.1, "Probability spread evenly over the vocabulary.", low=0, below=1)
    micro_batch_tokens: int | None = option(
        None, "Tokens computed at a time; changes speed and memory only. Unset: 2,048 on a CPU, else 16,384.", low=1
    )
    log_every: int = option(50, "Steps between log events.", low=1)
    valid_every: int | None = option(None, "Steps between validations. Unset: an epoch, within 200 to 5,000.", low=1)
    valid_metric: str = option("bleu", "What picks the best weights.", choices=("bleu", "loss"))
    valid_beam: int = option(1, "Beam width for the validation BLEU.", low=1)
    valid_tokenize: str = option("13a", TOKENIZE_DOC)
    patience: int = option(10, "Stop after this many validations without a better score. 0 never stops.", low=0)
    save_every: int | None = option(None, "Steps between checkpoints. Unset: every ten minutes.", low=1)
    keep_checkpoints: int = option(2, "How many of the latest checkpoints stay on disk.", low=1)


@dataclass(kw_only=True)
class TrainConfig:
    """The argument of `nmt.fit`. `model` and `optim` are each a config, or a name as on the command line."""

    out: str | None = path_option(None, "The folder for the model, its checkpoints and metrics. Required.")
    init: str | None = path_option(None, "A model folder whose architecture, tokenizers and weights start this run.")
    seed: int = option(1, "Seeds the weights, dropout and the order of the data.", low=0, below=2**63)
    devices: Any = devices_option()
    precision: str = precision_option()
    data: DataConfig = field(default_factory=DataConfig)
    model: Any = field(default_factory=TransformerConfig)
    optim: Any = field(default_factory=AdamConfig)
    train: LoopConfig = field(default_factory=LoopConfig)

    def __post_init__(self) -> None:
        if isinstance(self.model, str):
            self.model = load_preset(self.model)
        if isinstance(self.optim, str):
            if self.optim not in OPTIMIZERS:
                raise unknown("optim", self.optim, OPTIMIZERS)
            self.optim = OPTIMIZERS[self.optim]()
