"""The files that `nmt-translate` reads."""

import json
from collections.abc import Iterator
from hashlib import sha256
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from nmt.decode.config import TranslateConfig
from nmt.decode.windows import full_windows
from nmt.errors import UserError
from nmt.io.factors import append_factors, read_factors
from nmt.io.lines import display_name, input_exists, is_rereadable, peek, read_lines, zip_lines
from nmt.io.m2 import is_m2, parse_m2
from nmt.io.pairs import has_table_name, is_table, is_table_requested, parse_pairs, table_suffix
from nmt.io.tables import LOOKAHEAD_LINES
from nmt.io.xml.tmx import has_tmx_name
from nmt.log import errors_only, log
from nmt.options import path_list, walk_options

OUTPUT_OPTIONS = ("output", "stats")
_MIN_ROWS_TO_WARN = 10


def input_paths(config: TranslateConfig) -> list[tuple[str, str]]:
    """The (option, path) of all that is read besides the model. A new `path_option` is an input by default."""
    return [
        (option, path)
        for option, spec, value in walk_options(config)
        if spec.metadata.get("is_path") and option not in ("model", *OUTPUT_OPTIONS)
        for path in path_list(value)
    ]


def piped_option(config: TranslateConfig) -> str | None:
    """The first option, if any, whose input can be read only once."""
    existing = ((option, path) for option, path in input_paths(config) if input_exists(path))
    return next((option for option, path in existing if not (is_rereadable(path) or Path(path).is_dir())), None)


class Contents(NamedTuple):
    lines: int
    windows: int
    digests: dict[str, str]  # for each option, of the lines as they are parsed and split into windows


class Inputs:
    """Reads the input, with any targets, target prefixes or factors alongside, from text files or tables of pairs."""

    def __init__(self, config: TranslateConfig) -> None:
        self._config = config
        options = ["input", *(option for option in ("target", "target_prefixes") if getattr(config, option))]
        self._paths = [getattr(config, option) for option in options]
        if config.input_format != "text" and (tmx := next(filter(has_tmx_name, self._paths), None)):
            raise UserError(
                f"{tmx} is a translation memory, which nmt-train and nmt-clean read; "
                "input_format=text would translate it line by line, markup and all"
            )
        self.is_m2 = config.input_format == "auto" and ".m2" in Path(str(config.input).lower()).suffixes[-2:]
        self.factors = path_list(config.factors)
        self._options = options + ["factors"] * len(self.factors)  # of each item of a row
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

    def scan(self) -> Contents:
        """Read the files through, which finds a bad line now instead of hours later."""
        lines, windows, digests = 0, 0, {option: sha256() for option in self._options}
        with errors_only():  # the second pass logs the same
            for window in full_windows(self.rows()):
                lines, windows = lines + len(window), windows + 1
                for option, column in zip(self._options, zip(*window, strict=True), strict=True):
                    digests[option].update(json.dumps(column).encode())
        return Contents(lines, windows, {option: digest.hexdigest() for option, digest in digests.items()})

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


def _m2_sources(lines: Iterator[str], path: str) -> Iterator[str]:
    first_rows, lines = peek(lines)
    yield from (sentence.source for sentence in parse_m2(lines, path)) if is_m2(first_rows) else lines
