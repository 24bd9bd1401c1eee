"""A correction keeps the style of its input, tokenized or not."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nmt.io.lines import read_lines
from nmt.text.correction.tokenized import are_tokenized, detect_tokenized, detokenize, keep_spacing, tokenize

TEXTS = st.text(max_size=30) | st.text("abnN tT'\",.(-)\t5é中", max_size=30)
STYLES = [
    ('He said, "I don\'t know."', 'He said , " I do n\'t know . "'),
    ("It's Mr. Li's (new) car; isn't it?", "It 's Mr. Li 's ( new ) car ; is n't it ?"),
    ("See http://a.org/x?y=1, at 3.5 or 1,000.", "See http://a.org/x?y=1 , at 3.5 or 1,000 ."),
]


@pytest.mark.parametrize(("raw", "tokens"), STYLES)
def test_each_style_converts_to_the_other(raw, tokens):
    assert (tokenize(raw), detokenize(tokens)) == (tokens, raw)
    assert detect_tokenized(tokens) and not detect_tokenized(raw)


@pytest.mark.parametrize("line", ["I dont like it !", "Cats , dogs. We go .", "Où vas-tu ?", "a , b", ""])
def test_a_stray_space_is_not_tokenization(line):
    assert not detect_tokenized(line)


@pytest.mark.parametrize(("raw", "tokens"), STYLES)
def test_a_change_of_style_is_no_edit(raw, tokens):
    assert keep_spacing(raw, tokens, False) == raw and keep_spacing(tokens, raw, True) == tokens


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("However he dont go.", "However , he does n't go .", "However, he doesn't go."),
        ('A "well-knwon" man (mabye)', 'A " well - known " man ( maybe ) .', 'A "well-known" man (maybe).'),
        ("Yes ,he goes.No", "Yes, he goes. No", "Yes, he goes. No"),
        (
            "I went hom.He ate apples,orangs",
            "I went home. He ate apples, oranges",
            "I went home. He ate apples, oranges",
        ),
        ("Vous venez ? Oui !", "Vous venez ? Oui !", "Vous venez ? Oui !"),
        ("I like it alot", "I like it a lot", "I like it a lot"),
    ],
)
def test_raw_text_stays_raw(source, output, expected):
    assert keep_spacing(source, output, False) == expected


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("However he dont go", "However, he doesn't go.", "However , he does n't go ."),
        ("A well - knwon man 's dog .", "A well-known man's dog.", "A well - known man 's dog ."),
        ("A well known man , he .", "A well-known man.", "A well-known man ."),
    ],
)
def test_tokenized_text_stays_tokenized(source, output, expected):
    assert keep_spacing(source, output, True) == expected


@given(TEXTS, TEXTS, st.booleans())
def test_only_spaces_change(source, output, is_source_tokenized):
    assert keep_spacing(source, source, is_source_tokenized) == source
    for changed in (keep_spacing(source, output, is_source_tokenized), tokenize(output), detokenize(output)):
        assert "".join(changed.split()) == "".join(output.split())


def test_real_corpora_are_told_apart(real_data):
    names = ["jfleg/dev.src", "ua-gec/train.src.gz", "multi30k/val.de", "cweb/G.dev.src.gz", "ntrex/news.zh"]
    assert [are_tokenized(read_lines(str(real_data / name))) for name in names] == [True, True, False, False, False]
