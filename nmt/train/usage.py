"""Inferring from a run's corpora what input its model expects: source tags, subwords, and sentences or whole lines."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from nmt.data.prepared import PreparedData
from nmt.data.source_tags import SourceTag
from nmt.formats.usage import Usage
from nmt.log import log
from nmt.text.correction.tokenized import are_tokenized
from nmt.text.languages import base_language
from nmt.text.sentences import split_sentences
from nmt.text.subwords import MARKERS, find_segmentation
from nmt.train.config import TrainConfig
from nmt.train.languages import model_languages

_SAMPLE_LINES = 1000  # per corpus
_TAG_SAMPLE_LINES = 200_000  # enough to find a rare language's tag
_MAX_MULTI_SENTENCE_FRACTION = 0.5  # up to this, the model's usual input is still one sentence
_MAX_SUMMARY_RATIO = 0.5  # target tokens per source token
_LANGUAGE_TAG = r"(?:>>[\w-]+<<|<2[\w-]+>|__[\w-]+__) "


def learn_usage(config: TrainConfig, data: PreparedData, parent: Usage) -> Usage:
    """`parent` is the usage of the model that the run starts from."""
    known = (*filter(None, parent.tags), *parent.inherited_tags)
    corpora, tags, several, total = config.data.corpora(), set(), 0.0, 0.0
    tokenized = 0.0
    for key, passes in config.data.passes(data.sizes).items():
        if not (pairs := passes * data.sizes[key]):
            continue
        tag = SourceTag.from_corpus(corpora[key], data.tokenizers.source)
        language = base_language(corpora[key].languages.source)
        sample = partial(_sample_sources, data, key, tag)
        tags |= {tag.prefix} if tag.prefix else _inline_tags(sample, known)
        several += pairs * np.mean([len(split_sentences(line, language)) > 1 for line in sample(_SAMPLE_LINES)]).item()
        tokenized += pairs * bool(are_tokenized(sample(_SAMPLE_LINES)))
        total += pairs
    splits = data.tokenizers.are_segmented or several <= _MAX_MULTI_SENTENCE_FRACTION * total
    if not splits:
        log.info(f"{several / total:.0%} of the sources have several sentences, so this model will get whole lines.")
    languages = model_languages(config.data)
    trained_tags = tuple(sorted(tags)) if any(tags) else ()
    return Usage(
        source_lang=languages["source_lang"],
        target_lang=languages["target_lang"],
        split_sentences=splits and not data.tokenizers.are_segmented,
        summarises=not splits and len(data.target.tokens) < _MAX_SUMMARY_RATIO * len(data.source.tokens),
        tags=trained_tags,
        inherited_tags=tuple(tag for tag in known if tag not in trained_tags),
        subwords=_find_subwords(data) or parent.subwords,
        tokenized=2 * tokenized > total,
    )


def _find_subwords(data: PreparedData) -> str | None:
    """Return the kind of subwords in segmented targets. Any other tokenizer should not get subwords, so warn."""
    tokenizers = data.tokenizers
    for key in filter(data.sizes.get, data.sizes):
        rows = data.sample_rows(key, _SAMPLE_LINES)
        kind = find_segmentation(tokenizers.target.decode(data.target.lists(rows)))
        if tokenizers.are_segmented:
            if kind:
                return kind
        elif kind := kind or find_segmentation(tokenizers.source.decode(data.source.lists(rows))):
            log.warning(
                f"{key} is already split into subwords ({MARKERS[kind]}), and this run splits them again. Give raw "
                "text, or train a new model with data.tokenizer=none."
            )
    return None


def _sample_sources(data: PreparedData, key: str, tag: SourceTag, max_lines: int) -> list[str]:
    return tag.decode_untagged(data.source.lists(data.sample_rows(key, max_lines)), data.tokenizers.source)


def _inline_tags(sample: Callable[[int], list[str]], known: Sequence[str]) -> set[str]:
    """Return the tags that a corpus's lines already start with, and "" for lines that have none."""
    pattern = re.compile("|".join([*map(re.escape, known), _LANGUAGE_TAG]))

    def tags_in(lines: int) -> set[str]:
        return {match[0] if (match := pattern.match(line)) else "" for line in sample(lines)}

    return tags_in(_TAG_SAMPLE_LINES) if any(tags_in(_SAMPLE_LINES)) else {""}
