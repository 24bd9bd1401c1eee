"""JSON string files, checked with the standard library's parser."""

import json
import re
from types import SimpleNamespace

import pytest
from unit_translators import hostile, identity, saying, shown, translate, upper

import nmt
from nmt.documents.formats.json_strings import parse
from nmt.documents.units import ParseError

ICU = "You have {n, plural, offset:1 =0 {no mail} other {# mails for {who, select, me {me} other {{who}}}}} today."


def value(text, translator, **others):
    return json.loads(translate(parse, json.dumps({"key": text, **others}), translator))["key"]


def test_only_text_values_change():
    text = (
        '{\r\n\t"a b" : "<one>",  "a b": ["<two>", 1.50e3, null, {"c": "<three>"}, "<four>"], \r\n'
        '"url": "https:\\/\\/a.org", '
        '"colour": "#fa0", "locale": "en", "l": "pt-BR", "k": ["user_name", "userName", "app.title", "YYYY-MM-DD", ""],'
        '"@a": {"description": "A note", "x": ["More"]}, "z": "<five>"}'
    )
    source = re.sub("[<>]", "", text)
    assert translate(parse, source, identity) == source
    assert translate(parse, source, upper) == re.sub("<(.*?)>", lambda found: found[1].upper(), text)


def test_chrome_messages():
    notes = {"description": "A greeting", "placeholders": {"user": {"content": "$1", "example": "Anna"}}}
    text = json.dumps({"hi": {"message": "Pay $$5, $user$: $A_START$go$A_END$", **notes}})
    assert shown(parse, text) == ["Pay $5, ¤: «go»"]
    expected = {"hi": {"message": "5 $$ $user$$A_START$$A_END$", **notes}}
    assert json.loads(translate(parse, text, saying("5 $ "))) == expected


def test_a_description_is_text_in_other_files():
    text = json.dumps({"error": {"message": "Oops", "description": "It broke"}, "ok": "Fine"})
    assert shown(parse, text) == ["Oops", "It broke", "Fine"]


def test_i18next_and_layout():
    text = 'Hi {{- name}}, see $t(more, {"count": {{n}} }).\n\n\tNext\tcolumn'
    assert value(text, upper) == 'HI {{- name}}, SEE $t(more, {"count": {{n}} }).\n\n\tNEXT\tCOLUMN'


def test_icu_branches_are_translated():
    assert shown(parse, json.dumps([ICU])) == ["You have ¤ today.", "no mail", "¤ mails for ¤", "me"]
    expected = (
        "YOU HAVE {n, plural, offset:1 =0 {NO MAIL} other {# MAILS FOR {who, select, me {ME} other {{who}}}}} TODAY."
    )
    assert value(ICU, upper) == expected


def test_an_apostrophe_does_not_quote_an_argument():
    assert value("the {thing}", saying("l'")) == "l’{thing}"
    assert value("Save", saying("'Sichern'"), other="{thing}") == "'Sichern'"


@pytest.mark.parametrize("seed", range(30))
def test_output_never_becomes_icu_syntax(seed):
    output = value(ICU, hostile(seed))
    assert re.sub("[^{}]", "", output) == re.sub("[^{}]", "", ICU)
    assert output[output.index("{") : output.rindex("}")].count("#") == 1
    assert not re.search("'[{}]", output)


def test_escapes_lose_nothing():
    assert value("Hi", saying('< b> & % { " \\ ü')) == '< b> & % { " \\ ü'
    assert translate(parse, '["caf\\u00e9 \\ud83d"]', upper) == '["CAF\\u00c9 \\ud83d"]'
    assert translate(parse, '["café"]', upper) == '["CAFÉ"]'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": "b"\n"c": 1}', "line 3: "),
        ('{\n// note\n"a": 1}', "line 2: .*comments"),
        ("", "line 1: "),
        pytest.param("[" * 100_000 + "]" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_errors_have_their_line(text, message):
    with pytest.raises(ParseError, match=message):
        parse(text, None)


@pytest.mark.parametrize("text", ["{n, plural, one {file} other {files}", "{n, plural, one {file}} other {files}}"])
def test_broken_icu_is_kept_with_a_warning(text, caplog):
    shouting = SimpleNamespace(translate=lambda lines: map(str.upper, lines))
    assert json.loads(nmt.translate_document(shouting, json.dumps([text, "Go"]), "json")) == [text, "GO"]
    assert "the document: the braces" in caplog.text and text in caplog.text


def test_identifiers_stay_and_words_like_them_do_not():
    identifiers = ["arrow-left", "text/plain", "image/svg+xml", "btn btn-primary", "col-md-6 text-red", "card--big"]
    words = ["e-mail", "and/or", "audio/video", "read-only", "built-in", "user-controlled", "Drop-down", "a pop-up"]
    assert shown(parse, json.dumps([*identifiers, *words, {"icon": "zoom-in", "className": "active"}])) == words


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("A <b>big</b> house", "Ein <b>großes</b> <Haus>", "Ein <b>großes</b> ‹Haus›"),
        ("A <b>house</b>", "<b onclick=f()>Haus</b></b>", "‹b onclick=f()›Haus</b>‹/b›"),
        ("A <0>house</0>", "<0>Haus</0> <1/>", "<0>Haus</0> ‹1/›"),
        ("A house", "<script>Haus <img src=x", "‹script›Haus ‹img src=x"),
        ("If x<y or a < 3", "Wenn x<y oder a <3", "Wenn x<y oder a <3"),
    ],
)
def test_only_the_tags_of_the_source_pass(source, translation, expected):
    assert value(source, saying(translation)) == expected
