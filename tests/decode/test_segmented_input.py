"""Translating with a model of segmented text (data.tokenizer=none)."""

import re
from dataclasses import replace

import pytest
from helpers import PAIRS, model_weights, small_run, write_lines

import nmt
from nmt.decode.config import SearchConfig
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.pipeline import run_job
from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.lines import translate_window
from nmt.decode.request import Candidate
from nmt.formats.model_folder import load_spec

pytestmark = pytest.mark.slow
UNTIDY = "Ｈello . The ﬁne URL is http://a.b/c &apos;s {x} 12345 . SEE IT NOW <b> </s> Hun@@ d"


def train(folder, pairs, **options):
    config = small_run(folder, folder / "out", max_steps=1, valid_metric="loss")
    return nmt.fit(replace(config, data=nmt.DataConfig(train=pairs, valid=pairs[:2], tokenizer="none"), **options))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    pairs = [tuple(re.sub(r"(\w{3})(?=\w{3})", r"\1@@ ", text) for text in pair) for pair in PAIRS[:50]]
    return train(tmp_path_factory.mktemp("bpe"), [*pairs, (f"{UNTIDY} <2a> <2b>", "▁Ein ▁Hun d")])


def copied(model, line, usage=None, **options):
    """The hypothesis of a model that copies its source."""
    spec = load_spec(model)
    frontend = Frontend(
        EnsembleSpec([replace(spec, usage=replace(spec.usage, **usage or {}))]), SearchConfig(**options)
    )
    eos = spec.tokenizers.source.vocabulary.eos

    def search(segments):
        return [[Candidate([token for token in one.source if token != eos], -1.0, ())] for one in segments]

    return run_job(translate_window(frontend, [(line,)]), search)[0][0]


def test_tokens_reach_the_model_as_they_are_and_subwords_are_joined(model):
    for line in (UNTIDY, f" {UNTIDY.replace(' ', '  ')}\t"):
        assert (copied(model, line).text, copied(model, line).warnings) == (UNTIDY.replace("@@ ", ""), ())
    assert copied(model, UNTIDY, raw=True).text == UNTIDY == copied(model, UNTIDY, {"subwords": None}).text
    assert copied(model, "▁Ein ▁Hun d", {"subwords": "spm"}).text == "Ein Hund" and copied(model, " ").text == ""
    assert copied(model, "Hun@@ " * 200 + "d").text == "Hun" * 200 + "d"


def test_an_unknown_token_gives_a_warning_and_a_corrector_keeps_it(model):
    translated, corrected = (copied(model, "Hun@@ d Zebra .", task=task) for task in ("translate", "correct"))
    assert (translated.text, translated.warnings) == ("Hund <unk> .", ("unknown_token",))
    assert (corrected.text, corrected.edits) == ("Hund Zebra .", [])


def test_tags_are_added_or_required(model):
    assert copied(model, "d", {"tags": ("<2a> ",)}).text == "<2a> d"
    tags = {"tags": ("<2a> ", "<2b> ")}
    assert copied(model, "<2b> <b> d", tags).text == copied(model, "<b> d", tags, source_prefix="<2b>").text
    with pytest.raises(nmt.UserError, match="needs a tag"):
        copied(model, "<b> d", tags)


def test_an_ensemble_joins_subwords_and_pairs_are_scored_as_given(model):
    with nmt.Translator.load([model, model], devices="cpu") as translator:
        assert translator.translate(["d"], target_prefix="Hun@@ d", max_output_length=2) == ["Hund"]
        assert next(translator.score([UNTIDY], [UNTIDY])).pieces == (*UNTIDY.split(), "</s>")


def test_options_that_need_raw_text_or_whole_words_are_rejected(model):
    options = {"split_sentences": True, "protect": "a", "rounds": 2, "glossary": {"d": "d"}}
    with nmt.Translator.load(model, devices="cpu") as translator:
        for name, value in options.items():
            with pytest.raises(nmt.UserError, match=f"^{name} needs"):
                translator.translate(["d"], **{name: value})


def test_a_model_of_whole_words_takes_vectors_a_glossary_and_suppressed_words(tmp_path):
    vectors = nmt.VectorsConfig(src=write_lines(tmp_path / "glove", ["dog" + " 0.5" * 16]), freeze=True, rescale=False)
    model = train(tmp_path, [("the dog runs", "der Hund rennt"), ("the cat", "die Katze")], vectors=vectors)
    (row,) = load_spec(model).tokenizers.source.encode(["dog"])
    assert model_weights(model)["target_embedding.weight"][row].unique().tolist() == [0.5]
    with nmt.Translator.load(model, devices="cpu") as translator:
        assert "die Katze" in translator.translate(["the dog"], glossary={"dog": "die Katze"})[0]
        word = translator.translate(["the dog"])[0].split()[0]
        assert word not in translator.translate(["the dog"], suppress_words=[word])[0].split()


def test_unsegmented_text_in_scoring_or_validation_gives_a_warning(tmp_path, caplog):
    config = small_run(tmp_path, tmp_path / "out", max_steps=1, valid_metric="loss")
    data = nmt.DataConfig(train=[("a dog", "ein Hun@@ d")] * 2, valid=[("dog", "Hund")], tokenizer="none")
    translator = nmt.Translator.load(nmt.fit(replace(config, data=data)))
    assert "100% of the target tokens in validation are <unk>" in caplog.text and "source tokens in" not in caplog.text
    assert len([*translator.score(["a dog"] * 2, ["ein Hun@@ d", "ein Hund"])]) == 2
    assert "1 pair(s), the first on line 2, have tokens that are scored as <unk>" in caplog.text
