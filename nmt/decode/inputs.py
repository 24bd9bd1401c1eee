"""The lines that `nmt-translate` reads, from plain text or from a table of pairs."""

from collections.abc import Iterator
from itertools import chain, islice

from nmt.data.corpus import is_table, parse_pairs
from nmt.data.input_format import asks_for_table, is_named_table, table_suffix
from nmt.data.lines import align, display_name, is_rereadable, read_lines
from nmt.data.quoting import LOOKAHEAD
from nmt.decode.config import TranslateConfig
from nmt.errors import UserError
from nmt.log import log

_FEWEST_TELLING_ROWS = 10


class Inputs:
    """Each row is a line, with its target or its target prefix after it if the lines have those."""

    def __init__(self, config: TranslateConfig) -> None:
        self._config = config
        self._paths = [config.input, *filter(None, [config.target, config.target_prefixes])]
        self.are_files = all(map(is_rereadable, self._paths))
        is_asked = asks_for_table(config.input_format, config.columns)
        self._is_table = [is_asked or self._holds_pairs(config.input)]
        if config.target:
            self._is_table += [self._is_table[0] if config.target == config.input else self._holds_pairs(config.target)]

    def rows(self) -> Iterator[tuple[str, ...]]:
        files = [read_lines(path, self._config.encoding) for path in self._paths]
        for side, has_pairs in enumerate(self._is_table):
            if has_pairs:
                files[side] = self._column(files[side], side)
        yield from align(files, self._paths)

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
        lines = list(islice(filter(str.strip, read_lines(path, self._config.encoding)), LOOKAHEAD))
        if table_suffix(path):
            return is_table(lines) or is_named_table(path, lines)
        if len(lines) > _FEWEST_TELLING_ROWS and is_table(lines):
            log.warning(
                f"{path} looks like a table, but each whole line is taken for a sentence. "
                "Give input_format=table if it holds pairs, or else input_format=text."
            )
        return False
