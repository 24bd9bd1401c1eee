"""Sentences, normalization, outputs, tags and tasks, on each route through pre- and post-processing."""

import json
import unicodedata

import pytest
from helpers import UNSEEN, events, small_run, without_checksums, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st
from pretrained import checkpoint, edit_json, pytestmark  # noqa: F401
from sacrebleu import corpus_bleu
from scripted import Scripted

import nmt
from nmt.decode.config import SearchConfig
from nmt.decode.processing.frontend import Frontend
from nmt.text.normalization import is_in_capitals

SOURCES = [source for source, _ in UNSEEN[:8]]
PARAGRAPH = " ".join(SOURCES[:3])
LANGUAGES = {"tags": ("<2de> ", "<2fr> ")}


@pytest.fixture(scope="module")
def scripted(trained):
    return Scripted(trained)


@pytest.fixture(scope="module")
def task(translator):
    return Frontend(translator._spec, SearchConfig()).task


def test_every_sentence_is_translated_on_every_route_and_the_white_space_stays(translator, trained, run, tmp_path):
    layout = "  - {}\t{}  {} {} {} {} {} {} "
    line, expected = layout.format(*SOURCES), layout.format(*translator.translate(SOURCES))
    assert translator.translate([line, line + "\r\n"]) == [expected] * 2
    assert translator.submit(line).result()[0].text == expected
    assert nmt.Translator.load([trained] * 2, devices="cpu", precision="fp32").translate([line]) == [expected]
    options = [f"model={trained}", f"input={write_lines(tmp_path / 'in', [line])}", "devices=cpu", "precision=fp32"]
    assert run("translate", *options) == expected + "\n"


def test_validation_uses_pre_and_post_processing(trained, corpus, tmp_path):
    sources, references = ([f"{UNSEEN[row][side]} {UNSEEN[row + 9][side]} 🎉" for row in range(9)] for side in (0, 1))
    config = small_run(corpus, tmp_path / "out", max_steps=1, valid_beam=4)
    config.init, config.model, config.optim.lr = str(trained), "transformer_small", 1e-9
    config.data.valid = nmt.CorpusConfig(
        src=write_lines(tmp_path / "a", sources), tgt=write_lines(tmp_path / "b", references)
    )
    outputs = nmt.Translator.load(folder := nmt.fit(config), devices="cpu", precision="fp32").translate(sources)
    assert events(folder, "valid")[-1]["bleu"] == pytest.approx(corpus_bleu(outputs, [references]).score, abs=0.01)
    assert events(folder, "valid")[-1]["bleu"] > 40


def test_the_model_the_task_and_the_option_decide_whether_to_split(scripted):
    def sources(usage=None, **options):
        scripted("It rains. We stay.", usage=usage, **options)
        return len(scripted.sources)

    paragraphs = {"split_sentences": False}
    assert [sources(), sources(split_sentences=False), sources(raw=True)] == [2, 1, 1]
    assert [sources(paragraphs), sources(paragraphs, split_sentences=True)] == [1, 2]
    assert [sources(source_prefix="summarize: "), sources(source_prefix="summarize: ", split_sentences=True)] == [1, 2]


@pytest.mark.parametrize("gap", ["&nbsp;", "[12] ", "\x1c", "<br>"])
def test_markup_between_sentences_does_not_hide_their_end(scripted, gap):
    assert scripted(f"It rains.{gap}We stay.").text == f"It rains.{gap}We stay."
    assert scripted.sources == ["It rains.", "We stay."]


def test_a_line_break_tag_ends_a_sentence_only_before_a_capital(scripted):
    scripted("Rain today<br/>We stay<br>at home")
    assert scripted.sources == ["Rain today", "We stay at home"]


def test_a_newline_ends_a_short_line_or_an_item_but_not_a_wrapped_line(scripted):
    wrapped = "On that day we had to stay at home, and so did\nTom and\nhis dog"
    best = scripted(f"Our plan\r\nWe need:\n- bread\n  2. milk\n\n{wrapped}")
    assert scripted.sources == ["Our plan", "We need:", "bread", "milk", wrapped.replace("\n", " ")]
    assert best.text.startswith("Our plan\r\nWe need:\n- bread\n  2. milk\n\nOn")


def test_a_summary_may_leave_out_spans(scripted):
    line = "In 2018 we opened www.a.org. It is for {name}."
    assert scripted(line, lambda _: "For X2.", {"summarises": True, "split_sentences": False}).text == "For {name}."
    assert scripted("We opened it in 2018.", lambda _: "Open.", source_prefix="summarize: ").text == "Open."


def test_the_language_comes_from_the_option_or_the_folder(scripted):
    for usage, options, count in [
        ({}, {}, 2),
        ({"source_lang": "de"}, {}, 1),
        ({"source_lang": "en"}, {"source_lang": "de"}, 1),
    ]:
        scripted("Er nimmt ggf. Tabletten.", usage=usage, **options)
        assert len(scripted.sources) == count


def test_a_space_between_sentences_follows_the_target_script(scripted):
    assert scripted("It rains. We stay.", lambda _: "下雨。").text == "下雨。下雨。"
    assert scripted("It rains。We stay。", lambda _: "Ja.").text == "Ja. Ja."


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_hypotheses_of_several_sentences_are_ranked_and_score_gives_their_scores(translator, trained, penalty):
    line, eos = f"{SOURCES[0]} {SOURCES[1].upper()} 🎉 {SOURCES[2]}", 3
    (found,) = translator.search([line], nbest=4, length_penalty=penalty)
    scores = [one.score for one in found]
    assert len({one.tokens for one in found}) == 4 and scores == sorted(scores, reverse=True)
    assert [found[0].text] == translator.translate([line], length_penalty=penalty)
    assert [one.tokens.count(eos) for one in found] == [2] * 4
    again = list(translator.score([line] * 4, [one.tokens for one in found], length_penalty=penalty))
    assert [one.score for one in again] == pytest.approx(scores, abs=1e-4)
    assert [one.tokens for one in again] == [one.tokens for one in found]


def test_tokens_with_a_placeholder_for_a_number_are_scored_with_the_source_that_gave_them(translator):
    (tokens,) = translator._spec.tokenizers.target.encode(["Der Bäcker hat X1 Euro bezahlt."])
    retried, masked = translator.score(["The baker paid 4817 euros.", "The baker paid {x} euros."], [tokens] * 2)
    assert retried.score == pytest.approx(masked.score, abs=1e-4)


def test_a_given_text_is_scored_sentence_by_sentence_if_the_sides_agree(translator):
    targets = [target for _, target in UNSEEN[:3]]
    alone = sum(one.score for one in translator.score(SOURCES[:3], targets, length_penalty=0))
    together, short = translator.score([PARAGRAPH] * 2, [" ".join(targets), targets[0]], length_penalty=0)
    (raw,) = translator.score([PARAGRAPH], targets[:1], length_penalty=0, raw=True)
    assert together.score == pytest.approx(alone, abs=1e-3) and short.score == pytest.approx(raw.score, abs=1e-4)


def test_each_sample_has_every_sentence(translator):
    (found,) = translator.search(["\t".join(SOURCES[:3])], sample=True, nbest=5, temperature=1.5)
    assert [one.text.count("\t") for one in found] == [2] * 5 and len({one.text for one in found}) > 1


def test_a_target_prefix_may_run_over_sentences_and_hold_a_span(translator):
    last = translator.translate(SOURCES[2:3])[0]
    for line, prefix in [(PARAGRAPH, "Die Katze"), (f"- {PARAGRAPH}", "- Wer zahlt. Die Katze")]:
        (output,) = translator.translate([line], target_prefix=prefix)
        assert output.startswith(prefix) and output.endswith(last)
    (output,) = translator.translate(["The baker paid {sum} euros."], target_prefix="{sum} Euro hat")
    assert output.startswith("{sum} Euro hat") and output.count("{sum}") == 1


@pytest.mark.parametrize(
    "odd", ["A ca\u200bfe\u0301 is\xa0ﬁne.", "\ufeffA\tcafé  is f\xadine.\u200e", "Ａ café\u2009is \0fine\u2060."]
)
def test_odd_characters_are_translated_as_their_normalized_form(scripted, odd):
    assert scripted(odd).text == "A café is fine." and scripted.sources == ["A café is fine."]
    assert scripted(odd, task="correct").text == odd and scripted.sources == ["A café is fine."]
    assert scripted(odd, raw=True).text == odd


def test_an_acronym_in_a_script_without_case_is_not_text_in_capitals():
    assert is_in_capitals("WE MET McDONALD IN TOWN") and not is_in_capitals("我在NASA工作了三年。")


def test_a_joiner_that_is_part_of_the_spelling_stays(scripted):
    assert scripted("Say می\u200cروم now").text == "Say می\u200cروم now"


def test_a_typographic_mark_that_the_model_lacks_becomes_ascii():
    scripted = Scripted(checkpoint("marian"))
    scripted("The baker paid at one o’clock.")
    assert scripted.sources == ["The baker paid at one o'clock."]


def test_capitals_are_translated_as_ordinary_case_and_come_back_as_capitals(translator, scripted):
    sources = [source for source in SOURCES if "o'clock" not in source]  # so small a vocabulary prefers "O'clock"
    expected = [text.upper() for text in translator.translate(sources)]
    assert translator.translate([source.upper() for source in sources]) == expected
    best = scripted("THE BAKER PAID %s AT www.Shop.org IN JUNE. The NATO man left.")
    assert scripted.sources == ["The baker paid X1 at X2 in June.", "The NATO man left."]
    assert best.text == "THE BAKER PAID %s AT www.Shop.org IN JUNE. The NATO man left."


def test_a_phrase_in_capitals_is_translated_as_ordinary_case_but_acronyms_stay(scripted):
    line = '"THE BAKER PAID," said BBC TV at {A B}.'
    assert scripted(line).text == '"The baker paid," said BBC TV at {A B}.'
    assert scripted("Today THE BAKER PAID us.").text == "Today the baker paid us."
    assert scripted(line, task="correct").text == line


@pytest.mark.parametrize(
    "line", ["\u200b", "...", "-", "42", "---", "  1. $3,000 ", "😀", "%s: %d", "<br/> https://a.org"]
)
def test_a_line_with_nothing_to_translate_is_copied(translator, line):
    assert list(translator.search([line], nbest=2)) == [[nmt.Hypothesis(line, 0.0, ())]]


@pytest.mark.parametrize(
    ("line", "seen", "output", "expected"),
    [
        ("She\xa0wa\u200blk  home\t.", "She walk home .", "She walks home .", "She\xa0wa\u200blks  home\t."),
        ("two Ba\u0308cker here", "two Bäcker here", "Two Bäckers here", "Two Ba\u0308ckers here"),
        ("Hello\xa0!", "Hello !", "Hello!", "Hello\xa0!"),
        ("see www.a.org/teh its <b>teh</b> end", "see X1 its teh end", "See X1 its the end", None),
        ("he go to {x} in 1990", "he go to X1 in 1990", "he goes to XI in 1999", "he goes to {x} in 1990"),
        ("👩\u200d👧 to {a} go {b} now", "to X1 go X2 now", "X2 go to X1 now", "👩\u200d👧 {b} go to {a} now"),
        ("go\xa0{a} to be", "go X1 to be", "go to be X1", "go\xa0{a} to be"),
        ("THE BAKER PAY", "The baker pay", "The baker paid", "THE BAKER PAID"),
        ("he go home", "he go home", "he goes h\ufffdme", "he go home"),
    ],
)
def test_a_corrector_changes_only_what_it_edits(scripted, line, seen, output, expected):
    expected = expected or "See www.a.org/teh its <b>the</b> end"
    assert scripted(line, {seen: output}.get, task="correct", keep=[]).text == expected


def test_the_task_is_an_option(scripted, translator):
    assert scripted("a  b\xa0c").text == "a b c" and scripted("a  b\xa0c", task="correct").text == "a  b\xa0c"
    assert (
        scripted("a  b", draft="source").text == "a  b"
        and scripted("a  b", draft="source", task="translate").text == "a b"
    )
    with pytest.raises(nmt.UserError, match="for correcting"):
        translator.translate(["a"], task="translate", rounds=2)


def test_an_output_has_whole_characters_only_and_says_so(scripted):
    best = scripted("A dog runs.", lambda _: "Ein\0Hund \r\x1c läuft.\ufffd")
    assert (best.text, best.warnings) == ("Ein Hund läuft.", ("invalid_character",))
    best = scripted("A dog runs.", lambda _: "\ufffd")
    assert (best.text, best.warnings) == ("A dog runs.", ("invalid_character", "untranslated"))


@pytest.mark.parametrize("line", ["Привет, как дела?", "It rains. 下雨了。"])
def test_a_sentence_that_the_model_cannot_read_is_copied_and_flagged(scripted, line):
    assert (scripted(line).text, scripted(line).warnings) == (line, ("untranslated",))


def test_wild_samples_have_no_control_characters(translator):
    found = [one for some in translator.search(SOURCES, sample=True, nbest=8, temperature=50.0) for one in some]
    assert not any(unicodedata.category(one) == "Cc" or one == "\ufffd" for best in found for one in best.text)
    assert any("invalid_character" in one.warnings for one in found)


def test_a_truncated_output_is_flagged_and_the_command_counts_warnings(run, trained, tmp_path, caplog):
    write_lines(tmp_path / "in", ["42", SOURCES[0], PARAGRAPH])
    lines = run("translate", f"model={trained}", "input=in", "devices=cpu", "format=jsonl", "max_output_length=3")
    assert [json.loads(one)["hypotheses"][0]["warnings"] for one in lines.splitlines()] == [[], *[["truncated"]] * 2]
    assert ["truncated in 2 (first in line 2)" in one.message for one in caplog.records] == [True]


@pytest.mark.parametrize(
    ("line", "usage", "prefix", "expected"),
    [
        ("It rains. Stay.", {"tags": ("<2de> ",)}, "", "<2de> "),
        ("It rains. Stay.", LANGUAGES, "<2fr>", "<2fr> "),
        ("<2de> It rains. Stay.", LANGUAGES, "", "<2de> "),
        ("<2de> It rains. Stay.", LANGUAGES, "<2fr> ", "<2de> "),
        ("<2de> It rains. Stay.", {}, "", "<2de> "),  # an older folder
        ("fix it: It rains. Stay.", {"inherited_tags": ("fix it: ",)}, "", "fix it: "),
        ("It rains. Stay.", {"tags": ("", "<bt> ")}, "", ""),
        ("It rains. Stay.", {"inherited_tags": ("a: ", "b: ")}, "grammar: ", "grammar: "),
    ],
)
def test_every_sentence_gets_the_tag(scripted, line, usage, prefix, expected):
    best = scripted(line, lambda source: source.removeprefix(expected), usage, source_prefix=prefix)
    assert scripted.sources == [f"{expected}It rains.", f"{expected}Stay."] and best.text == "It rains. Stay."


@pytest.mark.parametrize(("line", "prefix"), [("It rains.", ""), ("It rains.", "<2es> "), (">>xxx<< It rains.", "")])
def test_a_missing_or_unknown_tag_is_an_error_that_lists_the_choices(scripted, line, prefix):
    with pytest.raises(nmt.UserError, match='one of "<2de> ", "<2fr> "'):
        scripted(line, usage=LANGUAGES, source_prefix=prefix)
    assert scripted(line, usage=LANGUAGES, source_prefix=prefix, raw=True).text == prefix + line
    assert scripted("...", usage=LANGUAGES).text == "..."


def test_a_folders_sole_tag_is_added_for_searching_and_scoring(trained_copy, translator):
    edit_json(without_checksums(trained_copy / "config.json"), tags=["The "])
    tagged, rest = nmt.Translator.load(trained_copy, devices="cpu", precision="fp32"), "baker paid two euros."
    assert tagged.translate([rest]) == translator.translate([f"The {rest}"])
    assert list(tagged.score([rest], ["Der"])) == list(translator.score([f"The {rest}"], ["Der"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"raw": True, "protect": "a"}, "no effect with raw=true"),
        ({"source_lang": "Deutsch"}, "such as de"),
        ({"split_sentences": "no"}, "True or False"),
        ({"protect": ["a"]}, "must be a string"),
        ({"source_prefix": None}, "must be a string"),
    ],
)
def test_bad_options_are_explained(translator, options, message):
    with pytest.raises(nmt.UserError, match=message):
        translator.translate(["a"], **options)


@pytest.mark.slow
@given(
    st.lists(
        st.sampled_from([*"aAX1 .,:-'\"!?(", "Mr.", "U.S.", " The ", "dog ", "THE ", "PAID ", "Ärzte", "2018"]),
        max_size=14,
    )
)
@settings(max_examples=2000)
def test_is_plain_accepts_only_lines_that_preprocessing_leaves_unchanged(task, parts):
    if task.is_plain(line := "We " + "".join(parts)):
        assert [sentence.masked.text for sentence in task.preprocess(line, fits=lambda *_: True).sentences] == [line]
