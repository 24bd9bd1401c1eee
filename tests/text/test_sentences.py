import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nmt.text.preprocess import split_to_fit
from nmt.text.sentences import run_on_ranges, split_sentences


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        (None, "Dr. Smith met Mr. J. K. Jones in the U.S. on Jan. 3."),
        (None, "Ms. Lee left at 5 p.m. ET on Friday.|It was approx. five miles, e.g. to No. 5 Main St. in town."),
        (None, "Look at me.|I like art.|People said no.|So did I."),
        (None, 'He said: “A dog runs.|A man sings.|Two girls play.”|"Why?" she asked.|"Stop!" Tom said.'),
        (None, 'It is over," he said.|"Go home.|Now.'),
        (None, 'The film "Stop! Or My Mom Will Shoot" flopped.|(It was long.|It was loud.)|Yahoo! is big.'),
        (None, "i went home.|it was late .|wait... what is it?"),
        (
            None,
            "Why? she asked.|She bakes for us.|we love it.|eBay sells 5 oz. tins, i.e. it is cheap…|See Eq. 4… or not.",
        ),
        (None, "1. Open main.py or ASP.NET 3.5 first.|2. Close it."),
        (None, "HE MET MR. JONES.|DR. WHO LEFT."),
        (None, "I am 25.|She is 3.|Er kam am 3. Oktober.|Das ist z. B. gut bzw. schlecht."),
        ("de", "Der 2. Weltkrieg endete 1945.|Bis 3. Oktober ist Zeit.|70 Prozent sagen ja.|Er ist 12.|Sie auch."),
        ("de-AT", "Es sind ca. Tausend Gäste da.|„Komm.|Sofort!“|Er kam."),
        ("fr", "« Oui.|Je viens. »|M. Dupont est là !|Ah ?"),
        ("zh", "你好。|“真的。|是的！”|他走了。|iPad也好。"),
        ("ja", "これはペンです。|「はい。」と言った。"),
    ],
)
def test_sentences_end_where_a_reader_ends_them(language, marked):
    line = marked.replace("|", "" if language in ("zh", "ja") else " ")
    assert split_sentences(line, language) == marked.split("|")


def test_a_long_line_is_split_as_its_parts_are():
    sentences = ["Dr. Smith met Mr. J. K. Jones on Jan. 3.", "Él dijo “no”.", "It was late!"] * 300
    assert split_sentences(" ".join(sentences)) == sentences


@pytest.mark.parametrize(
    "marked",
    [
        "A man climbs a wall|Two girls play in the snow|The dog is asleep.",
        "It was good.^But it was late!^Tom left.^I call fmt.Println and os.Path in it.",
        "Children who get too little vitamin A often see badly at night.",
        "She had to choose between A and B in the end.",
        "They found some of the Class A drug in his car.",
        "He has always read The Times in the morning.",
    ],
)
def test_a_missing_full_stop_is_noticed_but_not_in_a_label_or_a_title(marked):
    line = marked.replace("|", " ").replace("^", "")
    assert [line[slice(*one)] for one in run_on_ranges(line, (0, len(line)))] == re.split("[|^]", marked)


@given(st.text('aB .!。"', min_size=1, max_size=200), st.integers(1, 30))
def test_splitting_and_halving_lose_nothing(line, limit):
    assert "".join(split_sentences(line)).replace(" ", "") == line.replace(" ", "")
    parts = [line[slice(*one)] for one in split_to_fit(line, (0, len(line)), lambda start, end: end - start <= limit)]
    assert "".join(parts).replace(" ", "") == line.replace(" ", "") and max(map(len, parts)) <= limit


def test_halving_prefers_sentence_ends_then_spaces():
    line = 'He said "stop." It is 3.5 metres long 好。Abcdefghijklmnopqrst'
    parts = [line[slice(*one)] for one in split_to_fit(line, (0, len(line)), lambda start, end: end - start <= 15)]
    assert parts == ['He said "stop."', "It is 3.5", "metres long 好。", "Abcdefghij", "klmnopqrst"]
