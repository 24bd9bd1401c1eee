"""Where `nmt-translate` may write, and how.

A line's hypotheses or a pair's score, as `nmt-translate` writes them.
"""

import glob
import json
import math
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from nmt.decode.config import TranslateConfig
from nmt.decode.processing.hypotheses import Hypothesis
from nmt.decode.processing.pairs import PairScore
from nmt.errors import UserError
from nmt.formats.overwrite_guard import model_files, reject_model_file
from nmt.formats.resolve import find_local
from nmt.io.files import atomic_path, catch_write_errors, remove_partial_files
from nmt.io.lines import STANDARD_STREAM
from nmt.io.m2 import annotate, format_m2
from nmt.options import path_list

# What goes around removed text, and around added text. The background makes a changed space visible.
_BRACKETS = ("[-{}-]", "{{+{}+}}")
_COLOURS = ("\x1b[9;97;41m{}\x1b[0m", "\x1b[30;42m{}\x1b[0m")


def format_pair(pair: PairScore, format: str) -> str:
    if format == "text":
        return f"{pair.score:.6f}\n"
    score = pair.score if math.isfinite(pair.score) else None  # JSON has no infinity
    return json.dumps({"score": score, "pieces": pair.pieces, "log_probs": pair.log_probs}, ensure_ascii=False) + "\n"


class Formatter:
    def __init__(self, config: TranslateConfig, corrects: bool, is_terminal: bool) -> None:
        self._format, self._nbest, self._corrects = config.format, config.nbest, corrects
        self._marks = _COLOURS if is_terminal and not os.environ.get("NO_COLOR") else _BRACKETS

    def __call__(self, hypotheses: list[Hypothesis], line_number: int) -> str:
        if self._format == "jsonl":
            return json.dumps({"hypotheses": [self._record(one) for one in hypotheses]}, ensure_ascii=False) + "\n"
        if self._format == "m2":
            return format_m2(annotate(hypotheses[0].source, [one.text for one in hypotheses]))
        texts = [self._diff(one) if self._format == "diff" else one.text for one in hypotheses]
        if self._nbest == 1:
            return texts[0] + "\n"
        return "".join(f"{line_number}\t{one.score:.4f}\t{text}\n" for one, text in zip(hypotheses, texts, strict=True))

    def _record(self, hypothesis: Hypothesis) -> dict[str, Any]:
        edits = {"edits": [asdict(edit) for edit in hypothesis.edits]} if self._corrects else {}
        return {"text": hypothesis.text, "score": hypothesis.score, "warnings": hypothesis.warnings, **edits}

    def _diff(self, hypothesis: Hypothesis) -> str:
        parts, position = [], 0
        for edit in hypothesis.edits:
            changes = zip(self._marks, (edit.original, edit.correction), strict=True)
            parts += [hypothesis.source[position : edit.start], *(mark.format(text) for mark, text in changes if text)]
            position = edit.end
        return "".join(parts) + hypothesis.source[position:]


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
        reject_model_file(key, name)
    for folder in filter(None, map(find_local, path_list(config.model))):
        read += [("the model's", str(path)) for path in model_files(folder)]
    for (key, name), (other_key, other) in combinations(read + written, 2):
        are_streams = key in _WRITTEN_KEYS and None not in (_descriptor(name), _descriptor(other))
        if other_key in _WRITTEN_KEYS and not are_streams and _identity(key, name) == _identity(other_key, other):
            path = other if name == STANDARD_STREAM else name
            raise UserError(f"{other_key} is the same file as {key} {path}; choose another {other_key}")


@contextmanager
def open_output(name: str) -> Iterator[IO[str]]:
    """A file is replaced only once it is whole. Its given name decides on compression, wherever a link leads."""
    path, descriptor = Path(name), _descriptor(name)
    with catch_write_errors("standard output" if name == STANDARD_STREAM else name), ExitStack() as stack:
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
