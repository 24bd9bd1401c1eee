"""Translating a document or a folder of them: the body of `nmt-translate` for those inputs."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nmt.decode.config import DOCUMENT_FORMATS, SearchConfig, TranslateConfig
from nmt.decode.files.results import Totals
from nmt.decode.output import check_paths
from nmt.decode.processing.hypotheses import Hypothesis
from nmt.decode.translate_file import check_config
from nmt.decode.translator import Translator
from nmt.documents.folders import File, copy, list_folder, make_output_folders
from nmt.documents.formats import format_of, load_parser
from nmt.documents.stream import DocumentStream, Source, line_option, split_target_lang
from nmt.documents.units import ParseError
from nmt.errors import UserError
from nmt.io.glossary import read_glossary
from nmt.io.lines import STANDARD_STREAM, display_name, is_rereadable, read_text
from nmt.io.outputs import open_output
from nmt.io.pairs import is_table
from nmt.log import errors_only, log
from nmt.ops.cpu.allocator import retain_freed_memory
from nmt.parallel.launch import is_under_torchrun

MAX_DOCUMENT_BYTES = 32_000_000


def has_documents(config: TranslateConfig) -> bool:
    return _is_folder(config) or _format(config) in DOCUMENT_FORMATS


def translate_documents(config: TranslateConfig) -> None:
    _check(config)
    sources: Iterable[Source]
    if is_folder := _is_folder(config):
        files = list_folder(config.input, config.output, config.input_format)
        check_paths(config, [(file.input, file.output) for file in files])
        documents = [file for file in files if file.format]
        _check_all_parse(documents, config)
        log.info(f"Translating {len(documents):,} file(s), and copying {len(files) - len(documents):,}.")
    else:
        files = documents = [File(config.input, config.output, _format(config))]
        source = _read(files[0], config)
    with ExitStack() as stack:
        search = _Search(config, stack)
        if is_folder:
            make_output_folders(files)
            sources = _read_again(documents, replace(config, target_lang=search.language))
        elif search.language == config.target_lang:
            sources = [source]
        else:  # the model has named the language
            sources = [Source(source.name, source.text, source.format, search.language)]
        stats_file = stack.enter_context(open_output(config.stats)) if config.stats else None
        stream, started = DocumentStream(search), time.perf_counter()
        translations = stack.enter_context(closing(stream.translate(sources)))
        for number, file in enumerate(documents, 1):
            search.bar.set_description(f"file {number:,} of {len(documents):,}")
            # Before the translation, so that a wrong path fails at once.
            with open_output(file.output, cleans_folder=not is_folder) as output:
                translation = next(translations)
                search.bar.clear()
                output.write(translation)
        for file in files:
            if not file.format:
                copy(file)
        stream.log_warnings()
        search.log_warnings()
        if stats_file:
            stats_file.write(json.dumps(search.totals.stats(time.perf_counter() - started)) + "\n")


def _is_folder(config: TranslateConfig) -> bool:
    return config.input != STANDARD_STREAM and Path(config.input).is_dir()


def _format(config: TranslateConfig) -> str | None:
    return format_of(str(config.input)) if config.input_format == "auto" else config.input_format


def _check(config: TranslateConfig) -> None:
    check_config(config, is_shared=False)
    by_line = "table" if config.columns else "text"
    hint = "" if _is_folder(config) else f", or give input_format={by_line} to read the file line by line"
    if name := line_option(vars(config)):
        raise UserError(f"{name} works on lines, not on documents; leave it out{hint}")
    if is_under_torchrun() and int(os.environ["WORLD_SIZE"]) > 1:
        raise UserError(f"torchrun shares out lines, not documents; use devices on one machine{hint}")


def _read(file: File, config: TranslateConfig) -> Source:
    assert file.format
    text = read_text(file.input, config.encoding, MAX_DOCUMENT_BYTES, is_xml=file.format == "xliff")
    try:
        return Source(display_name(file.input), text, file.format, config.target_lang)
    except UserError as error:
        if _is_folder(config) or not isinstance(error.__cause__, ParseError):
            raise
        if file.format == "json" and is_table(text.removeprefix("\ufeff").split("\n")):
            raise UserError(f"{error}; it looks like JSON Lines, so give input_format=table for its sources") from None
        raise UserError(f"{error}; input_format=text would translate it line by line, markup and all") from None


def _check_all_parse(documents: list[File], config: TranslateConfig) -> None:
    """Name every bad file, before the model is loaded and anything is written."""
    for format in {file.format for file in documents if file.format}:
        load_parser(format)
    errors = []
    for file in documents:
        try:
            _read(file, config)
        except UserError as error:
            errors.append(str(error))
    if len(errors) > 1:
        log.error("\n".join(errors))
        raise UserError(f"these {len(errors):,} files cannot be read, so nothing is written; fix or move them")
    if errors:
        raise UserError(errors[0])


def _read_again(documents: list[File], config: TranslateConfig) -> Iterator[Source]:
    """Parsing twice costs less than holding a whole folder in memory."""
    for file in documents:
        with errors_only():  # the first pass has logged the same
            source = _read(file, config)
        yield source


class _Search:
    """Searches with the command's model and options, and counts the work."""

    def __init__(self, config: TranslateConfig, stack: ExitStack) -> None:
        """Load the model, which `stack` frees."""
        loading = {name: getattr(config, name) for name in ("devices", "precision", "allow_code", "average")}
        self._translator = stack.enter_context(Translator.load(config.model, **loading))
        retain_freed_memory()
        self.language, target_lang = split_target_lang(self._translator, config.target_lang)
        self._config, self.totals = replace(config, target_lang=target_lang), Totals()
        self.bar = stack.enter_context(tqdm(unit=" units", leave=False, disable=not sys.stderr.isatty()))

    @cached_property
    def _options(self) -> dict[str, Any]:
        config, names = self._config, [*(field.name for field in fields(SearchConfig)), "glossary", "shortlist"]
        options = {name: getattr(config, name) for name in names}
        if config.glossary and not is_rereadable(config.glossary):  # a large folder takes several searches
            options["glossary"] = {entry.source: entry.target for entry in read_glossary(config.glossary)}
        return options

    def __call__(self, lines: Iterator[str]) -> Iterator[Hypothesis]:
        eos = self._translator.tokenizer.vocabulary.eos
        for best, *_ in self._translator.search(lines, **self._options):
            self.totals.lines += 1
            self.totals.tokens += len(best.tokens) - best.tokens.count(eos)
            self.bar.update()
            yield best

    def log_warnings(self) -> None:
        self.totals.has_term = self._translator.has_matched_a_term
        self.totals.log_warnings(self._config.glossary)
