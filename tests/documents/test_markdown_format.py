import re
import time
from collections import Counter

import cmarkgfm
import pytest
from markup_oracles import (
    assert_survives_hostile_translation,
    characters,
    github_html,
    outline,
    shout,
    structure,
    translate,
)

from nmt.documents.formats.markdown import parse
from nmt.documents.units import ParseError

README = """# Tea *and* cake ##

A [guide](https://example.test/a_(b) "The guide") to **strong _black_ tea**, with `milk`
and ~~sugar~~ &amp; a [shortcut], a [collapsed][] and a [full one][shortcut].[^note]
See <https://example.test> or ![a full cup](cup.png 'Steam') <!-- why --> for <b title="tip">more</b>.

Underlined
heading
---

> Quoted text that
> wraps twice, and
lazily too.
>
> 1. First item\\
>    Second line
> 2. [ ] A task that
>    wraps

| Name | Use `a\\|b` |
| ---- | ----------: |
| Green *leaf* | Hot \\| cold <img alt="Pot"> |

```sh
echo "stays"
```

<div align="center">
  <p>Block <i>of
  markup</i> here</p>
</div>

[shortcut]: https://example.test/s "Stays"
[collapsed]: <c d>
[^note]: A footnote that
    wraps.
"""


def units(text):
    return [outline(unit) for unit in parse(text, None).units]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A *b* __c__ ***d*** ~~e~~ f_g_h \\* &lt;", ["A *b* __c__ ***d*** ~~e~~ f_g_h * <"]),
        ("> - One\n>   two\nthree", ["One¶two¶three"]),
        ("-\tOne\n\ttwo", ["One¶two"]),
        ("Acme Ltd  \nHigh Street\\\nLondon", ["Acme Ltd", "High Street", "London"]),
        ("---\ntitle: No\n---\nYes", ["Yes"]),
        ("+++\ntitle = 'No'\n+++\n\nYes", ["Yes"]),
        ("---\n\nYes\n\n---", ["Yes"]),
        ("    no\n\n~~~\nno\n~~~\n\n$$\nno\n$$\n\n[no]: x 'no'", []),
        ("Let $a_i$ cost $5 or $10", ["Let {$a_i$} cost $5 or $10"]),
        ("See http://a.test/_b_c, me@a.test :tada: now", ["See {http://a.test/_b_c}, {me@a.test} {:tada:} now"]),
        ("Clone git@a.test:b/c.git.", ["Clone {git@a.test:b/c.git}."]),
        ("> [!NOTE]\n> Careful\n\n- [x] Done", ["Careful", "Done"]),
        ("Said[^a] here\n\n[^a]: The note", ["Said° here", "The note"]),
        ("## Usage {#use}\n\n:::tip\nTry it\n:::", ["Usage", "Try it"]),
        ("[Home](a) | [Docs](b)", ["Home", "Docs"]),
        ("[![Build](a.svg)](b 'Log')", ["Build", "Log"]),
        ("Press <kbd>*Esc*</kbd> now", ["Press {<kbd>*Esc*</kbd>} now"]),
        ("A <code> tag\n\nNext", ["A", "Next"]),
        ('<div translate="no">\n\nNo ![No](a)\n\n</div>\n\nYes', ["Yes"]),
        ("> <p>One\n> two</p>", ["One two"]),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_units(text, expected, newline):
    assert units(text.replace("\n", newline)) == expected


@pytest.mark.parametrize("text", [README, README.replace("\n", "\r\n"), README.rstrip(), ""])
def test_a_file_that_comes_back_unchanged_keeps_every_byte(text):
    assert translate(parse, text, list) == text


def test_crlf_gives_the_same_translation():
    assert translate(parse, README.replace("\n", "\r\n"), shout) == translate(parse, README, shout).replace(
        "\n", "\r\n"
    )


def test_reference_links_still_resolve():
    text = "A [b], [b][], [`c`] and ![b].\n\n[b]: x\n[`c`]: y"
    result = translate(parse, text, lambda unit: ["d" if part == "b" else part for part in unit])
    assert result == "A [d][b], [d][b], [`c`] and ![d][b].\n\n[b]: x\n[`c`]: y"


@pytest.mark.parametrize(
    "words", ["2 * 3 < 7 & snake_case", "C# at $5 or $6, ~10% (a | b)!", "See [1] and C:\\dir", "1.5 - 2 > 0", "#1"]
)
def test_harmless_characters_are_not_escaped(words):
    assert translate(parse, "Text", lambda unit: [words]) == words


@pytest.mark.parametrize(
    "words", ["1. a", "- a", "# a", "> a", "===", "--- | ---", "```", "<div>", "[b]: c", "[b]", "a #"]
)
@pytest.mark.parametrize("text", ["One", "> One\n> two", "# One", "- One", "| One |\n| - |"])
def test_a_translation_never_starts_a_block(text, words):
    text += "\n\n[b]: x"
    result = translate(parse, text, lambda unit: [words if isinstance(part, str) else part for part in unit])
    assert structure(github_html(result)) == structure(github_html(text))
    assert characters(github_html(result)) >= Counter(words.replace(" ", ""))


@pytest.mark.parametrize(
    ("before", "inside", "after", "expected"),
    [
        ("x ", "y", " z", "x _y_ z"),
        ("x", " y ", "z", "x _y_ z"),
        ("x", "y", "z", "x*y*z"),
        ("x ", "y ~", " z", "x _y \\~_ z"),
        ("这是", "「好」", "的", "这是<em>「好」</em>的"),
    ],
)
def test_emphasis_parses_where_it_lands(before, inside, after, expected):
    assert translate(parse, "a _b_ c", lambda unit: [before, unit[1], inside, unit[3], after]) == expected


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("x (", ">, y", "x (me@a.test>, y"),
        ("„", "“ y", "„me@a.test“ y"),
        ("x ", ":y", "x me@a.test:y"),
        ("x-", "-y", "x- me@a.test -y"),
        ("x.", ".y", "x. me@a.test .y"),
    ],
)
def test_an_email_address_gets_a_space_only_where_its_link_would_grow(before, after, expected):
    result = translate(parse, "a me@a.test b", lambda unit: [before, unit[1], after])
    assert result == expected
    assert 'href="mailto:me@a.test"' in cmarkgfm.github_flavored_markdown_to_html(result)


def test_wraps_that_come_back_together_leave_no_blank_line():
    assert translate(parse, "> a\n> b\n> c", lambda unit: ["x", unit[1], unit[3], "y"]) == "> x\n> y"


@pytest.mark.parametrize("seed", range(30))
def test_hostile_translations_change_only_the_text(seed):
    assert_survives_hostile_translation(parse, README, seed, github_html)


def test_nesting_too_deep_to_parse_is_an_error():
    with pytest.raises(ParseError, match=r"line 3: .* nested too deeply"):
        parse("Fine\n\n" + ">" * 500 + " Deep", None)


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["*a* b\n", "*a ", "[a](b) ", "{{ a ", "- a\n", "a.b", "  ", "<b>a "])
def test_long_paragraphs_and_unclosed_syntax_take_linear_time(piece):
    start = time.process_time()
    assert translate(parse, "Start " + piece * 20_000 + " end", shout).endswith("END")
    assert time.process_time() - start < 10


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        "!!! warning\n    «Mind the»\n    «step».\n\n    - «Twice»\n\n          code\n\n«After»",
        '!!! note "«Read this»"\n\n    «Inside»\n\n    ???+ Tip inline end\n        «Deeper»',
        '«Before»\n??? note ""\n\t«Inside»\n\n!!! Careful, «please».',
        "«See» [[The House]], ![[a.png]], [[Page|its name]], [«a» [[b]] «c»](url) «and» [[1]](url).",
    ],
)
def test_admonitions_and_wiki_links_keep_their_markers(text, newline):
    text = text.replace("\n", newline)
    expected = re.sub("«(.*?)»", lambda found: found[1].upper(), text)
    assert translate(parse, re.sub("[«»]", "", text), shout) == expected


@pytest.mark.parametrize("words", ["!!! note", "??? note", "a [[b]]"])
def test_a_translation_never_becomes_an_admonition_or_a_wiki_link(words):
    assert units(translate(parse, "Text", lambda unit: [words])) == [words]
