"""Helpers for the tests of word vectors."""

import random
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import nmt
from nmt.embed.swivel.shards import ShardedMatrix
from nmt.embed.vocabulary import WordVocab
from nmt.io.word_vectors import read_vectors

TOPICS, TOPIC_WORDS = 6, 11


def topic_lines(count=2000):
    """Each line has the words of one topic, which start with its number."""
    rng = random.Random(0)
    topics = (rng.randrange(TOPICS) for _ in range(count))
    return [" ".join(f"{topic}-{rng.randrange(TOPIC_WORDS)}" for _ in range(10)) for topic in topics]


def topic_purity(path):
    """The fraction of each word's nearest neighbors that have its topic. Chance gives 0.15."""
    words, table = read_vectors(str(path))
    units = table / np.linalg.norm(table, axis=1, keepdims=True)
    topics = np.array([word[0] for word in words])
    return float((topics[np.argsort(-units @ units.T)[:, 1:TOPIC_WORDS]] == topics[:, None]).mean())


def zipf_lines(count, words=300, seed=0):
    rng = random.Random(seed)
    names = [f"{rng.choice(['w', 'é', '李', 'Z'])}{number}" for number in range(words)]
    weights = [1 / rank for rank in range(1, words + 1)]
    return [" ".join(rng.choices(names, weights, k=rng.choice([0, 1, 2, 7, 30]))) for _ in range(count)]


def reference_counts(lines, window=10, min_count=5):
    """Return the sorted vocabulary with its counts, and the co-occurrence counts by word pair."""
    counts = Counter(word for line in lines for word in line.split())
    kept = dict(sorted((entry for entry in counts.items() if entry[1] >= min_count), key=lambda e: (-e[1], e[0])))
    cells = Counter()
    for line in lines:
        words = [word for word in line.split() if word in kept]
        for position, word in enumerate(words):
            cells[word, word] += 1
            for distance, other in enumerate(words[position + 1 : position + 1 + window], 1):
                cells[word, other] += 1 / distance
                cells[other, word] += 1 / distance
    return kept, cells


def count(folder, swivel=(), **options):
    swivel = nmt.SwivelConfig(shards=str(folder), **dict(swivel))
    return nmt.fit_vectors(nmt.EmbedConfig(method="swivel", swivel=swivel, **options))


def stored_cells(folder):
    shards, names, cells = ShardedMatrix(folder), WordVocab.load(folder).words, {}
    blocks = shards.grid.blocks
    for first, second in np.ndindex(blocks, blocks):
        for row, column, value in zip(*shards.read(first, second), strict=True):
            cells[names[row * blocks + first], names[column * blocks + second]] = float(value)
    return cells


def shard_files(folder):
    return {name: Path(folder, name).read_bytes() for name in ("words.txt", "cells.bin", "starts.bin", "totals.bin")}


def interrupted(config, method, after_rounds):
    """Train until Ctrl-C arrives in the middle of a round."""
    train_round, calls = method.train_round, iter(range(1, 10**6))

    def train_and_interrupt(self):
        if next(calls) == after_rounds:
            signal.raise_signal(signal.SIGINT)
        return train_round(self)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(method, "train_round", train_and_interrupt)
        nmt.fit_vectors(config)
    signal.signal(signal.SIGINT, handler)
