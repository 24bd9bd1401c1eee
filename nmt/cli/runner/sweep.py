"""The jobs of a --multirun sweep: naming them, and keeping their outputs separate."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nmt.errors import UserError
from nmt.options import walk_options

_MAX_NAME_BYTES = 200  # most file systems allow 255


@dataclass
class Job:
    name: str  # its swept values; empty outside a sweep
    config: Any
    user_keys: Collection[str]  # the options that the user set, as opposed to a preset or a recipe
    cwd: Path  # where it runs, which hydra.job.chdir moves
    siblings: list[Path] = field(default_factory=list)  # what the sweep's other jobs write

    def path(self, key: str) -> Path | None:
        """The output that the option `key` names, or None for a stream."""
        path = self.cwd / (value := getattr(self.config, key) or "-")
        return None if value == "-" or path.is_char_device() or path.is_fifo() else path.resolve()


def job_names(overrides: Sequence[Sequence[str]]) -> list[str]:
    """Make a folder name for each job. A hash separates those that would collide, such as a/b and a_b."""
    is_swept = [len(set(column)) > 1 for column in zip(*overrides, strict=True)]
    swept = [",".join(one for one, varies in zip(job, is_swept, strict=True) if varies) for job in overrides]
    names = [re.sub(r"[^\w=,.-]", "_", re.sub("['\"]", "", text)) for text in swept]
    counts = Counter(name.casefold() for name in names)
    return [
        name
        if counts[name.casefold()] == 1 and len(name.encode()) <= _MAX_NAME_BYTES
        else f"{name[: _MAX_NAME_BYTES // 4]}-{hashlib.sha256(ascii(text).encode()).hexdigest()[:8]}"
        for name, text in zip(names, swept, strict=True)
    ]


def separate_outputs(jobs: list[Job], outputs: Sequence[str], relocate: Callable[[Job], None] | None) -> None:
    if len(jobs) < 2:
        return
    for key, spec, value in (option for job in jobs for option in walk_options(job.config)):
        if spec.metadata.get("is_path") and value == "-" and key not in outputs:
            raise UserError(f"the jobs of a --multirun cannot share standard input; give {key}=FILE")
    if relocate:
        for job, _ in _collisions(jobs, outputs):
            relocate(job)
    for job, key in _collisions(jobs, outputs):
        swept = job.name.partition("=")[0]
        raise UserError(
            f"the jobs of this --multirun would share {key}={getattr(job.config, key)}; "
            f"put ${{{swept}}} or ${{hydra:job.num}} in the name, in single quotes"
        )
    written = [(job, path) for job in jobs for key in outputs if (path := job.path(key))]
    for job in jobs:
        job.siblings = [path for other, path in written if other is not job]


def _collisions(jobs: list[Job], outputs: Sequence[str]) -> list[tuple[Job, str]]:
    """The outputs that equal or contain another output."""
    paths = [(job, key, path) for job in jobs for key in outputs if (path := job.path(key))]
    counts = Counter(str(one).casefold() for *_, path in paths for one in (path, *path.parents))
    return [(job, key) for job, key, path in paths if counts[str(path).casefold()] > 1]
