"""The output of `nmt-translate`: formatting results, and opening files safely."""

import glob
import json
import math
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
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
from nmt.io.m2 import explain, format_m2
from nmt.options import path_list
from nmt.text.correction.edits import Edit, apply_edits

# Templates for deleted and inserted text. The background color makes a changed space visible.
_BRACKETS = ("[-{}-]", "{{+{}+}}")
_COLORS = ("\x1b[9;97;41m{}\x1b[0m", "\x1b[30;42m{}\x1b[0m")
_INPUT_OPTIONS, _OUTPUT_OPTIONS = ("input", "target", "target_prefixes", "glossary"), ("output", "stats")
_COMPRESSIONS: dict[str, Any] = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst"}
_MAX_SYMLINKS = 40


def format_pair(pair: PairScore, format: str) -> str:
    if format == "text":
        return f"{pair.score:.6f}\n"
    score = pair.score if math.isfinite(pair.score) else None  # JSON has no infinity
    return json.dumps({"score": score, "pieces": pair.pieces, "log_probs": pair.log_probs}, ensure_ascii=False) + "\n"


class Formatter:
    def __init__(self, config: TranslateConfig, corrects: bool, is_terminal: bool) -> None:
        self._format, self._nbest, self._corrects = config.format, config.nbest, corrects
        self._marks = _COLORS if is_terminal and not os.environ.get("NO_COLOR") else _BRACKETS

    def __call__(self, hypotheses: list[Hypothesis], line_number: int) -> str:
        if self._format == "jsonl":
            return json.dumps({"hypotheses": [self._record(one) for one in hypotheses]}, ensure_ascii=False) + "\n"
        if self._format == "m2":
            best = hypotheses[0]
            return format_m2(explain(best.source, [one.text for one in hypotheses], best.language), with_types=True)
        texts = [self._diff(one) if self._format == "diff" else one.text for one in hypotheses]
        if self._nbest == 1:
            return texts[0] + "\n"
        return "".join(f"{line_number}\t{one.score:.4f}\t{text}\n" for one, text in zip(hypotheses, texts, strict=True))

    def _record(self, hypothesis: Hypothesis) -> dict[str, Any]:
        edits = {"edits": [asdict(edit) for edit in hypothesis.edits]} if self._corrects else {}
        return {"text": hypothesis.text, "score": hypothesis.score, "warnings": hypothesis.warnings, **edits}

    def _diff(self, hypothesis: Hypothesis) -> str:
        def mark(edit: Edit) -> Edit:
            changes = zip(self._marks, (edit.original, edit.correction), strict=True)
            return replace(edit, correction="".join(template.format(text) for template, text in changes if text))

        return apply_edits(hypothesis.source, map(mark, hypothesis.edits))


def check_paths(config: TranslateConfig) -> None:
    """Reject an output path that would overwrite an input, another output or any model's file."""
    read = [(option, name) for option in _INPUT_OPTIONS if (name := getattr(config, option))]
    read += [("factors", name) for name in path_list(config.factors)]
    written = [(option, name) for option in _OUTPUT_OPTIONS if (name := getattr(config, option))]
    piped = [option for option, name in read if name == STANDARD_STREAM]
    if len(piped) > 1:
        raise UserError(f"{piped[0]} and {piped[1]} cannot both be standard input; give a file for one of them")
    for option, name in written:
        reject_model_file(option, name)
    for folder in filter(None, map(find_local, path_list(config.model))):
        read += [("the model's", str(path)) for path in model_files(folder)]
    for (option, name), (later, other) in combinations(read + written, 2):
        are_streams = option in _OUTPUT_OPTIONS and None not in (_descriptor(name), _descriptor(other))
        if later in _OUTPUT_OPTIONS and not are_streams and _identity(option, name) == _identity(later, other):
            path = other if name == STANDARD_STREAM else name
            raise UserError(f"{later} is the same file as {option} {path}; choose another {later}")


@contextmanager
def open_output(name: str) -> Iterator[IO[str]]:
    """Open an output, replacing a file atomically. The suffix of `name`, not of a link's target, sets compression."""
    path, descriptor = Path(name), _descriptor(name)
    with catch_write_errors("standard output" if name == STANDARD_STREAM else name), ExitStack() as stack:
        if descriptor is not None:  # reopening the file would lose its offset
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


def _identity(option: str, name: str) -> object:
    """Return a value that is equal for all paths to one regular file, which need not exist yet."""
    is_standard = name == STANDARD_STREAM
    try:
        status = os.fstat(int(option in _OUTPUT_OPTIONS)) if is_standard else Path(name).stat()
    except OSError:
        return object() if is_standard else os.path.realpath(name)
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else object()
