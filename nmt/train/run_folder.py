"""The `out` folder, which belongs to one run and to one process at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nmt.data.tokenizer import FILES
from nmt.errors import UserError
from nmt.files import remove_partial_files
from nmt.models.folder import CONFIG, WEIGHTS
from nmt.train.checkpoints import Checkpoints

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
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)  # the system frees it if we are killed
        except Timeout:
            raise UserError(
                f"another nmt-train is running in {self.path}; wait for it, or choose another out"
            ) from None
        except OSError as error:
            raise UserError(f"cannot use {self.path} as the out folder: {error.strerror}") from None
        with lock:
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
        changes = [
            f"{key} was {_show(value)}, and is now {_show(settings.get(key))}"
            for key, value in saved.items()
            if settings.get(key) != value
        ]
        if changes:
            raise UserError(f"{self.path} holds another run: {'; '.join(changes)}; undo that, or choose another out")


def _show(value: Any) -> str:
    return "unset" if value is None else str(value)
