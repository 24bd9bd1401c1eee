"""Translating a file or a pipe: the body of `nmt-translate`."""

import json
import os
import sys
import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from itertools import chain, repeat
from typing import IO, Any

from tqdm import tqdm

from nmt.decode.config import TranslateConfig
from nmt.decode.files.fingerprint import make_fingerprint, read_stamps
from nmt.decode.files.inputs import Inputs, piped_option
from nmt.decode.files.journal import Journal, open_journal
from nmt.decode.files.results import Totals, WindowResult
from nmt.decode.files.sharing import check_same_work, claim_windows, gather_results
from nmt.decode.glossary.matching import Glossary
from nmt.decode.loading import load_engine
from nmt.decode.output import Formatter, check_paths, format_pair
from nmt.decode.pipeline import score_stream, translate_stream
from nmt.decode.processing.frontend import Frontend
from nmt.decode.shortlist.loader import ShortlistLoader
from nmt.decode.windows import Window, full_windows, streaming_windows
from nmt.errors import UserError
from nmt.io.glossary import read_glossary
from nmt.io.outputs import is_replaced, open_output
from nmt.log import errors_only, log
from nmt.ops.cpu.allocator import retain_freed_memory
from nmt.parallel.launch import is_under_torchrun, local_device
from nmt.parallel.store_group import StoreGroup
from nmt.text.languages import describe_language

_Windows = Iterator[Window[Any]]


def translate_file(config: TranslateConfig) -> None:
    """Under torchrun, every rank must call this. They share the work, and return once rank 0 has written it all."""
    with ExitStack() as stack:
        group = None
        if is_under_torchrun() and int(os.environ["WORLD_SIZE"]) > 1:
            group = stack.enter_context(StoreGroup())
            config = replace(config, devices=str(local_device(config.devices)))
            if group.rank:
                config = replace(config, output=os.devnull, stats=None)
        with errors_only() if group and group.rank else nullcontext():
            check_config(config, is_shared=bool(group))
            translation = _FileTranslation(config, group, stack)
        translation.run()


def check_config(config: TranslateConfig, is_shared: bool) -> None:
    if not config.model:
        raise UserError("give model=FOLDER, the out folder of a training run, or a hub name")
    check_paths(config)
    for name in ("suppress_words", "keep_words"):
        if len(words := getattr(config, name) or []) == 1 and "." in words[0] and os.path.lexists(words[0]):
            raise UserError(f'{name} takes words, not a file; give "{name}=[$(paste -sd, {words[0]})]"')
    if is_shared and (option := piped_option(config)):
        raise UserError(f"under torchrun each rank reads {option}, so it cannot be a pipe; give {option}=FILE")


class _FileTranslation:
    _journal: Journal | None
    _started: float  # by perf_counter, and earlier by the time that the saved work took

    def __init__(self, config: TranslateConfig, group: StoreGroup | None, stack: ExitStack) -> None:
        """Load the model, which `stack` frees."""
        self._stamps = read_stamps(config)
        self._inputs = inputs = Inputs(config)
        entries = read_glossary(config.glossary) if config.glossary else None
        if entries:
            log.info(f"{len(entries):,} term(s), starting with {entries[0].source!r} as {entries[0].target!r}.")
        spec, engine, self._models, _ = loaded = load_engine(
            config.model, config.devices, config.precision, config.allow_code, config.average
        )
        self._engine = stack.enter_context(closing(engine))
        retain_freed_memory()
        if inputs.is_m2 and config.tokenized is None:
            config = replace(config, tokenized=True)
        shortlists = ShortlistLoader(loaded)
        if path := shortlists.find(config.shortlist):
            config = replace(config, shortlist=str(path))  # so that the fingerprint has that file
        self._frontend = frontend = Frontend(spec, config, len(inputs.factors))
        if languages := frontend.direction.languages:  # a country's code may be another language's, as kr is
            log.info(f"Translating from {' into '.join(map(describe_language, languages))}.")
        frontend.has_target_prefixes, frontend.shortlist = bool(config.target_prefixes), shortlists.open(path)
        if entries:
            frontend.use_glossary(Glossary(entries, frontend.language))
        self._config, self._group, self._is_main = config, group, not (group and group.rank)
        self._totals = Totals()

    def run(self) -> None:
        config, totals = self._config, self._totals
        with ExitStack() as files:  # the journal comes first, so that it stays until the outputs are in place
            can_resume = is_replaced(config.output) and not piped_option(config)
            self._journal = files.enter_context(open_journal(config.output)) if can_resume else None
            stats_file = files.enter_context(open_output(config.stats)) if config.stats else None
            self._translate(files.enter_context(open_output(config.output)))
            if self._is_main:
                totals.log_warnings(config.glossary if self._frontend.glossary else None)
            if stats_file:
                stats_file.write(json.dumps(totals.stats(self._seconds())) + "\n")

    def _translate(self, output: IO[str]) -> None:
        group, self._started = self._group, time.perf_counter()
        if self._inputs.are_files or group:  # a group has no pipes, but may lack a file
            lines = self._resume(output)
            total, windows = lines.stop - 1, self._own_windows(lines.start)
        else:
            total, windows = None, streaming_windows(self._inputs.rows())
        has_bar = self._is_main and sys.stderr.isatty() and not output.isatty()
        with (
            tqdm(total=total, initial=self._totals.lines, unit=" lines", leave=False, disable=not has_bar) as bar,
            closing(self._decode(windows, output.isatty() and not group)) as results,
        ):
            for result in gather_results(group, results, lines) if group else results:
                if self._journal and result.ends_window:
                    self._journal.append(result, self._seconds())
                self._write(result, output)
                bar.update(result.lines)
        if self._is_main and total not in (None, self._totals.lines):
            raise UserError(f"{self._config.input} has changed while it was translated; repeat the command")

    def _resume(self, output: IO[str]) -> range:
        """Write the saved work, and return the numbers of the lines that are left."""
        config, group, contents = self._config, self._group, self._inputs.scan()
        if self._journal and self._journal.is_empty and contents.windows < 2:  # spare a short run the model's checksum
            self._journal = None
        fingerprint = make_fingerprint(config, contents, self._models, self._stamps) if self._journal or group else {}
        if group:
            check_same_work(group, fingerprint)
        started = self._started
        for result, seconds in self._journal.replay(fingerprint) if self._journal else ():
            self._write(result, output)
            self._started = started - seconds
        if saved := self._totals.lines:
            log.info(f"Resuming {config.output} after line {saved:,} of {contents.lines:,}.")
        return range((group.all_gather(saved)[0] if group else saved) + 1, contents.lines + 1)

    def _own_windows(self, first_line: int) -> _Windows:
        """Skip the windows that are saved, and those of other ranks."""
        is_own = claim_windows(self._group) if self._group else repeat(True)
        for window in full_windows(self._inputs.rows()):
            if window.first_line >= first_line and next(is_own):
                yield window
            elif not self._config.target:  # a corrector's handling of a line depends on the earlier ones
                self._frontend.task.observe(row[0] for row in window)

    def _write(self, result: WindowResult, output: IO[str]) -> None:
        output.write(result.text)
        output.flush()
        self._totals.add(result)

    def _seconds(self) -> float:
        return time.perf_counter() - self._started

    def _decode(self, windows: _Windows, is_terminal: bool) -> Generator[WindowResult, None, None]:
        formatter = Formatter(self._config, self._frontend.corrects, is_terminal)
        pending = deque[range]()  # the line numbers of the windows in the pipeline

        def feed() -> _Windows:
            for window in windows:
                if window:
                    pending.append(range(window.first_line, window.first_line + len(window)))
                yield window

        fed, stream = feed(), score_stream if self._config.target else translate_stream
        while (first := next(fed, None)) == []:
            self._engine.check()
        if not self._inputs.are_files:
            self._started = time.perf_counter()  # do not count the wait for a pipe's first line
        with closing(stream(chain([first or Window()], fed), self._frontend, self._engine)) as decoded:
            for outputs in decoded:
                if rest := (numbers := pending.popleft())[len(outputs) :]:
                    pending.appendleft(rest)
                yield self._format(outputs, numbers, formatter)

    def _format(self, outputs: list[Any], numbers: range, formatter: Formatter) -> WindowResult:
        """`outputs` are scores or lists of hypotheses, for the first of the lines in `numbers`."""
        glossary, eos = self._frontend.glossary, self._frontend.spec.tokenizers.target.vocabulary.eos
        warnings = defaultdict(list)
        if self._config.target:
            best, text = outputs, "".join(format_pair(pair, self._config.format) for pair in outputs)
        else:
            best, text = [hypotheses[0] for hypotheses in outputs], "".join(map(formatter, outputs, numbers))
            for number, hypothesis in zip(numbers, best, strict=False):
                for warning in hypothesis.warnings:
                    warnings[warning].append(number)
        tokens = sum(len(one.tokens) - one.tokens.count(eos) for one in best)
        has_term, ends_window = bool(glossary and glossary.has_matched), len(outputs) == len(numbers)
        return WindowResult(numbers.start, len(outputs), text, tokens, warnings, has_term, ends_window)
