"""The check of `nmt-embed` on a GPU: in a generated text, the words of a topic must become neighbours."""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import nmt
from nmt.io.word_vectors import read_vectors

TOPICS, TOPIC_WORDS = 6, 11


def topic_lines(count: int = 2000) -> list[str]:
    """Each line keeps to one topic, whose number starts its words."""
    rng = random.Random(0)
    topics = (rng.randrange(TOPICS) for _ in range(count))
    return [" ".join(f"{topic}-{rng.randrange(TOPIC_WORDS)}" for _ in range(10)) for topic in topics]


def topic_purity(path: Path) -> float:
    """The share of each word's nearest neighbours that are of its own topic. Chance gives 0.15."""
    words, table = read_vectors(str(path))
    units = table / np.linalg.norm(table, axis=1, keepdims=True)
    topics = np.array([word[0] for word in words])
    return float((topics[np.argsort(-units @ units.T)[:, 1:TOPIC_WORDS]] == topics[:, None]).mean())


def learns_vectors(method: str, devices: list[str]) -> str:
    method, _, sampling = method.partition(" with ")
    swivel = nmt.SwivelConfig(empty_samples=5 if sampling else None)
    with TemporaryDirectory() as folder:
        (text := Path(folder, "text")).write_text("\n".join(topic_lines()))
        config = nmt.EmbedConfig(input=[str(text)], output=f"{folder}/vectors", method=method, swivel=swivel)
        config.dim, config.epochs, config.devices = 10, 10, devices
        purity = topic_purity(nmt.fit_vectors(config))
    assert purity > 0.9, f"only {purity:.0%} of the neighbours are of a word's own topic"
    return f"{purity:.0%} of the neighbours are of a word's own topic"
