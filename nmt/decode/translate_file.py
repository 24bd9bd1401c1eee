"""Translating a file or a pipe: all that `nmt-translate` does.

The lines that `nmt-translate` reads, from plain text or from a table of pairs.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, count, islice
from typing import IO, Any

from tqdm import tqdm

from nmt.decode.config import TranslateConfig
from nmt.decode.engine.client import EngineClient
from nmt.decode.loading import load_engine
from nmt.decode.output import Formatter, check_files, format_pair, open_output
from nmt.decode.pipeline import score_windows, search_windows
from nmt.decode.processing.frontend import Frontend, alphabet_of
from nmt.decode.processing.glossary import Glossary
from nmt.decode.windows import full_windows, streaming_windows
from nmt.errors import UserError
from nmt.io.glossary import read_glossary
from nmt.io.lines import display_name, is_rereadable, read_lines, zip_lines
from nmt.io.pairs import has_table_name, is_table, is_table_requested, parse_pairs, table_suffix
from nmt.io.tables import LOOKAHEAD_LINES
from nmt.log import errors_only, log
from nmt.ops.cpu.allocator import retain_freed_memory

_FEWEST_TELLING_ROWS = 10


class Inputs:
    """Each row is a line, with its target or its target prefix after it if the lines have those."""

    def __init__(self, config: TranslateConfig) -> None:
        self._config = config
        self._paths = [config.input, *filter(None, [config.target, config.target_prefixes])]
        self.are_files = all(map(is_rereadable, self._paths))
        is_asked = is_table_requested(config.input_format, config.columns)
        self._is_table = [is_asked or self._holds_pairs(config.input)]
        if config.target:
            self._is_table += [self._is_table[0] if config.target == config.input else self._holds_pairs(config.target)]

    def rows(self) -> Iterator[tuple[str, ...]]:
        files = [read_lines(path, self._config.encoding) for path in self._paths]
        for side, has_pairs in enumerate(self._is_table):
            if has_pairs:
                files[side] = self._column(files[side], side)
        yield from zip_lines(files, self._paths)

    def _column(self, lines: Iterator[str], side: int) -> Iterator[str]:
        pairs = parse_pairs(lines, display_name(self._paths[side]), self._config.columns, "columns")
        try:
            first = list(islice(pairs, 1))
        except UserError as error:
            raise UserError(f"{error}; if it is no table, give input_format=text") from None
        yield from (pair[side] for pair in chain(first, pairs))

    def _holds_pairs(self, path: str) -> bool:
        """A sentence may hold tabs too, so it takes a table's name. A pipe's lines are not held back to find out."""
        if self._config.input_format == "text":
            return False
        if not is_rereadable(path):
            return bool(table_suffix(path))
        lines = list(islice(filter(str.strip, read_lines(path, self._config.encoding)), LOOKAHEAD_LINES))
        if table_suffix(path):
            return is_table(lines) or has_table_name(path, lines)
        if len(lines) > _FEWEST_TELLING_ROWS and is_table(lines):
            log.warning(
                f"{path} looks like a table, but each whole line is taken for a sentence. "
                "Give input_format=table if it holds pairs, or else input_format=text."
            )
        return False


def translate_file(config: TranslateConfig) -> None:
    if not config.model:
        raise UserError("give model=FOLDER, the out folder of a training run, or a hub name")
    check_files(config)
    inputs = Inputs(config)
    entries = read_glossary(config.glossary) if config.glossary else None
    if entries:
        log.info(f"{len(entries):,} term(s), starting with {entries[0].source!r} as {entries[0].target!r}.")
    spec, workers = load_engine(config.model, config.devices, config.precision, config.allow_code)
    retain_freed_memory()
    with closing(workers), ExitStack() as files:
        frontend = Frontend(spec, config, alphabet_of(spec))
        glossary = frontend.glossary = Glossary(entries, spec, frontend.prefix) if entries else None
        stats = files.enter_context(open_output(config.stats)) if config.stats else None
        counts = _translate_lines(inputs, frontend, workers, config, files.enter_context(open_output(config.output)))
        if glossary and not glossary.has_matched:
            log.warning(f"No source term of {config.glossary} is in the input; are its columns the right way round?")
        if stats:
            stats.write(json.dumps(counts) + "\n")


def _translate_lines(
    inputs: Inputs, frontend: Frontend, workers: EngineClient, config: TranslateConfig, output: IO[str]
) -> dict[str, float]:
    is_file, started = inputs.are_files, time.perf_counter()
    total = None
    if is_file:  # reading it through first finds a bad line at once, not hours in
        with errors_only():
            total = sum(1 for _ in inputs.rows())
    windows = (full_windows if is_file else streaming_windows)(inputs.rows())
    first: list[tuple[str, ...]] | None = []
    while first == []:
        workers.check()
        first = next(windows, None)
    if not is_file:
        started = time.perf_counter()  # waiting for a pipe's first line is not our time
    sentences = tokens = 0
    with (
        tqdm(total=total, unit=" lines", leave=False, disable=output.isatty() or not sys.stderr.isatty()) as bar,
        closing(_rendered(chain([first or []], windows), frontend, workers, config, output.isatty())) as results,
    ):
        for window in results:
            output.writelines(text for text, _ in window)
            output.flush()
            sentences, tokens = sentences + len(window), tokens + sum(length for _, length in window)
            bar.update(len(window))
    return {"sentences": sentences, "target_tokens": tokens, "seconds": time.perf_counter() - started}


def _rendered(
    windows: Iterable[list[Any]], frontend: Frontend, workers: EngineClient, config: TranslateConfig, is_terminal: bool
) -> Generator[list[tuple[str, int]], None, None]:
    """For each window, what each line writes, and how many tokens its target has."""
    eos = frontend.spec.tokenizers.target.vocabulary.eos
    if config.target:
        with closing(score_windows(windows, frontend, workers)) as scored:
            for pairs in scored:
                yield [(format_pair(pair, config.format), len(pair.tokens) - pair.tokens.count(eos)) for pair in pairs]
        return
    render, numbers = Formatter(config, frontend.corrects, is_terminal), count(1)
    counts, first_lines = Counter[str](), dict[str, int]()
    with closing(search_windows(windows, frontend, workers)) as searched:
        for lines in searched:
            window = []
            for hypotheses, number in zip(lines, numbers, strict=False):
                best = hypotheses[0]
                window.append((render(hypotheses, number), len(best.tokens) - best.tokens.count(eos)))
                for warning in best.warnings:
                    counts[warning] += 1
                    first_lines.setdefault(warning, number)
            yield window
    if counts:
        kinds = (f"{name} in {total:,} (first in line {first_lines[name]})" for name, total in counts.most_common())
        log.warning(f"Some lines have warnings: {', '.join(kinds)}. format=jsonl shows each line's.")
