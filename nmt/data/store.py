"""The binarized format: all token ids in one flat array, with sentence offsets, in memory or memory-mapped."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from nmt.data.tokenizers.vocabulary import Vocabulary, token_ids

_OFFSET_DTYPE = "<i8"


@dataclass(frozen=True)
class Sentences:
    tokens: np.ndarray  # each sentence `with_eos`; with the factors' labels, if the vocabulary has any
    offsets: np.ndarray  # [sentences + 1]
    vocabulary: Vocabulary

    @classmethod
    def from_ids(cls, sentences: Sequence[Sequence[int]], vocabulary: Vocabulary) -> "Sentences":
        tokens = chain.from_iterable(map(vocabulary.with_eos, sentences))
        offsets = np.cumsum([0, *(len(ids) + 1 for ids in sentences)], dtype=_OFFSET_DTYPE)
        return cls(np.fromiter(tokens, _token_dtype(vocabulary), offsets[-1]), offsets, vocabulary)

    @classmethod
    def open(cls, stem: Path, vocabulary: Vocabulary) -> "Sentences":
        """Memory-map the files of a `SentenceWriter`."""
        tokens = np.memmap(stem.with_suffix(".tokens"), _token_dtype(vocabulary), mode="r")
        offsets = np.memmap(stem.with_suffix(".offsets"), _OFFSET_DTYPE, mode="r")
        if offsets[-1] != len(tokens):
            raise ValueError(f"{stem.name}.tokens is truncated")
        return cls(tokens, offsets, vocabulary)

    @classmethod
    def concatenate(cls, parts: Sequence["Sentences"]) -> "Sentences":
        offsets = np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]).cumsum()
        return cls(np.concatenate([part.tokens for part in parts]), offsets, parts[0].vocabulary)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def first(self, count: int) -> "Sentences":
        return Sentences(self.tokens[: self.offsets[count]], self.offsets[: count + 1], self.vocabulary)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.offsets[rows + 1] - self.offsets[rows]

    def take(self, rows: np.ndarray) -> "Sentences":
        """Copy `rows` into memory."""
        lengths = self.lengths(rows)
        offsets = np.concatenate([[0], lengths.cumsum()])
        indices = np.arange(offsets[-1]) + np.repeat(self.offsets[rows] - offsets[:-1], lengths)
        return Sentences(np.asarray(self.tokens)[indices], offsets, self.vocabulary)

    def without_labels(self) -> "Sentences":
        """The plain token ids. If there are factors, this is a copy in memory."""
        if not self.vocabulary.factor_sizes:
            return self
        return Sentences(token_ids(np.asarray(self.tokens)), self.offsets, replace(self.vocabulary, factor_sizes=()))

    def lists(self, rows: np.ndarray) -> list[list[int]]:
        """The plain token ids of `rows`, without EOS."""
        if self.vocabulary.factor_sizes:
            return self.take(rows).without_labels().lists(np.arange(len(rows)))
        tokens, bounds = np.asarray(self.tokens), zip(self.offsets[rows], self.offsets[rows + 1], strict=True)
        if self.vocabulary.ends_with_language:
            return [[int(tokens[end - 1]), *tokens[start : end - 2].tolist()] for start, end in bounds]
        return [tokens[start : end - 1].tolist() for start, end in bounds]

    def padded(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The right-padded tokens of `rows`, and a mask that is true at real tokens. Both are [rows, longest]."""
        lengths = self.lengths(rows)
        columns = np.arange(lengths.max())
        mask = columns < lengths[:, None]
        tokens = np.full(mask.shape, self.vocabulary.pad, dtype=np.int64)
        tokens[mask] = self.tokens[(self.offsets[rows][:, None] + columns)[mask]]
        return tokens, mask


class SentenceWriter:
    """Appends sentences to `stem`.tokens and `stem`.offsets."""

    def __init__(self, stem: Path, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokens = stem.with_suffix(".tokens").open("wb")
        self._offsets = stem.with_suffix(".offsets").open("wb")
        self._offsets.write(np.zeros(1, _OFFSET_DTYPE).tobytes())
        self._end = 0

    def append(self, sentences: Sequence[Sequence[int]]) -> None:
        block = Sentences.from_ids(sentences, self._vocabulary)
        self._tokens.write(block.tokens.tobytes())
        self._offsets.write((block.offsets[1:] + self._end).tobytes())
        self._end += len(block.tokens)

    def close(self) -> None:
        for file in (self._tokens, self._offsets):
            with file:
                file.flush()
                os.fsync(file.fileno())


def flatten(rows: Sequence[Collection[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of all rows, and the row of each."""
    values = np.fromiter(chain.from_iterable(rows), np.int64)
    return values, np.repeat(np.arange(len(rows)), np.fromiter(map(len, rows), np.int64))


def ranges(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate range(length) for each length. Return the index of each value's length, and the values."""
    indices = np.repeat(np.arange(len(lengths)), lengths)
    return indices, np.arange(len(indices)) - (lengths.cumsum() - lengths)[indices]


def _token_dtype(vocabulary: Vocabulary) -> str:
    return "<i8" if vocabulary.factor_sizes else "<u2" if vocabulary.size <= 2**16 else "<u4"
