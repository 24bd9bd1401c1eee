"""Pre- and post-processing of a window of lines.

    line → task.prepare → sentences → tokenizer → segments → engine → tokenizer → task.restore → hypotheses

A plain line, which is one sentence with nothing to protect or normalise, skips the task and makes no objects there.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from nmt.decode.processing.constraints import Steering, share_out, steered_segment
from nmt.decode.processing.frontend import NOT_FINITE, Frontend
from nmt.decode.processing.hypotheses import Hypothesis, best_choices, sampled_choices
from nmt.decode.request import Candidate, Job, Results, Segment, normalise
from nmt.decode.terms import restore_spellings
from nmt.errors import UserError
from nmt.text.preprocess import Fits, Prepared, Sentence
from nmt.text.tasks import Output

_MOST_PASSES = 3  # a rare word goes in as it is, then as a stand-in, and then is left out
_UNKNOWN_MARK = "⁇"  # what SentencePiece writes for its <unk>


class _Source(NamedTuple):
    """One sentence of a line that is not plain."""

    prepared: Prepared
    sentence: Sentence
    steering: Steering | None

    @property
    def text(self) -> str:
        return self.prepared.prefix + self.sentence.masked.text


class _Line(NamedTuple):
    prepared: Prepared
    sources: list[_Source]


def translate_window(
    frontend: Frontend, rows: Sequence[tuple[str, ...]], first_line: int = 1
) -> Job[list[list[Hypothesis]]]:
    lines = Lines(frontend, rows, first_line)
    while lines.receive((yield lines.segments)):
        pass
    return lines.results()


class Lines:
    """Search its `segments` and let it `receive` what is found, until it has no more. Then take the `results`."""

    def __init__(self, frontend: Frontend, rows: Sequence[tuple[str, ...]], first_line: int = 1) -> None:
        """A row is a line, with its own target prefix after it if the lines have those."""
        self._frontend, self._task, self._rows, self._first_line = frontend, frontend.task, rows, first_line
        config, self._target = frontend.config, frontend.spec.tokenizers.target
        self._samples = config.nbest if config.sample else 1
        has_prefixes = config.target_prefix or any(row[1:] for row in rows[:1])
        self._is_steered = bool(has_prefixes or config.sample or frontend.glossary)
        is_plain = (lambda _: False) if self._is_steered or frontend.spec.other_sources else self._task.is_plain
        self._lines = [None if is_plain(row[0]) else self._prepare(index) for index, row in enumerate(rows)]
        # These have an entry for each sentence of the window.
        self._sources: list[_Source | None] = []
        self._segments: list[Segment] = []
        self._tokenise()
        self._found: Results = [[]] * len(self._segments)
        self._texts: list[list[str]] = [[]] * len(self._segments)
        self._searched: Sequence[int] = range(len(self._segments))  # in this pass
        self._passes = 0
        self.segments = self._with_samples(self._segments)

    def _prepare(self, index: int, fits: Fits | None = None) -> _Line:
        (line, *own), frontend, number = self._rows[index], self._frontend, self._first_line + index
        terms = frontend.glossary.find(line) if frontend.glossary else []
        try:
            prepared = self._task.prepare(line, [place for place, _ in terms], fits)
        except UserError as error:
            raise UserError(f"line {number}: {error}") from None
        if not self._is_steered:
            return _Line(prepared, [_Source(prepared, sentence, None) for sentence in prepared.sentences])
        shares = share_out(prepared, number, own[0] if own else frontend.config.target_prefix, terms)
        return _Line(prepared, [_Source(prepared, *pair) for pair in zip(prepared.sentences, shares, strict=True)])

    def _tokenise(self) -> None:
        frontend, prefix, encode = self._frontend, self._frontend.prefix, self._frontend.spec.tokenizers.source.encode
        texts: list[str] = []
        for row, line in zip(self._rows, self._lines, strict=True):
            texts += [source.text for source in line.sources] if line else [prefix + row[0]]
        encoded, limit, options = iter(encode(texts)), frontend.source_limit(prefix), frontend.options(prefix)
        for index, line in enumerate(self._lines):
            if not line and len(ids := next(encoded)) <= limit:
                self._sources.append(None)
                self._segments.append(options.segment(ids))
                continue
            sentences = list(islice(encoded, len(line.sources))) if line else []
            if not line or max(map(len, sentences), default=0) > frontend.source_limit(line.prepared.prefix):
                line = self._lines[index] = self._prepare(index, frontend.fits)
                sentences = encode([source.text for source in line.sources])
            self._sources += line.sources
            self._segments += map(self._segment, line.sources, sentences)

    def _segment(self, source: _Source, ids: list[int]) -> Segment:
        frontend, prefix = self._frontend, source.prepared.prefix
        (others,) = frontend.other_sources([source.text])
        if source.steering:
            return steered_segment(frontend, prefix, source.sentence.masked, source.steering, ids, others)
        return frontend.options(prefix).segment(ids, other_sources=others)

    def _with_samples(self, segments: list[Segment]) -> list[Segment]:
        if self._samples == 1:
            return segments
        return [segment._replace(sample=sample) for segment in segments for sample in range(self._samples)]

    def receive(self, found: Results) -> bool:
        """Returns whether there are new `segments`: another try at the sentences that have lost a protected span."""
        if not all(found):
            self._found = [[]]  # `results` raises, in its turn
            return False
        if self._samples > 1:
            found = [[one for (one,) in found[at : at + self._samples]] for at in range(0, len(found), self._samples)]
        decoded = iter(self._target.decode([one.tokens for candidates in found for one in candidates]))
        for at, candidates in zip(self._searched, found, strict=True):
            self._found[at], self._texts[at] = candidates, list(islice(decoded, len(candidates)))
        if not self._passes:
            self._check_plain_lines()
        self._passes += 1
        retried = (at for at in self._searched if self._sources[at] and self._ready_retry(at))
        self._searched = list(retried) if self._passes < _MOST_PASSES else []
        self.segments = self._with_samples([self._segments[at] for at in self._searched])
        return bool(self.segments)

    def _check_plain_lines(self) -> None:
        """One whose output needs mending or a warning goes through the task after all."""
        at, is_finished = 0, self._task.is_finished
        for index, line in enumerate(self._lines):
            if line:
                at += len(line.sources)
                continue
            for one, text in zip(self._found[at], self._texts[at], strict=True):
                is_whole = len(one.tokens) < self._segments[at].limit and not self._has_unknown(one, text)
                if not (is_whole and is_finished(self._rows[index][0], text)):
                    line = self._lines[index] = self._prepare(index)
                    (self._sources[at],) = line.sources
                    break
            at += 1

    def _ready_retry(self, at: int) -> bool:
        source, frontend = self._sources[at], self._frontend
        if not (source and (sentence := self._task.retry(source.prepared, source.sentence, self._texts[at][0]))):
            return False
        source = source._replace(sentence=sentence)
        (ids,) = frontend.spec.tokenizers.source.encode([source.text])
        if fits := len(ids) < (frontend.spec.most_positions or math.inf):
            self._sources[at], self._segments[at] = source, self._segment(source, ids)
        return fits

    def results(self) -> list[list[Hypothesis]]:
        """Each line's hypotheses, best first."""
        if not all(self._found):
            raise UserError(NOT_FINITE)
        results, at, penalty = [], 0, self._frontend.config.length_penalty
        for row, line in zip(self._rows, self._lines, strict=True):
            if line:
                results.append(list(self._hypotheses(line.prepared, range(at, at := at + len(line.sources)))))
                continue
            hypotheses = []
            for (tokens, log_prob, _), text in zip(self._found[at], self._texts[at], strict=True):
                score = normalise(log_prob, len(tokens) + 1, penalty)
                hypotheses.append(Hypothesis(text, score, tuple(tokens), row[0]))
            results.append(hypotheses)
            at += 1
        return results

    def _hypotheses(self, prepared: Prepared, places: range) -> Iterator[Hypothesis]:
        config, found = self._frontend.config, self._found[places.start : places.stop]
        own = ("untranslated",) * prepared.is_unreadable
        if not found:
            yield Hypothesis(self._task.join(prepared, []), 0.0, (), prepared.line, own)
            return
        penalty, eos = config.length_penalty, self._target.vocabulary.eos
        choices = sampled_choices(found, penalty) if config.sample else best_choices(found, config.nbest, penalty)
        for score, ranks in choices:
            texts, warnings = zip(*map(self._restored, places, ranks), strict=True)
            tokens = [token for one, rank in zip(found, ranks, strict=True) for token in (*one[rank].tokens, eos)]
            text, distinct = self._task.join(prepared, texts), tuple(dict.fromkeys(chain(*warnings, own)))
            yield Hypothesis(text, score, tuple(tokens[:-1]), prepared.line, distinct)

    def _restored(self, at: int, rank: int) -> tuple[str, list[str]]:
        source, candidate, text = self._sources[at], self._found[at][rank], self._texts[at][rank]
        assert source
        steering = source.steering or Steering()
        is_truncated = len(candidate.tokens) >= self._segments[at].limit and not steering.is_whole
        if steering.terms:
            text = restore_spellings(text, steering.terms)
        output = Output(text, is_truncated, steering.prefix, [term.text for term in steering.terms])
        restored, warnings = self._task.restore(source.prepared, source.sentence, output)
        own = ["truncated"] * is_truncated + ["unknown_token"] * self._has_unknown(candidate, text)
        return restored, own + warnings

    def _has_unknown(self, candidate: Candidate, text: str) -> bool:
        unknown = self._target.vocabulary.unk
        return _UNKNOWN_MARK in text if unknown is None else unknown in candidate.tokens
