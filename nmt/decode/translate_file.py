"""Translating a file or a pipe: the body of `nmt-translate`."""

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from nmt.decode.config import TranslateConfig
from nmt.decode.engine.client import EngineClient
from nmt.decode.loading import load_engine
from nmt.decode.output import Formatter, check_paths, format_pair
from nmt.decode.pipeline import score_stream, translate_stream
from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.glossary import Glossary
from nmt.decode.windows import full_windows, streaming_windows
from nmt.errors import UserError
from nmt.io.factors import append_factors, read_factors
from nmt.io.glossary import read_glossary
from nmt.io.lines import display_name, is_rereadable, peek, read_lines, zip_lines
from nmt.io.m2 import is_m2, parse_m2
from nmt.io.outputs import open_output
from nmt.io.pairs import has_table_name, is_table, is_table_requested, parse_pairs, table_suffix
from nmt.io.tables import LOOKAHEAD_LINES
from nmt.log import errors_only, log
from nmt.ops.cpu.allocator import retain_freed_memory
from nmt.options import path_list
from nmt.text.languages import describe_language

_MIN_ROWS_TO_WARN = 10


def translate_file(config: TranslateConfig) -> None:
    if not config.model:
        raise UserError("give model=FOLDER, the out folder of a training run, or a hub name")
    check_paths(config)
    for name in ("suppress_words", "keep_words"):
        if len(words := getattr(config, name) or []) == 1 and "." in words[0] and os.path.lexists(words[0]):
            raise UserError(f'{name} takes words, not a file; give "{name}=[$(paste -sd, {words[0]})]"')
    inputs = _Inputs(config)
    entries = read_glossary(config.glossary) if config.glossary else None
    if entries:
        log.info(f"{len(entries):,} term(s), starting with {entries[0].source!r} as {entries[0].target!r}.")
    spec, engine, *_ = load_engine(config.model, config.devices, config.precision, config.allow_code, config.average)
    retain_freed_memory()
    with closing(engine), ExitStack() as files:
        if inputs.is_m2 and config.tokenized is None:
            config = replace(config, tokenized=True)
        frontend = Frontend(spec, config, len(inputs.factors))
        if languages := frontend.direction.languages:  # a country's code may be another language's, as kr is
            log.info(f"Translating from {' into '.join(map(describe_language, languages))}.")
        frontend.has_target_prefixes = bool(config.target_prefixes)
        glossary = frontend.glossary = Glossary(entries, spec, frontend.prefix, frontend.direction) if entries else None
        stats_file = files.enter_context(open_output(config.stats)) if config.stats else None
        stats = _translate_lines(inputs, frontend, engine, config, files.enter_context(open_output(config.output)))
        if glossary and not glossary.has_matched:
            log.warning(f"No source term of {config.glossary} is in the input; are its columns the right way round?")
        if stats_file:
            stats_file.write(json.dumps(stats) + "\n")


def _translate_lines(
    inputs: "_Inputs", frontend: Frontend, engine: EngineClient, config: TranslateConfig, output: IO[str]
) -> dict[str, float]:
    is_file, started, total = inputs.are_files, time.perf_counter(), None
    if is_file:  # a first pass finds a bad line now instead of hours later
        with errors_only():
            total = sum(1 for _ in inputs.rows())
    windows = (full_windows if is_file else streaming_windows)(inputs.rows())
    first: list[tuple[str, ...]] | None = []
    while first == []:
        engine.check()
        first = next(windows, None)
    if not is_file:
        started = time.perf_counter()  # do not count the wait for a pipe's first line
    sentences = tokens = 0
    with (
        tqdm(total=total, unit=" lines", leave=False, disable=output.isatty() or not sys.stderr.isatty()) as bar,
        closing(_decode_and_format(chain([first or []], windows), frontend, engine, config, output.isatty())) as done,
    ):
        for window in done:
            output.writelines(text for text, _ in window)
            output.flush()
            sentences, tokens = sentences + len(window), tokens + sum(length for _, length in window)
            bar.update(len(window))
    return {"sentences": sentences, "target_tokens": tokens, "seconds": time.perf_counter() - started}


def _decode_and_format(
    windows: Iterable[list[Any]], frontend: Frontend, engine: EngineClient, config: TranslateConfig, is_terminal: bool
) -> Generator[list[tuple[str, int]], None, None]:
    """Yield each window's (output text, number of target tokens), one for each line."""
    eos = frontend.spec.tokenizers.target.vocabulary.eos
    if config.target:
        with closing(score_stream(windows, frontend, engine)) as scored:
            for pairs in scored:
                yield [(format_pair(pair, config.format), len(pair.tokens) - pair.tokens.count(eos)) for pair in pairs]
        return
    formatter, numbers = Formatter(config, frontend.corrects, is_terminal), count(1)
    warnings, first_lines = Counter[str](), dict[str, int]()
    with closing(translate_stream(windows, frontend, engine)) as translated:
        for nbest_lists in translated:
            window = []
            for hypotheses, number in zip(nbest_lists, numbers, strict=False):
                best = hypotheses[0]
                window.append((formatter(hypotheses, number), len(best.tokens) - best.tokens.count(eos)))
                for warning in best.warnings:
                    warnings[warning] += 1
                    first_lines.setdefault(warning, number)
            yield window
    if warnings:
        parts = (f"{name} in {total:,} (first in line {first_lines[name]})" for name, total in warnings.most_common())
        log.warning(f"Some lines have warnings: {', '.join(parts)}. format=jsonl shows each line's.")


def _m2_sources(lines: Iterator[str], path: str) -> Iterator[str]:
    first_rows, lines = peek(lines)
    yield from (sentence.source for sentence in parse_m2(lines, path)) if is_m2(first_rows) else lines


class _Inputs:
    """Reads the input, with any targets, target prefixes or factors alongside, from text files or tables of pairs."""

    def __init__(self, config: TranslateConfig) -> None:
        self._config = config
        self._paths = [config.input, *filter(None, [config.target, config.target_prefixes])]
        self.is_m2 = config.input_format == "auto" and ".m2" in Path(str(config.input).lower()).suffixes[-2:]
        self.factors = path_list(config.factors)
        self.are_files = all(map(is_rereadable, self._paths + self.factors))
        self._is_table = [is_table_requested(config.input_format, config.columns) or self._detect(config.input)]
        if config.target:
            self._is_table += [self._is_table[0] if config.target == config.input else self._detect(config.target)]

    def rows(self) -> Iterator[tuple[str, ...]]:
        files = [read_lines(path, self._config.encoding) for path in self._paths]
        if self.is_m2:
            files[0] = _m2_sources(files[0], self._paths[0])
        factors = read_factors(self.factors, self._config.encoding)
        for side, has_pairs in enumerate(self._is_table):
            if has_pairs:
                files[side] = self._column(files[side], side)
        yield from append_factors(zip_lines(files, self._paths), factors, skips_blank=self._is_table[0])

    def _column(self, lines: Iterator[str], side: int) -> Iterator[str]:
        pairs = parse_pairs(lines, display_name(self._paths[side]), self._config.columns, "columns")
        try:
            first = list(islice(pairs, 1))
        except UserError as error:
            raise UserError(f"{error}; if it is not a table, give input_format=text") from None
        yield from (pair[side] for pair in chain(first, pairs))

    def _detect(self, path: str) -> bool:
        """Whether it is a table. Sentences can contain tabs, so the suffix must say so. A pipe is not read ahead."""
        if self._config.input_format == "text":
            return False
        if not is_rereadable(path):
            return bool(table_suffix(path))
        lines = list(islice(filter(str.strip, read_lines(path, self._config.encoding)), LOOKAHEAD_LINES))
        if table_suffix(path):
            return is_table(lines) or has_table_name(path, lines)
        if len(lines) > _MIN_ROWS_TO_WARN and is_table(lines):
            log.warning(
                f"{path} looks like a table, but each whole line is read as a sentence. "
                "Give input_format=table if it holds pairs, or else input_format=text."
            )
        return False
