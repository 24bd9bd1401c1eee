"""gettext catalogues, checked with Babel and msgfmt, and the messages that they share with XLIFF and JSON."""

import io
import json
import os
import re
import shutil
import subprocess

import pytest
from babel.messages.pofile import read_po
from unit_translators import backwards, hostile, identity, saying, shown, translate, upper

from nmt.documents.formats.po import parse
from nmt.documents.units import ParseError

HEADER = r"""# A template.
#, fuzzy
msgid ""
msgstr ""
"Project-Id-Version: harbour 1.0\n"
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Content-Transfer-Encoding: 8bit\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"

"""
GERMAN = HEADER.replace("CHARSET", "UTF-8").replace("INTEGER", "2").replace("EXPRESSION", "n != 1")
GERMAN = GERMAN.replace("Language: ", "Language: de")
FORMAT_STRINGS = [
    ("c", "Copied %s to %-8s, %lu bytes (%.1f%%): %m\n"),
    ("c", "Pad %*d or %s with %<PRIu64> zeros"),
    ("c", "From %2$s to %1$d"),
    ("c", "\nThis sentence is wrapped at the end of\nits line by %s and goes on for\nanother line.\n"),
    ("python", "Move %s to row %d of %r"),
    ("python", 'See <a href="%(url)s">the %(n)d docs</a>, 100%%'),
    ("python-brace", "Hello {name}, {0:>{width}} is in {{braces}}"),
    ("python-format, python-brace", "Both %(a)s and {b}"),
    ("javascript", "Got %s and %d"),
    ("php", "Got %s and %'.10d"),
    ("perl", "Got %s and %d"),
    ("perl-brace", "Got {this} and {that}"),
    ("ruby", "Got %{a} and %<b>d"),
    ("lua", "Got %s and %d"),
    ("java", "It''s {0} of {1,number}"),
    ("java-printf", "Got %s and %,d%n"),
    ("csharp", "Got {0} and {1:N}"),
    ("qt", "Got %1 and %L2"),
    ("kde", "Got %1 and %2"),
    ("boost", "Got %1% and %2%"),
    ("sh", "Got $NAME and ${other}"),
    ("gcc-internal", "Got %qs and %d"),
]


def entry(source, flag=None, plural=None):
    flags = f"#, {flag}-format\n" if flag else ""
    targets = f'msgid_plural {json.dumps(plural)}\nmsgstr[0] ""\nmsgstr[1] ""' if plural else 'msgstr ""'
    return f"{flags}msgid {json.dumps(source)}\n{targets}\n\n"


def first_target(text):
    return list(read_po(io.BytesIO(text.encode())))[1].string


def translated(source, translator, flag=None):
    return first_target(translate(parse, HEADER + entry(source, flag), translator))


def assert_valid(text):
    if not shutil.which("msgfmt"):
        pytest.skip("needs gettext's msgfmt")
    for options in [], ["--use-fuzzy"]:
        command = ["msgfmt", "--check", *options, "-o", os.devnull, "-"]
        result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stderr + text


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_empty_entries_change(newline):
    kept = '#, fuzzy\nmsgid "Old"\nmsgstr  "Al"\n  "t"\n\n#, c-format\n#~ msgid "Gone"\n#~ msgstr ""\n\n'
    before = '#. A note\n#: a.c:1\n#| msgid "Opened"\nmsgctxt "menu"\nmsgid "Open"\nmsgstr ""\n'
    before += '#, no-wrap\nmsgid "B\\"c"\nmsgstr ""'
    after = before.replace("#|", "#, fuzzy\n#|").replace("no-wrap", "fuzzy, no-wrap")
    after = after.replace('msgstr ""', 'msgstr "OPEN"', 1).replace('msgstr ""', 'msgstr "B\\"C"')
    source, expected = ((GERMAN + kept + text).replace("\n", newline) for text in (before, after))
    assert translate(parse, source, upper) == expected


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('#note\n#,c-format\nmsgid "a"\nmsgstr ""\n# end', '#note\n#, fuzzy,c-format\nmsgid "a"\nmsgstr "A"\n# end'),
        (
            'msgid "a"\nmsgstr ""\n""\n#~\n#~msgid "b"\n#~ msgstr ""',
            '#, fuzzy\nmsgid "a"\nmsgstr "A"\n#~\n#~msgid "b"\n#~ msgstr ""',
        ),
        ('msgid "a\u2028b"\nmsgstr ""', '#, fuzzy\nmsgid "a\u2028b"\nmsgstr ""\n"A\u2028"\n"B"'),
        ('msgid "\\303\\251\\a \\\\a"\nmsgstr ""', '#, fuzzy\nmsgid "\\303\\251\\a \\\\a"\nmsgstr "É\\a \\\\A"'),
    ],
    ids=["comments", "obsolete", "line separator", "escapes"],
)
def test_what_polib_alone_would_misread(before, after):
    assert translate(parse, GERMAN + before, upper) == GERMAN + after
    assert_valid(GERMAN + after)


def test_text_is_never_taken_for_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "#").write_text(entry("Private"))
    assert translate(parse, "#", upper) == "#"


@pytest.mark.parametrize(
    ("language", "forms"),
    [("de", "SP"), ("de-AT", "SP"), ("ja", "S"), ("ru", "SPP"), ("ar", "PSPPPP"), ("xx", "SP"), (None, "SP")],
)
def test_a_template_becomes_a_catalogue(language, forms):
    output = translate(parse, HEADER + entry("%d s", "c", "%d p"), upper, language)
    assert re.findall(r'msgstr\[(\d)\] "%d (.)"', output) == [(str(n), form) for n, form in enumerate(forms)]
    assert f'"Language: {(language or "").replace("-", "_")}\\n"' in output
    assert '"Content-Type: text/plain; charset=UTF-8\\n"' in output
    assert_valid(output)


@pytest.mark.parametrize(
    ("language", "flag", "plural", "first"),
    [
        ("de", "c", "%d files", "One file"),
        ("ru", "c", "%d files", "%d files"),
        ("de", "python", "%d files", "%d files"),
        ("de", "python", "%(n)d files", "One file"),
    ],
)
def test_a_singular_without_its_number(language, flag, plural, first):
    output = translate(parse, HEADER + entry("One file", flag, plural), identity, language)
    assert first_target(output)[0] == first
    assert_valid(output)


def test_a_filled_plural_form_stays():
    output = translate(parse, GERMAN + entry("cat", None, "cats").replace('[0] ""', '[0] "Katze"'), upper)
    assert first_target(output) == ("Katze", "CATS")


@pytest.mark.parametrize("header", ["", GERMAN.replace("UTF-8", "ISO-8859-1")])
def test_the_charset_is_true(header):
    output = translate(parse, header + entry("Big", None, "Bigs"), saying("Groß"))
    assert first_target(output) == ("Groß", "Groß")
    assert_valid(output)


@pytest.mark.parametrize("seed", range(10))
def test_msgfmt_accepts_any_output(seed):
    entries = (
        f'msgctxt "{n}"\nmsgid'.join(entry(text, flag, text * plural).split("msgid", 1))
        for n, (flag, text, plural) in enumerate((*one, plural) for one in FORMAT_STRINGS for plural in (0, 1))
    )
    assert_valid(translate(parse, HEADER + "".join(entries), hostile(seed), "pl"))


@pytest.mark.parametrize(("flag", "text"), FORMAT_STRINGS)
def test_format_strings_survive(flag, text):
    assert translated(text, identity, flag) == text
    assert translated(text, lambda unit: [*unit, ""], flag) == text


@pytest.mark.parametrize(
    ("flag", "source", "expected"),
    [
        ("c", "%s has %d of %s", "%3$s has %2$d of %1$s"),
        ("c", "%s has %*d", "%s has %*d"),
        ("python", "%s has %d", "%s has %d"),
        ("python", "%(a)s has %(b)d", "%(b)d has %(a)s"),
        ("python-brace", "{} has {:d}", "{1:d} has {0}"),
    ],
)
def test_reordered_directives(flag, source, expected):
    assert translated(source, backwards, flag) == expected


def test_special_characters_are_escaped():
    assert translated("Done", saying('5% {a} "b" \\'), "c") == '5%% {a} "b" \\'
    assert translated("Done", saying("5% {a}"), "python-brace") == "5% {{a}}"


@pytest.mark.parametrize(
    ("source", "units"),
    [
        (
            "\nThe ferry leaves when the\ntide turns.\nBe there.\n\n",
            ["The ferry leaves when the|tide turns.", "Be there."],
        ),
        ("name: %s\nsize of file: %d", ["name: ¤", "size of file: ¤"]),
        (
            "  -o FILE, --out=FILE   write all of it to\n          a file\n  -q\tbe quiet\n",
            ["write all of it to|a file", "be quiet"],
        ),
        ('Read <a href="%s">the\b manual</a>', ["Read «the° manual»"]),
        ("Get https://example.org/%s/a now", ["Get ¤ now"]),
    ],
)
def test_layout(source, units):
    assert shown(parse, entry(source, "c")) == units
    assert translated(source, lambda unit: [*unit, ""], "c").replace("\\b", "\b") == source  # Babel lacks \b


@pytest.mark.parametrize(
    ("source", "unit", "translation", "expected"),
    [
        ("&File", "File", "Datei", "&Datei"),
        ("E&xit", "Exit", "Text & Ende", "Te&xt && Ende"),
        ("Save _As...", "Save As...", "Tallenna alla...", "Tallenna _alla..."),
        ("_Open", "Open", "開く…", "開く(_O)…"),
        ("R&D and user_id", "R&D and user_id", "F&E", "F&E"),
    ],
)
def test_accelerators(source, unit, translation, expected):
    text = HEADER + entry(source) + entry("&Help") + entry("_Quit")
    assert shown(parse, text)[0] == unit
    assert first_target(translate(parse, text, saying(translation))) == expected


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('msgid "a"\nmsgstr "b\n', 2),
        ('msgid "a"\n\nmsgid "b"\nmsgstr ""\n', 1),
        ('msgid "a"\nmsgstr ""\n\nmsgstr ""\n', 4),
        ('msgid "a"\nmsgid_plural "b"\nmsgstr[1] ""\n', 3),
        ('msgid ""\n"a\\q"\nmsgstr ""\n', 2),
        ('\nmsgid "a"', 2),
        ('msgid "a"\n#, fuzzy\nmsgid "b"\nmsgstr ""\n', 1),
        ('msgid "a"\nmsgid_plural "b"\nmsgstr[0] "c"\nmsgstr[0] ""\n', 4),
        ('msgid "a"\nmsgid_plural "b"\nmsgstr ""\n', 2),
        ('msgid "a"\nmsgstr ""\n#| msgid "b"\n#~ msgstr ""\n', 3),
        ('msgid "a"\nmsgstr ""\n<<<<<<< HEAD\n', 3),
        ('msgid "a"\nmsgstr ""\n\nmsgid "b"\n\nmsgid "c"\nmsgstr ""\n', 4),
        (GERMAN.replace("n != 1", "n + 5") + entry("a", None, "b"), 9),
    ],
)
def test_errors_have_their_line(text, line):
    with pytest.raises(ParseError, match=f"^line {line}: "):
        parse(text, "de")
