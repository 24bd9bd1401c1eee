"""What a run's corpora tell of the input that its model will expect."""

import numpy as np

from nmt.data.prepare import PreparedData
from nmt.data.tags import Tag
from nmt.log import log
from nmt.models.usage import Usage
from nmt.text.sentences import split_sentences
from nmt.train.config import TrainConfig

_SAMPLE_LINES = 1000  # of each corpus
# A corpus of sentences has a few lines with several. Up to this share, one sentence is still the model's usual input.
_MOST_LINES_OF_SEVERAL_SENTENCES = 0.5
_LONGEST_SUMMARY = 0.5  # of its source's tokens


def learn_usage(config: TrainConfig, data: PreparedData, parent: Usage) -> Usage:
    """`parent` is that of the model that the run starts from."""
    language, known = config.source_lang or parent.source_lang, (*filter(None, parent.tags), *parent.inherited_tags)
    corpora, tags, several, total = config.data.corpora(), [], 0.0, 0.0
    for key, rows in data.corpus_rows().items():
        if not (pairs := corpora[key].weight * len(rows)):
            continue
        tag, tokenizer = Tag.of(corpora[key], data.tokenizers.source), data.tokenizers.source
        chosen = np.linspace(rows.start, rows.stop - 1, min(len(rows), _SAMPLE_LINES), dtype=int)
        lines = tag.texts_after(data.source.lists(chosen), tokenizer)
        if not tag.prefix and all(line.startswith(known) for line in lines):  # the text holds the parent's tags
            tags += [one for one in known if any(line.startswith(one) for line in lines)]
        else:
            tags.append(tag.prefix)
        several += pairs * sum(len(split_sentences(line, language)) > 1 for line in lines) / len(lines)
        total += pairs
    splits = several <= _MOST_LINES_OF_SEVERAL_SENTENCES * total
    if not splits:
        log.info(f"{several / total:.0%} of the sources have several sentences, so this model will get whole lines.")
    own = tuple(sorted({*tags})) if any(tags) else ()
    inherited = tuple(tag for tag in known if tag not in own)
    summarises = not splits and len(data.target.tokens) < _LONGEST_SUMMARY * len(data.source.tokens)
    return Usage(
        source_lang=language, split_sentences=splits, summarises=summarises, tags=own, inherited_tags=inherited
    )
