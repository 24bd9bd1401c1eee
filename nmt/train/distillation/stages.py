"""What a run with a teacher does before training, and after it."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from nmt.data.config import NO_TOKENIZER
from nmt.data.noise.transform import learn_noise
from nmt.data.prepare import read_valid
from nmt.data.prepared import PreparedData, open_prepared
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.decode.config import TranslateConfig
from nmt.decode.shortlist.learning import MAX_PAIRS, Thresholds, learn_shortlist
from nmt.decode.translate_file import translate_file
from nmt.errors import UserError
from nmt.formats.resolve import find_model
from nmt.formats.shortlist import SHORTLIST, direction_name
from nmt.io.files import write_bytes
from nmt.io.lines import input_exists, is_rereadable
from nmt.log import log
from nmt.parallel.ranks import Ranks
from nmt.text.languages import find_language
from nmt.train.config import TrainConfig
from nmt.train.distillation.corpora import identify, is_monolingual, plan_translations, with_translations
from nmt.train.distillation.report import compare
from nmt.train.distillation.student import from_layers, sized_for
from nmt.train.distillation.teacher import Teacher
from nmt.train.plan import Distilled, TrainPlan
from nmt.train.run.folder import RunFolder

# A student gets few of its teacher's rarest tokens right, so a smaller shortlist costs it nothing.
_SHORTLIST = Thresholds(coverage=0.99, probability=1e-3)


def distill(
    config: TrainConfig, folder: RunFolder, overrides: Collection[str], ranks: Ranks
) -> tuple[TrainConfig, Distilled | None]:
    """Have the teacher translate, on all of torchrun's ranks. Only rank 0 gets the config that trains on that."""
    result: tuple[TrainConfig, Distilled | None] = config, None

    def plan() -> dict[str, TranslateConfig]:
        nonlocal result
        _check_before_translating(config)
        teacher = Teacher(config)
        translations = plan_translations(config, teacher, folder)
        sized = replace(config, model=sized_for(teacher.members[0].spec.config, config.model, overrides))
        student = from_layers(sized, teacher.members[0], folder)
        data = with_translations(config.data, translations, config.distillation.references)
        result = replace(student, data=data), Distilled(identify(translations), teacher.spec.corrects)
        return {key: job for key, (job, _) in translations.items() if not Path(job.output).exists()}

    for key, job in ranks.run_on_main(plan).items():
        if ranks.is_main:
            log.info(f"The teacher translates the sources of {key}.")
        translate_file(replace(job, devices=config.devices))
    return result


def _check_before_translating(config: TrainConfig) -> None:
    """A missing file should not show only after hours."""
    data = config.data
    for key, corpus in data.given_corpora().items():
        if key not in data.corpora() and all(map(is_rereadable, filter(input_exists, corpus.files()))):
            read_valid(corpus, key, data.encoding)
    if config.init:
        find_model(config.init)
    if data.tokenizer and data.tokenizer != NO_TOKENIZER:
        Tokenizers.from_files(data.tokenizer, data.target_tokenizer or data.tokenizer)
    if not data.valid.is_given:
        log.warning(
            "With no data.valid, all scores are against the teacher's own translations."
            if is_monolingual(data.train)
            else "With no data.valid, the teacher is scored on pairs of data.train, which it may have been trained on."
        )


def finish_student(plan: TrainPlan, folder: RunFolder, device: torch.device) -> None:
    """Write the student's shortlist, and the table that compares it with its teacher. The model is saved by now."""
    data = cast(PreparedData, open_prepared(folder.prepared))
    try:
        if not (folder.path / SHORTLIST).exists():
            _write_shortlist(plan, data, folder)
    except UserError as error:
        log.warning(f"The student has no shortlist: {error}.")
    try:
        if not folder.comparison.exists():
            log.info("Timing the teacher and the student on the validation set.")
            _, valid = learn_noise(plan.config.data, data)  # with any synthetic errors, as in validation
            table = compare(plan.config, Teacher(plan.config), folder.path, valid, device)
            write_bytes(folder.comparison, f"{table}\n".encode())
    except UserError as error:
        log.warning(f"The student cannot be compared with its teacher on the validation set: {error}.")


def _write_shortlist(plan: TrainPlan, data: PreparedData, folder: RunFolder) -> None:
    """It is learnt from the teacher's translations, which the student's are most like."""
    corpora, tokenizers = plan.config.data.corpora(), data.tokenizers
    keys = [key for key, corpus in corpora.items() if corpus.tgt and Path(corpus.tgt).parent == folder.distilled]
    rows = np.concatenate([data.corpus_rows()[key] for key in keys]).astype(np.int64)
    rows = np.sort(np.random.default_rng(0).choice(rows, min(len(rows), MAX_PAIRS), replace=False))
    names = tokenizers.target.vocabulary.language_names
    pairs = {
        tuple(find_language("language", str(code), names) for code in corpora[key].languages.pair if names)
        for key in keys
    }
    directions = [direction_name(tag, pair) for tag in plan.spec.usage.tags or [""] for pair in pairs]
    learn_shortlist(
        data.source.lists(rows), data.target.lists(rows), tokenizers, directions, thresholds=_SHORTLIST
    ).save(folder.path / SHORTLIST)
