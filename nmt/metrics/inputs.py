"""Reading the inputs of `nmt-score`: plain text, tables of pairs, M2, and `nmt-translate`'s JSON Lines."""

import glob
import json
import os
import re
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path

from nmt.errors import UserError
from nmt.io.files import is_glob
from nmt.io.lines import STANDARD_STREAM, display_name, peek, read_lines, zip_lines
from nmt.io.m2 import is_m2, parse_m2
from nmt.io.pairs import has_table_name, has_tabs, is_table, is_table_requested, most_lines_match, parse_pairs
from nmt.log import log
from nmt.metrics.base import References
from nmt.metrics.config import CORRECTION_METRICS, ScoreConfig
from nmt.options import path_list

_NMT_JSONL = re.compile(r'\s*\{\s*"hypotheses"\s*:')
_NBEST = re.compile(r"\d+\t-?(\d+\.\d{4}|inf)(\t|$)")
_M2_EDIT = re.compile(r"\s*A\s.*\|\|\|")
_DIFF = re.compile(r"\[-[^\[\]]+-\]\{\+[^{}]+\+\}")
_TEXT_HINT = "input_format=text if each whole line is a sentence"

# The lines that `nmt.score` was given, under names that stand in for paths. Their format is never guessed.
Texts = Mapping[str, list[str]]


def find_runs(config: ScoreConfig, texts: Texts) -> dict[str, list[str]]:
    """Return the files of each group, with its globs expanded."""
    groups: dict[str, list[str]] = {name: [] for name in config.groups}
    owners: dict[str, str] = {}
    for name, group in config.groups.items():
        if not group.hyp:
            raise UserError(f"the group {name} has no runs; give one output for each")
        for pattern in map(os.fspath, path_list(group.hyp)):
            is_literal = pattern in texts or not is_glob(pattern)
            paths = [pattern] if is_literal else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
            if not paths:
                raise UserError(f"no file matches {pattern}, in the group {name}; check it, from {Path.cwd()}")
            groups[name] += paths
        for path in groups[name]:
            if (file := os.path.realpath(path)) in owners:
                places = f"twice in the group {name}" if owners[file] == name else f"in both {owners[file]} and {name}"
                raise UserError(f"{display_name(path)} is {places}; give each run once, and check what the globs match")
            owners[file] = name
    return groups


def read_inputs(hyps: list[str], config: ScoreConfig, texts: Texts) -> tuple[list[list[str]], References]:
    """Return each system's output, and the references, all with the same number of lines."""
    refs = path_list(config.ref)
    needs_sources = any(metric in CORRECTION_METRICS for metric in path_list(config.metric))
    srcs = [config.src] if config.src and needs_sources else []
    files = _read_all([path for path in [*hyps, *refs, *srcs] if path not in texts], config.encoding)
    outputs = [texts[path] if path in texts else _read_output(path, files[path], config) for path in hyps]
    # An M2 file may have no edits, but plain text may also start its lines with the word S.
    if any(_is_m2(files[path], needs_edit=not needs_sources or bool(srcs)) for path in refs if path in files):
        if len(refs) > 1:
            raise UserError("an M2 file holds all its annotators; give it as the only ref")
        return _pair_with_m2(_align(outputs, hyps), hyps[0], files[refs[0]], refs[0])
    have_tabs = all(has_tabs(lines) for lines in outputs)
    sides = {
        path: [texts[path]] if path in texts else _read_sides(path, files[path], config, have_tabs)
        for path in dict.fromkeys([*refs, *srcs])
    }
    for path, lines in zip(hyps, outputs, strict=True):
        if path in files and config.input_format != "text" and has_tabs(lines) and not has_tabs(sides[refs[0]][-1]):
            raise UserError(f"{display_name(path)} has columns; give only its translations as hyp, or {_TEXT_HINT}")
    sources = [path for path in srcs or refs if srcs or len(sides[path]) > 1][:1]
    columns = [*outputs, *(sides[path][-1] for path in refs), *(sides[path][0] for path in sources)]
    columns = _align(columns, [*hyps, *refs, *sources])
    if not columns[0]:
        raise UserError(f"there is nothing to score: {display_name(hyps[0])} and its references are empty")
    source_lines = columns.pop() if sources else []
    return columns[: len(hyps)], References(columns[len(hyps) :], source_lines)


def _read_all(paths: list[str], encoding: str) -> dict[str, list[str]]:
    """Read the files in lockstep, because one program may be writing to several pipes."""
    for path in paths:
        if paths.count(path) > 1 and (path == STANDARD_STREAM or Path(path).is_fifo()):
            raise UserError(f"{display_name(path)} can be read only once; give files for all but one of its uses")
    files: dict[str, list[str]] = {path: [] for path in paths}
    for row in zip_longest(*(read_lines(path, encoding) for path in files)):
        for lines, line in zip(files.values(), row, strict=True):
            if line is not None:
                lines.append(line)
    for path, lines in files.items():
        if len(lines) == 1 and "\r" in lines[0].strip():
            raise UserError(f"{display_name(path)} ends its lines with CR alone; save it with LF or CRLF")
    return files


def _align(files: list[list[str]], paths: list[str]) -> list[list[str]]:
    count = sum(1 for _ in zip_lines(list(map(iter, files)), paths))
    return [lines[:count] for lines in files]


def _is_m2(lines: list[str], needs_edit: bool = True) -> bool:
    return is_m2(peek(iter(lines))[0]) and (not needs_edit or any(map(_M2_EDIT.match, lines)))


def _read_output(path: str, lines: list[str], config: ScoreConfig) -> list[str]:
    name, first = display_name(path), next(filter(str.strip, lines), "")
    if config.input_format == "text":
        return lines
    if _NMT_JSONL.match(first):
        return _best_texts(lines, name)
    hint = "give the corrected text, as format=text writes it"
    if _is_m2(lines):
        raise UserError(f"{name} is M2; {hint}")
    if any(map(_DIFF.search, lines)):
        raise UserError(f"{name} has the marks of format=diff; {hint}, or {_TEXT_HINT}")
    if most_lines_match(lines, _NBEST.match):
        raise UserError(f"{name} is an n-best list; translate with nbest=1, or with format=jsonl")
    if has_table_name(path, lines) or (is_table(lines) and not has_tabs(lines)):
        raise UserError(f"{name} is a table; give only its translations as hyp, or {_TEXT_HINT}")
    return lines


def _best_texts(lines: list[str], name: str) -> list[str]:
    texts = []
    for number, line in enumerate(lines, 1):
        try:
            texts += [json.loads(line)["hypotheses"][0]["text"].replace("\n", " ")] if line.strip() else []
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise UserError(f"{name}, line {number} is not as format=jsonl writes it; translate again") from None
    return texts


def _read_sides(path: str, lines: list[str], config: ScoreConfig, outputs_have_tabs: bool) -> list[list[str]]:
    """Return [sentences] for a plain file, or [sources, targets] for a table."""
    name = display_name(path)
    is_requested = is_table_requested(config.input_format, config.columns)
    if config.input_format == "text":
        return [lines]
    if _NMT_JSONL.match(next(filter(str.strip, lines), "")):
        return [_best_texts(lines, name)]
    if _is_m2(lines):
        return [[sentence.source for sentence in parse_m2(lines, name)]]
    has_columns = is_table(lines)
    if has_table_name(path, lines) or (is_requested and (has_columns or path == path_list(config.ref)[0])):
        return _table_sides(lines, name, config)
    if not has_tabs(lines):  # then only a header or JSON marks a table
        return _table_sides(lines, name, config) if has_columns else [lines]
    if not outputs_have_tabs:
        raise UserError(f"most lines of {name} have a tab; give input_format=table if it holds pairs, or {_TEXT_HINT}")
    log.warning(f"Most lines of {name} and of hyp have a tab, and each whole line is scored as one sentence.")
    return [lines]


def _table_sides(lines: list[str], name: str, config: ScoreConfig) -> list[list[str]]:
    try:
        pairs = list(parse_pairs(iter(lines), name, config.columns, "columns"))
    except UserError as error:
        raise UserError(f"{error}; if it is not a table, give input_format=text") from None
    return [[source for source, _ in pairs], [target for _, target in pairs]]


def _pair_with_m2(outputs: list[list[str]], hyp: str, lines: list[str], ref: str) -> tuple[list[list[str]], References]:
    gold = list(parse_m2(lines, display_name(ref)))
    if len(outputs[0]) < len(gold) or any(line.strip() for output in outputs for line in output[len(gold) :]):
        raise UserError(
            f"{display_name(hyp)} has {len(outputs[0])} lines, but {display_name(ref)} has "
            f"{len(gold)} sentences; correct the text of its S lines"
        )
    references = zip_longest(*(sentence.corrected() for sentence in gold), fillvalue="")
    return [output[: len(gold)] for output in outputs], References(list(references), gold=gold)
