"""Fine-tuning with `init`: its default learning rate, its validation at step 0, and its options."""

import json
from dataclasses import replace

import pytest
from helpers import LSTM, PAIRS, UNSEEN, events, model_weights, small_run, small_run_keys, write_lines
from sacrebleu import corpus_bleu
from torch.testing import assert_close

import nmt
from nmt.train.validation import ValidationResult, Validator


def aligned(stem, pairs, **keys):
    src, tgt = (write_lines(stem.with_suffix(f".{side}"), [pair[side] for pair in pairs]) for side in (0, 1))
    return nmt.CorpusConfig(src=src, tgt=tgt, **keys)


def fine_tuning_run(parent, corpus, out, **loop):
    return replace(small_run(corpus, out, **loop), init=str(parent), model=nmt.TransformerConfig(dropout=0))


@pytest.mark.slow
def test_the_default_rate_forgets_far_less_and_an_extra_validation_set_shows_it(trained, corpus, tmp_path, caplog):
    other_domain = [(source, " ".join(reversed(target.split()))) for source, target in PAIRS[:120]]
    kept = {}
    for rate in (None, 0.004):
        config = fine_tuning_run(trained, corpus, tmp_path / str(rate), max_steps=10, log_every=1, valid_metric="loss")
        config.data.train, config.data.valid = aligned(tmp_path / "new", other_domain), nmt.CorpusConfig()
        config.data.valid_sets, config.optim.lr = {"old": aligned(tmp_path / "old", UNSEEN)}, rate
        start, end = events(nmt.fit(config), "valid")
        assert start["step"] == 0 and end["valid_loss"] < start["valid_loss"]
        kept[rate] = end["old/bleu"]
        for event, model in ((start, trained), (end, config.out)):
            outputs = nmt.Translator.load(model, precision="fp32").translate([one for one, _ in UNSEEN], beam=1)
            assert event["old/bleu"] == pytest.approx(corpus_bleu(outputs, [[one for _, one in UNSEEN]]).score)
        assert f"On old: BLEU {end['old/bleu']:.2f}, against BLEU {start['old/bleu']:.2f} at step 0." in caplog.text
    assert max(event["lr"] for event in events(tmp_path / "None", "log")) == pytest.approx(0.0004)
    assert kept[None] > kept[0.004] + 10


@pytest.mark.slow
def test_step_zero_can_be_the_best(trained, corpus, tmp_path, caplog):
    config = fine_tuning_run(trained, corpus, tmp_path, max_steps=6, valid_every=2, keep_checkpoints=1)
    config.optim.lr = 0.05
    assert [event["best"] for event in events(nmt.fit(config), "valid")] == [True, False, False, False]
    assert "No step did better than init" in caplog.text
    assert_close(model_weights(tmp_path), model_weights(trained), rtol=0, atol=0)


@pytest.mark.parametrize(("is_held_out", "bleu", "best"), [(True, 17, 2), (True, 11, 0), (False, 17, 0)])
def test_on_a_few_held_out_pairs_the_loss_decides_a_close_call_with_step_zero(
    trained, short_corpus, tmp_path, monkeypatch, is_held_out, bleu, best
):
    results = iter([ValidationResult(5.0, 18.7), ValidationResult(4.0, bleu)])
    monkeypatch.setattr(Validator, "__call__", lambda *_: next(results))
    config = fine_tuning_run(trained, short_corpus, tmp_path, max_steps=2)
    config.data.valid = nmt.CorpusConfig() if is_held_out else config.data.valid
    assert [event["step"] for event in events(nmt.fit(config), "valid") if event["best"]][-1] == best


def test_validating_step_zero_takes_nothing_from_a_budget_in_minutes(trained, short_corpus, tmp_path):
    assert events(nmt.fit(fine_tuning_run(trained, short_corpus, tmp_path, max_minutes=1e-5)), "log")[0]["step"] == 1


@pytest.mark.slow
def test_an_explicit_option_counts_though_it_is_the_default(short_corpus, tmp_path, run):
    parent = nmt.fit(replace(small_run(short_corpus, tmp_path / "parent", max_steps=1), model=LSTM))
    keys = [key for key in small_run_keys(short_corpus, "") if not key.startswith(("model.", "out="))]
    keys += [f"init={parent}", "train.max_steps=1"]
    for out, overrides, dropout in [("a", [], 0.2), ("b", ["model.dropout=0.1"], 0.1)]:
        run("train", *keys, *overrides, f"out={out}")
        assert json.loads((tmp_path / out / "config.json").read_text())["model"]["dropout"] == dropout
    keys[-2] = f"init={nmt.fit(small_run(short_corpus, tmp_path / 'narrow', max_steps=1))}"
    assert "model.width was 16" in run("train", *keys, "model.width=256", "out=c", fails=True)


def test_chinese_is_validated_by_its_own_tokenizer(trained, corpus, tmp_path, monkeypatch):
    references, outputs = (
        ["我今天很喜欢这只黑色的狗。", "她们在雪地里玩了一整天。"],
        ["我今天很喜欢那只黑色的狗。", "她们在雪地里玩。"],
    )
    hypotheses = [nmt.Hypothesis(text, 0.0, ()) for text in outputs]
    monkeypatch.setattr("nmt.train.validation._SetValidator._translate", lambda *_: hypotheses)
    config = small_run(corpus, tmp_path / "run", max_steps=1)
    config.data.valid = aligned(tmp_path / "zh", list(zip(["One dog.", "Two girls."], references, strict=True)))
    config.data.valid_sets = {"de": aligned(tmp_path / "de", PAIRS[:2]), "zh": config.data.valid}
    [event] = events(nmt.fit(config), "valid")
    assert event["bleu"] == event["zh/bleu"] == corpus_bleu(outputs, [references], tokenize="zh").score > 50
