"""The options of `nmt-train`, and recipes: named sets of defaults for a task, which load without Hydra."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any

import yaml

from nmt.data.config import DataConfig
from nmt.decode.config import BEAM_BOUND
from nmt.errors import UserError, unknown
from nmt.metrics.config import METRICS, TOKENIZE_DOC
from nmt.models.config import TransformerConfig
from nmt.models.custom.config import as_config
from nmt.options import Paths, option, path_option
from nmt.parallel.config import decoding_precision_option, devices_option, precision_option
from nmt.train.optim.config import AutoConfig, as_optimizer_config

_RECIPE_FOLDER = files("nmt.configs") / "recipe"
_VALID_METRICS = ("loss", *METRICS)


def recipe_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _RECIPE_FOLDER.iterdir() if file.name.endswith(".yaml"))


def read_recipe(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a recipe's choices for `model` and `optim`, and the options that it sets, by section."""
    if name not in recipe_names():
        raise unknown("recipe", str(name), recipe_names())
    sections = yaml.safe_load((_RECIPE_FOLDER / f"{name}.yaml").read_bytes())
    choices = [choice for entry in sections.pop("defaults", ()) for choice in entry.items()]
    return {group.removeprefix("override /"): chosen for group, chosen in choices}, sections


@dataclass(kw_only=True)
class LoopConfig:
    """The options under `train`."""

    max_steps: int | None = option(None, "Budget in updates. With no budget set: 100,000, or 30 epochs.", low=1)
    max_epochs: float | None = option(None, "Budget in epochs.", low=1e-6)
    max_minutes: float | None = option(None, "Budget in minutes, summed over restarts.", low=1e-6)
    label_smoothing: float = option(0.1, "Probability mass spread uniformly over the vocabulary.", low=0, below=1)
    edit_weight: float = option(
        1.0, "Loss weight of target tokens that the source lacks. Higher gives more edits.", low=0
    )
    average_decay: float = option(
        0.0, "Decay of an EMA of the weights to validate and save, such as 0.999. 0 is off.", low=0, below=1
    )
    freeze: list[str] | None = option(
        None,
        "Parts of init to keep as they are, which saves memory and time. embeddings includes the output layer.",
        choices=("embeddings", "encoder"),
    )
    micro_batch_tokens: int | None = option(
        None,
        "Tokens per forward pass, with gradient accumulation. It affects only speed and memory. Unset: 4,096 on a "
        "CPU; on a GPU 16,384, or more if they fit in a fifth of the free memory and recompute is off.",
        low=1,
    )
    recompute: bool = option(
        False,
        "Activation checkpointing: save memory by running each layer again in the backward pass. It needs a "
        "Transformer of either kind, or layers in an nn.ModuleList. Running statistics are updated twice.",
    )
    skip_padding: bool | None = option(
        None,
        "Train Transformers on variable-length batches, without padding. It does not apply to ACT, convolutions or an "
        "encoder with positions=distance, nor on a GPU to copy heads or subclasses. Unset: true.",
    )
    compile: bool | None = option(
        None,
        "Run each layer through torch.compile, for the same models as recompute. On a CPU this is slower than the C++ "
        "kernels. Unset: on a GPU with variable-length batches and no recompute, if the run would take an H100 over "
        "three minutes.",
    )
    cuda_graphs: bool | None = option(
        None,
        "Capture the forward and backward passes and the optimizer step (of Adam, Muon or SGD) as CUDA graphs. It "
        "needs a built-in model, and not fp16. Unset: on a GPU, unless recompute is on.",
    )
    profile: bool = option(
        False,
        "Write a trace of five steps of the first rank to out/trace.json, for Perfetto. It starts after 10 steps on a "
        "CPU and 200 on a GPU, or near the end of a shorter run. With CUDA graphs, forward covers both passes.",
    )
    log_every: int = option(50, "Steps between log events.", low=1)
    valid_every: int | None = option(None, "Steps between validations. Unset: one epoch, but 200 to 5,000.", low=1)
    valid_init: bool = option(True, "Validate the weights of init at step 0, and keep them unless a step does better.")
    valid_metric: str | Callable[..., Any] = option(
        "bleu",
        f"Metric that selects the best weights: {', '.join(_VALID_METRICS)}, or a function of your own as "
        "module.function. gleu and m2 use all annotators of an M2 file.",
    )
    lower_is_better: bool = option(False, "Minimize a train.valid_metric of your own. loss and ter always are.")
    valid_beam: int = option(1, "Beam size in validation.", low=1, below=BEAM_BOUND)
    valid_tokenize: str | None = option(None, TOKENIZE_DOC)
    valid_samples: int = option(3, "Number of sample translations that each validation shows.", low=0)
    patience: int = option(10, "Stop early after this many validations without a new best. 0 is off.", low=0)
    save_every: int | None = option(None, "Steps between checkpoints. Unset: every ten minutes.", low=1)
    keep_checkpoints: int = option(2, "Number of recent checkpoints to keep, besides the best.", low=1)
    tensorboard: bool = option(False, "Also log to out/tensorboard. Needs nmt[tensorboard].")

    def __post_init__(self) -> None:
        if isinstance(self.freeze, str):
            self.freeze = [self.freeze]
        if callable(metric := self.valid_metric) or (isinstance(metric, str) and "." in metric):
            return
        self.valid_metric = name = str(metric).lower()
        if name not in _VALID_METRICS:
            raise UserError(f"{unknown('train.valid_metric', name, _VALID_METRICS)} (your own is module.function)")
        if self.lower_is_better and name != "loss" and not METRICS[name].is_error_rate:
            raise UserError(f"a higher {name} is better; leave out train.lower_is_better, or set train.valid_metric")


@dataclass(kw_only=True)
class VectorsConfig:
    """The options under `vectors`."""

    src: str | None = path_option(None, "A UTF-8 word2vec or GloVe file to initialize the source embeddings.")
    tgt: str | None = path_option(None, "The same for the target. In shared embeddings, src takes precedence.")
    freeze: bool = option(False, "Freeze the rows that came from a file. The others still train.")
    rescale: bool = option(True, "Center the vectors, and scale them to the model's initial embeddings.")

    def files(self) -> dict[str, str]:
        return {side: str(path) for side, path in (("source", self.src), ("target", self.tgt)) if path}


@dataclass(kw_only=True)
class DistillationConfig:
    """The options under `distillation`."""

    references: float = option(
        0.5,
        "Fraction of a corpus's passes that use its own targets. The others use the teacher's translations.",
        low=0,
        below=1,
    )
    beam: int = option(4, "The teacher's beam size.", low=1, below=BEAM_BOUND)
    precision: str = decoding_precision_option()


@dataclass(kw_only=True)
class TrainConfig:
    """The argument of `nmt.fit`. `model` and `optim` are each a config, a name or a class."""

    out: str | None = path_option(None, "Folder for the model, its checkpoints and its logs. Required.")
    init: str | None = path_option(None, "A model folder or hub name to fine-tune.")
    teacher: Paths = path_option(
        None,
        "A model, or a list for an ensemble, whose translations of the sources are trained on. A corpus may then be "
        "monolingual, with only src.",
    )
    allow_code: bool = option(
        False, "Let init or teacher import the custom model class it names. init needs none if you name it too."
    )
    allow_changed_code: bool = option(False, "Resume even though the custom model's code has changed.")
    source_lang: str | None = option(
        None, "Source language of the corpora, such as en. It becomes the model's default. Unset: that of init."
    )
    target_lang: str | None = option(
        None,
        "Target language of the corpora, such as de. It becomes the language token, tag or task prefix of a "
        "multilingual init, and corpora of several target languages get tags such as <2de>. Unset: that of init.",
    )
    seed: int = option(1, "Seed for the weights, dropout and data order.", low=0, below=2**63)
    devices: Any = devices_option()
    precision: str = precision_option()
    data: DataConfig = field(default_factory=DataConfig)
    model: Any = field(default_factory=TransformerConfig)
    optim: Any = field(default_factory=AutoConfig)
    train: LoopConfig = field(default_factory=LoopConfig)
    vectors: VectorsConfig = field(default_factory=VectorsConfig)
    distillation: DistillationConfig = field(default_factory=DistillationConfig)

    def __post_init__(self) -> None:
        self.model, self.optim = as_config(self.model), as_optimizer_config(self.optim)

    @classmethod
    def from_recipe(cls, name: str) -> "TrainConfig":
        """Return the config that `recipe=NAME` gives. Set `out`, the data and any other option on the result."""
        choices, sections = read_recipe(name)
        config = cls(**choices)
        for section, values in sections.items():
            setattr(
                config, section, replace(getattr(config, section), **values) if isinstance(values, dict) else values
            )
        return config
