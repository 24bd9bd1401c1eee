"""What a corrector leaves alone."""

import re

import pytest

from nmt.decode.config import KEPT_KINDS
from nmt.text.correction.edits import Edit, apply_edits, find_edits
from nmt.text.correction.kept import KeptText
from nmt.text.sentences import sentence_ranges


def kept_words(line, kinds=KEPT_KINDS, words=(), language=None):
    edits = [Edit(*word.span(), word[0], "x") for word in re.finditer(r"\w+", line)]
    allowed = KeptText(kinds, words, language).filter(line, sentence_ranges(line), edits)
    return " ".join(edit.original for edit in edits if edit not in allowed)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Yesterday I met Jon Smyth in Lodz. Smyth waved. Then we left.", "Jon Smyth Lodz Smyth"),
        ("It were good.Then we left", ""),
        ("WE WERE ALL THERE", ""),
        ("It costs $3.50 or 20% on the 3rd", "3 50 20 3rd"),
        ('He said "me no go" and “it are” and left', "me no go it are"),
        ('He said " me no go " and left .', "me no go"),
        ("The boys' dog isn't 'a gud one' at all", "a gud one"),
        ('He said, "we was here. It is late.', "we was here"),
        ('we was here," he said', "we was here"),
        ('A 5" nail are here', "5"),
        ("Call foo_bar or getItem() and ping @bob now", "foo_bar getItem bob"),
        ("if total == nmber:", "if total nmber"),
        ("Die Kinder spielen im Gartn.", ""),
        ("We met Ursula von der Leyen (see below):", "Ursula Leyen"),
        ("Note: Their are two", ""),
        ("il a dit « oui », et il part", "oui"),
        ("我买了iPhone，在2020年。他们，高心", "我买了iPhone 在2020年"),
        ("Ich habe das Hauss gesehen", ""),
    ],
)
def test_the_defaults(line, expected):
    assert kept_words(line) == expected


def test_kinds_can_be_turned_off_and_words_added():
    line = 'We saw Jon and 3 "gud" Colour per se, per day'
    assert kept_words(line, []) == "" and kept_words(line, ["numbers"]) == "3"
    assert kept_words(line, [], ["colour", "Per  se", "col", " "]) == "Colour per se"
    assert kept_words(line, ["names"], language="de") == ""


def test_text_may_be_added_beside_a_name_but_not_inside_it_and_never_a_number():
    line, corrected = "We saw United States and ten men", "We saw the United of States, and 10 men"
    allowed = KeptText(KEPT_KINDS, (), "en").filter(line, [(0, len(line))], find_edits(line, corrected))
    assert apply_edits(line, allowed) == "We saw the United States, and ten men"
