"""The `out` folder. It belongs to one run, and is locked by one process at a time."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nmt.data.prepared import DATA_FILES, MANIFEST
from nmt.data.tokenizers.tokenizer import VOCABULARY_FILES
from nmt.errors import UserError
from nmt.formats.checkpoints import Checkpoint, CheckpointManager
from nmt.formats.model_folder import CONFIG, WEIGHTS
from nmt.formats.shortlist import SHORTLIST
from nmt.io.files import LOCK, lock_folder, remove_partial_files
from nmt.io.migrations import migrate_run_identity, migrate_training_state

RUN_CONFIG_HEADER = "# Written by nmt-train"
_EVENTS = ("log", "valid", "callback")
_MODEL_FILES = (CONFIG, WEIGHTS, *VOCABULARY_FILES)


class _RunCheckpoints(CheckpointManager):
    def read(self, path: Path | None = None) -> Checkpoint:
        identity, state = super().read(path)
        state = {"callbacks": {}} | state  # a run without callbacks leaves that part out
        return Checkpoint(migrate_run_identity(identity), migrate_training_state(state))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.prepared = path / "prepared"
        self.distilled, self.comparison = path / "distilled", path / "nmt-comparison.txt"
        self.teacher_layers = self.distilled / "teacher-layers"  # a student's initial weights, as a model folder
        self.metrics = path / "metrics.jsonl"
        self.run_config, self.provenance = path / "run.yaml", path / "provenance.jsonl"
        self.log = path / "nmt-train.log"  # not train.log, where users redirect stderr
        self.plot = path / "progress.png"
        self.trace = path / "trace.json"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = _RunCheckpoints(path / "checkpoints")
        self._lock: os.stat_result | None = None

    @property
    def has_model(self) -> bool:
        return (self.path / CONFIG).exists()

    def events(self) -> list[dict[str, Any]]:
        """Return the events in metrics.jsonl, skipping damaged lines."""
        events = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with suppress(AttributeError, ValueError):
                if (event := json.loads(line)).keys() >= {"step", "seconds"} and event.get("event") in _EVENTS:
                    events.append(event)
        return events

    @contextmanager
    def locked(self) -> Iterator[None]:
        with lock_folder(self.path, "nmt-train", "out"):
            self._lock = (self.path / LOCK).stat()
            if not self.checkpoints.paths():
                self._check_no_overwrite()
            for name in (*_MODEL_FILES, self.plot.name, self.run_config.name, self.trace.name):
                remove_partial_files(self.path, name)
            for folder in (self.prepared, self.distilled, self.checkpoints.folder):
                remove_partial_files(folder, "*")
            yield

    def check_lock(self) -> None:
        """Fail if the folder was deleted or moved. The lock went with it, and another run may now own the path."""
        with suppress(FileNotFoundError):
            if not self._lock or os.path.samestat(self._lock, (self.path / LOCK).stat()):
                return
        raise UserError(f"{self.path} was deleted or moved while this run was using it, so the run stops unsaved")

    def _check_no_overwrite(self) -> None:
        if self.has_model and (self.path / WEIGHTS).exists():
            raise UserError(
                f"{self.path} holds a model but no checkpoint to resume; choose another out, with init={self.path} to "
                "start from that model"
            )
        # A run that was killed before its first checkpoint leaves these files and its prepared data behind.
        prefixes = {self.run_config: RUN_CONFIG_HEADER, self.provenance: '{"command": ', self.metrics: '{"event": '}
        user_files = [path for path, prefix in prefixes.items() if not starts_with(path, prefix)]
        user_files += [self.path / name for name in (*_MODEL_FILES, SHORTLIST)]
        if not (self.prepared / MANIFEST).exists():
            user_files += [self.metrics, *(self.prepared / name for name in DATA_FILES)]
        for path in user_files:
            if path.exists():
                raise UserError(f"training would overwrite {path}; move it, or choose another out")


def starts_with(path: Path, text: str) -> bool:
    """Also true if the file is missing or empty, since overwriting it then loses nothing."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        return file.read(len(text)) in (b"", text.encode())
