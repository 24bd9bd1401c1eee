"""From a window of lines to segments for the engine, and from what it finds back to text."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

from nmt.data.edits import Edit, find_edits
from nmt.data.restoring import restore
from nmt.decode.config import SearchConfig
from nmt.decode.glossary import Glossary, merge_repeats
from nmt.decode.request import Candidate, Found, Options, Segment, needed_tokens, normalise
from nmt.decode.segments import join_pieces, piece_starts, replace_pieces, split_line
from nmt.decode.spelling import Term, mend_stand_ins
from nmt.errors import UserError
from nmt.models.ensemble import EnsembleSpec

NOT_FINITE = "the model gives scores that are not finite; try precision=fp32, or an earlier model"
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


@dataclass(frozen=True)
class Setting:
    """What stays the same from one window of lines to the next."""

    spec: EnsembleSpec
    config: SearchConfig
    glossary: Glossary | None = None

    def __post_init__(self) -> None:
        if (self.config.draft != "none" or self.config.keep_bias) and not self.spec.tokenizers.joint:
            raise UserError(
                "draft and keep_bias need one vocabulary for both sides, and this model has two; leave them out"
            )

    @cached_property
    def options(self) -> Options:
        spec, config, source = self.spec, self.config, self.spec.tokenizers.source
        return Options(
            config,
            source_lead=len(source.vocabulary.lead),
            target_lead=len(spec.tokenizers.target.vocabulary.lead),
            source_prefix_length=len(source.encode([config.source_prefix.rstrip()])[0]),
            most_positions=spec.most_positions,
            corrects=spec.corrects or config.asks_for_edits,
            background=self.glossary.background if self.glossary else None,
        )

    def other_sources(self, texts: Sequence[str]) -> Sequence[tuple[list[int], ...]]:
        """Each text's ids for the later members of an ensemble, if they tokenise it otherwise."""
        if not (tokenizers := self.spec.other_sources):
            return [()] * len(texts)
        prefixed = [self.config.source_prefix + text for text in texts]
        return list(zip(*(tokenizer.encode(prefixed) for tokenizer in tokenizers), strict=True))


class _Piece(NamedTuple):
    text: str
    ids: list[int]  # with the source prefix
    start: int = 0  # in its line, without the white space before that
    prefix: Sequence[int] = ()  # of its output, with the tokenizer's lead
    terms: Sequence[Term] = ()
    seed: tuple[int, ...] = ()


_Output = tuple[Candidate, str]  # and its text


class Passage:
    def __init__(self, setting: Setting, rows: Sequence[tuple[str, ...]], first_line: int = 1) -> None:
        """A row is a line, with its own target prefix after it if the lines have those."""
        self._lines, self._setting = [row[0] for row in rows], setting
        self._spec, self._config, options = setting.spec, setting.config, setting.options
        self._corrects, self._prefix_length = options.corrects, options.source_prefix_length
        self._pieces, config = self._split(self._lines), setting.config
        if config.target_prefix or config.sample or setting.glossary or any(row[1:] for row in rows[:1]):
            for index, (line, *own) in enumerate(rows):
                start = own[0] if own else config.target_prefix
                self._pieces[index] = self._with_demands(self._pieces[index], line, start, first_line + index)
        pieces = list(chain.from_iterable(self._pieces))
        self.segments: list[Segment] = [
            options.segment(piece.ids, piece.prefix, piece.terms, piece.seed, others)
            for piece, others in zip(pieces, setting.other_sources([piece.text for piece in pieces]), strict=True)
        ]
        if config.sample and config.nbest > 1:
            self.segments = [one._replace(sample=sample) for one in self.segments for sample in range(config.nbest)]

    def results(self, found: Found) -> list[list[Hypothesis]]:
        """Each line's hypotheses, from each segment's candidates."""
        if not all(found):
            raise UserError(NOT_FINITE)
        if self._config.sample and (count := self._config.nbest) > 1:
            groups = (chain.from_iterable(found[start : start + count]) for start in range(0, len(found), count))
            found = [sorted(group, key=lambda one: -self._score(one.log_prob, len(one.tokens) + 1)) for group in groups]
        texts = iter(self._spec.tokenizers.target.decode([one.tokens for candidates in found for one in candidates]))
        outputs = (list(zip(candidates, texts, strict=False)) for candidates in found)
        lines = zip(self._lines, self._pieces, strict=True)
        return [self._assemble(line, pieces, list(islice(outputs, len(pieces)))) for line, pieces in lines]

    def _score(self, log_prob: float, length: int) -> float:
        return normalise(log_prob, length, self._config.length_penalty)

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
            own = merge_repeats(terms[index])
            self._check_room(prefix, own, number)
            demanded.append(piece._replace(prefix=prefix, terms=own, seed=(self._config.seed, number, index)))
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

    def _check_room(self, prefix: Sequence[int], terms: Sequence[Term], number: int) -> None:
        lead = len(self._spec.tokenizers.target.vocabulary.lead)
        size, positions = needed_tokens(prefix, terms) - (lead if prefix else 0), self._spec.most_positions
        if (most := self._config.max_output_length) and size > most:
            raise UserError(f"line {number} needs {size} tokens for its prefix and terms; raise max_output_length")
        if positions and size + lead >= positions:
            raise UserError(
                f"line {number} needs {size} tokens for its prefix and terms, and the model has {positions} positions; "
                "shorten them"
            )

    def _assemble(self, line: str, pieces: list[_Piece], outputs: list[list[_Output]]) -> list[Hypothesis]:
        """A line's hypotheses from its pieces' candidates. Several pieces join as one, unless they are samples."""
        if not pieces:
            return [Hypothesis(line if self._corrects else "", 0.0, (), line)]
        hypotheses = []
        for parts in islice(zip(*outputs, strict=False), None if len(outputs) == 1 or self._config.sample else 1):
            tokens: list[int] = []
            log_prob, texts = 0.0, []
            for (candidate, text), piece in zip(parts, pieces, strict=True):
                tokens += candidate.tokens
                log_prob += candidate.log_prob
                texts.append(mend_stand_ins(text, piece.terms) if piece.terms else text)
            text = self._correct(line, pieces, texts) if self._corrects else join_pieces(texts)
            hypotheses.append(Hypothesis(text, self._score(log_prob, len(tokens) + len(parts)), tuple(tokens), line))
        return sorted(hypotheses, key=lambda one: -one.score) if len(hypotheses) > 1 else hypotheses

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
        start = tokenizers.target.decode([piece.prefix])[0]
        return text if text.startswith(start) and all(term.text in text for term in piece.terms) else output
