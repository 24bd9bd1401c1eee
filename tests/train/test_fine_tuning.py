"""Fine-tuning is safe by default, and validation is honest."""

import json
import random
from dataclasses import replace

import pytest
from helpers import LSTM, PAIRS, UNSEEN, events, model_weights, small_run, small_run_keys, write_lines
from sacrebleu import corpus_bleu
from torch.testing import assert_close

import nmt
from nmt.data.prepare import prepare
from nmt.train.validation import ValidationResult, Validator


def aligned(stem, pairs, **keys):
    src, tgt = (write_lines(stem.with_suffix(f".{side}"), [pair[side] for pair in pairs]) for side in (0, 1))
    return nmt.CorpusConfig(src=src, tgt=tgt, **keys)


def tuning(parent, corpus, out, **loop):
    return replace(small_run(corpus, out, **loop), init=str(parent), model=nmt.TransformerConfig(dropout=0))


def test_the_default_rate_forgets_far_less_and_a_named_set_shows_it(trained, corpus, tmp_path, caplog):
    other_domain = [(source, " ".join(reversed(target.split()))) for source, target in PAIRS[:120]]
    kept = {}
    for rate in (None, 0.004):
        config = tuning(trained, corpus, tmp_path / str(rate), max_steps=10, log_every=1, valid_metric="loss")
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


def test_step_zero_can_be_the_best(trained, corpus, tmp_path, caplog):
    config = tuning(trained, corpus, tmp_path, max_steps=6, valid_every=2, keep_checkpoints=1)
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
    config = tuning(trained, short_corpus, tmp_path, max_steps=2)
    config.data.valid = nmt.CorpusConfig() if is_held_out else config.data.valid
    assert [event["step"] for event in events(nmt.fit(config), "valid") if event["best"]][-1] == best


def test_validating_step_zero_takes_nothing_from_a_budget_in_minutes(trained, short_corpus, tmp_path):
    assert events(nmt.fit(tuning(trained, short_corpus, tmp_path, max_minutes=1e-5)), "log")[0]["step"] == 1


def test_a_key_that_is_given_counts_though_it_is_the_default(short_corpus, tmp_path, run):
    parent = nmt.fit(replace(small_run(short_corpus, tmp_path / "parent", max_steps=1), model=LSTM))
    keys = [key for key in small_run_keys(short_corpus, "") if not key.startswith(("model.", "out="))]
    keys += [f"init={parent}", "train.max_steps=1"]
    for out, given, dropout in [("a", [], 0.2), ("b", ["model.dropout=0.1"], 0.1)]:
        run("train", *keys, *given, f"out={out}")
        assert json.loads((tmp_path / out / "config.json").read_text())["model"]["dropout"] == dropout
    keys[-2] = f"init={nmt.fit(small_run(short_corpus, tmp_path / 'narrow', max_steps=1))}"
    assert "model.width=16" in run("train", *keys, "model.width=256", "out=c", fails=True)


def test_chinese_is_validated_by_its_own_tokenizer(trained, corpus, tmp_path, monkeypatch):
    references, outputs = (
        ["我今天很喜欢这只黑色的狗。", "她们在雪地里玩了一整天。"],
        ["我今天很喜欢那只黑色的狗。", "她们在雪地里玩。"],
    )
    monkeypatch.setattr("nmt.train.validation._SetValidator._translate", lambda *_: outputs)
    config = small_run(corpus, tmp_path / "run", max_steps=1)
    config.data.valid = aligned(tmp_path / "zh", list(zip(["One dog.", "Two girls."], references, strict=True)))
    config.data.valid_sets = {"de": aligned(tmp_path / "de", PAIRS[:2]), "zh": config.data.valid}
    [event] = events(nmt.fit(config), "valid")
    assert event["bleu"] == event["zh/bleu"] == corpus_bleu(outputs, [references], tokenize="zh").score > 50


def trained_on(data):
    sides = [(data.tokenizers.source, data.source), (data.tokenizers.target, data.target)]
    return list(zip(*(one.decode(text.lists(text.offsets.argsort()[:-1])) for one, text in sides), strict=True))


@pytest.mark.parametrize("seed", range(6))
def test_no_held_out_source_is_trained_on(tmp_path, seed):
    rng = random.Random(seed)
    distinct, repeats = [(200, 3), (10, 100), (2, 40), (300, 1), (60, 8), (200, 2)][seed]
    pairs = PAIRS[:distinct] * repeats
    if seed > 2:  # one very frequent sentence, other translations, and other letter case
        pairs += [("Thank you.", "Danke.")] * 400 + [(source.upper(), "Anders.") for source, _ in PAIRS[:distinct]]
    rng.shuffle(pairs)
    config = nmt.DataConfig(train=aligned(tmp_path / "train", pairs), vocab_size=350)
    config.mix = {"back": aligned(tmp_path / "back", [pair[::-1] for pair in pairs])}
    data = prepare(config, tmp_path / "prepared")
    held_out, training = {source.lower() for source, _ in data.valid}, trained_on(data)
    assert held_out and held_out.isdisjoint(text.lower() for pair in training for text in pair)
    assert training[: data.sizes["data.train"]] == [pair for pair in pairs if pair[0].lower() not in held_out]
    assert data.sizes["data.train"] >= len(pairs) * (0.9 if distinct > 2 else 0.5)


def test_a_given_validation_set_that_is_trained_on_is_a_warning(tmp_path, caplog):
    train = aligned(tmp_path / "train", PAIRS[:100])
    prepare(nmt.DataConfig(train=train, valid=aligned(tmp_path / "apart", PAIRS[100:120])), tmp_path / "a")
    assert "also trained on" not in caplog.text
    prepare(nmt.DataConfig(train=train, valid=aligned(tmp_path / "half", PAIRS[90:110])), tmp_path / "b")
    assert "50% of the sources of data.valid are also trained on" in caplog.text


@pytest.mark.parametrize(("long", "level"), [(97, "WARNING"), (1, "INFO")])
def test_losing_many_pairs_to_max_length_is_a_warning(tmp_path, caplog, long, level):
    pairs = [(source * 30, target) for source, target in PAIRS[:long]] + PAIRS[long:100]
    config = nmt.DataConfig(train=aligned(tmp_path / "train", pairs), valid=aligned(tmp_path / "valid", UNSEEN))
    prepare(replace(config, max_length=100), tmp_path / "prepared")
    assert [one.levelname for one in caplog.records if f"Skipped {long} training" in one.message] == [level]
