"""The label vocabularies of source factors, and spreading each word's labels over its tokens."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, pairwise
from operator import mul
from pathlib import Path
from typing import NamedTuple

from rapidfuzz.distance import Prefix

from nmt.data.tokenizers.vocabulary import TOKEN_BITS
from nmt.errors import UserError
from nmt.log import log

FACTORS_FILE = "source.factors.json"
_MAX_COMBINATIONS = 2 ** (63 - TOKEN_BITS)
_WORD = re.compile(r"\S+")  # as in str.split
_PREVIOUS_WORD = "a"  # a word may have other tokens at the start of a line

_Encode = Callable[[Sequence[str]], list[list[int]]]


class LabeledSource(NamedTuple):
    """A source as the model gets it: `prefix + text`."""

    prefix: str
    text: str
    factors: Sequence[str]  # for each factor, the labels of the words of `text`


@dataclass(frozen=True)
class Factors:
    """Each factor's labels. Their ids start at 1, and 0 is the neutral label. A model without factors has none."""

    labels: tuple[tuple[str, ...], ...] = ()
    _warned: set[int] = field(default_factory=set, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(labels) + 1 for labels in self.labels)

    @classmethod
    def load(cls, path: Path) -> "Factors":
        try:
            return cls(tuple(map(tuple, json.loads(path.read_bytes()))))
        except OSError as error:
            raise UserError(f"cannot read the factors' labels {path}: {error.strerror}") from None
        except (TypeError, ValueError):
            raise UserError(f"{path} is damaged: it is not a JSON list of each factor's labels") from None

    def to_bytes(self) -> bytes:
        return json.dumps(self.labels, indent=0).encode() if self else b""

    def extended(self, corpora: Mapping[str, Iterable[Sequence[str]]], count: int) -> "Factors":
        """Add the labels of each corpus, whose rows have a line for `count` factors. Known labels keep their ids."""
        known = [*map(set, self.labels), *(set() for _ in range(count - len(self)))]
        for key, rows in corpora.items():
            seen: list[set[str]] = [set() for _ in range(count)]
            for row in rows:
                for labels, line in zip(seen, row, strict=True):
                    labels.update(line.split())
            _check_order(key, seen, known)
            known = [old | new for old, new in zip(known, seen, strict=True)]
        before = (*self.labels, *[()] * (count - len(self)))
        factors = Factors(tuple((*old, *sorted(new.difference(old))) for old, new in zip(before, known, strict=True)))
        sizes = ", ".join(f"{len(labels):,}" for labels in factors.labels)
        if math.prod(factors.sizes) > _MAX_COMBINATIONS:
            raise UserError(f"factors with {sizes} labels have too many combinations; leave one out, or merge labels")
        log.info(f"Labels of each source factor: {sizes}.")
        return factors

    def attach(
        self, sentences: Sequence[Sequence[int]], sources: Sequence[LabeledSource], encode: _Encode
    ) -> list[list[int]]:
        """Add the labels to the token ids of `sources`, which may be truncated. See `Vocabulary.factor_sizes`."""
        labeled = []
        for ids, source, bounds in zip(sentences, sources, _word_bounds(sentences, sources, encode), strict=True):
            ids = list(ids)
            for code, (start, end) in zip(self._codes(source.factors), pairwise(bounds), strict=False):
                ids[start:end] = [token + code for token in ids[start:end]]
            labeled.append(ids)
        return labeled

    @cached_property
    def _label_codes(self) -> list[dict[str, int]]:
        """What each label adds to a token id."""
        units = accumulate(self.sizes, mul, initial=1 << TOKEN_BITS)
        return [
            {label: index * unit for index, label in enumerate(labels, 1)}
            for labels, unit in zip(self.labels, units, strict=False)
        ]

    def _codes(self, factors: Sequence[str]) -> list[int]:
        columns = []
        for index, (codes, line) in enumerate(zip(self._label_codes, factors, strict=True)):
            columns.append(column := [codes.get(label, 0) for label in line.split()])
            if 0 in column and index not in self._warned:
                self._warned.add(index)
                log.warning(
                    f"Factor {index + 1} has labels that training did not see, such as "
                    f"{line.split()[column.index(0)]!r}, and they count as neutral. The model knows "
                    f"{', '.join(self.labels[index][:5])}{' and more' * (len(codes) > 5)}."
                )
        return list(map(sum, zip(*columns, strict=True)))


def _check_order(key: str, seen: list[set[str]], known: list[set[str]]) -> None:
    for index, labels in enumerate(seen):
        others = [number for number, theirs in enumerate(known, 1) if 2 * len(labels & theirs) > len(labels)]
        if others and known[index] and labels.isdisjoint(known[index]):
            raise UserError(f"factor {index + 1} of {key} has the labels of factor {others[0]}; give them in one order")


def _word_bounds(
    sentences: Sequence[Sequence[int]], sources: Sequence[LabeledSource], encode: _Encode
) -> Iterator[list[int]]:
    """For each source, the number of its tokens up to the end of the prefix, and up to the end of each word.

    Not every tokenizer gives offsets. So each distinct word is encoded alone, and checked against the ids.
    """
    parts = list(map(_split_words, sources))
    distinct = list({"", _PREVIOUS_WORD, *(context + word for words in parts for context, word in words)})
    encoded = dict(zip(distinct, encode(distinct), strict=True))
    for ids, words in zip(sentences, parts, strict=True):
        tokens = [encoded[context + word][len(encoded[context]) :] for context, word in words]
        tokens[0] = encoded[""] + tokens[0]  # a forced BOS
        if list(chain(*tokens))[: len(ids)] == list(ids):
            yield list(accumulate(map(len, tokens)))
        else:
            yield _bounds_in_context(ids, [word for _, word in words], encode)


def _split_words(source: LabeledSource) -> list[tuple[str, str]]:
    """The prefix and each word, with the whitespace before it, as (text to encode it after, word)."""
    line, offset = source.prefix + source.text, len(source.prefix)
    ends = [0, len(source.prefix.rstrip()), *(offset + word.end() for word in _WORD.finditer(source.text))]
    return [(_PREVIOUS_WORD if start else "", line[start:end]) for start, end in pairwise(ends)]


def _bounds_in_context(ids: Sequence[int], words: Sequence[str], encode: _Encode) -> list[int]:
    """The slow way, for a line in which a token spans two words. It gets the labels of the second."""
    bounds = [0]
    for text in accumulate(words):
        bounds.append(max(bounds[-1], Prefix.similarity(encode([text])[0], ids)))
        if bounds[-1] == len(ids):
            break
    return bounds[1:]
