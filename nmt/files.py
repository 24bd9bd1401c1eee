"""Stored files: written whole or not at all, and read only at a format version that we know."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from nmt.errors import DamagedFileError, UserError

LOCK = ".lock"
_PARTIAL = ".nmt-partial-"


@contextmanager
def locked(folder: Path, command: str, key: str) -> Iterator[None]:
    """Makes the folder, which `key` chose, and keeps other processes out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK).acquire(blocking=False)  # the system frees it if we are killed
    except Timeout:
        raise UserError(f"another {command} is running in {folder}; wait for it, or choose another {key}") from None
    except OSError as error:
        raise UserError(f"cannot use {folder} as the {key} folder: {error.strerror}") from None
    with lock:
        yield


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the place, which the system's own error for a full disk does not."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}; what was saved earlier is kept") from None


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A scratch path to write to. It replaces `path` only if the block succeeds."""
    path = path.resolve()  # write through a symbolic link
    with TemporaryDirectory(prefix=_PARTIAL, dir=path.parent) as scratch:
        partial = Path(scratch, path.name)
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode  # some writers make their files private
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.chmod(mode)
        partial.replace(path)


def remove_partial_files(folder: Path, pattern: str) -> None:
    """Clear away what a killed process left of the files that match `pattern`, from inside `atomic_path`."""
    for partial in list(folder.glob(f"{_PARTIAL}*/{pattern}")):
        shutil.rmtree(partial.parent, ignore_errors=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=2) + "\n").encode())


def parse_versioned(text: str | bytes, path: Path, newest: int) -> dict[str, Any]:
    """The JSON object `text`, read from `path`, if its `format_version` is one that this release can open."""
    try:
        content = json.loads(text)
        is_newer = content["format_version"] > newest
    except (KeyError, RecursionError, TypeError, ValueError):
        raise DamagedFileError(f"{path} is damaged, or was not written by nmt") from None
    if is_newer:
        raise UserError(f"{path} has format version {content['format_version']}, from a newer release; upgrade nmt")
    return content
