"""Untidy text through the real t5-small, in int8."""

import pytest
from pretrained import t5_small

import nmt

GERMAN = "translate English to German: "


@pytest.fixture(scope="module")
def t5():
    with nmt.Translator.load(t5_small(), devices="cpu", precision="int8") as translator:
        yield translator


@pytest.fixture
def translate(t5):
    return lambda line, **keys: t5.translate([line], source_prefix=GERMAN, **keys)[0]


@pytest.mark.slow
def test_no_sentence_is_dropped(t5, translate):
    first, second = "Grandma is baking cookies.", "I love her cookies."
    expected = f"{translate(first)} {translate(second)}"
    assert translate(f"{first} {second}") == expected == t5.translate([f"{GERMAN}{first} {second}"])[0]


@pytest.mark.parametrize(
    ("line", "part"),
    [
        ("Dvořák played in Łódź.", "Dvořák spielte in Łódź."),
        ("It is true if x < 5.", "wenn x < 5"),
        ("It costs ₹300.", "kostet ₹300."),
        ("A dog 🐶 runs in the park.", "Hund 🐶 läuft"),
        ("It is 10² times as large.", " 10²"),
        ("Hello {name}, %s has %(n)d <b>new</b> mails", "Hallo {name}, %s hat %(n)d <b>neue</b> "),
        ("Visit https://example.org/a?lang=en for more.", "Sie https://example.org/a?lang=en für"),
        ("Then run `pip install x` again.", " `pip install x` "),
        ("Write to bob@example.com today.", "an bob@example.com"),
        ("The loan is $3,000,000,000.", "beträgt $3,000,000,000."),
        ("PLEASE SHUT THE DOOR WHEN YOU GO", "BITTE SCHLIESSEN SIE DIE TÜR"),
        ("    - an indented line", "    - eine "),
    ],
)
def test_nothing_is_lost(translate, line, part):
    assert part in translate(line)


def test_odd_spaces_make_no_difference(translate):
    assert translate("The ho\u200buse\xa0is\tsmall.") == translate("The house is small.")


@pytest.mark.parametrize("line", ["Save your changes.", "Doctors are rare here."])
def test_a_letter_that_the_model_cannot_write_is_flagged(t5, line):
    assert t5.submit(line, source_prefix=GERMAN).result()[0].warnings == ("unknown_token",)


@pytest.mark.parametrize("prefix", ["", "translate English to Spanish: "])
def test_a_missing_or_unknown_task_is_rejected(t5, prefix):
    with pytest.raises(nmt.UserError, match="translate English to French"):
        t5.translate(["A dog runs."], source_prefix=prefix)
