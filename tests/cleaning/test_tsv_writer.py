"""What is written as TSV reads back as the same pairs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nmt.cleaning.tsv_writer import format_tsv
from nmt.io.pairs import parse_pairs

PLAIN = [(f"Sentence {number}", f"Satz {number}") for number in range(2500)]
CELLS = ["source", "target", "src", "tgt", "English", "German", "en", "de", "Title:", "1", "S a", "{", '{"src": "a"}']
CELLS += ['"', '""', '"a"', '"a, b"', '"a ""b"" c"', 'a "b"', '"a', 'b"', "a, b", "a; b", "Some text."]


def read_back(pairs):
    return list(parse_pairs((line.removesuffix("\n") for line in format_tsv(pairs)), "file", None, None))


@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(CELLS), st.sampled_from(CELLS)), max_size=8))
def test_any_pairs_read_back(pairs):
    assert read_back(pairs) == pairs


@pytest.mark.parametrize("place", [0, 3, 1500, 2400])
@pytest.mark.parametrize(
    "odd", [[('"a ""b"""', "c")], [('"Yes, please."', '"Ja, bitte."')] * 3, [("source", "target")], [("en", "de")]]
)
def test_odd_rows_read_back_wherever_they_are(odd, place):
    pairs = [*PLAIN[:place], *odd, *PLAIN[place:], ("source", "target"), ('a "b"', '"c"')]
    assert read_back(pairs) == pairs


def test_ordinary_text_gets_neither_a_header_nor_quotes():
    pairs = [('"Go," he said.', '"Geh", sagte er.'), ('"No."', '"Nein."'), *PLAIN]
    assert list(format_tsv(pairs)) == [f"{source}\t{target}\n" for source, target in pairs]
