"""Scoring given translations: from a window of pairs to segments, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice

from nmt.decode.processing.frontend import MOST_TOKENS, NOT_FINITE, Frontend
from nmt.decode.request import Results, Segment, normalise
from nmt.errors import UserError
from nmt.log import log
from nmt.text.normalization import normalise as normalise_text
from nmt.text.preprocess import Prepared, Sentence
from nmt.text.protected import STAND_IN
from nmt.text.sentences import split_sentences

Target = str | tuple[int, ...]  # text, or a hypothesis's tokens
Pair = tuple[str, Target]


@dataclass(frozen=True)
class PairScore:
    score: float  # as a hypothesis's, or -inf if the pair is too long
    tokens: tuple[int, ...] = ()  # the target's ids, as a hypothesis has them
    log_probs: tuple[float, ...] = ()  # of each token, and then of EOS
    pieces: tuple[str, ...] = ()  # the text of each token, and then </s>


class Pairs:
    """It is used as `Lines` is."""

    def __init__(self, frontend: Frontend, pairs: Sequence[Pair], first_line: int) -> None:
        self._frontend, spec, target = frontend, frontend.spec, frontend.spec.tokenizers.target
        lines = [self._aligned(*pair, number) for number, pair in enumerate(pairs, first_line)]
        texts, given = [text for line in lines for text, _ in line], [one for line in lines for _, one in line]
        encoded = iter(target.encode([one for one in given if isinstance(one, str)]))
        targets = [next(encoded) if isinstance(one, str) else one for one in given]
        sentences = zip(spec.tokenizers.source.encode(texts), targets, frontend.other_sources(texts), strict=True)
        limit = min(frontend.config.max_input_length or MOST_TOKENS, (spec.most_positions or math.inf) - 1)
        self._counts: list[int | None] = []  # of each pair's segments; None if it is too long
        self._found: Results = []
        self.segments: list[Segment] = []
        for number, line in enumerate(lines, first_line):
            own = list(islice(sentences, len(line)))
            if any(len(side) > limit for sides in own for side in sides[:2]):
                log.warning(f"Line {number} has over {limit} tokens on one side, so it scores -inf.")
                self._counts.append(None)
            else:
                self._counts.append(len(own))
                self.segments += [frontend.options(frontend.prefix).pair(*sides) for sides in own]

    def _aligned(self, source: str, target: Target, number: int) -> list[Pair]:
        """Sentence by sentence, if the two sides have equally many. Each source has its prefix."""
        frontend = self._frontend
        try:
            prepared = frontend.task.prepare(source)
        except UserError as error:
            raise UserError(f"line {number}: {error}") from None
        if not isinstance(target, str):
            if len(parts := _between(target, frontend.spec.tokenizers.target.vocabulary.eos)) > len(prepared.sentences):
                prepared = frontend.task.prepare(source, fits=frontend.fits)
            if len(parts) == len(prepared.sentences):  # what the search saw, with its stand-ins
                return [
                    (self._source_of(prepared, *pair), pair[1]) for pair in zip(prepared.sentences, parts, strict=True)
                ]
            return [(prepared.prefix + self._plain(prepared.text), target)] if target or prepared.sentences else []
        sources, targets = self._sentences(prepared), split_sentences(target := self._plain(target))
        if len(sources) == len(targets) > 1:
            return [(prepared.prefix + one, other) for one, other in zip(sources, targets, strict=True)]
        return [(prepared.prefix + self._plain(prepared.text), target)] if source.strip() or target else []

    def _source_of(self, prepared: Prepared, sentence: Sentence, ids: tuple[int, ...]) -> str:
        """Tokens with more stand-ins than the sentence has come from a second try at it."""
        if sentence.masked.spans:
            (output,) = self._frontend.spec.tokenizers.target.decode([ids])
            if set(STAND_IN.findall(output)).difference(sentence.masked.stand_ins):
                sentence = self._frontend.task.retry(prepared, sentence, output) or sentence
        return prepared.prefix + sentence.masked.text

    def _sentences(self, prepared: Prepared) -> list[str]:
        """With all the text between them."""
        starts = [len(prepared.line) - len(prepared.text), *(one.start for one in prepared.sentences[1:])]
        return [self._plain(prepared.line[start:end]) for start, end in zip(starts, [*starts[1:], None], strict=True)]

    def _plain(self, text: str) -> str:
        return (text if self._frontend.config.raw else normalise_text(text)).strip()

    def receive(self, found: Results) -> bool:
        self._found = found
        return False

    def results(self) -> list[PairScore]:
        found = iter(self._found)
        return [
            PairScore(-math.inf) if count is None else self._score(list(islice(found, count))) for count in self._counts
        ]

    def _score(self, sentences: Results) -> PairScore:
        if not sentences:
            return PairScore(0.0)
        if math.isnan(log_prob := sum(one.log_prob for (one,) in sentences)):
            raise UserError(NOT_FINITE)
        spec = self._frontend.spec
        eos, pieces = spec.tokenizers.target.vocabulary.eos, spec.target_pieces
        tokens = [token for (one,) in sentences for token in (*one.tokens, eos)]
        log_probs = tuple(chain.from_iterable(one.log_probs for (one,) in sentences))
        names = tuple("</s>" if token == eos else pieces.get(token, "") for token in tokens)
        score = normalise(log_prob, len(log_probs), self._frontend.config.length_penalty)
        return PairScore(score, tuple(tokens[:-1]), log_probs, names)


def _between(tokens: tuple[int, ...], eos: int) -> list[tuple[int, ...]]:
    ends = [at for at, token in enumerate(tokens) if token == eos]
    return [tokens[start + 1 : end] for start, end in zip([-1, *ends], [*ends, len(tokens)], strict=True)]
