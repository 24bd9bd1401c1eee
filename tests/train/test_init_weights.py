"""`init` loads what matches into a changed model, lists the rest, and refuses when little matches."""

import json
from dataclasses import replace

import pytest
import subclasses as ideas
import torch
from helpers import LSTM, UNSEEN, events, model_weights, small_run, small_run_keys
from pretrained import checkpoint, t5_small
from t5_memory import MemoryTransformer

import nmt
from nmt.formats.model_folder import load_spec

SOURCES = [source for source, _ in UNSEEN[:20]]


def keys(corpus, out, *more):
    return [*(key for key in small_run_keys(corpus, out) if not key.startswith("model.")), "train.max_steps=1", *more]


def frozen_run(corpus, out, init, model):
    config = replace(small_run(corpus, out, max_steps=1), init=str(init), model=model)
    config.optim.lr, config.data.vocab_size = 0.0, None
    return config


def options(folder):
    return json.loads((folder / "config.json").read_text())["model"]


def translate(folder):
    return nmt.Translator.load(folder, precision="fp32", allow_code=True).translate(SOURCES, max_output_length=12)


@pytest.mark.slow
@pytest.mark.parametrize("parent", ["ours", "t5", "bart"])
@pytest.mark.parametrize(
    ("model", "new"),
    [
        (ideas.GatedEncoder, "gate."),
        (MemoryTransformer, "gate, initial.*, controls.*, output.weight."),
        (ideas.Wrapped, "decoder.0.feed_forward.expand.shift, decoder.0.feed_forward.output.shift, decoder.1.shift."),
        (ideas.LoRA, "decoder.0.self_attention.query.parametrizations.weight.0.*."),
        (nmt.CustomConfig(nmt.Transformer, tied_output=False, shared_embeddings=False), None),
    ],
)
def test_an_extended_model_starts_as_its_parent(trained, short_corpus, tmp_path, caplog, parent, model, new):
    init = trained if parent == "ours" else checkpoint(parent)
    baseline = nmt.fit(frozen_run(short_corpus, tmp_path / "baseline", init, nmt.TransformerConfig()))
    assert "tensors" not in caplog.text
    out = nmt.fit(frozen_run(short_corpus, tmp_path / "idea", init, model))
    assert "Unused" not in caplog.text
    assert f"New tensors, which init does not have: {new}" in caplog.text if new else "New" not in caplog.text
    assert events(out, "valid")[0]["valid_loss"] == pytest.approx(events(baseline, "valid")[0]["valid_loss"], rel=1e-5)
    assert translate(out) == translate(baseline)


@pytest.mark.slow
def test_a_copy_head_and_a_layer_are_added_and_taken_away(trained, short_corpus, tmp_path, run, caplog):
    layers, before = options(trained)["decoder_layers"], model_weights(trained)
    run("train", *keys(short_corpus, "copy", f"init={trained}", "model.copy=true", "optim.lr=0"))
    assert "does not have: head.*." in caplog.text
    assert options(tmp_path / "copy")["copy"]
    plain = nmt.fit(frozen_run(short_corpus, tmp_path / "plain", trained, nmt.TransformerConfig()))
    losses = [events(out, "valid")[0]["valid_loss"] for out in (tmp_path / "copy", plain)]
    assert losses[0] < losses[1] + 0.02  # what a gate of 98% can cost
    run("train", *keys(short_corpus, "deep", "init=copy", f"model.decoder_layers={layers + 1}", "model.copy=false"))
    assert f"does not have: decoder.{layers}.*." in caplog.text
    assert "Unused tensors of init, which the model does not have: head.*." in caplog.text
    run("train", *keys(short_corpus, "kept", "init=copy", "model._target_=subclasses.GatedEncoder", "optim.lr=0"))
    after = model_weights(tmp_path / "kept")
    assert "head.gate.weight" in after and all(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.slow
def test_a_subclass_passes_on_its_options_and_resumes_without_init(trained_copy, short_corpus, tmp_path, run):
    target = "model._target_=subclasses.AppendsSlots"
    run("train", *keys(short_corpus, "a", f"init={trained_copy}", target, "model.slots=5"))
    run("train", *keys(short_corpus, "b", "init=a", target))
    run("train", *keys(short_corpus, "c", "init=a", "allow_code=true"))
    assert options(tmp_path / "a") == options(tmp_path / "b") == options(tmp_path / "c")
    assert options(tmp_path / "b")["slots"] == 5
    (trained_copy / "config.json").unlink()
    run("train", *keys(short_corpus, "a", f"init={trained_copy}", target, "model.slots=5"), "train.max_steps=2")
    assert events(tmp_path / "a", "valid")[-1]["step"] == 2


@pytest.mark.slow
def test_a_recipe_and_a_preset_apply_to_a_subclass(trained, short_corpus, tmp_path, run, caplog):
    target = "model._target_=subclasses.GatedEncoder"
    run("train", *keys(short_corpus, "gec", target, "recipe=gec", "model.width=16", "model.encoder_layers=1"))
    chosen = options(tmp_path / "gec")
    assert (chosen["copy"], chosen["source_word_dropout"], chosen["positions"]) == (True, 0.05, "distance")
    assert "do not apply" not in caplog.text
    assert "encoder_layers: 6" in run("train", target, "model=transformer_base", "--cfg", "job")
    run("train", *keys(short_corpus, "tuned", target, "recipe=gec", f"init={trained}"))
    assert "do not apply to init: model.copy=true." in caplog.text
    assert options(tmp_path / "tuned")["source_word_dropout"] == 0.05
    run("train", *keys(short_corpus, "plain", "recipe=gec", f"init={trained}"))
    assert "copy head is left out" in caplog.text and not options(tmp_path / "plain")["copy"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["model.width=48"], "little of init fits"),
        (["model._target_=subclasses.GatedEncoder", "model.width=48"], "is now 48, so little of init fits"),
        (["model._target_=subclasses.NoCache"], "little of init fits"),
        (["model.heads=1"], "are for model.heads="),
        (["model=lstm"], "another architecture (model=transformer)"),
        (["model=transformer_gec"], "another architecture"),
        (["model=transformer_base", "model._target_=subclasses.Unchanged"], "init takes the place of a preset"),
    ],
)
def test_a_model_that_init_does_not_fit_is_refused_before_the_data_is_read(
    trained, short_corpus, tmp_path, run, change, message
):
    assert message in run("train", *keys(short_corpus, "out", f"init={trained}", *change), fails=True)
    assert not (tmp_path / "out" / "prepared").exists()


@pytest.mark.slow
def test_the_config_of_a_changed_model_repeats_its_run(trained, short_corpus, tmp_path, run, caplog):
    run("train", *keys(short_corpus, "a", f"init={trained}", "model.activation=gelu"))
    assert "model.activation was relu, and is now gelu" in caplog.text
    run("train", "--config-dir", "a", "--config-name", "run", "out=b")
    assert options(tmp_path / "a") == options(tmp_path / "b")


@pytest.mark.slow
def test_an_lstm_gains_a_layer(short_corpus, tmp_path, caplog):
    parent = nmt.fit(replace(small_run(short_corpus, tmp_path / "parent", max_steps=1), model=LSTM))
    nmt.fit(frozen_run(short_corpus, tmp_path / "child", parent, replace(LSTM, encoder_layers=3)))
    assert "does not have: encoder.weight_ih_l2" in caplog.text


@pytest.mark.slow
def test_the_example_starts_as_t5_small_trains_on_two_ranks_and_decodes_in_int8(short_corpus, tmp_path, run):
    prefix, t5 = "translate English to German: ", t5_small()
    arguments = keys(short_corpus, "out", f"init={t5}", "model._target_=t5_memory.MemoryTransformer", "devices=2")
    run("train", *arguments, f"data.train.tag={prefix}", f"data.valid.tag={prefix}", "train.valid_metric=loss")
    start, end = events(tmp_path / "out", "valid")
    sources, references = ((short_corpus / f"valid.{side}").read_text().splitlines() for side in ("en", "de"))
    outputs = nmt.Translator.load(t5, precision="fp32").translate(sources, beam=1, source_prefix=prefix)
    assert start["bleu"] == pytest.approx(nmt.score(outputs, references)["bleu"])
    assert end["valid_loss"] < start["valid_loss"] and events(tmp_path / "out", "log")[0]["extra_loss"] > 0
    assert model_weights(tmp_path / "out")["gate"].any() and load_spec(tmp_path / "out", True).config.base.norm == "rms"
    translator = nmt.Translator.load(tmp_path / "out", precision="int8", allow_code=True)
    assert translator.translate(["A dog runs."]) == ["Ein Hund läuft."]
