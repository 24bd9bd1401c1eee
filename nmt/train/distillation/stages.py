"""What a run with a teacher does before training, and after it."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch

from nmt.data.prepare import read_valid
from nmt.data.prepared import PreparedData, open_prepared
from nmt.decode.config import TranslateConfig
from nmt.decode.shortlist.learning import MAX_PAIRS, Thresholds, learn_shortlist
from nmt.decode.translate_file import translate_file
from nmt.formats.shortlist import SHORTLIST, direction_name
from nmt.io.files import write_bytes
from nmt.log import log
from nmt.parallel.ranks import Ranks
from nmt.text.languages import find_language
from nmt.train.config import TrainConfig
from nmt.train.distillation.corpora import is_monolingual, plan_translations, with_translations
from nmt.train.distillation.report import compare
from nmt.train.distillation.student import from_layers, sized_for
from nmt.train.distillation.teacher import Teacher
from nmt.train.plan import TrainPlan
from nmt.train.run.folder import RunFolder

# A student gets few of its teacher's rarest tokens right, so a smaller shortlist costs it nothing.
_SHORTLIST = Thresholds(coverage=0.99, probability=1e-3)


class Distilled(NamedTuple):
    config: TrainConfig  # with the teacher's translations as corpora, and any of its layers as init
    corrects: bool = False  # the teacher is a corrector


def distill(config: TrainConfig, folder: RunFolder, overrides: Collection[str], ranks: Ranks) -> Distilled:
    """Have the teacher translate, on all of torchrun's ranks. Only rank 0's result counts."""
    distilled = Distilled(config)

    def plan() -> dict[str, TranslateConfig]:
        nonlocal distilled
        teacher, data = Teacher(config), config.data
        if data.valid.is_given:  # a mistake there should not show only after hours of translation
            read_valid(data.valid, "data.valid", data.encoding)
        elif is_monolingual(data.train):
            log.warning("With no targets and no data.valid, all scores are against the teacher's own translations.")
        translations = plan_translations(config, teacher, folder)
        sized = replace(config, model=sized_for(teacher.members[0].spec.config, config.model, overrides))
        student = from_layers(sized, teacher.members[0], folder.teacher_layers)
        data = with_translations(data, translations, config.distillation.references)
        distilled = Distilled(replace(student, data=data), teacher.spec.corrects)
        return {key: job for key, (job, _) in translations.items() if not Path(job.output).exists()}

    for key, job in ranks.run_on_main(plan).items():
        if ranks.is_main:
            log.info(f"The teacher translates the sources of {key}.")
        translate_file(replace(job, devices=config.devices))
    return distilled


def finish_student(plan: TrainPlan, folder: RunFolder, device: torch.device) -> None:
    """Write the student's shortlist, and the table that compares it with its teacher."""
    data = cast(PreparedData, open_prepared(folder.prepared))
    if not (folder.path / SHORTLIST).exists():
        _write_shortlist(plan, data, folder)
    if not folder.comparison.exists():
        log.info("Timing the teacher and the student on the validation set.")
        table = compare(plan.config, Teacher(plan.config), folder.path, data.valid, device)
        write_bytes(folder.comparison, f"{table}\n".encode())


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
