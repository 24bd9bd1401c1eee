"""The keys of `nmt-train`.

Named sets of keys that suit a task, read without Hydra.
"""

from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any

import yaml

from nmt.data.config import DataConfig
from nmt.decode.config import BEAM_BOUND
from nmt.errors import UserError, unknown
from nmt.metrics.config import CORRECTION_METRICS, TOKENIZE_DOC
from nmt.models.config import TransformerConfig, as_config
from nmt.options import option, path_option
from nmt.parallel.config import devices_option, precision_option
from nmt.train.optim.config import OPTIMIZERS, AutoConfig, OptimizerConfig

_FOLDER = files("nmt.configs") / "recipe"


def recipe_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _FOLDER.iterdir() if file.name.endswith(".yaml"))


def read_recipe(name: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """What it chooses for `model` and `optim`, and the keys that it sets in each section."""
    if name not in recipe_names():
        raise unknown("recipe", str(name), recipe_names())
    sections = yaml.safe_load((_FOLDER / f"{name}.yaml").read_bytes())
    choices = [choice for entry in sections.pop("defaults") for choice in entry.items()]
    return {group.removeprefix("override /"): chosen for group, chosen in choices}, sections


@dataclass(kw_only=True)
class LoopConfig:
    """The keys under `train`."""

    max_steps: int | None = option(None, "Budget in updates. With no budget given: 100,000, or 30 epochs.", low=1)
    max_epochs: float | None = option(None, "Budget in passes over the data.", low=1e-6)
    max_minutes: float | None = option(None, "Budget in minutes, summed over restarts.", low=1e-6)
    label_smoothing: float = option(0.1, "Probability spread evenly over the vocabulary.", low=0, below=1)
    edit_weight: float = option(1.0, "How much a target token counts in the loss if the source lacks it.", low=0)
    average_decay: float = option(
        0.0, "Validate and save a moving average of the weights, with a decay such as 0.999. 0 is off.", low=0, below=1
    )
    micro_batch_tokens: int | None = option(
        None, "Tokens computed at a time; changes speed and memory only. Unset: 4,096, or by a GPU's memory.", low=1
    )
    recompute: bool = option(False, "Compute each layer again in the backward pass: less memory, more time.")
    skip_padding: bool | None = option(None, "Run attention models on real tokens alone. Unset: true.")
    compile: bool | None = option(None, "Run each layer through torch.compile. Unset: in a long run on a GPU.")
    cuda_graphs: bool | None = option(None, "Replay the passes and the optimizer as CUDA graphs. Unset: on a GPU.")
    profile: bool = option(False, "Write a trace of a few steps to out/trace.json, for Perfetto.")
    log_every: int = option(50, "Steps between log events.", low=1)
    valid_every: int | None = option(None, "Steps between validations. Unset: an epoch, within 200 to 5,000.", low=1)
    valid_metric: str = option("bleu", "What picks the best weights.", choices=("bleu", "loss", *CORRECTION_METRICS))
    valid_beam: int = option(1, "Beam width for the validation scores.", low=1, below=BEAM_BOUND)
    valid_tokenize: str | None = option(None, TOKENIZE_DOC)
    valid_samples: int = option(3, "How many translations each validation shows.", low=0)
    patience: int = option(10, "Stop after this many validations without a better score. 0 never stops.", low=0)
    save_every: int | None = option(None, "Steps between checkpoints. Unset: every ten minutes.", low=1)
    keep_checkpoints: int = option(2, "How many of the latest checkpoints stay on disk, besides the best.", low=1)
    tensorboard: bool = option(False, "Also write the events to out/tensorboard. Needs nmt[tensorboard].")


@dataclass(kw_only=True)
class VectorsConfig:
    """The keys under `vectors`."""

    src: str | None = path_option(
        None, "A word2vec or GloVe file, of words or pieces, to start the source's embeddings."
    )
    tgt: str | None = path_option(None, "One for the target's. If both sides share a table, either file fills it.")
    freeze: bool = option(False, "Never change the rows that came from a file.")
    rescale: bool = option(True, "Centre the vectors, and bring them to the size of the model's own first ones.")

    def files(self) -> dict[str, str]:
        return {side: str(path) for side, path in (("source", self.src), ("target", self.tgt)) if path}


@dataclass(kw_only=True)
class TrainConfig:
    """The argument of `nmt.fit`. `model` and `optim` are each a config or a name, and `model` may be a class."""

    out: str | None = path_option(None, "The folder for the model, its checkpoints and metrics. Required.")
    init: str | None = path_option(
        None, "A model folder or hub name. Its architecture, tokenizers and weights start this run."
    )
    allow_code: bool = option(False, "Let init, if it holds a custom model, name a Python class to import.")
    allow_changed_code: bool = option(False, "Resume a run though its custom model's code has changed.")
    source_lang: str | None = option(
        None, "The sources' language, such as en or de. The model remembers it, for splitting lines into sentences."
    )
    seed: int = option(1, "Seeds the weights, dropout and the order of the data.", low=0, below=2**63)
    devices: Any = devices_option()
    precision: str = precision_option()
    data: DataConfig = field(default_factory=DataConfig)
    model: Any = field(default_factory=TransformerConfig)
    optim: Any = field(default_factory=AutoConfig)
    train: LoopConfig = field(default_factory=LoopConfig)
    vectors: VectorsConfig = field(default_factory=VectorsConfig)

    def __post_init__(self) -> None:
        self.model = as_config(self.model)
        if isinstance(self.optim, str):
            if self.optim not in OPTIMIZERS:
                raise unknown("optim", self.optim, OPTIMIZERS)
            self.optim = OPTIMIZERS[self.optim]()
        if not isinstance(self.optim, OptimizerConfig):
            raise UserError(f"optim must be a name, or a config such as nmt.YellowFinConfig(), not {self.optim!r}")

    @classmethod
    def from_recipe(cls, name: str) -> "TrainConfig":
        """What `recipe=NAME` gives. Set `out`, the data and any other key on the result."""
        choices, sections = read_recipe(name)
        config = cls(**choices)
        for section, values in sections.items():
            setattr(config, section, replace(getattr(config, section), **values))
        return config
