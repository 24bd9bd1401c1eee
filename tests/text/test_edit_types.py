"""Splitting a correction into edits, and their types and messages."""

from itertools import compress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nmt.io.m2 import classify_edit, read_m2
from nmt.text.correction.edits import apply_edits, find_edits
from nmt.text.correction.english import nearest_words
from nmt.text.correction.error_types import REASONS, explain_edits
from tools.bench.quality.edit_types import COARSE

WORDS = st.lists(
    st.sampled_from(["the", "The", "a", "cat", "cats", "is", "go", "goes", "to", "alot", "lot"]), max_size=7
)


def explained(source, corrected, language="en"):
    return explain_edits(source, find_edits(source, corrected), language)


@pytest.mark.parametrize(
    ("source", "corrected", "types"),
    [
        ("She walk home.", "She walks home.", "VERB:SVA"),
        ("Yesterday we go there.", "Yesterday we went there.", "VERB:TENSE"),
        ("I enjoy to read.", "I enjoy reading.", "VERB:FORM"),
        ("He teached us.", "He taught us.", "VERB:INFL"),
        ("I have two cat.", "I have two cats.", "NOUN:NUM"),
        ("The childs play.", "The children play.", "NOUN:INFL"),
        ("It is my friend car.", "It is my friend's car.", "NOUN:POSS"),
        ("It depends of you.", "It depends on you.", "PREP"),
        ("This is good idea.", "This is a good idea.", "DET"),
        ("Game is over.", "The game is over.", "DET"),
        ("He runs quick.", "He runs quickly.", "MORPH"),
        ("It is more easy.", "It is easier.", "ADJ:FORM"),
        ("I like very much it.", "I like it very much.", "WO"),
        ("i like it alot", "I like it a lot.", "ORTH ORTH PUNCT"),
        ("The goverment help poeple", "The government helps people", "SPELL NOUN:NUM SPELL"),
        ("He eats and go to bed.", "He eats and goes to bed.", "VERB:SVA"),
        ("He dont and I cant.", "He doesn't and I can't.", "VERB:SVA CONTR"),
        ("I in Rome have livd for a very long time.", "I have lived for a very long time in Rome.", "OTHER"),
        ("Me and him went.", "I and he went.", "PRON PRON"),
    ],
)
def test_each_error_is_one_edit_of_its_type(source, corrected, types):
    assert [edit.type for edit in explained(source, corrected)] == types.split()


def test_another_language_gets_no_english_types():
    edits = explained("він пішов до школу а вона ні", "Він пішов до школи, а вона ні", None)
    assert [edit.type for edit in edits] == ["ORTH", "SPELL", "PUNCT"]
    assert explained("Er sah die an", "Er sah die", "de")[0].type == "OTHER"


@given(st.text(max_size=30) | WORDS.map(" ".join), st.text(max_size=80) | WORDS.map(" ".join))
def test_any_edit_has_a_type_and_a_message_of_one_line(source, corrected):
    for edit in explained(source, corrected):
        assert edit.message.endswith(f": {REASONS[edit.type]}.") and len(edit.message.splitlines()) == 1


@given(WORDS.filter(bool), WORDS.filter(bool), st.lists(st.booleans(), min_size=20), st.sampled_from(["", "("]))
def test_any_subset_of_the_edits_leaves_whole_words_and_single_spaces(old, new, chosen, start):
    source, corrected = (start + " ".join([*words, "end"]) for words in (old, new))
    text = apply_edits(source, compress(find_edits(source, corrected), chosen))
    assert set(text.removeprefix(start).split(" ")) <= {*old, *new, "end"}


def test_types_agree_with_errants(real_data):
    pairs = [
        (COARSE.get(edit.type), COARSE.get(classify_edit(edit, sentence.source.split(), True)))
        for sentence in read_m2(str(real_data / "cweb/G.dev.m2.gz"))
        for edit in sentence.annotators[0]
    ]
    assert sum(gold == ours for gold, ours in pairs) > 0.9 * len(pairs) > 1000


@pytest.mark.parametrize(("word", "meant"), [("wather", "water"), ("wather", "weather"), ("mater", "matter")])
def test_the_nearest_words_of_a_crowded_spelling_start_like_it(word, meant):
    assert meant in nearest_words(word)
