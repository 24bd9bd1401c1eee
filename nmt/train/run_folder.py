"""The `out` folder, which belongs to one run and to one process at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from nmt.data.tokenizer import FILES
from nmt.errors import UserError, describe_changes
from nmt.files import locked, remove_partial_files
from nmt.models.checkpoints import Checkpoints
from nmt.models.folder import CONFIG, WEIGHTS

_MODEL_FILES = (CONFIG, WEIGHTS, *chain.from_iterable(FILES.values()))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.prepared = path / "prepared"
        self.metrics = path / "metrics.jsonl"
        self.picture = path / "progress.png"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = Checkpoints(path / "checkpoints")

    @property
    def has_model(self) -> bool:
        return (self.path / CONFIG).exists()

    def events(self) -> list[dict[str, Any]]:
        """Those in metrics.jsonl, without any line that has been damaged."""
        events = []
        for line in self.metrics.read_bytes().splitlines():
            with suppress(ValueError):
                events.append(json.loads(line))
        return events

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with locked(self.path, "nmt-train", "out"):
            if not self.checkpoints.paths():
                self._refuse_to_overwrite()
            for name in (*_MODEL_FILES, self.picture.name):
                remove_partial_files(self.path, name)
            for folder in (self.prepared, self.checkpoints.folder):
                remove_partial_files(folder, "*")
            yield

    def _refuse_to_overwrite(self) -> None:
        if self.has_model and (self.path / WEIGHTS).exists():
            raise UserError(
                f"{self.path} holds a model but no checkpoint to resume; choose another out, "
                f"with init={self.path} to start from that model"
            )
        # A run that was killed before its first checkpoint has left metrics, beside its prepared data.
        for path in [self.path / name for name in _MODEL_FILES] + ([] if self.prepared.exists() else [self.metrics]):
            if path.exists():
                raise UserError(f"training would overwrite {path}; move it, or choose another out")

    def refuse_changes(self, saved: dict[str, Any], settings: dict[str, Any]) -> None:
        if saved["model"] != settings["model"]:  # another architecture's keys would only be noise
            saved = {key: value for key, value in saved.items() if not key.startswith("model.")}
        if changes := describe_changes(saved, settings):
            raise UserError(f"{self.path} holds another run: {changes}; undo that, or choose another out")
