"""From a window of lines to batches for the search, and from what it finds back to text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from nmt.data.buckets import cut_batches
from nmt.data.edits import Edit, find_edits
from nmt.data.restoring import restore
from nmt.data.store import Sentences
from nmt.decode.config import SearchConfig
from nmt.decode.replica import Found, Task
from nmt.decode.search import normalise
from nmt.decode.segments import join_pieces, replace_pieces, split_line
from nmt.errors import UserError
from nmt.models.folder import ModelSpec

# The most sentences and hypotheses in a batch. A single core gains nothing from more, and small ones share out evenly.
_BATCH_FOR_A_CORE, _BATCH_FOR_A_DEVICE = (64, 128), (1024, 1024)
_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what part of a character's bytes decodes to
_LANGUAGE_TAG = re.compile(r">>\w+<<\s*")  # tells a multilingual model what to translate into


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # the summed log-probability over length ** length_penalty, with EOS counted in both
    tokens: tuple[int, ...]  # target ids, without EOS
    source: str = field(default="", repr=False, compare=False)  # the line that it was made of

    @property
    def edits(self) -> list[Edit]:
        """What turns `source` into `text`, from left to right."""
        return find_edits(self.source, self.text)


class _Piece(NamedTuple):
    text: str
    ids: list[int]  # with the prefix


class Passage:
    """Its batches do not depend on how many workers there are, and so neither do its translations."""

    def __init__(self, lines: Sequence[str], spec: ModelSpec, config: SearchConfig, device_type: str) -> None:
        self._lines, self._spec, self._config = lines, spec, config
        self._corrects = spec.corrects or config.asks_for_edits
        prefix_length = len(spec.tokenizers.source.encode([config.source_prefix.rstrip()])[0])
        self._pieces = self._split(lines, prefix_length)
        pieces = [piece.ids for piece in chain.from_iterable(self._pieces)]
        lengths = np.array([len(ids) + 1 for ids in pieces], dtype=np.int64)
        order = np.argsort(lengths, kind="stable")
        is_for_a_core = device_type == "cpu" and spec.config.is_thread_safe
        sentences, hypotheses = _BATCH_FOR_A_CORE if is_for_a_core else _BATCH_FOR_A_DEVICE
        most_rows = config.batch_size or max(min(sentences, hypotheses // config.width), 1)
        # The longest go first, so that the workers end together.
        self._batches = [rows.tolist() for rows in cut_batches(order, lengths[order], config.batch_tokens, most_rows)]
        self._batches.sort(key=lambda rows: -lengths[rows].sum())
        vocabulary = spec.tokenizers.source.vocabulary
        sources = (Sentences.from_ids([pieces[row] for row in rows], vocabulary) for rows in self._batches)
        self.tasks = [Task(one, config, prefix_length, self._corrects, spec.config.most_positions) for one in sources]

    def hypotheses(self, results: Sequence[Found]) -> list[list[Hypothesis]]:
        """Each line's, from each task's result."""
        by_row = dict(zip(chain.from_iterable(self._batches), chain.from_iterable(results), strict=True))
        if not all(by_row.values()):
            raise UserError("the model gives scores that are not finite; try precision=fp32, or an earlier model")
        found = (by_row[row] for row in range(len(by_row)))
        lines = zip(self._lines, self._pieces, strict=True)
        return [self._assemble(line, pieces, list(islice(found, len(pieces)))) for line, pieces in lines]

    def _split(self, lines: Sequence[str], prefix_length: int) -> list[list[_Piece]]:
        """Each line's pieces: none for a blank line, several for a long one."""
        prefix, encode = self._config.source_prefix, self._spec.tokenizers.source.encode
        limit = (self._config.max_input_length or self._spec.max_input_length) + prefix_length
        if positions := self._spec.config.most_positions:
            limit = min(limit, positions - 1)
            if limit <= prefix_length:
                raise UserError(f"source_prefix fills all {positions} positions that the model has; shorten it")

        def encoded(texts: list[str]) -> list[_Piece]:
            return list(map(_Piece, texts, encode([prefix + text for text in texts])))

        def split(text: str) -> list[str]:
            match = None if self._corrects else _LANGUAGE_TAG.match(text)
            tag = match[0] if match else ""  # every piece needs it
            pieces = split_line(text[len(tag) :], lambda piece: len(encode([prefix + tag + piece])[0]) <= limit)
            return [tag + piece for piece in pieces]

        return [
            [] if not whole.text else [whole] if len(whole.ids) <= limit else encoded(split(whole.text))
            for whole in encoded([line.strip() for line in lines])
        ]

    def _assemble(self, line: str, pieces: list[_Piece], found: Found) -> list[Hypothesis]:
        """A line's hypotheses from its pieces' candidates. Several pieces join as one hypothesis."""
        if not pieces:
            return [Hypothesis(line if self._corrects else "", 0.0, (), line)]
        readings = [[one] for one in found[0]] if len(found) == 1 else [[best for best, *_ in found]]
        hypotheses = []
        for parts in readings:
            tokens = tuple(token for part in parts for token in part.tokens)
            log_prob, length = sum(part.log_prob for part in parts), len(tokens) + len(parts)
            texts = self._spec.tokenizers.target.decode([part.tokens for part in parts])
            text = self._correct(line, pieces, texts) if self._corrects else join_pieces(texts)
            hypotheses.append(Hypothesis(text, normalise(log_prob, length, self._config.length_penalty), tokens, line))
        return hypotheses

    def _correct(self, line: str, pieces: list[_Piece], outputs: list[str]) -> str:
        originals = [piece.text for piece in pieces]
        return replace_pieces(line, originals, list(map(self._corrected_piece, originals, outputs)))

    def _corrected_piece(self, original: str, output: str) -> str:
        """The original, if the model has broken a character. What the tokenizer has lost is never an edit."""
        if output == original or output.count(_BROKEN) > original.count(_BROKEN):
            return original
        tokenizers = self._spec.tokenizers
        # With one set of ids the model copies the source's pieces, and with two it can write only the target's.
        tokenizer = tokenizers.source if tokenizers.joint else tokenizers.target
        return restore(original, tokenizer.decode(tokenizer.encode([original]))[0], output)
