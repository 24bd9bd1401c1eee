"""What a run's corpora tell of the input that its model will expect."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from nmt.data.prepared import PreparedData
from nmt.data.tags import Tag
from nmt.log import log
from nmt.models.usage import Usage
from nmt.text.sentences import split_sentences
from nmt.train.config import TrainConfig

_SAMPLE_LINES = 1000  # of each corpus
_SAMPLE_LINES_FOR_TAGS = 200_000  # so that a rare language's is found
# A corpus of sentences has a few lines with several. Up to this share, one sentence is still the model's usual input.
_MOST_LINES_OF_SEVERAL_SENTENCES = 0.5
_LONGEST_SUMMARY = 0.5  # of its source's tokens
_LANGUAGE_TAG = r"(?:>>[\w-]+<<|<2[\w-]+>|__[\w-]+__) "


def learn_usage(config: TrainConfig, data: PreparedData, parent: Usage) -> Usage:
    """`parent` is that of the model that the run starts from."""
    language, known = config.source_lang, (*filter(None, parent.tags), *parent.inherited_tags)
    corpora, tags, several, total = config.data.corpora(), set(), 0.0, 0.0
    for key, rows in data.corpus_rows().items():
        if not (pairs := corpora[key].weight * len(rows)):
            continue
        tag = Tag.of(corpora[key], data.tokenizers.source)
        sample = partial(_sources, data, rows, tag)
        tags |= {tag.prefix} if tag.prefix else _tags_in_the_text(sample, known)
        several += pairs * np.mean([len(split_sentences(line, language)) > 1 for line in sample(_SAMPLE_LINES)]).item()
        total += pairs
    splits = several <= _MOST_LINES_OF_SEVERAL_SENTENCES * total
    if not splits:
        log.info(f"{several / total:.0%} of the sources have several sentences, so this model will get whole lines.")
    own = tuple(sorted(tags)) if any(tags) else ()
    return Usage(
        source_lang=language,
        split_sentences=splits,
        summarises=not splits and len(data.target.tokens) < _LONGEST_SUMMARY * len(data.source.tokens),
        tags=own,
        inherited_tags=tuple(tag for tag in known if tag not in own),
    )


def _sources(data: PreparedData, rows: range, tag: Tag, most: int) -> list[str]:
    chosen = np.linspace(rows.start, rows.stop - 1, min(len(rows), most), dtype=int)
    return tag.texts_after(data.source.lists(chosen), data.tokenizers.source)


def _tags_in_the_text(sample: Callable[[int], list[str]], known: Sequence[str]) -> set[str]:
    """Those that a corpus's own lines start with, and "" for lines that have none."""
    pattern = re.compile("|".join([*map(re.escape, known), _LANGUAGE_TAG]))

    def found(lines: int) -> set[str]:
        return {match[0] if (match := pattern.match(line)) else "" for line in sample(lines)}

    return found(_SAMPLE_LINES_FOR_TAGS) if any(found(_SAMPLE_LINES)) else {""}
