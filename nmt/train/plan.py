"""The plan of a run, made once for all ranks: the prepared data, the resolved defaults, and the resume checks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nmt.data.build_vocabulary import report_coverage
from nmt.data.config import (
    DEFAULT_COPY_AUGMENTATION,
    MAX_DEFAULT_BATCH_TOKENS,
    NO_TOKENIZER,
    CorpusConfig,
    default_batch_tokens,
)
from nmt.data.corpus import count_factors
from nmt.data.prepare import check_segmented, fingerprint_valid, prepare, read_valid
from nmt.data.prepared import PreparedData, open_prepared
from nmt.data.subword_regularization import check_subword_regularization
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.formats.model_folder import CONFIG, ModelSpec, load_spec
from nmt.formats.resolve import find_model
from nmt.formats.usage import Usage
from nmt.io.migrations import migrate_changeable_options
from nmt.log import log
from nmt.metrics.config import CORRECTION_METRICS
from nmt.metrics.tokenizers import choose_tokenizer
from nmt.models.config import TransformerConfig, UniversalConfig
from nmt.models.custom.config import CustomConfig
from nmt.models.custom.factors import check_reads_factors
from nmt.train.config import TrainConfig
from nmt.train.hooks.metric import ValidMetric
from nmt.train.init.architecture import choose_model
from nmt.train.init.pretrained_vectors import check_vector_files
from nmt.train.languages import InitLanguages, resolve_languages
from nmt.train.optim.config import AutoConfig, MuonConfig
from nmt.train.optim.schedule import Progress
from nmt.train.run import resume
from nmt.train.run.early_stopping import ValidationHistory
from nmt.train.run.folder import RunFolder
from nmt.train.usage import learn_usage
from nmt.train.validation import ValidSet

_MIN_INPUT_LIMIT = 64  # tokens; below this, splitting a sentence does more harm than its length


@dataclass(frozen=True)
class TrainPlan:
    config: TrainConfig  # with the defaults that depend on the data or on `init` filled in
    metric: ValidMetric
    spec: ModelSpec
    dtype: torch.dtype
    identity: dict[str, Any]  # stored in each checkpoint; see run/resume.py
    checkpoint: str | None  # the file name of the checkpoint to resume from
    init: Path | None  # the folder with the initial weights, unless the run resumes
    valid_sets: dict[str, ValidSet]
    changes: str = ""  # describes the options that changed since that checkpoint
    finished_at: Progress | None = None  # set if the run has already finished


class Distilled(NamedTuple):
    """What a run knows of its teacher."""

    digest: str  # of its translations' origin
    corrects: bool


def make_plan(
    config: TrainConfig,
    metric: ValidMetric,
    folder: RunFolder,
    dtype: torch.dtype,
    overrides: Collection[str],
    siblings: Sequence[Path],
    distilled: Distilled | None = None,
) -> TrainPlan:
    """Prepare the data in `folder`, which must be locked, and plan the run. `fit_job` explains `overrides`."""
    saved, state = folder.checkpoints.read() if folder.checkpoints.paths() else ({}, {})
    # The parent is the run's own model once there is one, so that it resumes even if `init` has been deleted.
    parent_folder = folder.path if folder.has_model else find_model(config.init) if config.init else None
    parent = load_spec(parent_folder, allow_code=True) if parent_folder else None  # loading a spec runs no code
    saved = saved and migrate_changeable_options(saved, parent.config.options() if parent and folder.has_model else {})
    init_languages = _init_languages(config, parent, saved)
    config = resolve_languages(config, init_languages)
    config = replace(config, model=choose_model(config, parent, parent_folder, overrides))
    source = None if config.data.tokenizer == NO_TOKENIZER else config.data.tokenizer
    user_tokenizers = Tokenizers.from_files(source, config.data.target_tokenizer or source) if source else None
    tokenizers = parent.tokenizers if parent else user_tokenizers
    is_segmented = tokenizers.are_segmented if tokenizers else config.data.tokenizer == NO_TOKENIZER
    factor_count = count_factors(config.data.train)
    if parent and factor_count < (needed := len(parent.tokenizers.factors)):
        raise UserError(
            f"the model in {parent_folder} has {needed} source factor(s), and data.train has {factor_count}; give them "
            "as data.train.factors, in the same order"
        )
    config = _with_saved_defaults(_clamp_max_length(config), saved, is_segmented or factor_count > 0)
    dtype = config.model.usable_dtype(dtype)
    code_digest = config.model.code_digest() if isinstance(config.model, CustomConfig) else None
    has_tokens = bool(tokenizers and tokenizers.target.vocabulary.languages)
    fixed_options = partial(resume.fixed_options, user_tokenizers, has_tokens, distilled.digest if distilled else None)
    if saved:
        resume.check_same_run(folder.path, saved, config, fixed_options(config))
        resume.check_same_code(folder.path, saved, config, code_digest)
    else:
        check_vector_files(config)
    extends = bool(config.init) and config.data.grow_vocab and not folder.has_model
    if saved and not folder.has_model:  # the checkpoint's embedding rows belong to the original tokenizer
        if prepared := open_prepared(folder.prepared):
            tokenizers, extends = prepared.tokenizers, False
        elif not saved["tokenizers"]:  # with no digest, a retrained tokenizer could not be verified
            raise _lost_tokenizer(folder)
    if is_segmented:
        check_segmented(config.data)
    elif tokenizers:
        check_subword_regularization(config.data, tokenizers)
    valid_corpora = config.data.extra_valid_sets()
    extra_valid = {key: read_valid(corpus, key, config.data.encoding) for key, corpus in valid_corpora.items()}
    others = [RunFolder(out).prepared for out in siblings]
    data = prepare(config.data, folder.prepared, tokenizers, saved.get("texts"), extends, others)
    if saved.get("tokenizers") not in (None, data.tokenizers.digest()):
        raise _lost_tokenizer(folder)
    if config.train.edit_weight != 1 and not data.tokenizers.joint:
        raise UserError("train.edit_weight needs one vocabulary for both sides; set it to 1, or use one")
    has_grown = extends and parent and data.tokenizers.target.vocabulary.size > parent.tokenizers.target.vocabulary.size
    if has_grown and "embeddings" in (config.train.freeze or ()):
        log.warning("The new tokens' embeddings are frozen too. For a new script, leave them out of train.freeze.")
    report_coverage(data)
    # A student lacks many of its teacher's layers, so it gets the usual rate, unless it has an import's scales.
    is_fine_tuning = bool(config.init) and (config.init != str(folder.teacher_layers) or data.tokenizers.are_imported)
    config = _with_data_defaults(data, replace(config, data=config.data.without_text()), is_fine_tuning)
    valid_sets = _valid_sets(config, data, extra_valid)
    texts = {
        name: valid.corpus.source_prefix() + fingerprint_valid(*extra_valid[valid.key])
        for name, valid in valid_sets.items()
    }
    identity = {
        "settings": fixed_options(config),
        "changeable": resume.changeable_options(config, metric, texts),
        "texts": data.fingerprints,
        "tokenizers": data.tokenizers.digest(),
        "origins": saved["origins"] if saved else resume.weight_origins(config),
        "init_tags": list(init_languages.tags),
        "code_digest": code_digest,
        "lr": config.optim.lr,
    }
    input_limit = max(data.longest_source, parent.max_input_length if parent else _MIN_INPUT_LIMIT)
    corrects = _trains_a_corrector(config, parent) or bool(distilled and distilled.corrects)
    forgets_tasks = corrects and parent and parent.is_huggingface  # or T5's "summarize: " would be cut from a text
    usage = learn_usage(config, data, parent.usage if parent and not forgets_tasks else Usage())
    model, family = config.model.picklable(), parent.family if parent else None
    spec = ModelSpec(model, data.tokenizers, input_limit, corrects, usage=usage, family=family, code_digest=code_digest)
    if factor_count and isinstance(model, CustomConfig):
        check_reads_factors(spec.build_empty(), data.tokenizers.source_vocabulary)
    init = None if saved else parent_folder
    plan = TrainPlan(config, metric, spec, dtype, identity, folder.checkpoints.latest(), init, valid_sets)
    return _check_resume(plan, folder, saved, state) if saved else plan


def _init_languages(config: TrainConfig, parent: ModelSpec | None, saved: dict[str, Any]) -> InitLanguages:
    """A resumed run's parent is its own model, which has more tags than it began with, and would give others."""
    if not parent:
        return InitLanguages()
    usage, tokens = parent.usage, parent.tokenizers.target.vocabulary.language_names
    tags = saved["init_tags"] if saved.get("init_tags") is not None else [tag.text for tag in usage.language_tags]
    changes_task = tags and not parent.corrects and _trains_a_corrector(config, parent)
    return InitLanguages(usage.source_lang, None if changes_task else usage.target_lang, tokens, tags)


def _lost_tokenizer(folder: RunFolder) -> UserError:
    return UserError(
        f"{folder.path} has lost the tokenizer of its checkpoints; put back {CONFIG} and the files beside it"
    )


def _check_resume(plan: TrainPlan, folder: RunFolder, saved: dict[str, Any], state: dict[str, Any]) -> TrainPlan:
    progress, history = Progress(), ValidationHistory(plan.config.train, plan.metric)
    progress.load_state_dict(state["clock"])
    history.load_state_dict(state["standings"])
    is_over, has_finished = history.is_over(progress), history.has_finished(progress)
    resume.check_origins(folder.path, saved, plan.config, has_finished)
    changes = resume.check_changes(folder.path, saved, plan.identity["changeable"], is_over, has_finished)
    return replace(plan, changes=changes, finished_at=progress if has_finished else None)


def _with_saved_defaults(config: TrainConfig, saved: dict[str, Any], is_verbatim: bool) -> TrainConfig:
    """A resumed run keeps the defaults that it started with, even if they have changed since."""
    if settings := saved.get("settings"):
        config = _with_optimizer(config, is_muon=settings["optim"] == MuonConfig.name)
        config = _fill_in(config, settings.get("data.batch_tokens"), saved["lr"], settings.get("train.valid_tokenize"))
        config = replace(config, data=config.data.map_corpora(partial(_with_saved_noise, settings)))
    if config.data.copy_augmentation is None:
        fraction = settings["data.copy_augmentation"] if settings else 0 if is_verbatim else DEFAULT_COPY_AUGMENTATION
        config = replace(config, data=replace(config.data, copy_augmentation=fraction))
    return config


def _with_saved_noise(settings: dict[str, Any], key: str, corpus: CorpusConfig) -> CorpusConfig:
    if corpus.noise.english is not None:
        return corpus
    return replace(corpus, noise=replace(corpus.noise, english=settings.get(f"{key}.noise.english")))


def _with_data_defaults(data: PreparedData, config: TrainConfig, is_fine_tuning: bool) -> TrainConfig:
    pairs, longest = config.data.batch_size, config.data.max_length + 1
    batch_tokens = pairs * longest if pairs else default_batch_tokens(len(data.target.tokens))
    muon_tokens = min(2 * batch_tokens, MAX_DEFAULT_BATCH_TOKENS)
    if isinstance(config.optim, AutoConfig):
        is_muon = not is_fine_tuning and _prefers_muon(config, config.data.batch_tokens or muon_tokens)
        config = _with_optimizer(config, is_muon)
    if isinstance(config.optim, MuonConfig) and not pairs:
        batch_tokens = muon_tokens
    optim, model, is_imported = config.optim, config.model.base, data.tokenizers.are_imported
    if (lr := optim.lr) is None:
        lr = optim.fine_tuning_lr(model, is_imported) if is_fine_tuning else optim.default_learning_rate(model)
    return _fill_in(config, batch_tokens, lr, _bleu_tokenizer(data))


def _bleu_tokenizer(data: PreparedData) -> str:
    return choose_tokenizer([example[1] for example in data.valid])


def _valid_sets(config: TrainConfig, data: PreparedData, extra_valid: dict[str, Any]) -> dict[str, ValidSet]:
    """Each set's writing system picks its BLEU tokenizer, unless the user overrode the default."""
    tokenize = None if config.train.valid_tokenize == _bleu_tokenizer(data) else config.train.valid_tokenize
    corpora = config.data.extra_valid_sets()
    return {
        name: ValidSet(key, pairs, gold, corpora[key], tokenize)
        for name, (key, (pairs, gold)) in zip(config.data.valid_sets, extra_valid.items(), strict=True)
    }


def _with_optimizer(config: TrainConfig, is_muon: bool) -> TrainConfig:
    return replace(config, optim=config.optim.resolve(is_muon)) if isinstance(config.optim, AutoConfig) else config


def _prefers_muon(config: TrainConfig, batch_tokens: int) -> bool:
    """Muon's GEMMs cost about as much as training on 3 * width tokens. It is untested for fine-tuning."""
    if config.data.batch_size or not isinstance(config.model.base, TransformerConfig | UniversalConfig):
        return False
    return batch_tokens >= 8 * config.model.base.width


def _clamp_max_length(config: TrainConfig) -> TrainConfig:
    positions = config.model.position_limit
    if not positions or config.data.max_length < positions:
        return config
    log.info(f"The model has {positions} positions, so data.max_length is {positions - 1}.")
    return replace(config, data=replace(config.data, max_length=positions - 1))


def _trains_a_corrector(config: TrainConfig, parent: ModelSpec | None) -> bool:
    has_clean_text = any("from_target" in corpus.active_transforms() for corpus in config.data.corpora().values())
    return has_clean_text or config.train.valid_metric in CORRECTION_METRICS or bool(parent and parent.corrects)


def _fill_in(config: TrainConfig, batch_tokens: int | None, lr: float | None, tokenize: str | None) -> TrainConfig:
    """Set these options, unless the user has."""
    return replace(
        config,
        data=replace(config.data, batch_tokens=config.data.batch_tokens or batch_tokens),
        optim=replace(config.optim, lr=lr) if config.optim.lr is None else config.optim,
        train=replace(config.train, valid_tokenize=config.train.valid_tokenize or tokenize),
    )
