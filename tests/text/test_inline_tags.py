"""Inline tags are taken out of a sentence, and go back around the aligned words."""

import random
import re
import time
from collections import Counter
from xml.etree.ElementTree import fromstring

import numpy as np
import pytest
from pretrained import t5_small
from scripted import Scripted

import nmt
from nmt.text.markup.extraction import extract_tags
from nmt.text.markup.projection import project_tags
from nmt.text.word_alignment import TokenAttention, WordAlignment
from tools.bench.quality.markup import is_sound, tagged_ranges, without_tags

TAG = re.compile(r"<[^<>]+>")


@pytest.fixture(scope="module")
def scripted(trained):
    return Scripted(trained)


def project(line, target, links):
    """`links` has the source word of each target word."""
    markup = extract_tags(line)
    tokens = [re.findall(r"\s*(?:\w+|\S)", text) for text in (markup.plain, target)]
    weights = np.full((len(tokens[1]), len(tokens[0])), 1e-4)
    weights[range(len(links)), links] = 1
    return project_tags(markup, WordAlignment(markup.plain, target, TokenAttention(*tokens, weights))).with_tags()


def random_element(rng, words, names):
    """The words, with random well-nested tags around some, and empty ones between them."""
    if len(words) > 1 and rng.random() < 0.85:
        at = rng.randrange(1, len(words))
        gap = rng.choice([" ", " ", " ", f" <{next(names)}/> ", f"<{next(names)}/> "])
        text = random_element(rng, words[:at], names) + gap + random_element(rng, words[at:], names)
    else:
        text = " ".join(words)
    return f"<{(name := next(names))}>{text}</{name}>" if rng.random() < 0.4 else text


def as_xml(text):
    return fromstring("<r>" + re.sub(r"<(/?)(\d)", r"<\1e\2", text) + "</r>")


@pytest.mark.parametrize(
    ("line", "plain"),
    [
        ("A <b>new</b> mail", "A new mail"),
        ("<B>H</b>ello wor<wbr>ld<!-- c -->!", "Hello world!"),
        ("one<br>two<td>a</td><td>b</td>", "one two a b"),
        ('4.2.<x id="2"/>Outcome', "4.2. Outcome"),
        ("<a>Home</a><a>About</a>", "Home About"),
        ("It rains<sup><a>[12]</a></sup>, H<sub>2</sub>O", "It rains, H2O"),
        ("Type <file> or click <img src=a>.", "Type <file> or click <img src=a>."),
        ("a < b > c, <code>x</code> <https://a.org>", "a < b > c, <code>x</code> <https://a.org>"),
    ],
)
def test_markup_is_taken_out_and_what_stands_for_a_word_is_not(line, plain):
    markup = extract_tags(line)
    assert (markup.plain, markup.with_tags()) == (plain, line)


@pytest.mark.parametrize(
    ("line", "target", "links", "expected"),
    [
        ("I <b>saw</b> <i>it</i>.", "Ich es sah.", [0, 2, 1, 3], "Ich <i>es</i> <b>sah</b>."),
        ("a <a>red <i>car</i></a>", "une auto rouge", [0, 2, 1], "une <a><i>auto</i> rouge</a>"),
        ("<b>Hello </b>you", "Hallo, du", [0, 0, 1], "<b>Hallo</b>, du"),
        ("drink H<sub>2</sub>O", "H2O trinken", [1, 0], "H<sub>2</sub>O trinken"),
        ("two <a>link</a>s", "zwei Verweise", [0, 1], "zwei <a>Verweise</a>"),
        ("one<br>two men", "ein zwei Männer", [0, 1, 2], "ein<br>zwei Männer"),
        ("we saw<sup>1</sup> it now", "wir es sahen nun", [0, 2, 1, 3], "wir es sahen<sup>1</sup> nun"),
        ("end</b> of <i>it</i>", "Ende von allem", [0, 1, 2], "Ende</b> von <i>allem</i>"),
        ("<a><img>get</a> <u><img a>it</u>", "es holen", [1, 0], "<u><img a>es</u> <a><img>holen</a>"),
        ("saw this <a>film.</a>", "den Film gesehen.", [1, 2, 0, 3], "den <a>Film</a> gesehen."),
        ("have seen <1/> him", "ihn habe gesehen", [2, 0, 1], "ihn habe <1/> gesehen"),
    ],
)
def test_tags_go_around_the_aligned_words(line, target, links, expected):
    assert project(line, target, links) == expected


@pytest.mark.parametrize("seed", range(20))
def test_tags_follow_any_reordering_that_keeps_their_words_together(seed):
    rng, words = random.Random(seed), [f"w{letter}" for letter in "abcdefghij"]
    source = as_xml(line := random_element(rng, words, map(str, range(1, 999))))
    order = list(reversed(range(len(words))))
    target = as_xml(project(line, " ".join(words[i].upper() + "X" for i in order), order))

    def contents(root):
        return {one.tag: set("".join(one.itertext()).lower().replace("x", "").split()) for one in root.iter()}

    assert contents(target) == contents(source)


@pytest.mark.parametrize("seed", range(10))
def test_whatever_the_model_writes_all_tags_come_back_well_nested_and_empty_ones_in_order(scripted, seed):
    rng = random.Random(seed)
    for _ in range(20):
        words = rng.choices(
            ["the", "Dog", "runs.", "{x}", "a-b", "www.a.org", "(so)", "42", "北京"], k=rng.randint(1, 12)
        )
        line = random_element(rng, ["so", *words], map(str, range(1, 999)))
        output = " ".join(rng.choices(["der", "X1", "X2", ".", "a-b", "läuft,", "“so”"], k=rng.randint(0, 9)))
        text = scripted(line, lambda _, output=output: output).text
        assert Counter(TAG.findall(text)) == Counter(TAG.findall(line)) and as_xml(text) is not None, (line, output)
        assert re.findall(r"<\d+/>", text) == re.findall(r"<\d+/>", line), (line, output, text)
        assert text.count("www.a.org") == words.count("www.a.org") and not any(map(TAG.search, scripted.sources))
        assert scripted(line, task="correct").text == line


def test_elements_that_span_sentences_and_end_inside_a_word_do_not_cross(scripted):
    outputs = {"Yes.": "Ja.", "I have read the book.": "Book das hab read.", "It is good.": "Es ist gut."}
    text = scripted("<b>Yes. I have re</b>ad the <i>book. It</i> is good.", outputs.get).text
    assert TAG.findall(text) == ["<b>", "</b>", "<i>", "</i>"]


def test_a_pair_may_span_sentences_and_a_footnote_does_not_hide_their_end(scripted):
    line = "We <b>go home.<sup>1</sup> They</b> stay <i>here</i>."
    best = scripted(line, str.upper)
    assert best.text == "WE <b>GO HOME.<sup>1</sup> THEY</b> STAY <i>HERE</i>."
    assert scripted.sources == ["We go home.", "They stay here."]


@pytest.mark.parametrize(
    ("line", "output", "expected"),
    [
        ("I ate a <b>apple</b> now", "I ate an apple now", "I ate an <b>apple</b> now"),
        ("I ate <b>apple</b> now", "I ate an apple, now", "I ate an <b>apple</b>, now"),
        ("so he <i>go</i>  home<br>now", "so he goes home now", "so he <i>goes</i>  home<br>now"),
        ("so <b>H</b>elo you", "so Hello you", "so <b>H</b>ello you"),
        ("I <b>has</b> went home", "I have gone home", "I <b>have</b> gone home"),
        ("so <b>very</b> unique", "so unique", "so <b></b>unique"),
        ("a dog<br>a cat", "a dog, a cat", "a dog,<br>a cat"),
    ],
)
def test_a_corrector_reads_the_plain_sentence_and_its_edits_leave_the_tags(scripted, line, output, expected):
    assert scripted(line, lambda _: output, task="correct", keep=[]).text == expected


def test_elements_whose_words_become_one_compound_share_it():
    alignment = WordAlignment(
        "user account locked",
        "Benutzerkonto gesperrt",
        TokenAttention(["user", " account", " locked"], ["Benutzer", "konto", " gesperrt"], np.eye(3) + 1e-4),
    )
    output = project_tags(extract_tags("<a>user</a> <b>account</b> locked"), alignment).with_tags()
    assert output == "<a>Benutzer</a><b>konto</b> gesperrt"


def test_tags_that_a_model_writes_by_itself_are_not_doubled(scripted):
    assert scripted("A <b>cat</b> runs", lambda _: "Eine <b>Katze</b> läuft").text == "Eine <b>Katze</b> läuft"


@pytest.mark.parametrize("seed", range(5))
def test_any_correction_keeps_the_tags_in_order(scripted, seed):
    rng, words = random.Random(seed), ["the", "dog", "dogs", "runs", "so", "very"]
    for _ in range(30):
        line, output = (
            random_element(rng, rng.choices(words, k=6), map(str, range(1, 99))),
            " ".join(rng.choices(words, k=6)),
        )
        text = scripted(line, lambda _, output=output: output, task="correct", keep=["code"]).text
        assert TAG.findall(text) == TAG.findall(line), (line, output, text)


def test_tags_in_a_target_prefix_stay_where_they_are(scripted):
    best = scripted("The <b>red</b> car <i>won</i>", lambda _: "Das rote Auto gewann", target_prefix="<b>Das rote")
    assert best.text == "<b>Das rote</b> Auto <i>gewann</i>"


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["<b>a</b> ", "<b>", "<br/>", "x<sup>1</sup> ", "<i>so <1/> "])
def test_many_tags_take_linear_time(scripted, piece):
    def seconds(count):
        line, started = f"We {piece * count}go{'</b></i>' * count} home", time.process_time()
        assert len(scripted(line, str.upper).text) >= len(line) - count
        return time.process_time() - started

    assert seconds(8000) < 30 * seconds(1000) + 1


@pytest.mark.slow
def test_t5_puts_tags_on_the_references_words(real_data):
    sides = [(real_data / f"markup/dev-glossary.{side}").read_text().splitlines()[:40] for side in ("en", "de")]
    translator, exact, total = nmt.Translator.load(t5_small(), devices="cpu"), 0, 0
    pairs = [pair for pair in zip(*sides, strict=True) if not re.search("[ÄÖ„“\xa0]", pair[1])]
    prefixes = [without_tags(reference) for _, reference in pairs]
    outputs = translator.translate([source for source, _ in pairs], target_prefixes=prefixes, target_lang="de", beam=1)
    for (source, reference), output in zip(pairs, outputs, strict=True):
        assert is_sound(source, output)
        exact += len(tagged_ranges(output).items() & tagged_ranges(reference).items())
        total += len(tagged_ranges(reference))
    assert exact >= 0.9 * total > 20
