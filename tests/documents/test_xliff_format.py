"""XLIFF 1.2 and 2.x, checked with lxml."""

import re

import pytest
from lxml import etree
from unit_translators import hostile, identity, saying, shown, translate, upper

from nmt.documents.formats.xliff import parse
from nmt.documents.units import ParseError

REVIEW = 'state="needs-review-translation" state-qualifier="mt-suggestion"'
INLINE_1 = (
    'Say <g id="1">hé <x id="2"/></g> <bpt id="3">&lt;b></bpt>loud<ept id="3">&lt;/b></ept> <bx id="4" rid="r"/>and'
    '<ex id="5" rid="r"/> <ph id="6">{0}</ph> <it id="7" pos="open">i</it><mrk mtype="protected">Acme</mrk> '
    '<mrk mtype="term">ships <bpt id="8"/></mrk>far<ept id="8"/><x id="9" ctype="lb"/> away'
)
INLINE_2 = (
    'Say <pc id="1">hi <ph id="2"/></pc> <sc id="3"/>loud<ec startRef="3"/> <mrk id="4" translate="no">Acme</mrk> '
    'and <sm id="5" translate="no"/>Bolt<em startRef="5"/> go<cp hex="0001"/>'
)


def version_1(units, file=' target-language="de"'):
    root = '<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">'
    return f'{root}\n<file source-language="en"{file}><body>\n{units}\n</body></file></xliff>'


def version_2(units, root=' trgLang="de"'):
    start = f'<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en"{root}>'
    return f'{start}<file id="f">{units}</file></xliff>'


def unit(source, rest="", attributes=""):
    return f'<trans-unit id="1"{attributes}><source>{source}</source>{rest}</trans-unit>'


def segment(source, rest="", attributes=""):
    return f"<segment{attributes}><source>{source}</source>{rest}</segment>"


def target_text(text):
    return "".join(etree.fromstring(text.encode()).find(".//{*}target").itertext())


@pytest.mark.parametrize(
    "target",
    ["", "<target/>", "<target> </target>", '<target state="new">Go</target>', "<target state='needs-translation'/>"],
)
def test_open_targets_are_filled(target):
    notes = "<note>Hi</note><alt-trans><source>Go</source><target/></alt-trans>"
    output = translate(parse, version_1(unit("Go", target + notes), ""), upper)
    assert output == version_1(unit("Go", f"<target {REVIEW}>GO</target>{notes}"))


@pytest.mark.parametrize(
    "text",
    [
        version_1(unit("Go", "<target>Los</target>")),
        version_1(unit("Go", '<target state="final"/>')),
        version_1(unit("Go", "", ' translate="no"')),
        version_1(f'<group translate="no"><group>{unit("Go")}</group></group>'),
        version_2(f"<unit>{segment('Go', '<target>Los</target>')}<ignorable><source>x</source></ignorable></unit>"),
        version_2(f'<unit translate="no">{segment("Go")}</unit>'),
        version_2(f"<unit>{segment('Go')}</unit>").replace('id="f"', 'id="f" translate="no"'),
    ],
)
def test_the_rest_stays(text):
    assert translate(parse, text, upper) == text


@pytest.mark.parametrize(
    "text",
    [
        version_1(unit("Go", '<target state="new">Los</target>')),
        version_1(unit("Go", '<target state="needs-translation">Los</target>')),
        version_2("<unit>" + segment("Go", "<target>Los</target>", ' state="initial"') + "</unit>"),
    ],
)
def test_a_translation_stays_whatever_its_state(text):
    assert translate(parse, text, upper) == text
    assert "text of their own stay: 1" in parse(text, "de").warnings[0]


def test_a_copy_without_a_state_is_open_only_in_an_untranslated_file():
    copy = unit("Status", "<target>Status</target>")
    assert shown(parse, version_1(copy + unit("Go"))) == ["Status", "Go"]
    assert shown(parse, version_1(copy + unit("Go", "<target>Los</target>"))) == []
    assert shown(parse, version_1(unit("Status", '<target state="translated">Status</target>'))) == []


def test_translate_yes_overrides():
    inner = unit("Go", "", ' translate="yes"')
    assert shown(parse, version_1(f'<group translate="no">{inner}</group>')) == ["Go"]
    source = 'Acme <mrk id="1" translate="yes">ships</mrk>'
    assert (
        target_text(translate(parse, version_2(f'<unit translate="no">{segment(source)}</unit>'), upper))
        == "Acme SHIPS"
    )


def test_version_2_marks_the_segment():
    before = segment("Go") + segment("Run", "<target>Run</target>", ' state="initial"')
    marks = ' state="translated" subState="nmt:needs-review"'
    after = segment("Go", "<target>GO</target>", marks) + segment("Run", "<target>RUN</target>", marks)
    assert translate(parse, version_2(f"<unit>{before}</unit>", ""), upper) == version_2(f"<unit>{after}</unit>")


def test_inline_codes():
    assert shown(parse, version_1(unit(INLINE_1))) == ["Say «hé ¤» «loud» «and» ¤ °¤ «ships °»far°|away"]
    assert shown(parse, version_2(f"<unit>{segment(INLINE_2)}</unit>")) == ["Say «hi ¤» «loud» ¤ and «¤» go°"]


def test_an_annotation_protects_across_segments():
    segments = segment('Use <sm id="1" translate="no"/>Big') + segment('Bolt<em startRef="1"/> now')
    assert shown(parse, version_2(f"<unit>{segments}</unit>")) == ["Use °¤", "¤° now"]


@pytest.mark.parametrize("seed", range(20))
def test_output_never_becomes_markup(seed):
    def codes(element):
        return sorted((one.tag, one.items()) for one in element.iterdescendants())

    icu = 'At {n, plural, =1 {one <g id="1">boat</g>} other {<x id="2"/> boats}} <g id="3">now</g>'
    crossed = '{n, select, a {one <g id="1">b} other {c</g> d}} and <g id="2">{e</g>} <g id="3">f</g>'
    for text in (
        *(version_1(unit(one)) for one in (INLINE_1, icu, crossed)),
        version_2(f"<unit>{segment(INLINE_2)}</unit>"),
    ):
        root = etree.fromstring(translate(parse, text, hostile(seed)))
        assert codes(root.find(".//{*}target")) == codes(root.find(".//{*}source"))


@pytest.mark.parametrize("source", ["Go", "<![CDATA[Go <b>on</b>]]>"])
def test_escapes_lose_nothing(source):
    output = translate(parse, version_1(unit(source)), saying('< b> & ]]> "{'))
    assert target_text(output) == '< b> & ]]> "{'
    assert output.count("CDATA") >= 2 * source.count("CDATA")


def test_segments_of_version_1():
    def marked(first, second):
        return f'<g id="1"><mrk mtype="seg" mid="1">{first}</mrk></g> <mrk mtype="seg" mid="2">{second}</mrk>'

    segments = f"<seg-source>{marked('One.', 'Two.')}</seg-source>"
    for target, first in ("", "ONE."), (f"<target>{marked('Eins.', '')}</target>", "Eins."):
        expected = version_1(unit("One. Two.", f"{segments}<target {REVIEW}>{marked(first, 'TWO.')}</target>"))
        assert translate(parse, version_1(unit("One. Two.", segments + target)), upper) == expected


def test_prefixes_indentation_and_encoding():
    text = (
        '<?xml version="1.0" encoding="UTF-16"?>\r\n<x:xliff xmlns:x="urn:x"><x:file target-language="de"><x:body>'
        '<x:trans-unit id="é">\r\n  <x:source>Go\r\n    on</x:source>@\r\n</x:trans-unit></x:body></x:file></x:xliff>'
    )
    assert shown(parse, text) == ["Go|on"]
    expected = text.replace("UTF-16", "UTF-8").replace("@", f"\r\n  <x:target {REVIEW}>GO\r\n    ON</x:target>")
    assert translate(parse, text.replace("@", ""), upper) == expected


def test_nothing_external_is_loaded(tmp_path):
    (secret := tmp_path / "secret.txt").write_text("private")
    (dtd := tmp_path / "a.dtd").write_text('<!ENTITY e "private">')
    for doctype in (
        f'<!DOCTYPE xliff [<!ENTITY e SYSTEM "{secret.as_uri()}">]>',
        f'<!DOCTYPE xliff SYSTEM "{dtd.as_uri()}">',
        f'<!DOCTYPE xliff [<!ENTITY % p SYSTEM "{dtd.as_uri()}"> %p;]>',
    ):
        assert shown(parse, doctype + version_1(unit("Go"))) == ["Go"]
        with pytest.raises(ParseError, match=r"line 3: .*nmt (never loads|loads no)"):
            parse(doctype + version_1(unit("&e;")), "de")


def test_entities_are_bounded():
    text = version_1(unit("Hi &a;"))
    assert target_text(translate(parse, '<!DOCTYPE xliff [<!ENTITY a "Acme">]>' + text, identity)) == "Hi Acme"
    for entities in '<!ENTITY b "ha"><!ENTITY a "&b;&b;">', f'<!ENTITY a "{"x" * 1000}">':
        with pytest.raises(ParseError, match="must be plain text"):
            parse(f"<!DOCTYPE xliff [{entities}]>{text}", "de")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (version_1(unit("a <g> b")), "line 3: this is not valid XML: mismatched tag"),
        (version_1("<trans-unit/>"), "line 3: <trans-unit> has no <source>"),
        ("\n<html/>", "line 2: this is not XLIFF"),
        pytest.param(version_1(unit("<g>" * 5000 + "</g>" * 5000)), "line 3: the elements are nested", id="deep"),
    ],
)
def test_errors_have_their_line(text, message):
    with pytest.raises(ParseError, match=re.escape(message)):
        parse(text, "de")


def test_version_2_warns_if_it_stays_without_its_target_language():
    units = f"<unit>{segment('Go')}</unit>"
    assert "requires trgLang" in parse(version_2(units, ""), None).warnings[0]
    assert not parse(version_2(units, ""), "de").warnings and not parse(version_2(units), None).warnings
