"""Where `nmt-translate` may write, and how."""

import glob
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from nmt.data.lines import STANDARD_STREAM
from nmt.decode.config import TranslateConfig
from nmt.errors import UserError
from nmt.files import atomic_path, remove_partial_files, writing
from nmt.models.names import find_local
from nmt.models.own_files import own_files, refuse_own_file
from nmt.options import path_list

_READ_KEYS, _WRITTEN_KEYS = ("input", "target", "target_prefixes", "glossary"), ("output", "stats")
_COMPRESSIONS: dict[str, Any] = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst"}
_MOST_LINKS = 40


def check_files(config: TranslateConfig) -> None:
    """Refuses to write over what is read, or over any model."""
    read, written = (
        [(key, name) for key in keys if (name := getattr(config, key))] for keys in (_READ_KEYS, _WRITTEN_KEYS)
    )
    piped = [key for key, name in read if name == STANDARD_STREAM]
    if len(piped) > 1:
        raise UserError(f"{piped[0]} and {piped[1]} cannot both be standard input; give a file for one of them")
    for key, name in written:
        refuse_own_file(key, name)
    for folder in filter(None, map(find_local, path_list(config.model))):
        read += [("the model's", str(path)) for path in own_files(folder)]
    for (key, name), (other_key, other) in combinations(read + written, 2):
        are_streams = key in _WRITTEN_KEYS and None not in (_descriptor(name), _descriptor(other))
        if other_key in _WRITTEN_KEYS and not are_streams and _identity(key, name) == _identity(other_key, other):
            path = other if name == STANDARD_STREAM else name
            raise UserError(f"{other_key} is the same file as {key} {path}; choose another {other_key}")


@contextmanager
def open_output(name: str) -> Iterator[IO[str]]:
    """A file is replaced only once it is whole. Its given name decides on compression, wherever a link leads."""
    path, descriptor = Path(name), _descriptor(name)
    with writing("standard output" if name == STANDARD_STREAM else name), ExitStack() as stack:
        if descriptor is not None:  # opening its file anew would lose its position
            file = stack.enter_context(open(descriptor, "wb", closefd=False))
        elif path.exists() and not path.is_file():  # a pipe or a device
            file = stack.enter_context(path.open("ab"))
        elif not (folder := Path(os.path.realpath(path)).parent).is_dir():
            raise UserError(f"cannot write {name}: there is no folder {folder}")
        else:
            remove_partial_files(folder, glob.escape(path.name))
            file = stack.enter_context(stack.enter_context(atomic_path(path)).open("wb"))
        compression = _COMPRESSIONS.get(path.suffix)
        yield stack.enter_context(xopen(file, "wt", encoding="utf-8", newline="\n", threads=0, format=compression))


def _descriptor(name: str) -> int | None:
    """The open file that an output's name stands for, as /dev/stdout does, or `log` after `>> log`."""
    if name == STANDARD_STREAM:
        return sys.stdout.fileno()
    path = Path(name)
    with suppress(OSError):  # at the first path that is no link
        for _ in range(_MOST_LINKS):
            if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
                return int(path.name)
            path = path.parent / path.readlink()
    for descriptor in (1, 2):
        with suppress(OSError):
            if path.is_file() and os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _identity(key: str, name: str) -> object:
    """Equal for all the names of one regular file, which need not exist yet."""
    is_standard = name == STANDARD_STREAM
    try:
        status = os.fstat(int(key in _WRITTEN_KEYS)) if is_standard else Path(name).stat()
    except OSError:
        return object() if is_standard else os.path.realpath(name)
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else object()
