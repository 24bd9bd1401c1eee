"""What is settled once for all ranks: the data, the defaults that follow from it, and whether the run may resume.

What a run's corpora tell of the input that its model will expect.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nmt.data.config import DEFAULT_COPY_AUGMENTATION, MAX_DEFAULT_BATCH_TOKENS, default_batch_tokens
from nmt.data.prepare import fingerprint_valid, prepare, read_valid
from nmt.data.prepared import PreparedData, open_prepared
from nmt.data.source_tags import SourceTag
from nmt.data.subword_regularization import check_subword_regularization
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.formats.model_folder import CONFIG, ModelSpec, load_spec
from nmt.formats.resolve import find_model
from nmt.formats.usage import Usage
from nmt.log import log
from nmt.metrics.config import CORRECTION_METRICS
from nmt.metrics.tokenizers import choose_tokenizer
from nmt.models.config import TransformerConfig, UniversalConfig
from nmt.models.custom.config import CustomConfig
from nmt.text.sentences import split_sentences
from nmt.train.config import TrainConfig
from nmt.train.fine_tuning import fine_tuning_config
from nmt.train.optim.config import AutoConfig, MuonConfig
from nmt.train.optim.schedule import Progress
from nmt.train.pretrained_vectors import check_vector_files
from nmt.train.run.best_model import ValidationHistory
from nmt.train.run.folder import RunFolder
from nmt.train.run.resume import (
    applied_changes,
    changeable_settings,
    check_origins,
    fixed_settings,
    migrated,
    origins,
    refuse_another_run,
    refuse_other_code,
)
from nmt.train.validation import ValidSet

_SHORTEST_INPUT_LIMIT = 64  # tokens; below this, splitting a sentence does more harm than its length


@dataclass(frozen=True)
class TrainPlan:
    config: TrainConfig  # with every default that depends on the data or on `init` filled in
    spec: ModelSpec
    dtype: torch.dtype
    identity: dict[str, Any]  # what a checkpoint says of its run
    checkpoint: str | None  # the name of the one to resume from
    init: Path | None  # the folder with the first weights, unless the run resumes
    valid_sets: dict[str, ValidSet]
    changes: str = ""  # to the settings, since that checkpoint
    finished_at: Progress | None = None  # if there is nothing left to do


def make_plan(
    config: TrainConfig,
    folder: RunFolder,
    dtype: torch.dtype,
    given: Collection[str] = (),
    siblings: Sequence[Path] = (),
) -> TrainPlan:
    """Leaves the prepared data in the folder, which must have been claimed. `fit_job` describes the last two."""
    saved, state = folder.checkpoints.read() if folder.checkpoints.paths() else ({}, {})
    # What the run builds on: its own model once there is one, so that it resumes even if `init` has gone.
    parent_folder = folder.path if folder.has_model else find_model(config.init) if config.init else None
    parent = load_spec(parent_folder, allow_code=True) if parent_folder else None  # only inherit() uses its class
    saved = migrated(saved, parent.config if parent and folder.has_model else None)
    config = replace(config, source_lang=config.source_lang or (parent.usage.source_lang if parent else None))
    if parent and config.init:
        model = fine_tuning_config(config.model, parent.config, Path(config.init), config.allow_code, given)
        config = replace(config, model=model)
    config, dtype = _with_saved_defaults(_within_positions(config), saved), config.model.usable_dtype(dtype)
    own_tokenizers = _own_tokenizers(config)
    code_digest = config.model.code_digest() if isinstance(config.model, CustomConfig) else None
    if saved:
        refuse_another_run(folder.path, saved, config, fixed_settings(config, own_tokenizers))
        refuse_other_code(folder.path, saved, config, code_digest)
    else:
        check_vector_files(config)
    tokenizers, extends = parent.tokenizers if parent else own_tokenizers, bool(config.init) and not folder.has_model
    if saved and not folder.has_model:  # its checkpoints have rows for the pieces that it began with
        if prepared := open_prepared(folder.prepared):
            tokenizers, extends = prepared.tokenizers, False
        elif "tokenizers" not in saved:  # nothing could confirm that they come out the same again
            raise _lost_tokenizer(folder)
    if tokenizers:
        check_subword_regularization(config.data, tokenizers)
    further = {key: read_valid(one, key, config.data.encoding) for key, one in config.data.extra_valid_sets().items()}
    others = [RunFolder(one).prepared for one in siblings]
    data = prepare(config.data, folder.prepared, tokenizers, saved.get("texts"), extends, others)
    if saved.get("tokenizers") not in (None, data.tokenizers.digest()):
        raise _lost_tokenizer(folder)
    if config.train.edit_weight != 1 and not data.tokenizers.joint:
        raise UserError("train.edit_weight needs one vocabulary for both sides; set it to 1, or use one")
    config = _with_defaults_for(data, config)
    valid_sets = _valid_sets(config, data, further)
    texts = {name: one.prefix + fingerprint_valid(*further[one.key]) for name, one in valid_sets.items()}
    identity = {
        "settings": fixed_settings(config, own_tokenizers),
        "changeable": changeable_settings(config, texts),
        "texts": data.fingerprints,
        "tokenizers": data.tokenizers.digest(),
        "origins": saved.get("origins", {}) if saved else origins(config),
        "code_digest": code_digest,
        "lr": config.optim.lr,
    }
    input_limit = max(data.longest_source, parent.max_input_length if parent else _SHORTEST_INPUT_LIMIT)
    corrects = _trains_a_corrector(config, parent)
    usage = learn_usage(config, data, parent.usage if parent else Usage())
    spec = ModelSpec(
        config.model.picklable(), data.tokenizers, input_limit, corrects, usage=usage, code_digest=code_digest
    )
    plan = TrainPlan(
        config, spec, dtype, identity, folder.checkpoints.latest(), None if saved else parent_folder, valid_sets
    )
    return _resumed(plan, folder, saved, state) if saved else plan


def _lost_tokenizer(folder: RunFolder) -> UserError:
    return UserError(
        f"{folder.path} has lost the tokenizer of its checkpoints; put back {CONFIG} and the files beside it"
    )


def _resumed(plan: TrainPlan, folder: RunFolder, saved: dict[str, Any], state: dict[str, Any]) -> TrainPlan:
    clock, standings = Progress(), ValidationHistory(plan.config.train)
    clock.load_state_dict(state["clock"])
    standings.load_state_dict(state["standings"])
    is_over, has_finished = standings.is_over(clock), standings.has_finished(clock)
    check_origins(folder.path, saved, plan.config, has_finished)
    changes = applied_changes(folder.path, saved, plan.identity["changeable"], is_over, has_finished)
    return replace(plan, changes=changes, finished_at=clock if has_finished else None)


def _with_saved_defaults(config: TrainConfig, saved: dict[str, Any]) -> TrainConfig:
    """What was chosen for the run stays, whatever the defaults are now."""
    if settings := saved.get("settings"):
        config = _with_optimizer(config, is_muon=settings["optim"] == MuonConfig.name)
        config = _fill_in(config, settings.get("data.batch_tokens"), saved["lr"], settings.get("train.valid_tokenize"))
    if config.data.copy_augmentation is None:  # a run from before this key had none
        share = settings.get("data.copy_augmentation", 0) if settings else DEFAULT_COPY_AUGMENTATION
        config = replace(config, data=replace(config.data, copy_augmentation=share))
    return config


def _with_defaults_for(data: PreparedData, config: TrainConfig) -> TrainConfig:
    pairs, longest = config.data.batch_size, config.data.max_length + 1
    batch_tokens = pairs * longest if pairs else default_batch_tokens(len(data.target.tokens))
    if isinstance(config.optim, AutoConfig):
        config = _with_optimizer(config, _muon_pays(config, config.data.batch_tokens or _larger_for_muon(batch_tokens)))
    if isinstance(config.optim, MuonConfig) and not pairs:
        batch_tokens = _larger_for_muon(batch_tokens)
    optim, model, is_imported = config.optim, config.model, data.tokenizers.are_imported
    rate = optim.fine_tuning_rate(model, is_imported) if config.init else optim.default_learning_rate(model)
    return _fill_in(config, batch_tokens, rate, _tokenizer_for(data))


def _tokenizer_for(data: PreparedData) -> str:
    return choose_tokenizer([reference for _, reference in data.valid])


def _valid_sets(config: TrainConfig, data: PreparedData, further: dict[str, Any]) -> dict[str, ValidSet]:
    """Each set's script chooses its tokenizer for BLEU, unless the user has overruled that choice."""
    tokenize = None if config.train.valid_tokenize == _tokenizer_for(data) else config.train.valid_tokenize
    corpora = config.data.extra_valid_sets()
    return {
        name: ValidSet(key, pairs, gold, corpora[key].source_prefix(), tokenize)
        for name, (key, (pairs, gold)) in zip(config.data.valid_sets, further.items(), strict=True)
    }


def _with_optimizer(config: TrainConfig, is_muon: bool) -> TrainConfig:
    return replace(config, optim=config.optim.chosen(is_muon)) if isinstance(config.optim, AutoConfig) else config


def _larger_for_muon(batch_tokens: int) -> int:
    return min(2 * batch_tokens, MAX_DEFAULT_BATCH_TOKENS)


def _muon_pays(config: TrainConfig, batch_tokens: int) -> bool:
    """Its own products cost what about three tokens for each unit of width do. It is untried on trained weights."""
    is_new_transformer = isinstance(config.model, TransformerConfig | UniversalConfig) and not config.init
    return is_new_transformer and not config.data.batch_size and batch_tokens >= 8 * config.model.width


def _within_positions(config: TrainConfig) -> TrainConfig:
    positions = config.model.position_limit
    if not positions or config.data.max_length < positions:
        return config
    log.info(f"The model has {positions} positions, so data.max_length is {positions - 1}.")
    return replace(config, data=replace(config.data, max_length=positions - 1))


def _trains_a_corrector(config: TrainConfig, parent: ModelSpec | None) -> bool:
    has_clean_text = any("from_target" in corpus.active_transforms() for corpus in config.data.corpora().values())
    return has_clean_text or config.train.valid_metric in CORRECTION_METRICS or bool(parent and parent.corrects)


def _own_tokenizers(config: TrainConfig) -> Tokenizers | None:
    source = config.data.tokenizer
    return Tokenizers.from_files(source, config.data.target_tokenizer or source) if source else None


def _fill_in(
    config: TrainConfig, batch_tokens: int | None, lr: float | None, valid_tokenize: str | None
) -> TrainConfig:
    """Give these keys values, where the user has left them unset."""
    return replace(
        config,
        data=replace(config.data, batch_tokens=config.data.batch_tokens or batch_tokens),
        optim=replace(config.optim, lr=lr if config.optim.lr is None else config.optim.lr),
        train=replace(config.train, valid_tokenize=config.train.valid_tokenize or valid_tokenize),
    )


_SAMPLE_LINES = 1000  # of each corpus
_SAMPLE_LINES_FOR_TAGS = 200_000  # so that a rare language's is found
# A corpus of sentences has a few lines with several. Up to this share, one sentence is still the model's usual input.
_MOST_LINES_OF_SEVERAL_SENTENCES = 0.5
_LONGEST_SUMMARY = 0.5  # of its source's tokens
_LANGUAGE_TAG = r"(?:>>[\w-]+<<|<2[\w-]+>|__[\w-]+__) "


def learn_usage(config: TrainConfig, data: PreparedData, parent: Usage) -> Usage:
    """`parent` is that of the model that the run starts from."""
    language, known = config.source_lang, (*filter(None, parent.tags), *parent.inherited_tags)
    corpora, tags, several, total = config.data.corpora(), set(), 0.0, 0.0
    for key, rows in data.corpus_rows().items():
        if not (pairs := corpora[key].weight * len(rows)):
            continue
        tag = SourceTag.from_corpus(corpora[key], data.tokenizers.source)
        sample = partial(_sources, data, rows, tag)
        tags |= {tag.prefix} if tag.prefix else _tags_in_the_text(sample, known)
        several += pairs * np.mean([len(split_sentences(line, language)) > 1 for line in sample(_SAMPLE_LINES)]).item()
        total += pairs
    splits = several <= _MOST_LINES_OF_SEVERAL_SENTENCES * total
    if not splits:
        log.info(f"{several / total:.0%} of the sources have several sentences, so this model will get whole lines.")
    own = tuple(sorted(tags)) if any(tags) else ()
    return Usage(
        source_lang=language,
        split_sentences=splits,
        summarises=not splits and len(data.target.tokens) < _LONGEST_SUMMARY * len(data.source.tokens),
        tags=own,
        inherited_tags=tuple(tag for tag in known if tag not in own),
    )


def _sources(data: PreparedData, rows: range, tag: SourceTag, most: int) -> list[str]:
    chosen = np.linspace(rows.start, rows.stop - 1, min(len(rows), most), dtype=int)
    return tag.decode_untagged(data.source.lists(chosen), data.tokenizers.source)


def _tags_in_the_text(sample: Callable[[int], list[str]], known: Sequence[str]) -> set[str]:
    """Those that a corpus's own lines start with, and "" for lines that have none."""
    pattern = re.compile("|".join([*map(re.escape, known), _LANGUAGE_TAG]))

    def found(lines: int) -> set[str]:
        return {match[0] if (match := pattern.match(line)) else "" for line in sample(lines)}

    return found(_SAMPLE_LINES_FOR_TAGS) if any(found(_SAMPLE_LINES)) else {""}
