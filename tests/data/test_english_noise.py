"""The errors of learners of English."""

import random
from dataclasses import replace

import pytest
from test_noise import NO_PATTERNS, changed, only

import nmt
from nmt.data.noise.generator import NoiseGenerator
from nmt.data.noise.lexicon import Lexicon
from nmt.io.migrations import migrate_run_identity
from nmt.text.correction.edits import find_edits
from nmt.text.correction.error_types import explain_edits

TEXTS = [
    "However, she walks to the station with her friends because it is cheaper than a taxi.",
    "They told Mrs Kowalczyk that their children were waiting for an answer from Lisbon.",
    "We have taken these important decisions, and he must explain them to the students quickly.",
]
LEXICON = Lexicon.learn(TEXTS)


def errors(config, texts=TEXTS, lexicon=LEXICON):
    return changed(replace(config, english=None), texts * 100, lexicon)


@pytest.mark.parametrize(
    ("kind", "types", "example"),
    [
        ("agreement", "VERB:SVA", "she walk to"),
        ("tense", "VERB:TENSE VERB:INFL", "They tell Mrs"),
        ("verb_form", "VERB:FORM VERB:TENSE VERB", "must to explain"),
        ("article", "DET", "for answer"),
        ("preposition", "PREP", "waiting to an"),
        ("noun_number", "NOUN:NUM NOUN:POSS", "important decision,"),
        ("pronoun", "PRON DET PREP", "taken this important"),
        ("confusion", "OTHER PRON PREP SPELL NOUN:INFL VERB", "that there children"),
        ("inflection", "MORPH ADJ:FORM NOUN", "students quick."),
        ("comma", "PUNCT", "However she"),
        ("spelling", "SPELL", "importent"),
    ],
)
def test_each_kind_makes_errors_of_its_type(kind, types, example):
    pairs = errors(only(kind))
    found = [edit.type for wrong, right in pairs for edit in explain_edits(wrong, find_edits(wrong, right), "en")]
    assert sum(one in types.split() for one in found) > 0.7 * len(found) > 20
    assert any(example in wrong for wrong, _ in errors(only(kind, 0.2), TEXTS * 3))


def test_names_keep_their_letters_and_some_sentences_stay_correct():
    pairs = errors(nmt.NoiseConfig(rate=2, case=0), TEXTS[1:2])
    assert all("Kowalczyk" in wrong and "Lisbon" in wrong for wrong, _ in pairs) and 75 < len(pairs) < 97


def test_other_languages_get_none_of_it():
    texts = ["Die Kinder warten in der Schule an dem Tor, also war das so.", "On a vu the film dans une grande salle."]
    lexicon = Lexicon.learn(texts)
    assert LEXICON.is_english and not lexicon.is_english and errors(only("preposition"), texts, lexicon) == []
    generators = (NoiseGenerator(nmt.NoiseConfig(english=flag), lexicon, NO_PATTERNS) for flag in (None, False))
    assert len({generator(texts[0], random.Random(1)) for generator in generators}) == 1


def test_a_run_from_before_english_noise_resumes_without_it():
    identity = {"lr": 1, "settings": {"data.train.noise.rate": 0.35}}
    assert migrate_run_identity(identity)["settings"]["data.train.noise.english"] is False
