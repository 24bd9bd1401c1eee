"""From a window of lines to batches for the search, and from what it finds back to text."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from nmt.data.edits import Edit, find_edits
from nmt.data.restoring import restore
from nmt.decode.glossary import merge_repeats
from nmt.decode.search import Found, normalise
from nmt.decode.segments import join_pieces, piece_starts, replace_pieces, split_line
from nmt.decode.spelling import Term, mend_stand_ins
from nmt.decode.tasks import Demand, Setting, Task, by_row
from nmt.errors import UserError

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
    start: int = 0  # in its line, without the white space before that
    demand: Demand = Demand()


class Passage:
    def __init__(self, lines: Sequence[str], setting: Setting, first_line: int = 1, starts: Sequence[str] = ()) -> None:
        """`starts` are the lines' own target prefixes, if they have any."""
        self._lines, self._setting = lines, setting
        self._spec, self._config = spec, config = setting.spec, setting.config
        self._corrects = spec.corrects or config.asks_for_edits
        self._prefix_length = len(spec.tokenizers.source.encode([config.source_prefix.rstrip()])[0])
        self._pieces = self._split(lines)
        if starts or config.target_prefix or config.sample or setting.glossary:
            self._pieces = demanded = list(self._pieces)
            for row, start in enumerate(starts or [config.target_prefix] * len(lines)):
                demanded[row] = self._with_demands(demanded[row], lines[row], start, first_line + row)
        pieces = list(chain.from_iterable(self._pieces))
        lengths = np.array([len(piece.ids) + 1 for piece in pieces], dtype=np.int64)
        has_terms = np.array([bool(piece.demand.terms) for piece in pieces], dtype=bool)
        groups = (np.flatnonzero(has_terms), np.flatnonzero(~has_terms))  # those without get the plain search
        self._batches = [batch for rows in groups for batch in setting.batches(rows, lengths, config.width)]
        self.tasks = [self._task([pieces[row] for row in rows]) for rows in self._batches]

    def results(self, found: Sequence[Found]) -> list[list[Hypothesis]]:
        """Each line's hypotheses, from each task's result."""
        candidates = by_row(self._batches, found)
        if not all(candidates.values()):
            raise UserError("the model gives scores that are not finite; try precision=fp32, or an earlier model")
        in_order = (candidates[row] for row in range(len(candidates)))
        lines = zip(self._lines, self._pieces, strict=True)
        return [self._assemble(line, pieces, list(islice(in_order, len(pieces)))) for line, pieces in lines]

    def _task(self, pieces: list[_Piece]) -> Task:
        glossary = self._setting.glossary
        return self._setting.task([piece.text for piece in pieces], [piece.ids for piece in pieces])._replace(
            prefix_length=self._prefix_length,
            corrects=self._corrects,
            demands=[piece.demand for piece in pieces],
            background=glossary.background if glossary and pieces[0].demand.terms else None,
        )

    def _split(self, lines: Sequence[str]) -> list[list[_Piece]]:
        """Each line's pieces: none for a blank line, several for a long one."""
        prefix, encode = self._config.source_prefix, self._spec.tokenizers.source.encode
        limit = (self._config.max_input_length or self._spec.max_input_length) + self._prefix_length
        if positions := self._spec.most_positions:
            limit = min(limit, positions - 1)
            if limit <= self._prefix_length:
                raise UserError(f"source_prefix fills all {positions} positions that the model has; shorten it")

        def split(text: str) -> list[_Piece]:
            match = None if self._corrects else _LANGUAGE_TAG.match(text)
            tag = match[0] if match else ""  # every piece needs it
            bare = split_line(text[len(tag) :], lambda piece: len(encode([prefix + tag + piece])[0]) <= limit)
            starts = (len(tag) + start for start in piece_starts(text[len(tag) :], bare))
            texts = [tag + piece for piece in bare]
            return list(map(_Piece, texts, encode([prefix + piece for piece in texts]), starts))

        texts = [line.strip() for line in lines]
        return [
            [] if not text else [_Piece(text, ids)] if len(ids) <= limit else split(text)
            for text, ids in zip(texts, encode([prefix + text for text in texts]), strict=True)
        ]

    def _with_demands(self, pieces: list[_Piece], line: str, start: str, number: int) -> list[_Piece]:
        """The first piece gets the prefix, and each piece the terms that begin in it."""
        terms: list[list[Term]] = [[] for _ in pieces]
        if pieces and self._setting.glossary:
            later_starts = [piece.start for piece in pieces[1:]]
            for offset, term in self._setting.glossary.find(line.strip()):
                terms[bisect_right(later_starts, offset)].append(term)
        demanded = []
        for index, piece in enumerate(pieces):
            prefix = self._prefix_ids(start.strip(), number) if start.strip() and not index else ()
            demand = Demand(prefix, merge_repeats(terms[index]), (self._config.seed, number, index))
            self._check_room(demand, number)
            demanded.append(piece._replace(demand=demand))
        return demanded

    def _prefix_ids(self, text: str, number: int) -> list[int]:
        target = self._spec.tokenizers.target
        (ids,), vocabulary = target.encode([text]), target.vocabulary
        if not {*vocabulary.banned, vocabulary.unknown, vocabulary.eos}.isdisjoint(ids):
            raise UserError(
                f"line {number}: this model's vocabulary cannot write the target prefix {text[:60]!r}; "
                "spell it in other characters"
            )
        return ids

    def _check_room(self, demand: Demand, number: int) -> None:
        lead = len(self._spec.tokenizers.target.vocabulary.lead)
        size, positions = demand.size - (lead if demand.prefix else 0), self._spec.most_positions
        if (most := self._config.max_output_length) and size > most:
            raise UserError(f"line {number} needs {size} tokens for its prefix and terms; raise max_output_length")
        if positions and size + lead >= positions:
            raise UserError(
                f"line {number} needs {size} tokens for its prefix and terms, and the model has {positions} positions; "
                "shorten them"
            )

    def _assemble(self, line: str, pieces: list[_Piece], found: Found) -> list[Hypothesis]:
        """A line's hypotheses from its pieces' candidates. Several pieces join as one, unless they are samples."""
        if not pieces:
            return [Hypothesis(line if self._corrects else "", 0.0, (), line)]
        hypotheses = []
        for parts in islice(zip(*found, strict=False), None if len(found) == 1 or self._config.sample else 1):
            tokens = tuple(token for part in parts for token in part.tokens)
            log_prob, length = sum(part.log_prob for part in parts), len(tokens) + len(parts)
            texts = self._spec.tokenizers.target.decode([part.tokens for part in parts])
            texts = [mend_stand_ins(text, piece.demand.terms) for text, piece in zip(texts, pieces, strict=True)]
            text = self._correct(line, pieces, texts) if self._corrects else join_pieces(texts)
            hypotheses.append(Hypothesis(text, normalise(log_prob, length, self._config.length_penalty), tokens, line))
        return sorted(hypotheses, key=lambda one: -one.score)

    def _correct(self, line: str, pieces: list[_Piece], outputs: list[str]) -> str:
        corrections = list(map(self._corrected_piece, pieces, outputs))
        return replace_pieces(line, [piece.text for piece in pieces], corrections)

    def _corrected_piece(self, piece: _Piece, output: str) -> str:
        """The original, if the model has broken a character. What the tokenizer has lost is never an edit."""
        original, tokenizers = piece.text, self._spec.tokenizers
        if output == original or output.count(_BROKEN) > original.count(_BROKEN):
            text = original
        else:
            # With one set of ids the model copies the source's pieces, and with two it can write only the target's.
            tokenizer = tokenizers.source if tokenizers.joint else tokenizers.target
            text = restore(original, tokenizer.decode(tokenizer.encode([original]))[0], output)
        start = tokenizers.target.decode([piece.demand.prefix])[0]
        return text if text.startswith(start) and all(term.text in text for term in piece.demand.terms) else output
