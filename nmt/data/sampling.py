"""The subword sampling of a whole run: which stored pairs are cut anew, and how strongly."""

import random

import numpy as np

from nmt.data.batch import TokenPairs
from nmt.data.chunk import Chunk
from nmt.data.config import DataConfig
from nmt.data.prepared import PreparedData
from nmt.data.segmenting import can_sample, segmenter_for
from nmt.data.store import Sentences
from nmt.data.tags import Tag
from nmt.data.tokenizer import Tokenizers
from nmt.errors import UserError


def sampled_corpora(config: DataConfig) -> list[str]:
    return [key for key, corpus in config.corpora().items() if "sample_subwords" in corpus.applied()]


def check_sampling(config: DataConfig, tokenizers: Tokenizers) -> None:
    keys = sampled_corpora(config)
    if keys and not (can_sample(tokenizers.source) and can_sample(tokenizers.target)):
        kind = "a pretrained model's tokenizer" if tokenizers.are_imported else "a model of words or characters"
        raise UserError(
            f"sample_subwords needs a BPE or unigram SentencePiece model, and this run has {kind}; "
            f"take it out of {keys[0]}.transforms"
        )


class Sampling:
    def __init__(self, config: DataConfig, data: PreparedData) -> None:
        corpora, rows = config.corpora(), data.corpus_rows()
        source, target = data.tokenizers.source, data.tokenizers.target
        self._corpora = {
            rows[key]: (corpora[key].sampling, Tag.of(corpora[key], source)) for key in sampled_corpora(config)
        }
        self._source = segmenter_for(source)
        self._target = self._source if target is source else segmenter_for(target)
        self._max_length = config.max_length

    def __call__(self, chunk: Chunk) -> TokenPairs:
        """The chunk, with both sides of the sampled corpora cut anew. A pair that grows too long stays as it was."""
        count, plain = len(chunk.rows), chunk.pairs
        strengths, kept = np.zeros(count), np.zeros(count, dtype=np.int64)
        for rows, (strength, tag) in self._corpora.items():
            places = chunk.places(rows)
            strengths[places] = strength
            if tag.prefix:
                kept[places] = [len(tag.ids if tag.starts(ids) else ids) for ids in plain.source.lists(places)]
        seeds = np.frombuffer(random.Random(f"subwords {chunk.seed}").randbytes(8 * count), "<u8")
        sampled = TokenPairs(
            self._source(plain.source, seeds, strengths, kept),
            self._target(plain.target, seeds, strengths, np.zeros_like(kept)),
        )
        places = np.arange(count)
        chosen = np.where(sampled.widths(places) - 1 <= self._max_length, places, count + places)
        return TokenPairs(
            Sentences.joined([sampled.source, plain.source]).take(chosen),
            Sentences.joined([sampled.target, plain.target]).take(chosen),
        )
