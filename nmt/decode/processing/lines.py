"""Translating a window of lines: pre-processing, tokenization, search, detokenization and post-processing."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, repeat
from typing import NamedTuple

from nmt.decode.alignment.finish import finish_translations, join_links
from nmt.decode.processing.confidence import review_edits
from nmt.decode.processing.constraints import Constraints, split_constraints
from nmt.decode.processing.factored import label_sentences
from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.hypotheses import Hypothesis, NBestLists, combine_nbest, combine_samples
from nmt.decode.processing.sentence import Translation
from nmt.decode.request import NOT_FINITE, Candidate, Job, Results, Segment, normalize_score
from nmt.errors import UserError
from nmt.formats.shortlist import direction_name
from nmt.text.correction.edits import edit_links
from nmt.text.correction.task import CorrectionTask
from nmt.text.preprocess import Fits, PreprocessedLine, Sentence
from nmt.text.tasks import SentenceOutput

_MAX_RETRIES = 2  # a rare word is first passed as it is, then as a placeholder, and then left out
_UNKNOWN_MARK = "⁇"  # how SentencePiece decodes <unk>


def translate_window(frontend: Frontend, rows: Sequence[tuple[str, ...]], first_line: int = 1) -> Job[NBestLists]:
    """Turn rows of (line,) or (line, target prefix) into each line's hypotheses. Any factors end the row.

    Each `yield` stands for `engine.submit(segments).result()`. pipeline.py works on other windows during that wait.
    """
    window = _Window(frontend, rows, first_line)
    window.preprocess()  # split sentences, take tags out, normalize, and replace protected spans with placeholders
    segments = window.tokenize()
    results = yield segments
    window.detokenize(results)
    window.check_plain_lines()
    for _ in range(_MAX_RETRIES):  # search again where an output has lost a protected span
        if not (segments := window.segments_to_retry()):
            break
        window.detokenize((yield segments))
    translations = window.postprocess()  # restore the spans, and add warnings
    yield from finish_translations(frontend, translations)  # by word alignment, replace terms and put the tags back
    nbest_lists = window.join_sentences()
    if isinstance(frontend.task, CorrectionTask):
        nbest_lists = yield from review_edits(frontend, window.preprocessed_lines, nbest_lists)
    if frontend.corrects and frontend.config.alignments:
        return [[replace(one, alignments=edit_links(one.source, one.text)) for one in nbest] for nbest in nbest_lists]
    return nbest_lists


class _Source(NamedTuple):
    """One sentence of a pre-processed line."""

    preprocessed: PreprocessedLine
    sentence: Sentence
    constraints: Constraints | None

    @property
    def text(self) -> str:
        return self.preprocessed.prefix + self.sentence.masked.text


class _Line(NamedTuple):
    preprocessed: PreprocessedLine
    sources: list[_Source]


class _Window:
    """The stages of `translate_window`, and their shared state.

    Most lines are plain: one sentence, with nothing to protect or normalize. They skip pre- and post-processing, and
    have None for their `_Line` and `_Source`, because the host's Python limits a GPU's throughput.
    """

    def __init__(self, frontend: Frontend, rows: Sequence[tuple[str, ...]], first_line: int) -> None:
        self._factors: list[tuple[str, ...]] = []
        if count := frontend.factor_count:
            rows, self._factors = [row[:-count] for row in rows], [row[-count:] for row in rows]
        self._frontend, self._task, self._rows, self._first_line = frontend, frontend.task, rows, first_line
        config, self._target = frontend.config, frontend.tokenizers.target
        self._samples = config.nbest if config.sample else 1
        self._has_constraints = frontend.has_constraints or bool(frontend.logits_processors)
        # These two, `_results` and `_texts` have an entry for each sentence of the window.
        self._sources: list[_Source | None] = []
        self._segments: list[Segment] = []

    @property
    def preprocessed_lines(self) -> list[PreprocessedLine]:
        """Those that are not plain, which for a corrector is all."""
        return [line.preprocessed for line in self._lines if line]

    def preprocess(self) -> None:
        frontend = self._frontend
        may_skip = not (
            self._has_constraints or frontend.config.alignments or frontend.spec.other_sources or self._factors
        )
        self._task.observe(row[0] for row in self._rows)
        is_plain = self._task.is_plain
        self._lines = [None if may_skip and is_plain(row[0]) else self._prepare(i) for i, row in enumerate(self._rows)]

    def tokenize(self) -> list[Segment]:
        frontend, prefix, encode = self._frontend, self._frontend.prefix, self._frontend.tokenizers.source.encode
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
            if not line or max(map(len, sentences), default=0) > frontend.source_limit(line.preprocessed.prefix):
                line = self._lines[index] = self._prepare(index, frontend.fits)  # too long: split it further
                sentences = encode([source.text for source in line.sources])
            self._sources += line.sources
            self._segments += map(self._segment, line.sources, sentences)
        self._submitted: Sequence[int] = range(len(self._segments))  # the sentences in the current request
        self._add_shortlists()
        if self._factors:
            self._add_labels()
        self._results: Results = [[]] * len(self._segments)
        self._texts: list[list[str]] = [[]] * len(self._segments)
        return self._expand_samples(self._segments)

    def detokenize(self, results: Results) -> None:
        if not all(results):
            raise _no_output(self._segments[self._submitted[results.index([]) // self._samples]])
        if (count := self._samples) > 1:
            results = [[one for (one,) in results[i : i + count]] for i in range(0, len(results), count)]
        decoded = iter(self._target.decode([one.tokens for candidates in results for one in candidates]))
        for i, candidates in zip(self._submitted, results, strict=True):
            self._results[i], self._texts[i] = candidates, list(islice(decoded, len(candidates)))

    def check_plain_lines(self) -> None:
        """Pre-process a plain line after all, if its output needs post-processing or a warning."""
        i, is_finished = 0, self._task.is_finished
        for index, line in enumerate(self._lines):
            if line:
                i += len(line.sources)
                continue
            for one, text in zip(self._results[i], self._texts[i], strict=True):
                is_complete = len(one.tokens) < self._segments[i].limit and not self._has_unknown(one, text)
                if not (is_complete and is_finished(self._rows[index][0], text)):
                    line = self._lines[index] = self._prepare(index)
                    (self._sources[i],) = line.sources
                    break
            i += 1

    def segments_to_retry(self) -> list[Segment]:
        self._submitted = [i for i in self._submitted if self._sources[i] and self._prepare_retry(i)]
        self._add_shortlists()
        return self._expand_samples([self._segments[i] for i in self._submitted])

    def postprocess(self) -> list[Translation]:
        self._translations = {
            (i, rank): self._restore(source, i, rank)
            for i, source in enumerate(self._sources)
            if source
            for rank in range(len(self._results[i]))
        }
        return list(self._translations.values())

    def join_sentences(self) -> NBestLists:
        nbest_lists, i, penalty = [], 0, self._frontend.config.length_penalty
        for row, line in zip(self._rows, self._lines, strict=True):
            if line:
                nbest_lists.append(list(self._hypotheses(line.preprocessed, range(i, i := i + len(line.sources)))))
                continue
            hypotheses = []
            for (tokens, log_prob, *_), text in zip(self._results[i], self._texts[i], strict=True):
                score = normalize_score(log_prob, len(tokens) + 1, penalty)
                hypotheses.append(Hypothesis(text, score, tuple(tokens), row[0]))
            nbest_lists.append(hypotheses)
            i += 1
        return nbest_lists

    def _prepare(self, index: int, fits: Fits | None = None) -> _Line:
        (line, *prefixes), frontend, number = self._rows[index], self._frontend, self._first_line + index
        terms = frontend.glossary.find(line) if frontend.glossary else []
        try:
            preprocessed = self._task.preprocess(line, [term[:2] for term in terms], fits)
        except UserError as error:
            raise UserError(f"line {number}: {error}") from None
        constraints: Iterable[Constraints | None] = repeat(None)
        if self._has_constraints:
            prefix = prefixes[0] if prefixes else frontend.config.target_prefix
            constraints = split_constraints(preprocessed, number, prefix, terms)
        return _Line(preprocessed, list(map(_Source, repeat(preprocessed), preprocessed.sentences, constraints)))

    def _segment(self, source: _Source, ids: list[int]) -> Segment:
        frontend, prefix = self._frontend, source.preprocessed.prefix
        (others,) = frontend.other_sources([source.text])
        if source.constraints:
            return source.constraints.segment(frontend, prefix, source.sentence.masked, ids, others)
        return frontend.options(prefix).segment(ids, other_sources=others)

    def _add_shortlists(self) -> None:
        if not (shortlist := (frontend := self._frontend).shortlist):
            return
        prefixes = {source.preprocessed.prefix if source else frontend.prefix for source in self._sources}
        shortlist.check_directions(direction_name(prefix, frontend.direction.languages) for prefix in prefixes)
        for i, segment in zip(
            self._submitted, shortlist.select([self._segments[i] for i in self._submitted]), strict=True
        ):
            self._segments[i] = segment

    def _add_labels(self) -> None:
        sources = []
        for row, factors, line in zip(self._rows, self._factors, self._lines, strict=True):
            assert line
            texts = [source.sentence.masked.text for source in line.sources]
            sources += label_sentences(row[0], factors, line.preprocessed, texts)
        labeled = self._frontend.tokenizers.with_labels([segment.source for segment in self._segments], sources)
        self._segments = [segment._replace(source=ids) for segment, ids in zip(self._segments, labeled, strict=True)]

    def _expand_samples(self, segments: list[Segment]) -> list[Segment]:
        if self._samples == 1:
            return segments
        return [segment._replace(sample=sample) for segment in segments for sample in range(self._samples)]

    def _prepare_retry(self, i: int) -> bool:
        """Replace sentence i's segment if it needs a retry, and return whether it was replaced."""
        source, frontend = self._sources[i], self._frontend
        if not (source and (sentence := self._task.retry(source.preprocessed, source.sentence, self._texts[i][0]))):
            return False
        source = source._replace(sentence=sentence)
        (ids,) = frontend.tokenizers.source.encode([source.text])
        if fits := len(ids) < (frontend.spec.position_limit or math.inf):
            self._sources[i], self._segments[i] = source, self._segment(source, ids)
        return fits

    def _hypotheses(self, preprocessed: PreprocessedLine, indices: range) -> Iterator[Hypothesis]:
        config, results = self._frontend.config, self._results[indices.start : indices.stop]
        if not results:
            yield self._hypothesis(preprocessed, [], 0.0)
            return
        penalty = config.length_penalty
        choices = combine_samples(results, penalty) if config.sample else combine_nbest(results, config.nbest, penalty)
        for score, ranks in choices:
            chosen = [self._translations[pair] for pair in zip(indices, ranks, strict=True)]
            yield self._hypothesis(preprocessed, chosen, score)

    def _hypothesis(self, line: PreprocessedLine, sentences: Sequence[Translation], score: float) -> Hypothesis:
        frontend, texts, eos = self._frontend, [one.text for one in sentences], self._target.vocabulary.eos
        text, words = self._task.join(line, texts), frontend.suppressed_words
        warnings = [warning for one in sentences for warning in one.warnings] + ["untranslated"] * line.is_unreadable
        # Post-processing copies text from the source, such as protected spans.
        if words and not frontend.config.raw and words.find(text):
            warnings.append("suppressed_word")
        edits = self._task.edits(line, texts) if isinstance(self._task, CorrectionTask) else None
        tokens = tuple(token for one in sentences for token in (*one.tokens, eos))[:-1]
        links = join_links(line, sentences, text) if frontend.config.alignments else None
        return Hypothesis(
            text, score, tokens, line.original, tuple(dict.fromkeys(warnings)), edits, frontend.language, links
        )

    def _restore(self, source: _Source, i: int, rank: int) -> Translation:
        candidate, text, segment = self._results[i][rank], self._texts[i][rank], self._segments[i]
        line, sentence, constraints = source.preprocessed, source.sentence, source.constraints or Constraints()
        is_truncated = len(candidate.tokens) >= segment.limit and not constraints.is_prefix_complete
        output = SentenceOutput(text, is_truncated, constraints.prefix.plain)
        restored, warnings = self._task.postprocess(line, sentence, output)
        flags = ["truncated"] * is_truncated + ["unknown_token"] * self._has_unknown(candidate, text)
        return Translation(line, sentence, constraints, segment, candidate.tokens, restored, flags + warnings)

    def _has_unknown(self, candidate: Candidate, text: str) -> bool:
        unk = self._target.vocabulary.unk
        return _UNKNOWN_MARK in text if unk is None else unk in candidate.tokens


def _no_output(segment: Segment) -> UserError:
    options, line = segment.options, f"line {segment.line_number} has no possible translation"
    if options.logits_processors:
        return UserError(f"{line}: logits_processors forbid every token that the other options allow; allow more")
    return UserError(NOT_FINITE)
