"""Text in, text out."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import fields
from itertools import zip_longest
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from nmt.decode.config import SearchConfig, TranslateConfig
from nmt.decode.engine.client import EngineClient
from nmt.decode.engine.scheduler import CLOSED
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.loading import ModelName, load_engine
from nmt.decode.pipeline import score_windows, search_windows, submit_line
from nmt.decode.processing.frontend import Frontend, alphabet_of
from nmt.decode.processing.glossary import Glossary
from nmt.decode.processing.hypotheses import Hypothesis
from nmt.decode.processing.pairs import Pair, PairScore
from nmt.decode.windows import full_windows
from nmt.errors import UserError, unknown
from nmt.io.glossary import glossary_from_mapping, read_glossary
from nmt.io.lines import check_line_size
from nmt.parallel.devices import Devices

_MISSING = object()
_PASSED_APART = ("glossary", "target_prefixes")


class Translator:
    """A model that is ready to translate. Make one with `Translator.load`. Threads that share it share its batches."""

    def __init__(self, spec: EnsembleSpec, workers: EngineClient) -> None:
        self._spec, self._alphabet = spec, alphabet_of(spec)
        self._engine: EngineClient | None = workers
        self._glossary: Glossary | None = None  # the latest, since a server gives the same one again and again

    @classmethod
    def load(
        cls,
        model: ModelName | Sequence[ModelName],
        *,
        devices: Devices = "auto",
        precision: str = "auto",
        allow_code: bool = False,
    ) -> "Translator":
        """A list of models is an ensemble, and several devices get a process each.

        `allow_code` lets the folder of a custom model name a class to import.
        """
        precision = precision.lower() if isinstance(precision, str) else precision
        TranslateConfig(precision=precision, allow_code=allow_code)  # it checks them
        return cls(*load_engine(model, devices, precision, allow_code))

    def close(self) -> None:
        """End its engines, fail what they have not finished, and let go of the model. A `with` block does the same."""
        if self._engine:
            self._engine.close()
        self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """The best translation of each line. The options are the search keys of `nmt-translate`, such as `beam`."""
        return [hypotheses[0].text for hypotheses in self.search(lines, **options)]

    def search(
        self,
        lines: Iterable[str],
        *,
        glossary: str | Path | Mapping[str, str] | None = None,
        target_prefixes: Iterable[str] | None = None,
        **options: Any,
    ) -> Iterator[list[Hypothesis]]:
        """Each line's `nbest` hypotheses, best first. Lines are read as results are taken, so any number may pass."""
        rows: Iterator[tuple[str, ...]] = zip(_checked(lines, "the input"))
        if target_prefixes is not None:
            rows = _side_by_side(_checked(lines, "the input"), _checked(target_prefixes, "target_prefixes"))
        frontend, workers = self._search_frontend(options, glossary, target_prefixes is not None)
        return (one for window in search_windows(full_windows(rows), frontend, workers) for one in window)

    def submit(
        self, line: str, *, glossary: str | Path | Mapping[str, str] | None = None, **options: Any
    ) -> Future[list[Hypothesis]]:
        """Start on one line, and return at once. The future gives what `search` gives for it, or its own error.

        It can be cancelled until it is done.
        """
        self._open_workers().check()
        try:
            row = (_checked_line(line, "the input", 1),)
            return submit_line(row, *self._search_frontend(options, glossary, has_prefixes=False))
        except UserError as error:
            failed: Future[list[Hypothesis]] = Future()
            failed.set_exception(error)
            return failed

    def score(
        self, sources: Iterable[str], targets: Iterable[str | Sequence[int]], **options: Any
    ) -> Iterator[PairScore]:
        """How likely each target is, given its source. A target is text, or a hypothesis's `tokens`."""
        _check_list(targets, "the targets")
        pairs = enumerate(_side_by_side(_checked(sources, "the input"), targets), 1)
        checked = (self._checked_pair(source, target, number) for number, (source, target) in pairs)
        apart = [key for key in _PASSED_APART if options.pop(key, None) is not None]
        frontend = Frontend(self._spec, _config(options, ["target", *apart]), self._alphabet)
        windows = score_windows(full_windows(checked), frontend, self._open_workers())
        return (one for window in windows for one in window)

    def _open_workers(self) -> EngineClient:
        if not (workers := self._engine):
            raise UserError(CLOSED)
        return workers

    def _search_frontend(
        self, options: dict[str, Any], glossary: str | Path | Mapping[str, str] | None, has_prefixes: bool
    ) -> tuple[Frontend, EngineClient]:
        config = _config(options, ["glossary"] * (glossary is not None) + ["target_prefixes"] * has_prefixes)
        workers, frontend = self._open_workers(), Frontend(self._spec, config, self._alphabet)
        if glossary is not None:
            frontend.glossary = self._load_glossary(glossary, frontend.prefix)
        return frontend, workers

    def _load_glossary(self, given: str | Path | Mapping[str, str], source_prefix: str) -> Glossary:
        if not isinstance(given, Mapping | str | os.PathLike):
            raise UserError(f"glossary takes a path, or a dict of source and target terms, not {type(given).__name__}")
        entries = glossary_from_mapping(given) if isinstance(given, Mapping) else read_glossary(os.fspath(given))
        if not (glossary := self._glossary) or glossary.made_of != (entries, source_prefix):
            glossary = self._glossary = Glossary(entries, self._spec, source_prefix)
        return glossary

    def _checked_pair(self, source: str, target: Any, number: int) -> Pair:
        if not isinstance(target, list | tuple):
            return source, _checked_line(target, "the targets", number)
        size = self._spec.tokenizers.target.vocabulary.size
        if not all(isinstance(token, Integral) and 0 <= int(token) < size for token in target):
            raise UserError(f"line {number} of the targets is neither text nor a list of ids below {size}")
        return source, tuple(target)


def _config(options: dict[str, Any], other_keys: list[str]) -> SearchConfig:
    known = [spec.name for spec in fields(SearchConfig)]
    if strange := options.keys() - known:
        raise unknown("option", min(strange), [*known, *_PASSED_APART])
    config = SearchConfig(**options)
    config.check_combination(other_keys)
    return config


def _check_list(lines: Any, name: str) -> None:
    if isinstance(lines, str):
        raise UserError("give a list of lines, not one string: translate([text])")
    if not (isinstance(lines, Iterable) or hasattr(lines, "__getitem__")):
        raise UserError(f"{name} must be a list of lines, not {type(lines).__name__}")


def _checked(lines: Iterable[str], name: str) -> Iterator[str]:
    _check_list(lines, name)
    return (_checked_line(line, name, number) for number, line in enumerate(lines, 1))


def _checked_line(line: object, name: str, number: int) -> str:
    if not isinstance(line, str):
        raise UserError(f"line {number} of {name} is {type(line).__name__}, not a string")
    check_line_size(line, name, number)
    if not line.isascii() and re.search("[\ud800-\udfff]", line):
        raise UserError(f"line {number} of {name} is not valid text: it holds half a surrogate pair")
    return line


def _side_by_side(lines: Iterable[str], others: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for number, row in enumerate(zip_longest(lines, others, fillvalue=_MISSING)):
        if any(part is _MISSING for part in row):
            raise UserError(f"the two lists must be of one length, but one ends after {number} lines")
        yield row
