"""Reading the corpus twice, once for a sample and once to clean it, and reading the test sets."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from tempfile import TemporaryFile, gettempdir
from typing import Any

from nmt.cleaning.config import CleanConfig
from nmt.cleaning.tsv_writer import fits_tsv
from nmt.data.config import CorpusConfig
from nmt.data.corpus import read_rows, reservoir_sample
from nmt.data.filters.duplicates import HashSet, hash_texts
from nmt.data.filters.words import normalize
from nmt.errors import UserError
from nmt.io.files import catch_write_errors
from nmt.io.lines import display_name, is_rereadable, peek, read_lines
from nmt.io.m2 import is_m2, parse_m2
from nmt.io.pairs import PairRow, has_table_name, is_table, parse_pairs
from nmt.io.xml.tmx import has_tmx_name, read_tmx_texts
from nmt.log import errors_only

_BLOCK_CHARACTERS, _BLOCK_ROWS = 400_000, 4000
_SAMPLE_SIZE, _MAX_SAMPLED_CHARACTERS = 80_000, 3000


class Corpus:
    """Takes a uniform sample, since corpora are often sorted or concatenated. A pipe is copied to a temporary file."""

    def __init__(self, config: CleanConfig, files: ExitStack) -> None:
        data = {name: value for name, value in vars(config.data).items() if name != "encoding"}
        self._corpus = CorpusConfig(**data, source_lang=config.source_lang, target_lang=config.target_lang)
        self._encoding, self.size = config.data.encoding, 0
        is_pipe = not all(map(is_rereadable, self._corpus.files()))
        self._copy = files.enter_context(TemporaryFile()) if is_pipe else None  # noqa: SIM115
        rows = chain.from_iterable(map(self._note, self._read()))
        usable = (row for row in rows if len(row.source) + len(row.target) <= _MAX_SAMPLED_CHARACTERS)
        self.sample = reservoir_sample(usable, _SAMPLE_SIZE)

    def blocks(self) -> Iterator[list[PairRow]]:
        if self._copy:
            self._copy.seek(0)
            yield from (list(map(PairRow._make, json.loads(line))) for line in self._copy)
            return
        blocks = self._read()
        while True:
            with errors_only():  # the first pass has logged what the reader has to say
                block = next(blocks, None)
            if not block:
                return
            yield block

    def _read(self) -> Iterator[list[PairRow]]:
        return in_blocks(read_rows(self._corpus, "data", self._encoding))

    def _note(self, block: list[PairRow]) -> list[PairRow]:
        self.size += len(block)
        if self._copy:
            with catch_write_errors(f"a copy of the input to {gettempdir()} (set TMPDIR to choose another folder)"):
                self._copy.write(json.dumps(block, ensure_ascii=False).encode(errors="surrogatepass") + b"\n")
        return block


def in_blocks(rows: Iterable[PairRow]) -> Iterator[list[PairRow]]:
    block, size = [], 0
    for row in rows:
        block.append(row)
        if (size := size + len(row.source) + len(row.target)) >= _BLOCK_CHARACTERS or len(block) == _BLOCK_ROWS:
            yield block
            block, size = [], 0
    if block:
        yield block


def defect(row: PairRow) -> str:
    """Why the row is not a pair that could be written and trained on, or else ""."""
    if row.is_malformed or not fits_tsv(row.source, row.target):
        return "malformed"
    return "" if row.source and row.target else "empty"


def read_test_sets(paths: Iterable[str], columns: list[Any] | None) -> HashSet:
    """They are UTF-8 whatever the corpus is: in a wrong 8-bit encoding they would silently match nothing."""
    texts = HashSet()
    for path in paths:
        texts.add(hash_texts(normalize([text for text in _read_texts(path, columns) if text.strip()])))
    return texts


def _read_texts(path: str, columns: list[Any] | None) -> Iterable[str]:
    """The lines of a text, or both sides of a file of pairs."""
    if has_tmx_name(path):
        return read_tmx_texts(path)
    lines, name = list(read_lines(path)), display_name(path)
    if is_m2(peek(iter(lines))[0]):
        return [text for one in parse_m2(lines, name) for text in (one.source, *one.corrected())]
    if has_table_name(path, lines) or is_table(lines):
        try:
            return [*chain.from_iterable(parse_pairs(iter(lines), name, None, None))]
        except UserError:  # it may be laid out as the corpus is
            return chain.from_iterable(parse_pairs(iter(lines), name, columns, "data.columns"))
    return lines
