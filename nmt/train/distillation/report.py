"""The table that compares a student with its teacher, on the validation set."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nmt.data.corpus import Example
from nmt.decode.translator import Translator
from nmt.formats.shortlist import SHORTLIST
from nmt.formats.stored_model import StoredModel
from nmt.log import errors_only, format_table
from nmt.metrics.api import score
from nmt.train.config import TrainConfig
from nmt.train.distillation.teacher import Teacher

_MIN_SECONDS, _MAX_REPEATS, _WARM_UP_LINES = 2.0, 20, 16


def compare(
    config: TrainConfig, teacher: Teacher, student: Path, valid: Sequence[Example], device: torch.device
) -> str:
    """Both get their default search. The student also gets greedy search, on a CPU in int8 and with its shortlist."""
    corpus, students = config.data.valid_corpus(), [StoredModel([student], allow_code=True)]
    ours = {"source_prefix": corpus.source_prefix(), "source_lang": corpus.languages.source}
    if students[0].spec.tokenizers.target.vocabulary.languages:
        ours["target_lang"] = corpus.languages.target
    theirs = teacher.options(corpus if corpus.tag or corpus.target_lang else config.data.train, config)
    fastest: dict[str, Any] = {"beam": 1}
    if device.type == "cpu":
        fastest |= {"precision": "int8", **({"shortlist": True} if (student / SHORTLIST).exists() else {})}
    systems = [
        ("teacher", teacher.members, theirs, {}),
        ("student", students, ours, {}),
        ("student", students, ours, fastest),
    ]
    rows, speeds = [], []
    for name, models, options, settings in systems:
        scores, speed = _measure(models, [one for one in valid if all(one)], device, config, options | settings)
        speeds.append(speed)
        weights = sum(tensor.shape.numel() for model in models for tensor in model.open().values())
        label = " ".join([name, *(f"{key}={value}".lower() for key, value in settings.items())])
        sizes = {"words/s": f"{speed:,.0f}", "speedup": f"{speed / speeds[0]:.1f}x", "weights": f"{weights / 1e6:.1f}M"}
        rows.append({"model": label, **scores, **sizes})
    return format_table(rows)


def _measure(
    models: Sequence[StoredModel],
    valid: list[Example],
    device: torch.device,
    config: TrainConfig,
    options: dict[str, Any],
) -> tuple[dict[str, Any], float]:
    """Return the scores, and the source words per second from text to text. A short run is timed again, repeated."""
    sources, references, *factors = map(list, zip(*valid, strict=True))
    paths, precision = [model.paths[0] for model in models], options.pop("precision", "auto")
    factors = factors if models[0].spec.tokenizers.factors else []
    with errors_only(), Translator.load(paths, devices=str(device), precision=precision, allow_code=True) as translator:

        def translate(count: int) -> tuple[list[str], float]:
            lines, *labels = ([column[row % len(column)] for row in range(count)] for column in (sources, *factors))
            started = time.perf_counter()
            return translator.translate(lines, factors=labels or None, **options), time.perf_counter() - started

        translate(_WARM_UP_LINES)
        hypotheses, seconds = translate(len(sources))
        if (repeats := min(int(_MIN_SECONDS / seconds) + 1, _MAX_REPEATS)) > 1:
            seconds = translate(repeats * len(sources))[1] / repeats
        scores = score(hypotheses, references, metric=["bleu", "chrf"], tokenize=config.train.valid_tokenize)
    words = sum(len(source.split()) for source in sources)
    return {"BLEU": f"{scores['bleu']:.2f}", "chrF": f"{scores['chrf']:.2f}"}, words / seconds
