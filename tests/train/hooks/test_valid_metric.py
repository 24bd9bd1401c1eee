"""`train.valid_metric`, with a user's function or an error rate."""

import math
import sys
from functools import partial

import pytest
import torch
import yaml
from helpers import PAIRS, events, small_run_keys
from sacrebleu import corpus_ter
from user_hooks import quick_run

import nmt
from nmt.train.hooks.metric import call_metric, resolve_metric
from nmt.train.run.best_model import saved_entry, score_table
from nmt.train.run.folder import RunFolder

slow = pytest.mark.slow


@pytest.fixture
def config(short_corpus, trained, tmp_path):
    return partial(quick_run, short_corpus, trained, tmp_path / "out", valid_every=1)


def scripted(*scores):
    remaining = iter(scores)

    def mine(hypotheses, references):
        if isinstance(score := next(remaining), Exception):
            raise score
        return score

    return mine


def best_step(out):
    return saved_entry(RunFolder(out))["step"]


@slow
@pytest.mark.parametrize(("lower", "expected"), [(False, [1, 1, 0, 1, 0, 0]), (True, [1, 1, 1, 0, 0])])
def test_it_selects_the_best_and_drives_patience(config, lower, expected):
    metric = scripted(math.nan, 0.5, torch.tensor(0.25), 0.75, math.inf, 0.5)
    out = nmt.fit(config(max_steps=20, patience=2, valid_metric=metric, lower_is_better=lower))
    found = events(out, "valid")
    assert [event["best"] for event in found] == expected and best_step(out) == len(expected) - 2
    assert [event["mine"] for event in found[:4]] == [None, 0.5, 0.25, 0.75]
    assert score_table({"a": out}).split()[4::5] == ["mine", "0.25" if lower else "0.75"]


@slow
def test_an_error_rate_is_minimized(trained, corpus, tmp_path):
    run = quick_run(corpus, trained, tmp_path, max_steps=2, valid_metric="ter", valid_samples=30)
    run.init, run.model, run.data.tokenizer, run.optim.lr = str(trained), "transformer_small", None, 0.1
    first, last = events(nmt.fit(run), "valid")
    outputs, references = ([one[key] for one in first["samples"]] for key in ("output", "reference"))
    assert first["ter"] == corpus_ter(outputs, [references]).score < last["ter"] and best_step(tmp_path) == 0


@slow
@pytest.mark.parametrize(("result", "error"), [(KeyError("mine"), KeyError), ("0.5", nmt.UserError)])
def test_a_failing_metric_loses_no_training(config, result, error):
    with pytest.raises(error, match="mine"):
        nmt.fit(config(max_steps=2, valid_metric=scripted(1, result)))
    out = nmt.fit(config(max_steps=2, valid_metric=scripted(2)))
    assert [(event["step"], event["mine"]) for event in events(out, "valid")] == [(1, 1), (2, 2)]


@slow
def test_scores_of_another_function_are_not_compared(config, caplog):
    nmt.fit(config(max_steps=1, valid_metric=lambda hypotheses, references: 100))
    with pytest.raises(nmt.UserError, match=r"train.valid_metric was metric \(code"):
        nmt.fit(config(max_steps=1, valid_metric=lambda hypotheses, references: 1))
    out = nmt.fit(config(max_steps=2, valid_metric=lambda hypotheses, references: 1))
    first, second = events(out, "valid")
    assert second["valid_loss"] < first["valid_loss"] and best_step(out) == 2
    assert "with changes: train.max_steps was 1, and is now 2; train.valid_metric was" in caplog.text


@slow
def test_the_command_line_names_a_function_that_the_model_does_not_need(run, short_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_scores.py").write_text("def Size(hypotheses, references):\n    return len(references)\n")
    (tmp_path / "more.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in PAIRS[:3]))
    keys = ["train.valid_metric=my_scores.Size", "train.lower_is_better=true", "data.valid_sets.more.path=more.tsv"]
    run("train", *small_run_keys(short_corpus, "out"), *keys, "train.max_steps=1")
    [event] = events("out", "valid")
    assert (event["Size"], event["more/Size"]) == (8, 3)
    assert yaml.safe_load((tmp_path / "out/run.yaml").read_text())["train"]["valid_metric"] == "my_scores.Size"
    run("train", "--config-dir", "out", "--config-name", "run")
    (tmp_path / "my_scores.py").unlink()
    del sys.modules["my_scores"]
    assert nmt.Translator.load("out", devices="cpu").translate(["The"], max_output_length=2)


def bleu(references, hypotheses, order=1):
    return hypotheses == ["h"] and references == ["r"]


class Comet:
    def __call__(self, sources, hypotheses, references):
        return (sources, hypotheses, references) == (["s"], ["h"], ["r"])


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (bleu, "custom_bleu"),
        (partial(bleu, order=2), "custom_bleu"),
        (Comet(), "Comet"),
        (lambda a, b, c: (a, b, c) == (["h"], ["r"], ["s"]), "metric"),
        (lambda a, b, sources=None: sources == ["s"], "metric"),
        (lambda a, b, order=4: order == 4, "metric"),
        (lambda references, predictions: (references, predictions) == (["r"], ["h"]), "metric"),
        (lambda sources, hyps, refs, /: (sources, hyps, refs) == (["s"], ["h"], ["r"]), "metric"),
        (lambda src, hypotheses, references: (src, hypotheses, references) == (["s"], ["h"], ["r"]), "metric"),
        (lambda y_true, other: (y_true, other) == (["r"], ["h"]), "metric"),
        (lambda src, mt: (src, mt) == (["s"], ["h"]), "metric"),
        (lambda a, b, labels=None, source="en": (a, b, labels, source) == (["h"], ["r"], None, "en"), "metric"),
        (lambda *, references=None, predictions=None: (references, predictions) == (["r"], ["h"]), "metric"),
        (lambda *lists: lists == (["h"], ["r"]), "metric"),
        (type("chrf", (Comet,), {})(), "custom_chrf"),
        (type("precision", (Comet,), {})(), "custom_precision"),
    ],
)
def test_a_function_gets_what_it_asks_for(function, name):
    assert resolve_metric(nmt.LoopConfig(valid_metric=function))[1].name == name
    assert call_metric(function, name, ["h", "x"], ["r", " "], ["s", "y"]) == 1


def test_a_closure_is_known_by_its_constants():
    def make(weight, calls=0):
        def score(hypotheses, references):
            nonlocal calls
            calls += 1
            return weight

        return resolve_metric(nmt.LoopConfig(valid_metric=score))[1].digest

    assert make(1.0) == make(1.0, calls=5) != make(100.0)


def test_a_partial_function_is_known_by_its_arguments():
    digests = [resolve_metric(nmt.LoopConfig(valid_metric=partial(bleu, order=n)))[1].digest for n in (2, 2, 3)]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"valid_metric": "blue"}, "did you mean bleu"),
        ({"valid_metric": "absent.f"}, "cannot import the metric absent.f: it is named as module.function"),
        ({"valid_metric": "script.<lambda>"}, "pass it in Python"),
        ({"valid_metric": "math.pi"}, "must be a function"),
        ({"valid_metric": Comet}, "must be a function"),
        ({"valid_metric": len}, r"must take \(hypotheses, references\)"),
        ({"valid_metric": 5}, "unknown train.valid_metric '5'"),
        ({"lower_is_better": True}, "a higher bleu is better"),
    ],
)
def test_a_mistake_is_found_before_the_data_is_read(tmp_path, options, message):
    config = nmt.TrainConfig(out=tmp_path)
    vars(config.train).update(options)
    with pytest.raises(nmt.UserError, match=message):
        nmt.fit(config)
