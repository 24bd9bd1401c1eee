"""The record of a run: its resolved config (run.yaml), each start's command and versions, and its log file."""

import json
import logging
import platform
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, BinaryIO

from nmt.data.config import NO_TOKENIZER
from nmt.errors import one_line
from nmt.io.checksums import checksum
from nmt.io.files import catch_write_errors, write_bytes
from nmt.log import log
from nmt.options import path_list, walk_options
from nmt.train.config import TrainConfig
from nmt.train.plan import TrainPlan
from nmt.train.run.config_yaml import to_yaml
from nmt.train.run.folder import RUN_CONFIG_HEADER, RunFolder, starts_with

_PACKAGES = ("nmt", "torch", "triton", "numpy", "sentencepiece", "tokenizers", "sacrebleu", "safetensors")
_USAGE = ". To repeat the run:\n# nmt-train --config-dir THIS_FOLDER --config-name run out=ANOTHER_FOLDER\n"


def record_start(folder: RunFolder, plan: TrainPlan, given: TrainConfig) -> None:
    """`given` is the config before a teacher's translations and layers were put in."""
    folder.check_lock()
    start = {
        "command": shlex.join(sys.argv),
        "directory": str(Path.cwd()),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "checkpoint": plan.checkpoint,
        "changes": plan.changes or None,
        "versions": _versions(),
        "platform": platform.platform(),
        "dtype": str(plan.dtype).removeprefix("torch."),
        "data": plan.identity["texts"],
        "origins": plan.identity["origins"],
        "code_digest": plan.spec.code_digest,
    }
    with catch_write_errors(folder.path):
        if starts_with(folder.run_config, RUN_CONFIG_HEADER):
            text = RUN_CONFIG_HEADER + _USAGE + to_yaml(_reproducible(_undistilled(plan.config, given)))
            write_bytes(folder.run_config, text.encode())
        else:
            log.warning(f"nmt-train did not write {folder.run_config}, or it is damaged, so it stays as it is.")
        with folder.provenance.open("a", encoding="utf-8") as file:
            file.write(json.dumps(start) + "\n")


def _undistilled(config: TrainConfig, given: TrainConfig) -> TrainConfig:
    if not given.teacher:
        return config
    data = replace(config.data, train=given.data.train, mix=given.data.mix).without_text()
    return replace(config, init=given.init, data=data)


def _reproducible(config: TrainConfig) -> TrainConfig:
    """Make paths absolute, so that the config works from any directory. A hub name is left alone."""
    config = deepcopy(config)
    config.allow_changed_code = False  # it applies to one change only
    for key, spec, value in list(walk_options(config)):
        is_path = spec.metadata.get("is_path") and (key, value) != ("data.tokenizer", NO_TOKENIZER)
        if is_path and value and all(Path(path).exists() for path in path_list(value)):
            owner: Any = config
            for name in key.split(".")[:-1]:
                owner = owner[name] if isinstance(owner, dict) else getattr(owner, name)
            paths = [str(Path(path).absolute()) for path in path_list(value)]
            setattr(owner, spec.name, paths if isinstance(value, list | tuple) else paths[0])
    return config


def _versions() -> dict[str, str]:
    installed = {name: package.version for name in _PACKAGES for package in distributions(name=name)}
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))  # a git checkout changes between releases
    return {"python": platform.python_version(), **installed, "nmt_source": checksum(map(Path.read_bytes, sources))}


class RunLog(logging.Handler):
    """Buffers lines until `start`, so that a rerun that is rejected or has nothing to do leaves the log unchanged."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._path, self._lines = folder.log, list[str]()
        self._file: BinaryIO | None = None

    @contextmanager
    def attached(self) -> Iterator["RunLog"]:
        log.addHandler(self)
        try:
            yield self
        except Exception as error:
            self.emit(log.makeRecord(log.name, logging.ERROR, "", 0, one_line(error), (), None))
            raise
        finally:
            log.removeHandler(self)
            if self._file:
                self._file.close()

    def start(self) -> None:
        with catch_write_errors(self._path):
            self._file = self._path.open("ab", buffering=0)
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(f"{self.format(record)}\n")
        self.flush()

    def flush(self) -> None:
        if self._file and self._lines:
            text, self._lines = "".join(self._lines), []
            with suppress(OSError):  # the next checkpoint reports a full disk
                self._file.write(text.encode(errors="backslashreplace"))
