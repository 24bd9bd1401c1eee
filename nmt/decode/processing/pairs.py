"""Scoring and aligning a window of given translations, by forced decoding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice, pairwise
from typing import Any

from nmt.decode.alignment.words import read_attention
from nmt.decode.processing.factored import label_sentences
from nmt.decode.processing.frontend import MAX_UNSPLIT_TOKENS, Frontend
from nmt.decode.request import NOT_FINITE, Job, Results, Segment, normalize_score
from nmt.errors import UserError
from nmt.log import log
from nmt.text.correction.edits import edit_links
from nmt.text.markup.extraction import Markup, extract_tags
from nmt.text.preprocess import PreprocessedLine, Sentence
from nmt.text.protected import PLACEHOLDER
from nmt.text.sentences import Range, split_sentences
from nmt.text.word_alignment import Link, WordAlignment, map_offsets

Target = str | tuple[int, ...]  # text, or a hypothesis's tokens
Pair = tuple[str, Target]


@dataclass(frozen=True)
class PairScore:
    score: float  # as in Hypothesis, or -inf if the pair is too long
    tokens: tuple[int, ...] = ()  # the target's ids, as in Hypothesis
    log_probs: tuple[float, ...] = ()  # of each token, and then of EOS
    pieces: tuple[str, ...] = ()  # the text of each token, and then </s>
    alignments: tuple[Link, ...] | None = None  # from the source to the target, if asked for


def score_window(frontend: Frontend, rows: Sequence[tuple[Any, ...]], first_line: int) -> Job[list[PairScore]]:
    """The counterpart of `translate_window` for rows of a source, its given target, and any factors."""
    segments = _tokenize(frontend, rows, first_line)
    results = iter((yield [segment for group in segments for segment in group or ()]))
    scores = [
        PairScore(-math.inf) if group is None else _combine(frontend, list(islice(results, len(group))))
        for group in segments
    ]
    if not frontend.config.alignments:
        return scores
    links = yield from _align(frontend, rows, first_line)
    return [replace(score, alignments=one) for score, one in zip(scores, links, strict=True)]


def _align(frontend: Frontend, rows: Sequence[tuple[Any, ...]], first_line: int) -> Job[list[tuple[Link, ...]]]:
    """As in translating, the model does not see the tags."""
    if not all(isinstance(row[1], str) for row in rows):
        raise UserError("alignments count characters, so each target must be text, and not token ids")
    if frontend.corrects:
        return [edit_links(row[0], row[1]) for row in rows]
    markups = [[Markup(text) if frontend.is_verbatim else extract_tags(text) for text in row[:2]] for row in rows]
    plain = [(source.plain, target.plain, *row[2:]) for (source, target), row in zip(markups, rows, strict=True)]
    segments = _tokenize(frontend, plain, first_line, warns=False)
    attentions = iter(
        (yield from read_attention(frontend, [(one, one.target) for group in segments for one in group or ()]))
    )
    results = []
    for (source, target), group in zip(markups, segments, strict=True):
        links, read = list[Link](), list(islice(attentions, len(group or ())))
        spelled = ["".join(one.source) for one in read if one], ["".join(one.target) for one in read if one]
        tag = len(frontend.leading_tag(source.plain))
        for (a, b), (c, d), attention in zip(
            _locate(spelled[0], source.plain, tag), _locate(spelled[1], target.plain), read, strict=True
        ):
            alignment = WordAlignment(source.plain[a:b], target.plain[c:d], attention)
            links += (link.shifted(a, c).with_tags(source, target) for link in alignment.links())
        results.append(tuple(links))
    return results


def _locate(sentences: Sequence[str], text: str, start: int = 0) -> list[Range]:
    """Split the text from `start` into the ranges of its sentences, which are given as the model read them."""
    if len(sentences) < 2:
        return [(start, len(text))] * len(sentences)
    offsets = map_offsets(" ".join(one.strip() for one in sentences) + " ", text[start:]).clip(min=0) + start
    inner = [int(offsets[end]) for end in accumulate(len(one.strip()) + 1 for one in sentences[:-1])]
    return list(pairwise([start, *inner, len(text)]))


def _tokenize(
    frontend: Frontend, rows: Sequence[tuple[Any, ...]], first_line: int, warns: bool = True
) -> list[list[Segment] | None]:
    """Return each pair's segments, or None if it is too long."""
    spec, tokenizers = frontend.spec, frontend.tokenizers
    lines = [split_pair(frontend, row[0], row[1], number) for number, row in enumerate(rows, first_line)]
    sources, targets = [text for line in lines for text, _ in line], [one for line in lines for _, one in line]
    target_ids = encode_targets(frontend, targets)
    sentences = zip(tokenizers.source.encode(sources), target_ids, frontend.other_sources(sources), strict=True)
    if tokenizers.are_segmented and warns:
        _warn_about_unknown_tokens(frontend, lines, first_line)
    limit = min(frontend.config.max_input_length or MAX_UNSPLIT_TOKENS, (spec.position_limit or math.inf) - 1)
    segments: list[list[Segment] | None] = []
    for number, (row, line) in enumerate(zip(rows, lines, strict=True), first_line):
        parts = list(islice(sentences, len(line)))
        if any(len(side) > limit for sides in parts for side in sides[:2]):
            if warns:
                log.warning(f"Line {number} has over {limit} tokens on one side, so it scores -inf.")
            segments.append(None)
        else:
            if frontend.factor_count:
                labeled = _add_labels(frontend, row, [text for text, _ in line], [sides[0] for sides in parts])
                parts = [(ids, target, others) for ids, (_, target, others) in zip(labeled, parts, strict=True)]
            options = frontend.options(frontend.prefix_of(row[0]))
            segments.append([options.pair(*sides) for sides in parts])
    return segments


def encode_targets(frontend: Frontend, targets: Sequence[Target]) -> list[Sequence[int]]:
    """Tokenize the texts in one batch. A hypothesis's tokens stay as they are."""
    encoded = iter(frontend.tokenizers.target.encode([target for target in targets if isinstance(target, str)]))
    return [next(encoded) if isinstance(target, str) else target for target in targets]


def _warn_about_unknown_tokens(frontend: Frontend, lines: list[list[Pair]], first_line: int) -> None:
    tokenizers = frontend.tokenizers
    numbers = [
        number
        for number, line in enumerate(lines, first_line)
        if tokenizers.source.missing_tokens([source for source, _ in line])
        or tokenizers.target.missing_tokens([target for _, target in line if isinstance(target, str)])
    ]
    if numbers:
        log.warning(
            f"{len(numbers)} pair(s), the first on line {numbers[0]}, have tokens that are scored as <unk>. Both sides "
            "must be segmented as the training text was."
        )


def _add_labels(frontend: Frontend, row: tuple[Any, ...], texts: list[str], ids: list[list[int]]) -> list[list[int]]:
    """`texts` are the source's sentences as `split_pair` gives them, and `ids` are their tokens."""
    source, _, *factors = row
    line = frontend.task.preprocess(source)
    sentences = label_sentences(source, factors, line, [text[len(line.prefix) :] for text in texts])
    return frontend.tokenizers.with_labels(ids, sentences)


def split_pair(frontend: Frontend, source: str, target: Target, number: int) -> list[Pair]:
    """Split a pair into sentence pairs if both sides have equally many, and add the source prefix to each."""
    clean = frontend.clean
    try:
        line = frontend.task.preprocess(source)
    except UserError as error:
        raise UserError(f"line {number}: {error}") from None
    if not isinstance(target, str):
        if len(parts := _split_at(target, frontend.tokenizers.target.vocabulary.eos)) > len(line.sentences):
            line = frontend.task.preprocess(source, fits=frontend.fits)
        if len(parts) == len(line.sentences):
            return [(_as_searched(frontend, line, *pair), pair[1]) for pair in zip(line.sentences, parts, strict=True)]
        return [(line.prefix + clean(line.text), target)] if target or line.sentences else []
    # Each source sentence includes the text up to the next one.
    starts = [len(line.original) - len(line.text), *(sentence.start for sentence in line.sentences[1:])]
    sources = [clean(line.original[start:end]) for start, end in zip(starts, [*starts[1:], None], strict=True)]
    targets = split_sentences(target := clean(target))
    if len(sources) == len(targets) > 1:
        return [(line.prefix + one, other) for one, other in zip(sources, targets, strict=True)]
    return [(line.prefix + clean(line.text), target)] if source.strip() or target else []


def _as_searched(frontend: Frontend, line: PreprocessedLine, sentence: Sentence, ids: tuple[int, ...]) -> str:
    """Return the source that the search saw. If `ids` has extra placeholders, they came from a retry."""
    if sentence.masked.spans:
        (output,) = frontend.tokenizers.target.decode([ids])
        if set(PLACEHOLDER.findall(output)).difference(sentence.masked.placeholders):
            sentence = frontend.task.retry(line, sentence, output) or sentence
    return line.prefix + sentence.masked.text


def _combine(frontend: Frontend, sentences: Results) -> PairScore:
    if not sentences:
        return PairScore(0.0)
    if math.isnan(log_prob := sum(one.log_prob for (one,) in sentences)):
        raise UserError(NOT_FINITE)
    eos, names = frontend.tokenizers.target.vocabulary.eos, frontend.spec.target_tokens
    tokens = [token for (one,) in sentences for token in (*one.tokens, eos)]
    log_probs = tuple(chain.from_iterable(one.log_probs for (one,) in sentences))
    pieces = tuple("</s>" if token == eos else names.get(token, "") for token in tokens)
    score = normalize_score(log_prob, len(log_probs), frontend.config.length_penalty)
    return PairScore(score, tuple(tokens[:-1]), log_probs, pieces)


def _split_at(tokens: tuple[int, ...], eos: int) -> list[tuple[int, ...]]:
    ends = [index for index, token in enumerate(tokens) if token == eos]
    return [tokens[start + 1 : end] for start, end in zip([-1, *ends], [*ends, len(tokens)], strict=True)]
