"""What is settled once for all ranks: the data, the defaults that follow from it, and whether the run may resume."""

from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from nmt.data.config import DEFAULT_COPY_AUGMENTATION, LARGEST_DEFAULT_BATCH, DataConfig, default_batch_tokens
from nmt.data.prepare import prepare
from nmt.data.sampling import check_sampling
from nmt.data.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.log import log
from nmt.metrics.config import CORRECTION_METRICS
from nmt.models.config import TransformerConfig, UniversalConfig
from nmt.models.folder import ModelSpec, load_spec
from nmt.models.names import find_model
from nmt.models.usage import Usage
from nmt.train.config import TrainConfig, VectorsConfig
from nmt.train.inherit import inherit
from nmt.train.optimizers import AutoConfig, MuonConfig
from nmt.train.run_folder import RunFolder
from nmt.train.start_vectors import check_vector_files
from nmt.train.usage import learn_usage

_SHORTEST_INPUT_LIMIT = 64  # tokens; below this, splitting a sentence does more harm than its length
_FIXED_KEYS = (
    "data.vocab_size",
    "data.joint_vocab",
    "data.max_length",
    "data.batch_tokens",
    "data.batch_size",
    "data.copy_augmentation",
    "seed",
    "train.valid_beam",  # with another of these two, BLEU could not be compared with the best so far
    "train.valid_tokenize",
)


@dataclass(frozen=True)
class Plan:
    config: TrainConfig  # with the rate and the size of a batch filled in
    spec: ModelSpec
    dtype: torch.dtype
    identity: dict[str, Any]  # what a checkpoint says of its run
    checkpoint: str | None  # the name of the one to resume from
    init: Path | None  # the folder with the first weights, unless the run resumes


def make_plan(config: TrainConfig, folder: RunFolder, dtype: torch.dtype) -> Plan:
    """Leaves the prepared data in the folder, which must have been claimed."""
    saved = folder.checkpoints.identity() or {}
    # What the run builds on: its own model once there is one, so that it resumes even if `init` has gone.
    parent_folder = folder.path if folder.has_model else find_model(config.init) if config.init else None
    parent = load_spec(parent_folder, allow_code=True) if parent_folder else None  # only inherit() uses its class
    if parent and config.init:
        config = replace(config, model=inherit(config.model, parent.config, Path(config.init), config.allow_code))
    config, dtype = _within_positions(config), config.model.usable_dtype(dtype)
    if saved:  # what was chosen for the run stays, whatever the defaults are now
        config = _with_optimizer(config, is_muon=saved["settings"]["optim"] == MuonConfig.name)
        config = _fill_in(config, saved["settings"]["data.batch_tokens"], saved["lr"])
    if config.data.copy_augmentation is None:  # a run from before this key had none
        share = saved["settings"].get("data.copy_augmentation", 0) if saved else DEFAULT_COPY_AUGMENTATION
        config = replace(config, data=replace(config.data, copy_augmentation=share))
    own_tokenizers = _own_tokenizers(config)
    if saved:
        folder.refuse_changes(_unsaved_defaults(config) | saved["settings"], _settings(config, own_tokenizers))
    else:
        check_vector_files(config)
    if tokenizers := parent.tokenizers if parent else own_tokenizers:
        check_sampling(config.data, tokenizers)
    # A run's own model has all the pieces that its checkpoints have rows for.
    extends = bool(config.init) and not folder.has_model
    data = prepare(config.data, folder.prepared, tokenizers, saved.get("texts"), extends)
    if config.train.edit_weight != 1 and not data.tokenizers.joint:
        raise UserError("train.edit_weight needs one vocabulary for both sides; set it to 1, or use one")
    pairs, longest = config.data.batch_size, config.data.max_length + 1
    batch_tokens = pairs * longest if pairs else default_batch_tokens(len(data.target.tokens))
    if isinstance(config.optim, AutoConfig):
        config = _with_optimizer(config, _muon_pays(config, config.data.batch_tokens or _larger_for_muon(batch_tokens)))
    if isinstance(config.optim, MuonConfig) and not pairs:
        batch_tokens = _larger_for_muon(batch_tokens)
    rate = config.optim.fine_tuning_rate if data.tokenizers.are_imported else config.optim.default_learning_rate
    config = _fill_in(config, batch_tokens, rate(config.model))
    identity = {"settings": _settings(config, own_tokenizers), "texts": data.texts, "lr": config.optim.lr}
    input_limit = max(data.longest_source, parent.max_input_length if parent else _SHORTEST_INPUT_LIMIT)
    corrects = _trains_a_corrector(config, parent)
    usage = learn_usage(config, data, parent.usage if parent else Usage())
    spec = ModelSpec(config.model.portable(), data.tokenizers, input_limit, corrects, usage=usage)
    return Plan(config, spec, dtype, identity, folder.checkpoints.latest(), None if saved else parent_folder)


def _with_optimizer(config: TrainConfig, is_muon: bool) -> TrainConfig:
    return replace(config, optim=config.optim.chosen(is_muon)) if isinstance(config.optim, AutoConfig) else config


def _larger_for_muon(batch_tokens: int) -> int:
    return min(2 * batch_tokens, LARGEST_DEFAULT_BATCH)


def _muon_pays(config: TrainConfig, batch_tokens: int) -> bool:
    """Its own products cost what about three tokens for each unit of width do. It is untried on trained weights."""
    is_new_transformer = isinstance(config.model, TransformerConfig | UniversalConfig) and not config.init
    return is_new_transformer and not config.data.batch_size and batch_tokens >= 8 * config.model.width


def _within_positions(config: TrainConfig) -> TrainConfig:
    positions = config.model.most_positions
    if not positions or config.data.max_length < positions:
        return config
    log.info(f"The model has {positions} positions, so data.max_length is {positions - 1}.")
    return replace(config, data=replace(config.data, max_length=positions - 1))


def _trains_a_corrector(config: TrainConfig, parent: ModelSpec | None) -> bool:
    has_clean_text = any("from_target" in corpus.applied() for corpus in config.data.corpora().values())
    return has_clean_text or config.train.valid_metric in CORRECTION_METRICS or bool(parent and parent.corrects)


def _unsaved_defaults(config: TrainConfig) -> dict[str, Any]:
    """What keys stood at in a checkpoint from before they existed."""
    shape = config.model.shape()
    model = {f"model.{key}": value for key, value in config.model.defaults().items() if key in shape}
    tags = {f"{key}.tag": None for key in config.data.corpora()}
    data = {"data.batch_size": None, "data.copy_augmentation": 0}
    return {**data, **_mixture(DataConfig()), **_vectors(VectorsConfig()), **tags, **model}


def _own_tokenizers(config: TrainConfig) -> Tokenizers | None:
    source = config.data.tokenizer
    return Tokenizers.from_files(source, config.data.target_tokenizer or source) if source else None


def _fill_in(config: TrainConfig, batch_tokens: int, lr: float) -> TrainConfig:
    """Give these two keys values, where the user has left them unset."""
    data = replace(config.data, batch_tokens=config.data.batch_tokens or batch_tokens)
    return replace(
        config, data=data, optim=replace(config.optim, lr=lr if config.optim.lr is None else config.optim.lr)
    )


def _settings(config: TrainConfig, own_tokenizers: Tokenizers | None) -> dict[str, Any]:
    """What may not change when a run resumes."""
    return {
        "model": config.model.architecture,
        **{f"model.{key}": value for key, value in config.model.shape().items()},
        **{key: attrgetter(key)(config) for key in _FIXED_KEYS},
        **_mixture(config.data),
        "data.tokenizer": f"checksum {own_tokenizers.digest()}" if own_tokenizers else None,
        "init": Path(config.init).resolve().name if config.init else None,  # the name alone, so that folders can move
        "optim": config.optim.name,
        **_vectors(config.vectors),
    }


def _vectors(vectors: VectorsConfig) -> dict[str, Any]:
    names = {f"vectors.{key}": Path(path).name if (path := getattr(vectors, key)) else None for key in ("src", "tgt")}
    return names | {"vectors.freeze": vectors.freeze, "vectors.rescale": vectors.rescale}


def _mixture(data: DataConfig) -> dict[str, Any]:
    """What decides, besides the text, which pairs an epoch holds and what they are scored against."""
    settings: dict[str, Any] = {"data.mix": sorted(data.mix)}
    for key, corpus in (data.corpora() | {"data.valid": data.valid}).items():
        settings |= {f"{key}.weight": corpus.weight, f"{key}.transforms": corpus.applied()}
        settings[f"{key}.tag"] = corpus.source_prefix().rstrip() or None
        if "sample_subwords" in corpus.applied():
            settings[f"{key}.sampling"] = corpus.sampling
        if "noise" in corpus.applied():
            settings |= {f"{key}.noise.{name}": value for name, value in asdict(corpus.noise).items()}
    return settings
