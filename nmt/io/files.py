"""Atomic writes, folder locks, and the format version check of stored files."""

import glob
import json
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zlib import crc32

from filelock import FileLock, Timeout

from nmt.errors import DamagedFileError, UserError

LOCK = ".lock"
_PARTIAL = ".nmt-partial-"
_WRITER_LOCK = f"{_PARTIAL}{crc32(os.fsencode(platform.node())):08x}.lock"


@contextmanager
def lock_folder(folder: Path, command: str, option: str) -> Iterator[None]:
    """Create the folder and hold an exclusive lock on it. `command` and `option` are for error messages."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK).acquire(blocking=False)  # the OS releases it if we are killed
    except Timeout:
        raise UserError(f"another {command} is running in {folder}; wait for it, or choose another {option}") from None
    except OSError as error:
        raise UserError(f"cannot use {folder} as the {option} folder: {error.strerror}") from None
    with lock:
        yield


@contextmanager
def catch_write_errors(path: Path | str) -> Iterator[None]:
    """Turn an OSError into a UserError that names `path`, which the error for a full disk does not."""
    try:
        yield
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        raise
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}; what was saved earlier is kept") from None


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same file name. It replaces `path` only if the block succeeds."""
    destination = Path(os.path.realpath(path))  # write through a symbolic link
    with (
        catch_write_errors(path),
        TemporaryDirectory(prefix=_PARTIAL, dir=destination.parent, ignore_cleanup_errors=True) as scratch,
        ExitStack() as stack,
    ):
        with suppress(OSError, NotImplementedError):  # some file systems have no locks
            stack.enter_context(FileLock(Path(scratch, _WRITER_LOCK)))
        partial = Path(scratch, path.name)
        partial.touch()
        mode = (destination if destination.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.chmod(mode)  # some writers make their files private
        partial.replace(destination)


def remove_partial_files(folder: Path, pattern: str) -> None:
    """Delete the temporary files of processes that were killed inside `atomic_path`.

    A running writer holds a lock, so its file stays. Locks may not work across machines, so another machine's file is
    deleted only if its name matches `pattern`.
    """
    for scratch in list(folder.glob(f"{_PARTIAL}*")):
        with suppress(OSError, NotImplementedError):  # a Timeout is an OSError
            locks = list(scratch.glob(f"{_PARTIAL}*"))
            # A writer takes its lock before it makes its file.
            if set(scratch.glob("*" if scratch / _WRITER_LOCK in locks else pattern)).difference(locks):
                for lock in locks:
                    FileLock(lock).acquire(blocking=False).lock.release()
                shutil.rmtree(scratch, ignore_errors=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=2) + "\n").encode())


def parse_versioned(text: str | bytes, path: Path, max_version: int) -> dict[str, Any]:
    """Parse the JSON object `text`, read from `path`, and reject a `format_version` above `max_version`."""
    try:
        content = json.loads(text)
        is_newer = content["format_version"] > max_version
    except (KeyError, RecursionError, TypeError, ValueError):
        raise DamagedFileError(f"{path} is damaged, or was not written by nmt") from None
    if is_newer:
        raise UserError(f"{path} has format version {content['format_version']}, from a newer release; upgrade nmt")
    return content


def is_glob(path: str) -> bool:
    """A path that exists is taken as it is, whatever characters it has."""
    return glob.escape(path) != path and not os.path.lexists(path)
