"""Sentence pairs from aligned files, TSV, CSV, JSON Lines, M2 and correct text.

A corpus that is read once, as a pipe must be, and gone through several times.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import IO, Any

import numpy as np

from nmt.data.config import TRANSFORMS, CorpusConfig, NoiseConfig
from nmt.data.source_tags import check_tag
from nmt.errors import UserError, unknown
from nmt.io.lines import display_name, peek, read_lines, zip_lines
from nmt.io.m2 import AnnotatedSentence, is_m2, parse_m2
from nmt.io.pairs import Pair, is_column_pair, parse_pairs

_BLOCK_CHARACTERS = 2_000_000


def check_corpus(corpus: CorpusConfig, key: str) -> None:
    if corpus.noise != NoiseConfig() and "noise" not in corpus.active_transforms():
        raise UserError(f"{key}.noise has no effect without {key}.clean or {key}.transforms=[noise]")
    if corpus.sampling != CorpusConfig.sampling and "sample_subwords" not in corpus.active_transforms():
        raise UserError(f"{key}.sampling has no effect without {key}.transforms=[sample_subwords]")
    if corpus.tag is not None:
        check_tag(corpus.tag, key)
    given = [name for name in ("src", "tgt", "path", "clean") if getattr(corpus, name)]
    if given not in (["src", "tgt"], ["path"], ["clean"]):
        raise UserError(
            f"give either both {key}.src and {key}.tgt, or {key}.path for one TSV, CSV, JSON Lines or M2 file, "
            f"or {key}.clean for correct text; further corpora go under data.mix.NAME"
        )
    for name in corpus.transforms or ():
        if name.lower() not in TRANSFORMS:
            raise unknown(f"transform in {key}.transforms", name, TRANSFORMS)
    if corpus.clean and "skip_unchanged" in corpus.active_transforms():
        raise UserError(f"skip_unchanged would leave nothing of {key}.clean; take it out of {key}.transforms")
    if corpus.columns is not None and not (corpus.path and is_column_pair(corpus.columns)):
        raise UserError(f"{key}.columns takes two columns of {key}.path, by name or counted from 1: [en,de] or [2,1]")


def read_pairs(corpus: CorpusConfig, key: str, encoding: str) -> Iterator[tuple[str, ...]]:
    """Each source and its target. A sentence in M2 has each different correction as a further target."""
    for entry in read_entries(corpus, key, encoding):
        yield (entry.source, *dict.fromkeys(entry.corrected())) if isinstance(entry, AnnotatedSentence) else entry


def read_entries(corpus: CorpusConfig, key: str, encoding: str) -> Iterator[Pair | AnnotatedSentence]:
    """Without outer white space, and transformed but for what is random. `key` is the corpus's place in the config."""
    entries: Iterable[Sequence[str] | AnnotatedSentence]
    if corpus.clean:
        opening, lines = _peek_rows(read_lines(corpus.clean, encoding), corpus.clean)
        if is_m2(opening) and any("|||" in row for row in opening):
            raise UserError(f"{corpus.clean} is M2; give it as {key}.path, with {key}.transforms=[from_target,noise]")
        entries = ((line, line) for line in lines)
    elif corpus.path:
        entries = _read_file(corpus.path, corpus.columns, key, encoding)
    else:
        paths = corpus.files()
        files = [read_lines(path, encoding) for path in paths]  # all opened first, as pipes may have one writer
        entries = zip_lines([_peek_rows(lines, path)[1] for lines, path in zip(files, paths, strict=True)], paths)
    skips_unchanged, is_from_target = (name in corpus.active_transforms() for name in ("skip_unchanged", "from_target"))
    for entry in entries:
        source, *targets = (
            [entry.source, *entry.corrected()] if isinstance(entry, AnnotatedSentence) else map(str.strip, entry)
        )
        if skips_unchanged and all(target == source for target in targets):
            continue
        if is_from_target:
            yield from ((target, target) for target in dict.fromkeys(targets))
        else:
            yield entry if isinstance(entry, AnnotatedSentence) else (source, targets[0])


def checksum_bytes(pairs: Iterable[Pair]) -> bytes:
    """What a corpus's checksum is taken of. Checkpoints store the checksum, so this may never change."""
    return "".join(f"{source}\n{target}\n" for source, target in pairs).encode()


def _peek_rows(lines: Iterator[str], path: str) -> tuple[list[str], Iterator[str]]:
    """The first rows with text, and all the lines."""
    opening, lines = peek(lines)
    if len(opening) == 1 and "\r" in opening[0].strip():
        raise UserError(f"{path} is a single line, because its rows end in CR alone; save it with LF or CRLF")
    return opening, lines


def _read_file(path: str, columns: list[Any] | None, key: str, encoding: str) -> Iterator[Pair | AnnotatedSentence]:
    opening, lines = _peek_rows(read_lines(path, encoding), path)
    if not is_m2(opening):
        return parse_pairs(lines, display_name(path), columns, f"{key}.columns", skips_stray_tabs=True)
    if columns:
        raise UserError(f"{path} is M2, which has no columns; leave out {key}.columns")
    return parse_m2(lines, path)


class SpooledCorpus:
    """Copies the pairs that have text on both sides into a scratch file, a block of them to a line."""

    def __init__(self, pairs: Iterable[Sequence[str]], scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self.size = self.empty = self.characters = 0
        content = hashlib.sha256()
        for block in self._gather((source, target) for source, *targets in pairs for target in targets):
            content.update(checksum_bytes(block))
            scratch.write(json.dumps(block, ensure_ascii=False).encode() + b"\n")
            self.size += len(block)
        self.digest = content.hexdigest()[:16]
        self.training = np.ones(self.size, dtype=bool)  # false where a pair is held out

    def _gather(self, pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
        block: list[Pair] = []
        block_end = _BLOCK_CHARACTERS
        for source, target in pairs:
            if not (source and target):
                self.empty += 1
                continue
            block.append((source, target))
            self.characters += len(source) + len(target)
            if self.characters >= block_end:
                yield block
                block, block_end = [], self.characters + _BLOCK_CHARACTERS
        if block:
            yield block

    def blocks(self, chosen: np.ndarray) -> Iterator[list[Pair]]:
        """The pairs that the mask `chosen` marks, in order."""
        self._scratch.seek(0)
        start = 0
        for line in self._scratch:
            block = json.loads(line)
            yield [tuple(block[index]) for index in np.flatnonzero(chosen[start : start + len(block)]).tolist()]
            start += len(block)

    def pairs(self, chosen: np.ndarray) -> list[Pair]:
        return [pair for block in self.blocks(chosen) for pair in block]

    def find(self, test: Callable[[str, str], bool]) -> dict[int, Pair]:
        """The pairs whose source and target pass it, by their rows."""
        self._scratch.seek(0)
        pairs = chain.from_iterable(map(json.loads, self._scratch))
        return {row: (source, target) for row, (source, target) in enumerate(pairs) if test(source, target)}

    def draw(self, count: int) -> np.ndarray:
        """A mask of `count` random pairs. It ignores the run's seed, so that all seeds train on the same data."""
        chosen = np.zeros(self.size, dtype=bool)
        chosen[np.random.default_rng(count).choice(self.size, min(count, self.size), replace=False)] = True
        return chosen
