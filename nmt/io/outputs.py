"""Opening a command's outputs safely, whether they are files, pipes or standard output."""

import glob
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from nmt.errors import UserError
from nmt.io.files import atomic_path, catch_write_errors, remove_partial_files
from nmt.io.lines import STANDARD_STREAM

COMPRESSIONS: dict[str, Any] = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst"}
_MAX_SYMLINKS = 40


def check_outputs(inputs: Sequence[tuple[str, str]], outputs: Sequence[tuple[str, str]]) -> None:
    """Reject an output that is the same file as an input or another output. Both are lists of (option, path)."""
    taken = {_identity(name, False): (option, name, False) for option, name in reversed(inputs)}
    for option, name in outputs:
        identity, is_stream = _identity(name, True), _descriptor(name) is not None
        other_option, other, is_other_stream = taken.get(identity, ("", "", False))
        if other_option and not (is_stream and is_other_stream):  # two outputs may share one, such as standard output
            path = name if other == STANDARD_STREAM else other
            raise UserError(f"{option} is the same file as {other_option} {path}; choose another {option}")
        taken.setdefault(identity, (option, name, is_stream))


@contextmanager
def open_output(name: str, *, cleans_folder: bool = True) -> Iterator[IO[str]]:
    """Open an output, replacing a file atomically. The suffix of `name`, not of a link's target, sets compression.

    `cleans_folder` removes what killed writers have left beside it, which takes a listing of the folder.
    """
    path, descriptor = Path(name), _descriptor(name)
    with catch_write_errors("standard output" if name == STANDARD_STREAM else name), ExitStack() as stack:
        if descriptor is not None:  # reopening the file would lose its offset
            file = stack.enter_context(open(descriptor, "wb", closefd=False))
        elif path.exists() and not path.is_file():  # a pipe or a device
            file = stack.enter_context(path.open("ab"))
        elif not (folder := Path(os.path.realpath(path)).parent).is_dir():
            raise UserError(f"cannot write {name}: there is no folder {folder}")
        else:
            if cleans_folder:
                remove_partial_files(folder, glob.escape(path.name))
            file = stack.enter_context(stack.enter_context(atomic_path(path)).open("wb"))
        compression = COMPRESSIONS.get(path.suffix)
        yield stack.enter_context(xopen(file, "wt", encoding="utf-8", newline="\n", threads=0, format=compression))


def is_replaced(name: str) -> bool:
    """Whether `open_output` writes a file that appears when it is complete, and not a stream."""
    path = Path(os.path.realpath(name))
    return _descriptor(name) is None and (Path(name).is_file() if Path(name).exists() else path.parent.is_dir())


def _descriptor(name: str) -> int | None:
    """Return the open descriptor that `name` refers to, if any: 1 for /dev/stdout, or for `log` after `>> log`."""
    if name == STANDARD_STREAM:
        return sys.stdout.fileno()
    path = Path(name)
    with suppress(OSError):  # readlink raises at the first path that is not a link
        for _ in range(_MAX_SYMLINKS):
            if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
                return int(path.name)
            path = path.parent / path.readlink()
    for descriptor in (1, 2):
        with suppress(OSError):
            if path.is_file() and os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _identity(name: str, is_output: bool) -> object:
    """Return a value that is equal for all paths to one regular file, which need not exist yet."""
    is_standard = name == STANDARD_STREAM
    try:
        status = os.fstat(int(is_output)) if is_standard else Path(name).stat()
    except OSError:
        return object() if is_standard else os.path.realpath(name)
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else object()
