"""Reading a corpus from aligned files, TSV, CSV, JSON Lines, M2, TMX, correct text or a Python list."""

import hashlib
import heapq
import json
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import IO, TypeVar

import numpy as np

from nmt.data.config import TRANSFORMS, CorpusConfig, NoiseConfig
from nmt.data.source_tags import check_tag
from nmt.errors import UserError, unknown
from nmt.io.factors import listed_factors, read_factors, zip_factors
from nmt.io.lines import display_name, peek, read_lines, zip_lines
from nmt.io.m2 import AnnotatedSentence, is_m2, parse_m2
from nmt.io.pairs import Pair, PairRow, clean_pairs, is_column_pair, parse_pairs, parse_rows
from nmt.io.xml.tmx import has_tmx_name, is_tmx, parse_tmx, read_xml_blocks
from nmt.options import path_list
from nmt.text.correction.tokenized import detokenize

Example = tuple[str, ...]  # a source, its target, and a line of labels for each factor
_Entry = Pair | AnnotatedSentence

_BLOCK_CHARACTERS = 2_000_000
_Item = TypeVar("_Item")


def check_corpus(corpus: CorpusConfig, key: str) -> None:
    if corpus.noise != NoiseConfig() and "noise" not in corpus.active_transforms():
        raise UserError(f"{key}.noise has no effect without {key}.clean or {key}.transforms=[noise]")
    if corpus.sampling != CorpusConfig.sampling and "sample_subwords" not in corpus.active_transforms():
        raise UserError(f"{key}.sampling has no effect without {key}.transforms=[sample_subwords]")
    if corpus.tag is not None:
        check_tag(corpus.tag, key)
    file_options = [name for name in ("src", "tgt", "path", "clean") if getattr(corpus, name)]
    if corpus.pairs is not None:
        if file_options:
            raise UserError(f"{key} has both pairs and {key}.{file_options[0]}; put one of them under data.mix.NAME")
    elif file_options not in (["src", "tgt"], ["path"], ["clean"]):
        raise UserError(
            f"give either both {key}.src and {key}.tgt, or {key}.path for one TSV, CSV, JSON Lines, M2 or TMX file, "
            f"or {key}.clean for correct text; more corpora go under data.mix.NAME"
        )
    for name in corpus.transforms or ():
        if name.lower() not in TRANSFORMS:
            raise unknown(f"transform in {key}.transforms", name, TRANSFORMS)
    if corpus.clean and "skip_unchanged" in corpus.active_transforms():
        raise UserError(f"skip_unchanged would drop all of {key}.clean; remove it from {key}.transforms")
    if corpus.factor_lines is not None and (corpus.pairs is None or corpus.factors):
        raise UserError(f"{key}.factor_lines goes with {key}.pairs, in place of the files of {key}.factors")
    if count_factors(corpus) and (used := [name for name in corpus.active_transforms() if name != "skip_unchanged"]):
        raise UserError(f"{key} uses {used[0]}, which changes the source that its factors label; remove one of them")
    if corpus.columns is not None and not (corpus.path and is_column_pair(corpus.columns)):
        raise UserError(f"{key}.columns takes two columns of {key}.path, by name or counted from 1: [en,de] or [2,1]")


def count_factors(corpus: CorpusConfig) -> int:
    return len(path_list(corpus.factors)) + len(listed_factors(corpus.factor_lines, "factor_lines"))


def read_pairs(corpus: CorpusConfig, key: str, encoding: str) -> Iterator[Example]:
    """An M2 sentence gives an example for each distinct correction."""
    for entry, factors in read_entries(corpus, key, encoding):
        if isinstance(entry, AnnotatedSentence):
            yield from ((entry.source, target, *factors) for target in dict.fromkeys(entry.corrected()))
        else:
            yield entry + factors


def read_entries(corpus: CorpusConfig, key: str, encoding: str) -> Iterator[tuple[_Entry, tuple[str, ...]]]:
    """Yield stripped entries and their factors, after the deterministic transforms. `key` is for error messages."""
    entries: Iterable[Sequence[str] | AnnotatedSentence]
    if corpus.pairs is not None:
        entries = clean_pairs(corpus.pairs, f"{key}.pairs")
    elif corpus.clean:
        first_rows, lines = _peek_rows(read_lines(corpus.clean, encoding), corpus.clean)
        if is_m2(first_rows) and any("|||" in row for row in first_rows):
            raise UserError(f"{corpus.clean} is M2; give it as {key}.path, with {key}.transforms=[from_target,noise]")
        entries = ((line, line) for line in lines)
    elif corpus.path:
        entries = _read_file(corpus.path, corpus, key, encoding)
    else:
        entries = _zip_files(corpus.files(), partial(read_lines, encoding=encoding))
    skip_unchanged, from_target = (name in corpus.active_transforms() for name in ("skip_unchanged", "from_target"))
    detokenizes = "detokenize" in corpus.active_transforms()
    factors = read_factors(path_list(corpus.factors), encoding)
    factors += listed_factors(corpus.factor_lines, f"{key}.factor_lines")
    labeled = zip_factors(entries, _source_of, factors, bool(corpus.path)) if factors else zip(entries, repeat(()))
    for entry, labels in labeled:
        source, *targets = (
            [entry.source, *entry.corrected()] if isinstance(entry, AnnotatedSentence) else map(str.strip, entry)
        )
        if skip_unchanged and all(target == source for target in targets):
            continue
        if detokenizes:
            source, *targets = map(detokenize, [source, *targets])
        if from_target or detokenizes:
            yield from (((target if from_target else source, target), labels) for target in dict.fromkeys(targets))
        else:
            yield entry if isinstance(entry, AnnotatedSentence) else (source, targets[0]), labels


def read_rows(corpus: CorpusConfig, key: str, encoding: str) -> Iterator[PairRow]:
    """Like `read_pairs`, but for a dirty corpus: a bad row is no error, and bad bytes become UNDECODABLE.

    The pairs of a list or an M2 file are numbered by their position. No transforms are applied.
    """
    read = partial(read_lines, encoding=encoding, is_strict=False, cuts_long_lines=True)
    pairs: Iterable[Sequence[str]]
    if corpus.pairs is not None:
        pairs = clean_pairs(corpus.pairs, f"{key}.pairs")
    elif not corpus.path:
        pairs = _zip_files(corpus.files(), read)
    else:
        rows, lines = _try_tmx(read, corpus.path, corpus, key)
        if rows is not None:
            return rows
        sentences, lines = _try_m2(lines, corpus.path, corpus, key)
        if sentences is None:
            return parse_rows(lines, display_name(corpus.path), corpus.columns, f"{key}.columns", is_strict=False)
        pairs = ((one.source, target) for one in sentences for target in dict.fromkeys(one.corrected()))
    return (PairRow(number, source.strip(), target.strip()) for number, (source, target) in enumerate(pairs, 1))


def reservoir_sample(items: Iterable[_Item], count: int) -> list[_Item]:
    """At most `count` items of a stream, in a random order that is the same in every run."""
    rng = random.Random(0)
    return heapq.nsmallest(count, items, key=lambda _: rng.random())


def _source_of(entry: Sequence[str] | AnnotatedSentence) -> str:
    return entry.source if isinstance(entry, AnnotatedSentence) else entry[0]


def checksum_bytes(examples: Iterable[Example]) -> bytes:
    """Serialize examples for a corpus checksum. Checkpoints store the checksum, so this must never change."""
    return "\n".join([*chain.from_iterable(examples), ""]).encode()


class SpooledCorpus:
    """A copy of a corpus in a temporary file, so that even a pipe can be read several times.

    Each line of the file is a JSON block of examples. Pairs with an empty side are counted and dropped.
    """

    def __init__(self, examples: Iterable[Example], file: IO[bytes]) -> None:
        self._file = file
        self._offsets: list[int] = []  # of each block
        self.size = self.empty = self.characters = 0
        sha256 = hashlib.sha256()
        for block in self._split_into_blocks(examples):
            sha256.update(checksum_bytes(block))
            self._offsets.append(file.tell())
            file.write(json.dumps(block, ensure_ascii=False).encode() + b"\n")
            self.size += len(block)
        self.digest = sha256.hexdigest()[:16]
        self.train_mask = np.ones(self.size, dtype=bool)  # false where a pair is held out

    def _split_into_blocks(self, examples: Iterable[Example]) -> Iterator[list[Example]]:
        block: list[Example] = []
        block_end = _BLOCK_CHARACTERS
        for example in examples:
            source, target = example[:2]
            if not (source and target):
                self.empty += 1
                continue
            block.append(example)
            self.characters += len(source) + len(target)
            if self.characters >= block_end:
                yield block
                block, block_end = [], self.characters + _BLOCK_CHARACTERS
        if block:
            yield block

    def blocks(self, mask: np.ndarray) -> Iterator[list[Example]]:
        """Yield the examples that `mask` selects, in order, a block at a time."""
        self._file.seek(0)
        start = 0
        for line in self._file:
            block = json.loads(line)
            yield [tuple(block[index]) for index in np.flatnonzero(mask[start : start + len(block)]).tolist()]
            start += len(block)

    def examples(self, mask: np.ndarray) -> Iterator[Example]:
        return chain.from_iterable(self.blocks(mask))

    def sample(self, count: int) -> list[Pair]:
        """At most `count` random pairs, none of which is held out."""
        return [(one[0], one[1]) for one in self.examples(self.train_mask & self.random_mask(count))]

    def pairs_of_some_blocks(self, count: int) -> list[Pair]:
        """The pairs of at most `count` evenly spaced blocks. Unlike `sample`, this does not read all the file."""
        pairs = []
        for offset in self._offsets[:: math.ceil(len(self._offsets) / count)]:
            self._file.seek(offset)
            pairs += [(example[0], example[1]) for example in json.loads(self._file.readline())]
        return pairs

    def find(self, predicate: Callable[[Example], bool]) -> dict[int, Example]:
        """The examples for which `predicate` holds, by row."""
        self._file.seek(0)
        examples = chain.from_iterable(map(json.loads, self._file))
        return {row: tuple(example) for row, example in enumerate(examples) if predicate(example)}

    def random_mask(self, count: int) -> np.ndarray:
        """Select `count` random pairs. This ignores the run's seed, so that all seeds train on the same data."""
        mask = np.zeros(self.size, dtype=bool)
        mask[np.random.default_rng(count).choice(self.size, min(count, self.size), replace=False)] = True
        return mask


def _peek_rows(lines: Iterator[str], path: str) -> tuple[list[str], Iterator[str]]:
    """Like `peek`, but rejects a file whose lines end in CR alone."""
    first_rows, lines = peek(lines)
    if len(first_rows) == 1 and "\r" in first_rows[0].strip():
        raise UserError(f"{path} is a single line, because its rows end in CR alone; save it with LF or CRLF")
    return first_rows, lines


def _zip_files(paths: list[str], read: Callable[[str], Iterator[str]]) -> Iterator[tuple[str, ...]]:
    files = list(map(read, paths))  # open all first: pipes may share a writer
    return zip_lines([_peek_rows(lines, path)[1] for lines, path in zip(files, paths, strict=True)], paths)


def _read_file(path: str, corpus: CorpusConfig, key: str, encoding: str) -> Iterator[Pair | AnnotatedSentence]:
    rows, lines = _try_tmx(partial(read_lines, encoding=encoding), path, corpus, key)
    if rows is not None:
        return ((row.source, row.target) for row in rows)
    sentences, lines = _try_m2(lines, path, corpus, key)
    if sentences is not None:
        return sentences
    may_skip = not count_factors(corpus)  # a skipped row would leave its labels behind
    return parse_pairs(lines, display_name(path), corpus.columns, f"{key}.columns", skip_stray_tabs=may_skip)


def _try_tmx(
    read: Callable[[str], Iterator[str]], path: str, corpus: CorpusConfig, key: str
) -> tuple[Iterator[PairRow] | None, Iterator[str]]:
    """The rows if the file is TMX, and else None and all the lines."""
    if has_tmx_name(path):
        blocks = read_xml_blocks(path)
    else:
        first_rows, lines = _peek_rows(read(path), path)
        if not is_tmx(first_rows):
            return None, lines
        blocks = (f"{line}\n" for line in lines)
    if corpus.columns and not isinstance(corpus.columns[0], str):
        raise UserError(f"{path} is TMX, so {key}.columns takes two languages, such as [en,de]")
    own = corpus.source_lang or corpus.languages.source, corpus.target_lang or corpus.languages.target
    return parse_tmx(blocks, path, corpus.columns or own, f"{key}.columns"), iter(())


def _try_m2(
    lines: Iterator[str], path: str, corpus: CorpusConfig, key: str
) -> tuple[Iterator[AnnotatedSentence] | None, Iterator[str]]:
    """The sentences if the file is M2, and else None and all the lines."""
    first_rows, lines = _peek_rows(lines, path)
    if not is_m2(first_rows):
        return None, lines
    if corpus.columns:
        raise UserError(f"{path} is M2, which has no columns; remove {key}.columns")
    return parse_m2(lines, path), lines
