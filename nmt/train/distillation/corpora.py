"""The teacher's translations of the training sources, as files in the run's folder."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from nmt.data.config import CorpusConfig, DataConfig
from nmt.data.corpus import count_factors, read_pairs
from nmt.decode.config import TranslateConfig
from nmt.errors import UserError
from nmt.io.files import atomic_path, catch_write_errors
from nmt.io.lines import is_rereadable
from nmt.options import path_list
from nmt.train.config import TrainConfig
from nmt.train.distillation.teacher import Teacher
from nmt.train.run.folder import RunFolder

_SUFFIX = "_teacher"  # of the name in data.mix that a corpus's translations get


class Translation(NamedTuple):
    """One corpus's job for the teacher."""

    job: TranslateConfig
    factors: list[str]


def is_monolingual(corpus: CorpusConfig) -> bool:
    return corpus.files() == [corpus.src] and corpus.pairs is None


def as_pairs(key: str, corpus: CorpusConfig) -> CorpusConfig:
    """Monolingual training text as a corpus that can be checked and read, with itself as the target."""
    is_training = key == "data.train" or key.startswith("data.mix.")
    return replace(corpus, tgt=corpus.src) if is_training and is_monolingual(corpus) else corpus


def plan_translations(config: TrainConfig, teacher: Teacher, folder: RunFolder) -> dict[str, Translation]:
    """Write each corpus's sources, and return the jobs by key. Synthetic errors have right targets, and get none.

    A file's name has a digest of all that it depends on, so one that exists is up to date. Others are left alone,
    since they may have taken days.
    """
    with catch_write_errors(folder.distilled):
        folder.distilled.mkdir(exist_ok=True)
    corpora = {key: one for key, one in config.data.corpora().items() if one.weight and not _is_synthetic(one)}
    if not corpora:
        raise UserError("the teacher has nothing to translate, since every corpus is synthetic; add real sources")
    if taken := [key for key in corpora if _mix_name(key) in config.data.mix]:
        raise UserError(f"data.mix.{_mix_name(taken[0])} is kept for the teacher's translations; choose another name")
    if (
        len({one.target_lang or config.target_lang for one in corpora.values()} - {None}) > 1
        and not teacher.spec.takes_target_lang
    ):
        raise UserError(
            "the corpora have several target languages, and the teacher cannot choose one; give it only its own"
        )
    before = set(folder.distilled.iterdir())
    translations = {key: _plan(key, corpus, config, teacher, folder.distilled) for key, corpus in corpora.items()}
    saved = folder.checkpoints.read().identity["settings"] if folder.checkpoints.paths() else None
    if saved and saved.get("teacher") != identify(translations):
        for path in set(folder.distilled.iterdir()) - before:
            path.unlink()
        raise UserError(
            f"{folder.path} holds another run: its teacher, distillation.* options or sources have changed; undo that, "
            "or choose another out"
        )
    return translations


def identify(translations: dict[str, Translation]) -> str:
    """What a checkpoint stores about its teacher."""
    return _digest(" ".join(Path(job.output).name for job, _ in translations.values()))


def with_translations(data: DataConfig, translations: dict[str, Translation], references: float) -> DataConfig:
    """Monolingual text gets its translations. A corpus of pairs shares its weight with them, and stays in its place.

    So held-out pairs have real references, and their sources are removed from the translations too.
    """
    added = {}

    def distill(key: str, corpus: CorpusConfig) -> CorpusConfig:
        if key not in translations:
            return corpus
        job, factors = translations[key]
        transforms = [name for name in corpus.active_transforms() if name in ("noise", "sample_subwords")]
        files: dict[str, Any] = {"src": job.input, "tgt": job.output, "factors": factors or None}
        distilled = replace(
            corpus, **files, path=None, columns=None, pairs=None, factor_lines=None, transforms=transforms
        )
        if is_monolingual(corpus):
            return distilled
        added[_mix_name(key)] = replace(distilled, weight=corpus.weight * (1 - references))
        return replace(corpus, weight=corpus.weight * references)

    data = data.map_corpora(distill)
    return replace(data, mix=data.mix | added)


def _mix_name(key: str) -> str:
    return key.split(".")[-1] + _SUFFIX if key != "data.train" else _SUFFIX[1:]


def _is_synthetic(corpus: CorpusConfig) -> bool:
    return "from_target" in corpus.active_transforms()


def _plan(key: str, corpus: CorpusConfig, config: TrainConfig, teacher: Teacher, folder: Path) -> Translation:
    if pipes := [path for path in (*corpus.files(), *path_list(corpus.factors)) if not is_rereadable(path)]:
        raise UserError(f"with a teacher, {key} is read twice; {pipes[0]} must be a file that exists, and not a pipe")
    options, stem = teacher.options(corpus, config), quote(key, safe="")
    if is_monolingual(corpus):  # whose two sides are equal
        corpus = replace(corpus, transforms=[name for name in corpus.active_transforms() if name != "skip_unchanged"])
    examples = read_pairs(as_pairs(key, corpus), key, config.data.encoding)
    rows = ((source, *labels) for source, _, *labels in examples if source)
    sources, *factors = _write_columns(rows, 1 + count_factors(corpus), folder, stem)
    options |= {"beam": config.distillation.beam, "precision": config.distillation.precision}
    output = folder / f"{stem}.target-{_digest(json.dumps([sources.name, teacher.checksum, options]))}.txt"
    job = TranslateConfig(
        model=config.teacher,
        input=str(sources),
        output=str(output),
        input_format="text",
        factors=list(map(str, factors)) if teacher.spec.tokenizers.factors and factors else None,
        allow_code=config.allow_code,
        **options,
    )
    return Translation(job, list(map(str, factors)))


def _write_columns(rows: Iterable[tuple[str, ...]], count: int, folder: Path, stem: str) -> list[Path]:
    """Write a file for the sources, and one for each factor. One that exists is left alone, with its time stamp."""
    temporary, digest = [folder / f"{stem}.{column}.tmp" for column in range(count)], hashlib.sha256()
    with ExitStack() as stack:
        files = [stack.enter_context(stack.enter_context(atomic_path(path)).open("wb")) for path in temporary]
        for row in rows:
            for file, text in zip(files, row, strict=True):
                file.write(line := f"{text}\n".encode())
                digest.update(line)
    kinds = ["source", *(f"factor{column}" for column in range(1, count))]
    paths = [folder / f"{stem}.{kind}-{digest.hexdigest()[:8]}.txt" for kind in kinds]
    for written, path in zip(temporary, paths, strict=True):
        written.unlink() if path.exists() else written.rename(path)
    return paths


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
