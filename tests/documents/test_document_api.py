import sys
from types import SimpleNamespace

import pytest
from scripted import Scripted

import nmt
from nmt.decode.config import DOCUMENT_FORMATS
from nmt.documents import stream
from nmt.documents.formats import FORMATS, format_of
from nmt.documents.stream import DocumentStream, Source


class StandIn:
    def __init__(self, change=str.upper):
        self.change, self.calls = change, []

    def translate(self, lines, **options):
        self.calls.append((lines, options))
        return list(map(self.change, lines))


def test_the_option_lists_every_format():
    assert ["text", *DOCUMENT_FORMATS] == list(FORMATS)


@pytest.mark.parametrize(
    ("path", "format"),
    [("a/B.HTM", "html"), ("a.de.Pot.GZ", "po"), ("a.jsonl", None), ("html", None), ("a.gz", None), ("a.md/b", None)],
)
def test_the_suffix_gives_the_format(path, format):
    assert format_of(path) == format


def test_equal_lines_are_translated_once_and_those_without_letters_not_at_all():
    translator, text = StandIn(), "\ufeff a dog\r\n\r\n12.\r\na cat \r\na dog"
    assert nmt.translate_document(translator, text, "text", beam=2) == text.upper()
    assert translator.calls == [(["a dog", "a cat"], {"beam": 2})]


def test_a_real_translator_gives_each_unit_its_translation(translator):
    first, second = translator.translate(["The dog runs.", "The cat sleeps."], beam=1)
    page = "<h1>{}</h1>\n<p><b>{}</b></p>"
    translated = nmt.translate_document(translator, page.format("The dog runs.", "The cat sleeps."), "html", beam=1)
    assert translated == page.format(first, second)


@pytest.mark.parametrize("code", ["de", "deu_Latn", "German"])
def test_a_document_gets_the_standard_tag_of_its_language(code):
    text = '<xliff version="1.2"><file><body><trans-unit id="1"><source>a</source></trans-unit></body></file></xliff>'
    assert 'target-language="de"' in nmt.translate_document(StandIn(), text, "xliff", target_lang=code)


def test_a_unit_that_loses_a_tag_keeps_its_source_and_is_reported(caplog):
    translator = StandIn(lambda line: line.upper().replace("</1>", ""))
    page = "<p>A <b>big</b> dog</p><p>a cat</p>"
    assert nmt.translate_document(translator, page, "html") == page.replace("a cat", "A CAT")
    assert "untranslated in 1 (first in the document, at 'A big dog')" in caplog.text


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("html", "<P class=a>The  dog &amp; the\r\n   cat <B>sleep</B>.<!-- dog --></P><p>A&#32;man&nbsp;sings.</p>"),
        ("html", "<p>The dog &quot;sleeps&quot; in\n  a caf&eacute;&nbsp;&#x26; a > b.</p>"),
        ("markdown", "The dog sleeps in snake\\_case &copy; 2 * 3 [sic].\n"),
        ("json", '["The dog sleeps in a caf\\u00E9 and\\/or a café."]'),
        ("markdown", "Title\n===\n\n*  The  dog and __the__\n   cat sleep. `dog`\n"),
        ("srt", "1\r\n00:00:01,000 --> 00:00:02,000\r\nThe dog and\r\nthe <i>cat</i> sleep.\r\n"),
        ("json", '{"dog" :  "The  dog sleeps.\\n",\n\t"b": "A man\\u0020sings."}'),
    ],
)
def test_a_corrector_changes_only_what_it_edits(trained, format, text):
    scripted = Scripted(trained)

    def search(lines):
        return [[scripted(line, lambda source: source.replace("dog", "man"), task="correct")] for line in lines]

    corrected = nmt.translate_document(SimpleNamespace(search=search), text, format)
    assert corrected == text.replace(" dog ", " man ", 1)


def test_a_correction_is_escaped_where_its_old_spelling_would_now_be_markup():
    def search(lines):
        return [[nmt.Hypothesis(line.replace("dog", "big dog"), 0, (), known_edits=())] for line in lines]

    assert nmt.translate_document(SimpleNamespace(search=search), "<img alt=dog>", "html") == '<img alt="big dog">'


@pytest.mark.parametrize(
    ("text", "format", "options", "message"),
    [
        (b"a", "html", {}, "string, not bytes"),
        ("a", "htlm", {}, "did you mean html"),
        ("a", "html", {"nbest": 2}, "nbest works on lines"),
        ("a", "html", {"alignments": True}, "alignments works on lines"),
        ("a", "html", {"beem": 2}, "did you mean beam"),
        ("", "html", {"beam": 0}, "beam"),
        ('{\n"a": b}', "json", {}, "^the document, line 2: "),
        ("a\nThe dog \ud800", "text", {}, r"^the document, at 'The dog \\ud800' is not valid text"),
        pytest.param("A dog. " * 150_000, "text", {}, "^the document, at 'A dog. .* is over 1 MB", id="long"),
    ],
)
def test_a_mistake_is_named(translator, text, format, options, message):
    with pytest.raises(nmt.UserError, match=message):
        nmt.translate_document(translator, text, format, **options)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nmt.documents.formats.po", None)
    with pytest.raises(nmt.UserError, match=r"pip install 'nmt\[documents\]'"):
        nmt.translate_document(StandIn(), "", "po")


@pytest.mark.parametrize("are_equal", [False, True])
def test_documents_share_a_search_and_only_so_many_are_held(monkeypatch, are_equal):
    monkeypatch.setattr(stream, "_GROUP_CHARACTERS", 100)
    texts, read, searches = [f"dog {0 if are_equal else number:06}" for number in range(95)], [], []

    def sources():
        for text in texts:
            read.append(text)
            yield Source("a.txt", text, "text", None)

    def search(lines):
        searches.append(list(lines))
        return [nmt.Hypothesis(line.upper(), 0, ()) for line in searches[-1]]

    for number, (text, translation) in enumerate(zip(texts, DocumentStream(search).translate(sources()), strict=True)):
        assert translation == text.upper() and len(read) <= number + 10
    assert [len(lines) for lines in searches] == ([1] * 10 if are_equal else [10] * 9 + [5])


@pytest.mark.parametrize("format", ["html", "markdown"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a&nbsp;dog runs 10 m, 10&nbsp;km or 2.5&nbsp;mi", "A DOG RUNS 10 M, 10&nbsp;KM OR 2,5&nbsp;MI"),
        ("dog&nbsp;&nbsp;|&nbsp;&nbsp;cat | man &nbsp;· boy", "DOG&nbsp;&nbsp;|&nbsp;&nbsp;CAT | MAN &nbsp;· BOY"),
        ("run <i>10</i>&nbsp;km", "RUN <i>10</i>&nbsp;KM"),
        ("run 10\u202fkm to gate\xa03", "RUN 10\u202fKM TO GATE\xa03"),
    ],
)
def test_no_break_spaces_survive_beside_numbers_and_signs(format, text, expected):
    translator = StandIn(lambda line: " ".join(line.split()).upper().replace(".", ","))
    assert nmt.translate_document(translator, text, format) == expected


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("html", "<p translate=no>Use  <i translate=yes>{}</i>, ok</p>"),
        ("markdown", "<span translate=no>Use *it* <i translate=yes>{}</i>, ok</span>"),
        (
            "xliff",
            '<xliff version="2.0"><file><unit translate="no"><segment>'
            '<source>Use <mrk translate="yes">{}</mrk>, ok</source></segment></unit></file></xliff>',
        ),
    ],
)
def test_untranslated_text_stays_in_place_around_translated_text(format, text):
    translator = StandIn()
    output = nmt.translate_document(translator, text.format("the house"), format)
    assert text[text.index("Use") : text.index(", ok") + 4].format("THE HOUSE") in output
    assert translator.calls == [(["the house"], {})]
