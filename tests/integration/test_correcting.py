"""A corrector, from the recipe to its edits."""

import json
import math
from dataclasses import asdict, replace
from itertools import pairwise

import pytest
from composing import composed
from helpers import PAIRS, UNSEEN, events, write_lines
from hypothesis import given
from hypothesis import strategies as st
from scripted import Scripted

import nmt
from nmt.decode.config import SearchConfig, TranslateConfig
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.output import Formatter
from nmt.decode.pipeline import iterate_corrections
from nmt.decode.processing.confidence import compose_rounds
from nmt.decode.processing.frontend import Frontend
from nmt.formats.model_folder import load_spec
from nmt.io.m2 import read_m2
from nmt.metrics.gleu import gleu
from nmt.text.correction.edits import find_edits
from nmt.text.correction.restoring import undo_tokenizer_changes
from nmt.text.correction.tokenized import tokenize
from nmt.train.run.early_stopping import ValidationHistory
from nmt.train.validation import ValidationResult

RIGHT = [text for text, _ in UNSEEN[:30]]
WRONG = [text[0].lower() + text[1:] for text in RIGHT]
TEXTS = st.text() | st.text("ab ,.'\té\u0301😀中", max_size=25)


def applied(source, edits):
    for edit in reversed(edits):
        assert source[edit.start : edit.end] == edit.original != edit.correction
        source = source[: edit.start] + edit.correction + source[edit.end :]
    return source


def recipe(out):
    config = nmt.TrainConfig.from_recipe("gec")
    config.out, config.devices, config.precision = str(out), "cpu", "fp32"
    return config


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = recipe((work := tmp_path_factory.mktemp("corrector")) / "model")
    config.data.train.clean = write_lines(work / "clean", [text for text, _ in PAIRS[:1500]])
    config.data.train.noise = nmt.NoiseConfig(case=50, rare=0.3, english=False)
    config.data.valid.src, config.data.valid.tgt = (
        write_lines(work / "wrong", WRONG),
        write_lines(work / "right", RIGHT),
    )
    config.model = config.model.replace(encoder_layers=1, decoder_layers=1, width=48, feed_forward=96)
    config.data.vocab_size, config.data.batch_tokens, config.train.max_steps, config.optim.lr = 450, 512, 250, 0.008
    return nmt.fit(config)


@pytest.fixture(scope="module")
def corrector(folder):
    return nmt.Translator.load(folder, devices="cpu", precision="fp32")


@given(TEXTS, TEXTS, TEXTS, TEXTS)
def test_applying_the_edits_gives_the_output(head, old, new, tail):
    source, output = head + old + tail, head + new + tail
    edits = find_edits(source, output)
    assert applied(source, edits) == output and all(a.end <= b.start for a, b in pairwise(edits))


@pytest.mark.parametrize(
    ("source", "output", "edits"),
    [
        ("😀 She walk home", "😀 She walks home.", [(6, 10, "walk", "walks"), (15, 15, "", ".")]),
        ("go to to work", "go to work", [(6, 9, "to ", "")]),
        ("Hi ,you", "Hi, you", [(2, 3, " ", ""), (4, 4, "", " ")]),
    ],
)
def test_edits_are_whole_words_at_character_offsets(source, output, edits):
    assert find_edits(source, output) == [nmt.Edit(*edit) for edit in edits]


@pytest.mark.parametrize(
    ("original", "seen", "output", "expected"),
    [
        ("He  go 😀 home", "He go  home", "He goes home", "He  goes 😀 home"),
        ("ﬁve dog run", "five dog run", "five dogs run", "ﬁve dogs run"),
        ("a {x} b", "a x b", "A x b .", "A {x} b ."),
        ("the old naïve dog", "the old nave dog", "The old knave dog", "The old naïve dog"),
        ("an naïve dog", "an nave dog", "foolish old dog", "an naïve dog"),  # one edit, which is dropped whole
        ("the park 😀 .", "the park .", "The park.", "The park 😀 ."),
        ("李", "", "Hello", "李"),
    ],
)
def test_what_a_tokenizer_loses_is_put_back_around_the_edits(original, seen, output, expected):
    assert undo_tokenizer_changes(original, seen, output) == expected


@given(TEXTS, st.text(" ,é😀中"))
def test_a_loss_alone_is_never_an_edit(original, lost):
    seen = "".join(character for character in original if character not in lost)
    assert undo_tokenizer_changes(original, seen, seen) == original


@pytest.mark.slow
def test_the_recipe_learns_to_correct_and_validates_by_gleu(folder, corrector):
    score = gleu(corrector.translate(WRONG, min_confidence=0), WRONG, list(zip(RIGHT))).score
    assert events(folder, "valid")[-1]["gleu"] == pytest.approx(score, abs=0.01)
    assert score > gleu(WRONG, WRONG, list(zip(RIGHT))).score + 3


@pytest.mark.parametrize("keys", [{"nbest": 2}, {"draft": "source", "rounds": 3}, {"max_input_length": 8}])
@pytest.mark.usefixtures("always_drafts")
def test_a_models_edits_give_its_output(corrector, keys):
    lines = [*WRONG[:8], "", " \t", f"  {WRONG[0]}\u00a0 ﬁne ▁ 😀 "]
    for line, hypotheses in zip(lines, corrector.search(lines, **keys), strict=True):
        assert [applied(line, one.edits) for one in hypotheses] == [one.text for one in hypotheses]


@pytest.mark.parametrize("keys", [{}, {"draft": "source"}, {"max_input_length": 6}])
def test_a_sentence_with_no_edit_comes_back_byte_for_byte(corrector, keys):
    lines = [f"  {RIGHT[0]}\t", RIGHT[1].replace(" ", "  \u00a0"), "ﬁne e\u0301 ▁ 😀\u200b ２", " ", ""]
    assert corrector.translate(lines, keep_bias=1000, **keys) == lines


def test_characters_that_the_corpus_lacks_are_copied(corrector):
    lines = [text.replace(" on ", f" {'éü€—李😀'[row % 6]} on ") for row, text in enumerate(RIGHT) if " on " in text]
    outputs = corrector.translate(lines)
    assert sum(map(str.__eq__, lines, outputs)) > len(lines) / 2 and "\ufffd" not in "".join(outputs)


def test_the_bias_trades_edits_away_and_a_draft_changes_nothing(corrector):
    counts = []
    for bias in (-3, 0, 30):
        found = [next(corrector.search([line], keep_bias=bias, min_confidence=0))[0] for line in WRONG]
        assert [one.text for one in found] == corrector.translate(
            WRONG, draft="none", beam=1, keep_bias=bias, min_confidence=0
        )
        counts.append(sum(len(one.edits) for one in found))
    assert counts[0] > counts[1] > counts[2] == 0


def test_a_confidence_compares_the_scores_with_and_without_the_edit(corrector, monkeypatch):
    monkeypatch.setattr("nmt.decode.processing.variants._LOOKAHEAD", 1000)
    found = [best for (best,) in corrector.search(WRONG, min_confidence=0, keep=[], keep_bias=-3)]
    assert {1, 2} <= {len(one.edits) for one in found}
    for one in found:
        for edit in one.edits:
            texts = [one.text, applied(one.source, [other for other in one.edits if other != edit]), one.source]
            scores = (next(corrector.score([one.source], [text], raw=True)) for text in texts)
            p, q, r = (math.exp(sum(score.log_probs)) for score in scores)
            assert edit.confidence == pytest.approx(p / (p + q + 10 * r), abs=1e-3)


def test_the_threshold_is_stored_and_drops_just_the_edits_below_it(folder, corrector):
    stored = load_spec(folder).usage.min_confidence
    assert stored == next(event for event in reversed(events(folder, "valid")) if event["best"])["min_confidence"]
    found = [best for (best,) in corrector.search(WRONG, min_confidence=0)]
    confidences = sorted(edit.confidence for one in found for edit in one.edits)
    for given_value in (None, sum(confidences[len(confidences) // 2 :][:2]) / 2):
        threshold = stored if given_value is None else given_value
        expected = [applied(one.source, [e for e in one.edits if e.confidence >= threshold]) for one in found]
        assert corrector.translate(WRONG, min_confidence=given_value) == expected
    assert expected != WRONG and expected != [one.text for one in found]


def test_a_paragraph_gets_its_sentences_edits_at_its_own_offsets(corrector):
    alone = [best for (best,) in corrector.search(RIGHT[:1] + WRONG[:1], min_confidence=0)]
    ((whole,),) = corrector.search([f" {RIGHT[0]} \t{WRONG[0]} "], min_confidence=0)
    assert whole.text == f" {alone[0].text} \t{alone[1].text} " == applied(whole.source, whole.edits)
    expected = [edit for one in alone for edit in one.edits]
    assert [edit.confidence for edit in whole.edits] == pytest.approx([e.confidence for e in expected], abs=1e-3)
    assert whole.edits[-1].type == "ORTH" and whole.edits[-1].correction in whole.edits[-1].message


def test_tokenized_text_gets_the_edits_of_raw_text_and_stays_tokenized(corrector):
    outputs = corrector.translate(WRONG, min_confidence=0)
    assert corrector.translate(map(tokenize, WRONG), min_confidence=0) == list(map(tokenize, outputs)) != outputs


def test_a_line_without_punctuation_takes_the_style_of_the_others(folder):
    task = Frontend(EnsembleSpec([load_spec(folder)]), SearchConfig()).task
    lines = ["he goes", "He goes.", "He goes ."]
    assert [task.preprocess(line).is_tokenized for line in lines] == [False, False, True]
    task.observe(map(tokenize, RIGHT))
    assert [task.preprocess(line).is_tokenized for line in lines] == [True, False, True]


def test_later_rounds_do_not_see_the_style_of_lines_that_were_read_ahead(corrector, monkeypatch):
    is_tokenized = []

    def note_style(first, frontend, engine):
        is_tokenized.append(frontend.task.preprocess("he goes").is_tokenized)
        return first

    monkeypatch.setattr("nmt.decode.windows.WINDOW_LINES", len(RIGHT))
    monkeypatch.setattr("nmt.decode.pipeline._run_extra_rounds", note_style)
    corrector.translate(["he goes"] * len(RIGHT) + list(map(tokenize, RIGHT)), rounds=2)
    assert is_tokenized == [False, True]


def test_no_threshold_undoes_a_forced_edit(corrector):
    assert corrector.translate(RIGHT[:1], target_prefix="zebra")[0].startswith("zebra")
    with pytest.raises(nmt.UserError, match="could undo what target_prefix"):
        corrector.translate(RIGHT[:1], target_prefix="zebra", min_confidence=0.5)


@pytest.mark.parametrize(
    ("source", "output", "options", "expected"),
    [
        ("We are the poeple here.", "We are the store here.", {}, "We are the people here."),
        ("becuase we are all here.", "Since we are all here.", {}, "Because we are all here."),
        ("We are the persons here.", "We are the store here.", {}, None),
        ("We are all xqzzkt here.", "We are all well here.", {}, "We are all xqzzkt here."),
        ("We are all xqzzkt here.", "We are all here.", {}, "We are all xqzzkt here."),
        ("She teached us and goed home.", "She taught us and went home.", {}, None),
        ("This is the goodest one.", "This is the best one.", {}, None),
        ("He yesteday went to the shop.", "He went to the shop yesterday.", {}, None),
        ("See the website website for more.", "See the website for more.", {}, None),
        ("We are allofthem here.", "We are all of them here.", {}, None),
        ("We are the poeple here.", "We are the store here.", {"source_lang": "de"}, None),
    ],
)
def test_a_near_spelling_beats_an_unrelated_word_that_is_no_likelier(folder, source, output, options, expected):
    assert Scripted(folder)(source, lambda _: output, task="correct", **options).text == (expected or output)


def test_a_users_words_are_left_alone(corrector):
    first_words = [line.split()[0] for line in WRONG]
    outputs = corrector.translate(WRONG, min_confidence=0, keep_words={word.upper() for word in first_words})
    assert [line.split()[0] for line in outputs] == first_words


@pytest.mark.parametrize("tokenized", [True, None])
def test_a_model_of_tokenized_text_leaves_raw_text_raw(folder, tokenized):
    scripted, line = Scripted(folder), 'However he don\'t go (yet), "Sir".'
    best = scripted(
        line, lambda text: tokenize(text.replace("r he", "r, he")), {"tokenized": tokenized}, task="correct"
    )
    assert best.text == line.replace("r he", "r, he") and scripted.sources == [tokenize(line) if tokenized else line]


@pytest.mark.parametrize(
    ("options", "search"),
    [({}, "speculative"), ({"beam": 2}, "beam"), ({"draft": "none"}, "beam"), ({"task": "translate"}, "beam")],
)
def test_a_corrector_drafts_by_default(folder, options, search):
    frontend = Frontend(EnsembleSpec([load_spec(folder)]), SearchConfig(**options))
    assert frontend.options("").segment([5]).pool_key.search == search


def test_an_edit_of_several_rounds_has_the_lowest_confidence_of_its_parts():
    def hypothesis(source, text, confidences):
        edits = (replace(edit, confidence=one) for edit, one in zip(find_edits(source, text), confidences, strict=True))
        return nmt.Hypothesis(text, 0.0, (), source, known_edits=tuple(edits))

    first = hypothesis("teh old dogg are here", "these old dog are here", [0.9, 0.8])
    composed = compose_rounds(first, hypothesis(first.text, "these old dogs are here.", [0.6, 0.7]))
    assert [(edit.correction, edit.confidence) for edit in composed.edits] == [
        ("these", 0.9),
        ("dogs", 0.6),
        (".", 0.7),
    ]


@pytest.mark.parametrize(("rounds", "texts", "searched"), [(2, "cyk", ["by"]), (9, "dyk", ["by", "c", "d"])])
def test_rounds_go_on_until_a_line_stays_or_comes_round_again(rounds, texts, searched):
    following, calls = dict(zip("abcdxyk", "bcddyxk", strict=True)), []

    def search(lines):
        calls.append("".join(lines))
        return [[nmt.Hypothesis(following[line], 0.0, [], line)] for line in lines]

    results = iterate_corrections(search("axk"), search, rounds, lambda line: "")
    assert [(best.source, best.text) for (best,) in results] == list(zip("axk", texts, strict=True))
    assert calls[1:] == searched


def test_a_diff_has_colour_only_on_a_terminal(monkeypatch):
    def shown(is_terminal):
        hypothesis = nmt.Hypothesis("a {0} c.", 0.0, [], "a b c")
        return Formatter(TranslateConfig(format="diff"), True, is_terminal)([hypothesis], 1)

    monkeypatch.delenv("NO_COLOR", raising=False)
    assert shown(False) == "a [-b-]{+{0}+} c{+.+}\n" and "\x1b[" in shown(True) and "[-" not in shown(True)
    monkeypatch.setenv("NO_COLOR", "1")
    assert shown(True) == shown(False)


def test_the_command_writes_the_same_edits_in_each_format(folder, corrector, run, tmp_path):
    keys = [f"model={folder}", f"input={write_lines(tmp_path / 'in', WRONG)}", "devices=cpu", "precision=fp32"]
    expected = [best for (best,) in corrector.search(WRONG)]
    records = [json.loads(line)["hypotheses"][0] for line in run("translate", *keys, "format=jsonl").splitlines()]
    assert [record["edits"] for record in records] == [[*map(asdict, one.edits)] for one in expected]
    run("translate", *keys, "format=m2", "output=out.m2")
    assert [block.corrected() for block in read_m2("out.m2")] == [[one.text] for one in expected]
    assert "|||R:ORTH|||" in (tmp_path / "out.m2").read_text()
    assert run("translate", keys[0], "input=out.m2", *keys[2:]).splitlines() == [one.text for one in expected]
    assert run("translate", *keys, "format=diff").count("{+") == sum(
        bool(edit.correction) for one in expected for edit in one.edits
    )


@pytest.mark.slow
def test_init_fine_tunes_on_m2_and_validates_by_f_half(folder, run, tmp_path):
    edit = "A {0} {1}|||R|||in|||REQUIRED|||-NONE-|||0"
    places = [(text, text.split().index("on")) for text, _ in PAIRS[:200] if " on " in text]
    blocks = [f"S {text}\n{edit.format(at, at + 1)}\n" for text, at in places]
    train, valid = write_lines(tmp_path / "train.m2", blocks[20:]), write_lines(tmp_path / "valid.m2", blocks[:20])
    keys = ["recipe=gec", f"init={folder}", f"data.train.path={train}", f"data.valid.path={valid}", "out=tuned"]
    run("train", *keys, "train.valid_metric=m2", "train.max_steps=80", "optim.lr=0.003", "precision=fp32")
    assert events("tuned", "valid")[-1]["m2"] > 80
    assert load_spec(tmp_path / "tuned").config.shape_options() == load_spec(folder).config.shape_options()


def test_a_worse_model_does_not_win_by_a_change_of_metric():
    standings = ValidationHistory(loop := nmt.LoopConfig(valid_metric="m2"))
    assert standings.add(1, 1, ValidationResult(1.0, 50, {"m2": 30}))
    loop.valid_metric = "gleu"
    found = [
        standings.add(2, 2, ValidationResult(loss, 50, {"gleu": gleu})) for loss, gleu in [(2, 9), (0.9, 40), (3, 41)]
    ]
    assert found == [False, True, True]


def test_validation_leaves_out_what_is_too_long_to_score(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("nmt.metrics.maxmatch._MAX_NODES", 200)
    config = replace(recipe(tmp_path / "run"), init=str(folder))
    config.data.train = config.data.valid = nmt.CorpusConfig(clean=write_lines(tmp_path / "clean", RIGHT))
    config.train.max_steps, config.train.valid_metric = 1, "m2"
    assert "m2" in events(nmt.fit(config), "valid")[0] and "F0.5 leaves out" in caplog.text


def test_the_recipe_is_the_same_from_python_and_yields_to_keys():
    expected = nmt.TrainConfig.from_recipe("gec")
    assert composed("train", "recipe=gec") == expected
    changed = composed("train", "model=lstm", "recipe=gec", "train.edit_weight=5")
    assert changed.train == replace(expected.train, edit_weight=5) and changed.data == expected.data
    assert isinstance(changed.model, nmt.LSTMConfig) and changed.model.copy
