"""Translating a file or a pipe: all that `nmt-translate` does."""

import json
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from itertools import chain, count
from typing import IO, Any

from tqdm import tqdm

from nmt.data.glossary import read_glossary
from nmt.decode.config import TranslateConfig
from nmt.decode.formats import Formatter, format_pair
from nmt.decode.frontend import Frontend, alphabet_of
from nmt.decode.glossary import Glossary
from nmt.decode.inputs import Inputs
from nmt.decode.output import check_files, open_output
from nmt.decode.pipeline import score_windows, search_windows
from nmt.decode.windows import full_windows, prompt_windows
from nmt.decode.workers import Workers, load_workers
from nmt.errors import UserError
from nmt.log import log, silenced
from nmt.ops.allocator import retain_freed_memory


def translate_file(config: TranslateConfig) -> None:
    if not config.model:
        raise UserError("give model=FOLDER, the out folder of a training run, or a hub name")
    check_files(config)
    inputs = Inputs(config)
    entries = read_glossary(config.glossary) if config.glossary else None
    if entries:
        log.info(f"{len(entries):,} term(s), starting with {entries[0].source!r} as {entries[0].target!r}.")
    spec, workers = load_workers(config.model, config.devices, config.precision, config.allow_code)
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
    inputs: Inputs, frontend: Frontend, workers: Workers, config: TranslateConfig, output: IO[str]
) -> dict[str, float]:
    is_file, started = inputs.are_files, time.perf_counter()
    total = None
    if is_file:  # reading it through first finds a bad line at once, not hours in
        with silenced():
            total = sum(1 for _ in inputs.rows())
    windows = (full_windows if is_file else prompt_windows)(inputs.rows())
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
    windows: Iterable[list[Any]], frontend: Frontend, workers: Workers, config: TranslateConfig, is_terminal: bool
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
