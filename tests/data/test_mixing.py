"""Several corpora by weight, and noise that is new in each epoch."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from data_loading import epochs, load_data
from helpers import PAIRS, events, interrupted_fit, model_weights, small_run, write_lines
from torch.testing import assert_close

import nmt
from nmt.data.prepare import prepare
from nmt.io.m2 import annotate, format_m2
from nmt.train import loader

ENGLISH, GERMAN = map(list, zip(*PAIRS[:100], strict=True))


@pytest.fixture
def config(corpus, tmp_path):
    config = small_run(corpus, tmp_path / "run", max_steps=12, log_every=1, edit_weight=2)
    config.data.train = nmt.CorpusConfig(clean=write_lines(tmp_path / "clean", ENGLISH))
    config.data.train.noise.rare = 0
    config.data.valid = nmt.CorpusConfig(clean=write_lines(tmp_path / "valid", ["The baker paid."]))
    config.data.vocab_size, config.data.batch_tokens = 380, 700
    return config


def table(path, pairs, **options):
    return nmt.CorpusConfig(path=write_lines(path, ["\t".join(pair) for pair in pairs]), **options)


@pytest.mark.slow
def test_noise_is_new_in_each_epoch_and_the_same_with_workers(config, tmp_path, monkeypatch):
    first, second = epochs(config, tmp_path / "data", 2)
    assert sorted(right for _, right in first) == sorted(right for _, right in second) == sorted(ENGLISH)
    assert sum(wrong != right for wrong, right in first) > 70 and len({*first} & {*second}) < 10
    monkeypatch.setitem(loader._THREADS_PER_WORKER, "cpu", torch.get_num_threads())
    assert epochs(config, tmp_path / "data", 2) == [first, second]
    config.seed += 1
    monkeypatch.undo()
    assert len({*first} & {*epochs(config, tmp_path / "data", 1)[0]}) < 10


def test_rare_characters_are_the_same_on_both_sides(config, tmp_path):
    config.data.train.noise = nmt.NoiseConfig(rate=0, rare=0.5)
    (pairs,) = epochs(config, tmp_path / "data", 1)
    assert all(source == target for source, target in pairs) and 30 < sum(not one.isascii() for one, _ in pairs) < 60


def test_each_corpus_has_its_own_weight_and_transforms(config, tmp_path):
    real = [(text.lower(), text) for text in GERMAN[:10]]
    unchanged = [(text, text) for text in GERMAN[10:20]]
    config.data.train.weight = 0.25
    config.data.mix = {
        "real": table(tmp_path / "real", real + unchanged, weight=3, transforms=["skip_unchanged"]),
        "copies": table(tmp_path / "copies", PAIRS[20:30], transforms=["from_target"]),
        "unused": table(tmp_path / "unused", PAIRS[30:40], weight=0),
    }
    result = epochs(config, tmp_path / "data", 4)
    for pairs in result:
        exact = Counter(pair for pair in pairs if pair[1] in GERMAN)
        assert exact == Counter(real * 3 + [(text, text) for text in GERMAN[20:30]]) and len(pairs) == 25 + 40
    assert sorted(right for pairs in result for _, right in pairs if right in ENGLISH) == sorted(ENGLISH)


def test_clean_text_gets_the_errors_of_the_real_pairs(config, tmp_path):
    config.data.train.noise.rate = 0
    real = [(text.replace(" on ", " at "), text) for text, _ in PAIRS[100:200]]
    config.data.mix = {"real": table(tmp_path / "real", real, weight=0)}
    made = [pair for pair in epochs(config, tmp_path / "data", 1)[0] if pair[0] != pair[1]]
    assert len(made) > 20 and all(wrong == right.replace(" on ", " at ") for wrong, right in made)


def test_held_out_pairs_stay_real_and_are_in_no_other_corpus(config, tmp_path):
    real = [(text.lower(), text) for text in ENGLISH]
    config.data.mix = {"noisy": config.data.train}
    config.data.train, config.data.valid = table(tmp_path / "real", real, transforms=["noise"]), nmt.CorpusConfig()
    config.data.train.noise.rare = 0
    with load_data(config, tmp_path / "data") as (_, data):
        assert len(data.valid) == 5 and {*data.valid} < {*real}
    trained_on = {right for _, right in epochs(config, tmp_path / "data", 1)[0]}
    assert trained_on == {*ENGLISH} - {right for _, right in data.valid}


def test_no_correction_of_a_held_out_sentence_is_trained_on(config, tmp_path):
    blocks = [format_m2(annotate(text, [f"{text} {mark}" for mark in "!?"])) for text in ENGLISH]
    config.data.train, config.data.valid = (
        nmt.CorpusConfig(path=write_lines(tmp_path / "m2", blocks)),
        nmt.CorpusConfig(),
    )
    config.data.mix = {"copies": replace(config.data.train, transforms=["from_target"])}
    held_out = {source for source, _ in prepare(config.data, tmp_path / "data").valid}
    trained_on = {right[:-2] for _, right in epochs(config, tmp_path / "data", 1)[0]}
    assert len(held_out) > 5 and trained_on == {*ENGLISH} - held_out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clean": "m2"}, "is M2"),
        ({"path": "m2", "noise": nmt.NoiseConfig(rate=0.5)}, "has no effect"),
        ({"path": "m2", "transforms": ["nois"]}, "did you mean noise"),
        ({"path": "m2", "weight": 0}, "nothing to train on"),
    ],
)
def test_a_corpus_that_makes_no_sense_is_rejected(config, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "m2", [format_m2(annotate("a b", ["a c"]))])
    config.data.train = nmt.CorpusConfig(**options)
    with pytest.raises(nmt.UserError, match=message):
        nmt.fit(config)


def test_clean_text_that_is_held_out_gets_the_same_errors_in_every_run(config, tmp_path):
    config.data.valid, result = nmt.CorpusConfig(), []
    for config.seed in (1, 2):
        with load_data(config, tmp_path / "data") as (_, data):
            result.append(data.valid)
    assert result[0] == result[1] and any(wrong != right for wrong, right in result[0])


@pytest.mark.slow
def test_a_noisy_run_resumes_exactly_and_only_with_its_own_mixture(config, tmp_path):
    config.data.mix = {"real": table(tmp_path / "real", PAIRS[:30], weight=0.5)}
    whole = nmt.fit(config)
    config.out = str(tmp_path / "interrupted")
    interrupted_fit(config, after_updates=7)
    config.data.train.noise.rate /= 2
    with pytest.raises(nmt.UserError, match="noise"):
        nmt.fit(config)
    config.data.train.noise.rate *= 2
    resumed = nmt.fit(config)
    assert events(whole, "log") == events(resumed, "log") and events(whole, "log")[-1]["epoch"] > 1
    assert_close(model_weights(resumed), model_weights(whole), atol=0, rtol=0)
