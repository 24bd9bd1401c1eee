import random
import re
import time

import pytest
from scripted import Scripted

from nmt.documents.tagged_line import TaggedLine
from nmt.documents.units import InlineCode, to_markup

B, END_B, A, END_A = (InlineCode(*one) for one in zip(["open", "close"] * 2, ["<b>", "</b>", "[", "](x)"], strict=True))
CODE, NOTE, WRAP = InlineCode("placeholder", "`ls`"), InlineCode("empty", "<!---->"), InlineCode("break", "\n")


@pytest.mark.parametrize(
    ("unit", "line"),
    [
        (["Run ", CODE, " as", WRAP, A, "root", END_A, NOTE, "."], "Run {1} as <2/> <3>root</3><4/>."),
        (["\n ", B, " ", A, NOTE, "Go on", END_A, END_B, WRAP], "Go on"),
        ([B, "One", END_B, " or ", B, "two", END_B], "<1>One</1> or <2>two</2>"),
        (["Put {1}, <2> and </3> in ", CODE], "Put {1}, <2> and </3> in {4}"),
        (["Put {", "1} in ", "", CODE], "Put {1} in {2}"),
        (["one", WRAP, "", WRAP, " ", WRAP, NOTE, "two"], "one <1/> two"),
        (["See ", A, B, CODE, END_B, END_A, B, END_B, " too"], "See {1}<2/> too"),
        ([CODE, " 12 + 3_ ", B, "%", END_B], ""),
        (["summarize: a dog"], "a dog"),
        ([], ""),
    ],
)
def test_a_unit_becomes_a_line(unit, line):
    assert TaggedLine(unit).text == line


@pytest.mark.parametrize(
    ("translation", "markup"),
    [
        (" <3>Als Root</3> <2/> {1} starten.", "\t<b>[Als Root](x)\n`ls` starten.</b> "),
        ("{1} <3>als<2/>Root</3> <7> {0}", "\t<b>`ls` [als\nRoot](x) <7> {0}</b> "),
    ],
)
def test_a_translation_gets_the_codes_and_the_white_space_at_the_ends(translation, markup):
    line = TaggedLine(["\t", B, "Run ", CODE, " as", WRAP, A, "root", END_A, ".", END_B, " "])
    assert to_markup(line.restore(translation)) == markup


@pytest.mark.parametrize(
    "translation",
    [
        "x <1>x</1> <2/> <3>x</3> x",
        "x <1>x</1> <2/> <3>x</3> <4/> <4/> x",
        "x <1>x <2/> <3>x</1></3> <4/> x",
        "x </1>x<1> <2/> <3>x</3> <4/> x",
        "x <1>x</1> <4/> <3>x</3> <2/> x",
        "<1></1> <2/> <3></3> <4/>",
    ],
    ids=["lost", "repeated", "crossed", "closed-first", "out-of-order", "blank"],
)
def test_a_translation_that_would_break_the_markup_is_rejected(translation):
    line = TaggedLine(["a ", B, "b", END_B, WRAP, A, "c", END_A, WRAP, "d"])
    assert line.restore("x <3>x <2/> <1>x</1></3> <4/> x") and line.restore(translation) is None


def random_unit(rng, depth=0):
    unit = []
    for _ in range(rng.randrange(5)):
        texts = ["dog", "a cat.", "{1}", "<2>", "</1>", "<3/>", "{", "}", "<", "4", ">", "", "<2de> x", "note: x"]
        kind = rng.choice(["text", "text", "text", "open", "placeholder", "empty", "break"][: 7 if depth < 3 else 3])
        unit.append(rng.choice(texts) if kind == "text" else InlineCode(kind, f"«{rng.randrange(1000)}»"))
        if kind == "open":
            unit += [*random_unit(rng, depth + 1), InlineCode("close", "«»")]
    return unit


def test_a_change_of_case_changes_nothing_else():
    rng = random.Random(1)
    for unit in (random_unit(rng) for _ in range(3000)):
        if (line := TaggedLine(unit)).text:
            assert line.restore(line.text) is unit
            assert to_markup(line.restore(line.text.upper())) == to_markup(unit, str.upper)


def test_deep_nesting_takes_linear_time():
    depth, started = 10_000, time.process_time()
    line = TaggedLine([*[B] * depth, "a", *[B] * depth, *[END_B] * depth, "b", *[B, "c"] * depth, *[END_B] * 2 * depth])
    assert len(line.restore(line.text.upper())) == 7 * depth + 2 and time.process_time() - started < 2


@pytest.fixture(scope="module")
def scripted(trained):
    return Scripted(trained)


@pytest.mark.parametrize("task", ["translate", "correct"])
@pytest.mark.parametrize("start", ["<2de> ", "<2de>", ">>fr<< ", "summarize: ", "fix it: ", "[news] ", "__de__ "])
def test_text_that_looks_like_a_source_tag_stays_text(scripted, start, task):
    line, usage = TaggedLine([f"{start}the dog runs."]), {"inherited_tags": (start,)}
    best = scripted(line.text, lambda source: source.replace("dog", "cat"), usage, task=task)
    assert line.restore(best.text) == [f"{start}the cat runs."]


@pytest.mark.parametrize(
    "unit",
    [
        ["The dog is at ", A, "https://example.org/a", END_A, "."],
        ["The dog is at https://example.org/", CODE, WRAP, "www.example.org", NOTE, " today."],
        ["The dog has {a ", B, "big", END_B, WRAP, CODE, "} and {", CODE, "}."],
    ],
)
def test_codes_beside_addresses_and_in_braces_come_back(scripted, unit):
    line = TaggedLine(unit)
    best = scripted(line.text, lambda source: re.sub("dog", "cat", source))
    assert to_markup(line.restore(best.text)) == to_markup(unit).replace("dog", "cat")


def test_an_empty_code_at_the_edge_of_a_pair_moves_with_it():
    icon, opening, closing = InlineCode("empty", "<i/>"), InlineCode("open", "<a>"), InlineCode("close", "</a>")
    line = TaggedLine([opening, icon, "get", closing, " ", opening, "it", icon, closing])
    assert to_markup(line.restore("<2>es</2> <1>holen</1>")) == "<a>es<i/></a> <a><i/>holen</a>"
