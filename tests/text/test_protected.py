"""Protected spans come out once each, whatever the model writes."""

import gc
import random
import re
import time

import pytest
from helpers import UNSEEN, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Scripted

import nmt

WORDS = [
    *(
        "https://example.org/a_(b)?lang=en&x=1#top",
        "www.example.com/Über",
        "example.org",
        "o'neil.b+c@mail.example.com",
    ),
    *("`pip install x`", "``a ` b. C``", "/usr/bin/env", r"C:\new\file.txt", "--dry-run", "&amp;"),
    *("<https://a.org/b>", "<bob@a.org>", "git@a.org:me/it.git", "https://a.org/so\xadft", "bit.ly/3abc", "a.co.jp"),
    *("src/main.py", "README.md", r"C:\Program Files (x86)\My App\a.exe", r"\\server\share\new", "D:/data/x"),
    *("<code>git commit -m</code>", "<%= name %>", "%name%", "h\ufffduse"),
    *("%s", "%(n)d", "%1$-5.2lf", "%@", "%PATH%", "{name}", "{0:>{w}}", "{}", "{{ user.name }}", "${x}", "$HOME"),
    *("{n, plural, one {# file} other {# files}}", "Dvořák", "Łódź", "₹300", "北京"),
]
TAGS = ["</a>", "<br/>", "<!DOCTYPE html>", "<script>if (a < b) alert('Hi. Bye.')</script>"]
OTHERS = [
    '<a href="x>y" hidden>',
    "\x1b[1;31m",
    "<0>",
    "&nbsp;",
    '<img src="a.png"/>',
    "😀",
    "👍🏽",
    "👩\u200d👩\u200d👧",
    "🇩🇪",
    "❤\ufe0f",
    "1\ufe0f\u20e3",
]
SOURCES = [source for source, _ in UNSEEN]


@pytest.fixture(scope="module")
def scripted(trained):
    return Scripted(trained)


def forgetful(source):
    """Like a model that never learnt to copy: it writes junk for a placeholder, and loses other scripts."""
    return re.sub(r"X\d+|[^ -~]", "12", source)


@pytest.mark.parametrize("span", WORDS + OTHERS)
def test_a_span_is_hidden_from_the_model_and_comes_back_in_its_place(scripted, span):
    best = scripted(
        f"We use {span}, you see.",
        lambda source: source.replace("We use", "Wir nutzen").encode("ascii", "ignore").decode(),
    )
    assert (best.text, best.warnings, scripted.sources[-1]) == (
        f"Wir nutzen {span}, you see.",
        (),
        "We use X1, you see.",
    )


@pytest.mark.parametrize(
    "line", ["It is 50% off, or 5%of it.", "Pay US$5 and/or 1/2 - no--way.", "He said `` no '' to AT&T ."]
)
def test_ordinary_text_is_not_taken_for_a_span(scripted, line):
    assert scripted(line).text == line and scripted.sources == [line]


@pytest.mark.parametrize(
    ("line", "source", "output", "expected"),
    [
        ("Send %(a)s to %(b)s.", "Send X1 to X2.", "An X2 geht X1.", "An %(b)s geht %(a)s."),
        ("🎉 We won! 🎉", "We won!", "Sieg!", "🎉 Sieg! 🎉"),
        ("Width: %dpx of %d/%d", "Width: X1 px of X2", "Breite: X1 px von X2", "Breite: %dpx von %d/%d"),
        ("See the www.a.org page", "See the X1 page", "Siehe die X1-Seite", "Siehe die www.a.org Seite"),
        ("The BMW X1 is {x}.", "The BMW X1 is X2.", "X2 ist der BMW X1.", "{x} ist der BMW X1."),
        ("The BMW X2 is {x}.", "The BMW X1 is X2.", "X2 ist der BMW X1.", "{x} ist der BMW X2."),
        ("The BMW X1 is new.", "The BMW X1 is new.", "Der X1 ist ein X1.", "Der X1 ist ein X1."),
        ("Hello {name}!", "Hello X1!", "Hallo X1 X1, X7!", "Hallo {name},!"),
        ("Ask {x} now.", "Ask X1 now.", "Frag X1 .", "Frag {x}."),
        ("Say &quot;no&quot; now", "Say X1 no X2 now", "Sag X1 nein X2 jetzt", "Sag &quot;nein&quot; jetzt"),
        (r"Say \"no\" now", "Say X1 no X2 now", "Sag X1 nein X2 jetzt", r"Sag \"nein\" jetzt"),
        ("Two `int`s here", "Two X1 s here", "Zwei X1 s hier", "Zwei `int`s hier"),
        ("It rains.[1][2]", "It rains.", "Regen.", "Regen.[1][2]"),
        ("One\\nTwo\\nThree", "One X1 Two X2 Three", "1 X1 2 X2 3", "1\\n2\\n3"),
        ("I like {x}.", "I like X1.", "我喜欢X1。", "我喜欢{x}。"),
        (
            "It costs 3,000,000.50 in 2018.",
            "It costs 3,000,000.50 in 2018.",
            "2018 3.000.000,50.",
            "2018 3.000.000,50.",
        ),
    ],
)
def test_masking_and_unmasking_by_example(scripted, line, source, output, expected):
    assert scripted(line, {source: output}.get).text == expected and scripted.sources == [source]


@pytest.mark.parametrize(
    "line",
    [
        "A dog 🐶 runs in the park.",
        "A man in a <b>red</b> shirt reads https://a.org/x on a bench.",
        "Cannot open '%s': %s",
        "Dvořák played in Łódź.",
    ],
)
def test_a_model_that_cannot_copy_translates_without_the_spans_and_they_are_inserted(scripted, line):
    best = scripted(line, forgetful)
    assert (best.text, best.warnings) == (line, ("span_inserted",)) and "X" not in scripted.sources[-1]


def test_a_wrong_number_gets_a_placeholder_and_at_last_is_overwritten(scripted):
    outputs = {"The loan is $3,000,000,000.": "Es sind 3.000.000 Dollar.", "The loan is X1.": "Es sind X1."}
    assert scripted("The loan is $3,000,000,000.", outputs.get).text == "Es sind $3,000,000,000."
    best = scripted("Runner 7 wears number 4817.", lambda source: "Nummer 14 trägt Läufer 7.")
    assert (best.text, best.warnings) == ("Nummer 4817 trägt Läufer 7.", ("span_inserted",))


def test_a_number_that_comes_twice_is_checked_twice(scripted):
    line = "We sold 5000 cars and 5000 bikes."
    assert scripted(line, lambda source: source.replace("5000 bikes", "500 bikes")).text == line


def test_a_placeholder_for_a_number_is_not_confused_with_the_sources_own_x1(scripted):
    assert scripted("The X1 of 2018.", lambda source: source.replace("2018", "12")).text == "The X1 of 2018."
    assert scripted.sources[-1] == "The X1 of X2."


def test_placeholders_that_are_filled_by_their_order_are_flagged_if_that_changes(scripted):
    best = scripted("%s has %d mails", lambda source: "X2 Mails hat X1")
    assert (best.text, best.warnings) == ("%d Mails hat %s", ("placeholders_reordered",))


def test_users_add_patterns(scripted, translator):
    best = scripted("Close bug ABC-12 in Acme Cloud at {x}.", str.upper, protect=r"[A-Z]+-\d+|Acme Cloud|z*")
    assert best.text == "CLOSE BUG ABC-12 IN Acme Cloud AT {x}."
    assert scripted("We love Acme Cloud.", str.upper, protect="Acme Cloud").text == "WE LOVE Acme Cloud."
    with pytest.raises(nmt.UserError, match="not a regular expression"):
        translator.translate(["a"], protect="(")


def test_a_glossary_wins_over_a_rare_word_and_keeps_out_of_an_address(translator):
    lines = ["The baker paid in Łódź.", "The driver paid at www.baker.org today."]
    first, second = translator.translate(lines, glossary={"Łódź": "Lodsch", "baker": "Velo"})
    assert "Lodsch" in first and "Łódź" not in first and "www.baker.org" in second and "Velo" not in second


def with_spans(rng, words):
    """A line, and the spans in it."""
    spans = rng.sample([*WORDS, *OTHERS, *TAGS, "4817", "31,415,926"], rng.randint(1, 4))
    for span in spans:
        words.insert(rng.randint(0, len(words)), span)
    return " ".join(words), spans


def assert_once_each(line, spans, output):
    assert [output.count(span) for span in spans] == [line.count(span) for span in spans], (line, output)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.lists(st.text("aX1 .!é中\u200b\t'", max_size=6), max_size=8), st.integers())
def test_any_texts_spans_survive_any_output(scripted, words, seed):
    def erratic(source):
        kept = [
            word
            for word in source.split()
            for _ in range(rng.choice((0, 1, 1, 1, 2)))
            if word.isascii() and word[0] not in "34"
        ]
        words = [*kept, *rng.sample(["X1", "x 2", "X9", "12", "\n", "\0", "-", "ja"], 2)]
        return " ".join(rng.sample(words, len(words)))

    line, spans = with_spans(rng := random.Random(seed), list(words))
    for task in ("translate", "correct"):
        output = scripted(line, erratic, task=task).text
        assert_once_each(line, spans, output)
        assert "\n" not in output and "\0" not in output


@pytest.mark.parametrize(
    "options",
    [{"nbest": 3}, {"sample": True, "temperature": 3.0, "nbest": 2}, {"draft": "source"}, {"max_input_length": 6}],
)
@pytest.mark.usefixtures("always_drafts")
def test_spans_survive_each_search_of_a_real_model(translator, options):
    rng = random.Random(1)
    cases = [with_spans(rng, source.split()) for source in SOURCES[:30]]
    for (line, spans), hypotheses in zip(cases, translator.search([line for line, _ in cases], **options), strict=True):
        for one in hypotheses:
            assert_once_each(line, [span for span in spans if "," not in span], one.text)


@pytest.mark.slow
def test_the_command_gives_a_line_for_each_line_of_any_text(run, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("nmt.decode.windows.WINDOW_LINES", 7)  # so that retries overtake later windows
    rng = random.Random(2)
    noise = [*SOURCES[0].split(), *"\0\x1c\x85\u2028\u200b\t.!?", "", "X1", "É", "DOG."]
    cases = [with_spans(rng, rng.choices(noise, k=rng.randint(0, 12))) for _ in range(100)]
    write_lines(tmp_path / "in", [line for line, _ in cases])
    outputs = run("translate", f"model={trained}", "input=in", "devices=cpu", "beam=1").split("\n")
    for (line, spans), output in zip(cases, outputs[:-1], strict=True):
        assert_once_each(line, [span for span in spans if "," not in span], output)


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit",
    [
        "a.",
        ". ",
        "{a ",
        "<a b=c ",
        '<a b="',
        "`a ",
        "%(",
        "a@a.",
        "http://a(",
        " /a/",
        "a/",
        "\\a",
        "<code>",
        "<script>a",
        "1,",
        "- ",
        "\u200b",
        '("',
        "你。",
    ],
)
def test_time_is_linear_in_a_lines_length(scripted, unit, request):
    gc.disable()  # a full collection takes longer than the work
    request.addfinalizer(gc.enable)

    def seconds(count):
        started = time.process_time()
        scripted(f"Aa {unit * count} %s", lambda source: "X1")
        return time.process_time() - started

    assert seconds(16_000) < 24 * max(seconds(2_000), 0.01)
