"""SRT and WebVTT, checked with pysubs2 and against expected text."""

import re

import pysubs2
import pytest
from unit_translators import hostile, identity, saying, shown, translate, upper

from nmt.documents.formats.subtitles import parse_srt, parse_vtt
from nmt.documents.units import ParseError


def srt_file(*texts, step=2):
    def time(seconds):
        return f"00:{seconds // 60:02}:{seconds % 60:02},000"

    return "".join(f"{n + 1}\n{time(n * step)} --> {time(n * step + 2)}\n{text}\n\n" for n, text in enumerate(texts))


SRT = srt_file(
    "{\\an8}<i>When the tide turns,</i>\n<i>the boats</i>",
    "{\\an8}come <b>slowly back\nto</b> the harbour.",
    "- Who is it?\n- [knocks] Nobody.",
    '<font color="red">ANNA: I saw <i>the old\nferry</i></font>',
    "♪ Row, row ♪",
)
VTT = """WEBVTT - A harbour
Kind: captions

REGION
id:left width:40%

STYLE
::cue(.loud) { color: red }

NOTE Keep this
comment.

intro
00:01.000 --> 00:03.000 region:left align:start
<v Anna>Fish &amp; chips are <c.loud>very good</c>
when <00:02.500>they

NOTE between cues

00:03.000 --> 00:05.000
are hot.

3
00:05.000 --> 00:07.000
<v Bob>they are</v> <v Anna>indeed
"""


@pytest.mark.parametrize(
    ("cues", "units"),
    [
        (["The boats\ncome back", "at night.", "Good."], ["The boats|come back|at night.", "Good."]),
        (["Ask Mr.", "Smith about it...", "...if you dare."], ["Ask Mr.|Smith about it...|...if you dare."]),
        (["- Are you\n- No, I am\nnot."], ["Are you", "No, I am|not."]),
        (["-Ready? -Yes.", ">> Go", ">> Now."], ["Ready?", "Yes.", "Go", "Now."]),
        (["It was - I think - red."], ["It was - I think - red."]),
        (
            ["I said [door slams] stop.", "(sighs) So (I think) it is."],
            ["I said", "door slams", "stop.", "sighs", "So (I think) it is."],
        ),
        (["<i>Far away</i>", "<i>from <b>home</b>.</i>"], ["Far away|from «home»."]),
        (["<i>Titanic</i> sank."], ["«Titanic» sank."]),
        (["ANNA: Wait for", "BOB: me."], ["Wait for", "me."]),
        (["{\\an8}No entry", "We go on."], ["No entry", "We go on."]),
        (["{\\an8}No entry.", "we go on."], ["No entry.", "we go on."]),
        (["I saw a", "{\\an8}big house."], ["I saw a|big house."]),
        (['<font color="red">I saw a</font>', "big house."], ["I saw a|big house."]),
    ],
)
def test_units(cues, units):
    assert shown(parse_srt, srt_file(*cues)) == units


def test_a_long_pause_ends_a_unit():
    assert shown(parse_srt, srt_file("We waited", "and waited.", step=10)) == ["We waited", "and waited."]


def test_unpunctuated_captions_are_cut_at_cue_ends():
    units = shown(parse_srt, srt_file(*["and so we went on\nalong the river"] * 300))
    assert all(30 < len(unit) < 160 and unit.endswith("river") for unit in units)


def test_only_the_text_of_webvtt_changes():
    assert shown(parse_vtt, VTT) == ["Fish & chips are «very good»|when °they|are hot.", "they are", "indeed"]
    expected = re.sub(r"Fish|chips|very good|when|they|are|hot|indeed", lambda word: word[0].upper(), VTT)
    assert translate(parse_vtt, VTT, upper) == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("parse", "text"), [(parse_srt, SRT), (parse_srt, "\n" + SRT.strip()), (parse_vtt, VTT)])
def test_line_endings_stay(parse, text, newline):
    saved = text.replace("\n", newline)
    assert translate(parse, saved, identity) == saved
    assert translate(parse, saved, upper) == translate(parse, text, upper).replace("\n", newline)


def test_no_cue_vanishes_under_a_short_translation():
    output = translate(parse_srt, srt_file("<i>Well, I\nwould</i>", "<i>say</i>", "that\nit is so."), saying("Ja."))
    assert output == srt_file("<i>Ja.</i>", "<i>…</i>", "…")


def test_a_pair_that_moves_across_cues_is_closed_in_each():
    document = parse_srt(srt_file("A <i>big</i> dog", "runs."), None)
    _, start, _, end, _, cue_end, _ = document.units[0]
    output = document.render([["Ein ", start, "sehr", cue_end, "großer", end, " Hund."]])
    assert output == srt_file("Ein <i>sehr</i>", "<i>großer</i> Hund.")


@pytest.mark.parametrize("seed", range(30))
def test_output_never_becomes_structure(seed):
    def shape(text):
        text = re.sub("00:00:01,000.*?02,000", "then", text)  # pysubs2 takes any two times for a timing line
        return [(cue.start, cue.end, bool(cue.text)) for cue in pysubs2.SSAFile.from_string(text)]

    for parse, text in (parse_srt, SRT), (parse_vtt, VTT):
        output = translate(parse, text, hostile(seed))
        assert shape(output) == shape(text)
        assert set(re.findall("<.*?>", output)) == set(re.findall("<.*?>", text))
        assert all(output.count(mark) == text.count(mark) for mark in ("-->", "\n\n", "{\\", "NOTE"))
        assert parse is parse_vtt or output.count("{") == text.count("{")


def test_webvtt_escapes_lose_nothing():
    output = translate(parse_vtt, "WEBVTT\n\n00:01.000 --> 00:02.000\nHi\n", saying("<b> & a --> b"))
    assert output.endswith("\n&lt;b&gt; &amp; a --&gt; b\n")


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("I <3 you", "Ich <3 dich", "Ich <3 dich"),
        ("If x<y or {", "Wenn x<y oder {", "Wenn x<y oder {"),
        ("I <3 you", "Ich <3 <b>dich", "Ich ‹3 ‹b›dich"),
        ("Less", "<b {\\an8}", "‹b (\\an8)"),
    ],
)
def test_srt_keeps_only_the_brackets_of_its_source(source, translation, expected):
    assert translate(parse_srt, srt_file(source), saying(translation)) == srt_file(expected)


def test_sloppy_srt():
    text = (
        "0:0:1.5 --> 0:0:2.5 X1:4\nOne.\n2\n00:00:03,000 --> 00:00:04,000\n \n"
        "\ufeff3 \n 00:00:05,000-->00:00:06,000\nTwo\n\nthree"
    )
    assert translate(parse_srt, text, upper) == text.replace("One", "ONE").replace("Two\n\nthree", "TWO\nTHREE")


def test_text_that_also_stands_before_its_cue():
    text = "WEBVTT\n\nNOTE Go.\n\nGo.\n00:01.000 --> 00:02.000\n \n{}\n \n2\n00:03.000 --> 00:04.000\n{}\n"
    assert translate(parse_vtt, text.format("Go.", "Go."), upper) == text.format("GO.", "GO.")


@pytest.mark.parametrize(
    ("parse", "text", "line"),
    [
        (parse_srt, "Plain prose.\n", 1),
        (parse_srt, srt_file("One.") + "2\nNo timing.\n", 6),
        (parse_srt, srt_file("One.") + "2\n00:00:0x,000 --> 00:00:04,000\nTwo.\n", 6),
        (parse_srt, "1\n00:00:01,000 --> soon\nOne.\n", 2),
        pytest.param(parse_srt, "9" * 10_000, 1, id="digits"),
        pytest.param(parse_srt, "\n" * 200_000 + "Garbage", 200_001, id="blank"),
        (parse_srt, srt_file("One.") + "\n" * 10 + "2\nNo timing.\n", 16),
        (parse_srt, srt_file("One.", "T\0o"), 7),
        (parse_vtt, "WEBVTT\n\nNo timing.\n\n00:01.000 --> 00:02.000\nOne.\n", 3),
        (parse_vtt, "WEBVTT\n\n00:01.000 --> 00:72.000\nOne.\n", 3),
        (parse_vtt, "WEBVTT\n\n00:01.000 --> 00:02.000\nOne.\n00:03.000 - > 00:04.000\nTwo.\n", 5),
        (parse_vtt, SRT, 1),
        (parse_vtt, "WEBVTT\n\n00:01.000 --> 00:02.000\nOne.\n\nNo timing.\n", 6),
    ],
)
def test_errors_have_their_line(parse, text, line):
    with pytest.raises(ParseError, match=f"^line {line}: "):
        parse(text, None)
