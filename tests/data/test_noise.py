"""Synthetic errors in correct text."""

import random
from collections import Counter
from dataclasses import fields

import pytest
from helpers import PAIRS
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import OSA

import nmt
from nmt.data.noise.error_patterns import ErrorPatterns
from nmt.data.noise.generator import NoiseGenerator
from nmt.data.noise.lexicon import Lexicon

ENGLISH = [source for source, _ in PAIRS[:400]]
LEXICON, NO_PATTERNS = Lexicon.learn(ENGLISH), ErrorPatterns.learn([])
KINDS = [field.name for field in fields(nmt.NoiseConfig) if field.name not in ("rate", "english", "patterns", "rare")]


def only(kind, rate=0.1):
    return nmt.NoiseConfig(**dict.fromkeys(KINDS, 0) | {kind: 1}, rate=rate, english=False)


def changed(config, texts=ENGLISH, lexicon=LEXICON, patterns=NO_PATTERNS, seed=0):
    noise, rng = NoiseGenerator(config, lexicon, patterns), random.Random(seed)
    return [(wrong, text) for text in texts if (wrong := noise(text, rng)) != text]


def letters(text):
    return [character for character in text if character.isalnum()]


def words(text):
    return Counter("".join(one if one.isalnum() else " " for one in text.lower()).split())


@pytest.mark.parametrize(
    ("kind", "holds"),
    [
        ("spelling", lambda wrong, right: len(wrong.split()) == len(right.split()) and OSA.distance(wrong, right) < 15),
        ("inflection", lambda wrong, right: [w[:3] for w in wrong.split()] == [w[:3] for w in right.split()]),
        ("lookalike", lambda wrong, right: words(wrong).keys() <= words(" ".join(ENGLISH)).keys()),
        ("function_word", lambda wrong, right: len(wrong.split()) == len(right.split())),
        ("delete", lambda wrong, right: words(wrong) < words(right)),
        ("insert", lambda wrong, right: words(wrong) > words(right)),
        ("swap", lambda wrong, right: sorted(wrong) == sorted(right)),
        ("case", lambda wrong, right: wrong.lower() == right.lower()),
        ("punctuation", lambda wrong, right: letters(wrong) == letters(right)),
        ("spacing", lambda wrong, right: wrong.replace(" ", "") == right.replace(" ", "")),
    ],
)
def test_each_kind_of_error_is_what_its_name_says(kind, holds):
    pairs = changed(only(kind))
    assert len(pairs) > 20 and [pair for pair in pairs if not holds(*pair)] == []


def test_the_seed_decides_the_errors_and_the_rate_their_number():
    config = nmt.NoiseConfig()
    assert changed(config) == changed(config) != changed(config, seed=1)
    assert changed(nmt.NoiseConfig(rate=0)) == []
    added = sum(len(wrong.split()) - len(right.split()) for wrong, right in changed(only("insert", 0.2)))
    assert added / sum(len(text.split()) + 1 for text in ENGLISH) == pytest.approx(0.2, abs=0.04)


def test_confusions_and_letters_come_from_the_corpus_in_any_language():
    stems, places = ["книг", "школ", "мам", "вод"], ["на", "у"]
    texts = [f"Бачу {stem}у {place} {other}і." for stem in stems for other in stems for place in places]
    lexicon = Lexicon.learn(texts)
    assert lexicon.inflections["книгу"].texts == ["книгі"] and lexicon.alternatives["на"].texts[0] == "у"
    wrong = "".join(wrong for wrong, _ in changed(nmt.NoiseConfig(rate=1), texts, lexicon))
    assert wrong and set(wrong.lower()) <= set("".join(texts).lower())


@pytest.mark.slow
@given(st.lists(st.text().map(str.strip).filter(bool), min_size=1, max_size=5), st.integers())
def test_any_text_gets_noise_that_leaves_something(texts, seed):
    patterns = ErrorPatterns.learn(zip(texts, reversed(texts), strict=True))
    assert all(wrong for wrong, _ in changed(nmt.NoiseConfig(rate=2), texts, Lexicon.learn(texts), patterns, seed))


def test_real_errors_are_made_as_often_as_they_were_seen():
    right = "I know that she has gone home now."
    real = [("I know that she have gone home now.", right)] * 100 + [
        ("I know that she has gone to home now.", right)
    ] * 50
    patterns = ErrorPatterns.learn(real + [(right, right)] * 850)
    made = changed(nmt.NoiseConfig(rate=0), ["So he has come home."] * 3000, patterns=patterns)
    assert sum("he have come" in wrong for wrong, _ in made) == pytest.approx(300, rel=0.2)
    assert sum("come to home" in wrong for wrong, _ in made) == pytest.approx(150, rel=0.2)
    assert changed(nmt.NoiseConfig(rate=0, patterns=0), [right] * 100, patterns=patterns) == []
