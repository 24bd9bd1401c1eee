"""A run records how it was made, and a rerun's changes are applied or rejected."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from helpers import LSTM, events, interrupted_fit, small_run, small_run_keys, snapshot, write_lines

import nmt
from nmt.train.fit import fit_job
from nmt.train.run.best_model import score_table
from nmt.train.validation import ValidationResult, Validator


def starts(folder):
    return [json.loads(line) for line in Path(folder, "provenance.jsonl").read_text().splitlines()]


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.mark.slow
def test_run_yaml_repeats_the_run_from_any_directory(short_corpus, tmp_path, run, monkeypatch):
    shutil.copytree(short_corpus, "text")
    keys = [*small_run_keys(Path("text"), "first"), "train.max_steps=3", "data.train.tag=no", "data.valid.tag=no"]
    run("train", *keys, "seed=7")
    written = yaml.safe_load((tmp_path / "first/run.yaml").read_text())
    assert (written["optim"]["lr"], written["data"]["batch_tokens"]) == (0.004, 512)
    [start] = starts("first")
    assert start["command"].endswith(" ".join([*keys, "seed=7"])) and start["directory"] == str(tmp_path)
    assert start["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    monkeypatch.setattr("nmt.train.plan.default_batch_tokens", lambda tokens: 77)
    monkeypatch.chdir(tmp_path / "text")
    run("train", "--config-dir", "../first", "--config-name", "run", "out=second")
    assert weights("second") == weights("../first") and events("second") == events("../first")


@pytest.mark.slow
def test_run_yaml_repeats_a_fine_tuning_from_python(short_corpus, tmp_path, run):
    parent = nmt.fit(replace(small_run(short_corpus, "parent", max_steps=1), model=LSTM))
    nmt.fit(replace(small_run(short_corpus, "first", max_steps=3), init="parent", model="transformer_small"))
    run("train", "--config-dir", "first", "--config-name", "run", "out=second")
    assert weights("second") == weights("first") != weights(parent)


def test_the_log_and_the_record_cover_each_start(short_corpus, tmp_path, monkeypatch):
    interrupted_fit(config := small_run(short_corpus, tmp_path, max_steps=4), after_updates=2)
    config.optim.lr = 0.001
    nmt.fit(config)
    assert [(one["checkpoint"], one["changes"]) for one in starts(tmp_path)] == [
        (None, None),
        ("step-2.safetensors", "optim.lr was 0.004, and is now 0.001"),
    ]
    config.train.max_steps = 6
    monkeypatch.setattr("nmt.train.updater.Updater.update", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        nmt.fit(config)
    text = (tmp_path / "nmt-train.log").read_text()
    lines = ["Training SentencePiece", "Stopped and saved", "step 2, with changes", "best model", "ZeroDivisionError"]
    assert [text.index(line) for line in lines] == sorted(map(text.index, lines))


@pytest.mark.slow
def test_several_ranks_log_each_line_once(short_corpus, tmp_path):
    text = (nmt.fit(replace(small_run(short_corpus, tmp_path, max_steps=1), devices=2)) / "nmt-train.log").read_text()
    assert [text.count(line) for line in ("Training SentencePiece", "2 cpu rank", "best model")] == [1, 1, 1]


def test_a_run_yaml_of_the_users_own_survives_a_resume(short_corpus, tmp_path, caplog):
    nmt.fit(small_run(short_corpus, tmp_path, max_steps=1))
    (tmp_path / "run.yaml").write_text("seed: 1\n")
    nmt.fit(small_run(short_corpus, tmp_path, max_steps=2))
    assert (tmp_path / "run.yaml").read_text() == "seed: 1\n" and "did not write" in caplog.text


def test_a_finished_run_rejects_what_it_cannot_apply(short_corpus, tmp_path, caplog):
    nmt.fit(config := small_run(short_corpus, tmp_path, max_steps=2))
    before = snapshot(tmp_path)
    for changes, message in [
        ({"optim": nmt.AdamConfig(lr=0.1)}, "optim.lr was 0.004, and is now 0.1"),
        ({"optim": nmt.AdamConfig(weight_decay=0.1)}, "optim.weight_decay was 0.0"),
        ({"model": replace(config.model, dropout=0.3)}, "model.dropout was 0.1"),
        ({"train": nmt.LoopConfig(max_steps=1)}, "train.max_steps was 2, and is now 1"),
        ({"train": nmt.LoopConfig(max_steps=2, valid_metric="loss")}, "train.valid_metric was bleu"),
        ({"source_lang": "en"}, "source_lang was unset"),
        ({"data": replace(config.data, valid_sets={"more": config.data.valid})}, "data.valid_sets was unset"),
    ]:
        with pytest.raises(nmt.UserError, match=f"has finished, with other settings: {message}"):
            nmt.fit(replace(config, **changes))
    nmt.fit(replace(config, devices=2, train=nmt.LoopConfig(max_steps=2, log_every=1, micro_batch_tokens=99)))
    assert "already finished" in caplog.text and snapshot(tmp_path) == before
    nmt.fit(replace(config, source_lang="en", optim=nmt.AdamConfig(lr=0.0), train=nmt.LoopConfig(max_steps=3)))
    assert events(tmp_path, "log")[-1]["lr"] == 0
    assert json.loads((tmp_path / "config.json").read_text())["source_lang"] == "en"


def test_a_lower_budget_ends_a_run_but_applies_no_other_rate(short_corpus, tmp_path):
    interrupted_fit(config := small_run(short_corpus, tmp_path, max_steps=9), after_updates=3)
    config.train.max_steps = 2
    with pytest.raises(nmt.UserError, match=r"optim\.lr was"):
        nmt.fit(replace(config, optim=nmt.AdamConfig(lr=0.1)))
    assert [event["step"] for event in events(nmt.fit(config), "valid")] == [3]


@pytest.mark.slow
def test_init_is_identified_by_its_weights(short_corpus, tmp_path, caplog):
    a, b = (nmt.fit(small_run(short_corpus, tmp_path / name / "model", max_steps=len(name))) for name in ("a", "bb"))
    interrupted_fit(config := replace(small_run(short_corpus, tmp_path / "x", max_steps=3), init=str(a)), 1)
    for other in (b, tmp_path / "typo/model"):
        with pytest.raises(nmt.UserError, match=f"init was {a}, and is now {other}"):
            nmt.fit(replace(config, init=str(other)))
    moved = shutil.copytree(a, tmp_path / "renamed")
    nmt.fit(small_run(short_corpus, a, max_steps=20))
    nmt.fit(config)
    assert "has changed since this run began" in caplog.text
    with pytest.raises(nmt.UserError, match="has other weights than when the run began"):
        nmt.fit(config)
    before = weights(config.out)
    Path(config.out, "model.safetensors").unlink()
    with pytest.raises(nmt.UserError, match="has other weights"):
        nmt.fit(config)
    assert weights(config.out) == before  # restored all the same
    nmt.fit(replace(config, init=str(moved)))
    assert "already finished" in caplog.text


def test_vectors_are_identified_by_their_checksum(short_corpus, tmp_path):
    config = small_run(short_corpus, tmp_path / "run", max_steps=1)
    for name in "12":
        (tmp_path / name).mkdir()
        write_lines(tmp_path / name / "vectors", ["The" + f" {name}" * 16])
    nmt.fit(replace(config, vectors=nmt.VectorsConfig(src=str(tmp_path / "1/vectors"))))
    with pytest.raises(nmt.UserError, match=r"vectors\.src was .*1/vectors, and is now .*2/vectors"):
        nmt.fit(replace(config, vectors=nmt.VectorsConfig(src=str(tmp_path / "2/vectors"))))


def test_a_sweeps_jobs_prepare_their_data_once_where_it_is_the_same(short_corpus, tmp_path, caplog):
    config, outs = small_run(short_corpus, "", max_steps=1), {name: tmp_path / name for name in ("a", "b", "other")}
    config.data.valid_sets = {"news": config.data.valid}
    for name, out in outs.items():
        data = replace(config.data, vocab_size=400 if name == "other" else 500)
        fit_job(replace(config, out=str(out), data=data), siblings=[one for one in outs.values() if one != out])
    assert caplog.text.count("Training SentencePiece") == 2 and weights(outs["a"]) == weights(outs["b"])
    head, *rows = (line.split() for line in score_table(outs).splitlines())
    assert head == ["job", "step", "loss", "BLEU", "news", "BLEU"]
    for row, (name, out) in zip(rows, outs.items(), strict=True):
        [event] = events(out, "valid")
        assert row == [name, "1", f"{event['valid_loss']:.3f}", *[f"{event['bleu']:.2f}"] * 2]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(short_corpus, tmp_path, mode):
    with mode():
        inside = nmt.fit(small_run(short_corpus, tmp_path / "inside", max_steps=2))
        assert not torch.is_grad_enabled()
    assert weights(inside) == weights(nmt.fit(small_run(short_corpus, tmp_path / "plain", max_steps=2)))


MODEL = '''
import parts
from memory_model import MemoryModel
from torch import tanh as activation

import nmt

try:
    from .parts import SCALE
except ImportError:
    from parts import SCALE

UNUSED = 1
IS_SHARP = False
SHIFT = 0.25
if IS_SHARP:
    POWER = 3
else:
    POWER = 1


def squash(hidden):
    return activation(parts.clip(hidden) ** POWER) * SCALE


class Mine(MemoryModel):
    """A model."""

    SHIFT = SHIFT

    def decode(self, *arguments):
        UNUSED = super().decode(*arguments)
        return nmt.Decoded(squash(UNUSED.hidden))


def main():
    return nmt.LoopConfig(max_steps=4)
'''
PARTS = "SCALE = 1.0\ndef clip(x):\n    return x.clamp(-5, 5)\ndef other():\n    return 1\n"


@pytest.fixture
def custom_model(short_corpus, tmp_path, monkeypatch):
    """A trained run of a class in two files, and a function that edits them, as if between two processes."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(old="", new=""):
        for name, text in {"mine": MODEL, "parts": PARTS}.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)

    edit()
    config = replace(
        small_run(short_corpus, tmp_path / "run", max_steps=1), model=nmt.CustomConfig("mine.Mine", width=8)
    )
    yield config, nmt.fit(config), edit
    edit()


def test_changed_code_warns_on_loading_and_resumes_only_if_asked(custom_model, caplog):
    config, folder, edit = custom_model
    config.train.max_steps = 2
    for change in [
        ("squash(UNUSED.hidden)", "UNUSED.hidden"),
        ("* SCALE", "/ SCALE"),
        ("1.0", "2.0"),
        ("-5", "-44"),
        ("tanh as", "sigmoid as"),
        ("= False", "= True"),
        ("0.25", "0.5"),
    ]:
        edit(*change), caplog.clear()
        nmt.Translator.load(folder, allow_code=True).close()
        assert caplog.text.count("The code of Mine has changed") == 1
        with pytest.raises(nmt.UserError, match=r"code of mine\.Mine has changed.*allow_changed_code=true"):
            nmt.fit(config)


@pytest.mark.parametrize("is_better", [False, True])
def test_a_model_takes_the_new_codes_digest_only_with_new_weights(custom_model, caplog, monkeypatch, is_better):
    config, folder, edit = custom_model
    config.train.max_steps, before = 2, weights(folder)
    edit("* SCALE", "/ SCALE")
    monkeypatch.setattr(Validator, "__call__", lambda *_: ValidationResult(1.0, 99 if is_better else -1))
    nmt.fit(replace(config, allow_changed_code=True))
    nmt.Translator.load(nmt.fit(config), allow_code=True).close()
    assert len({start["code_digest"] for start in starts(folder)}) == 2
    assert {weights(folder) == before, "earlier code" in caplog.text, "has changed" in caplog.text} == {not is_better}


def test_code_that_the_model_does_not_use_may_change(custom_model, caplog):
    config, folder, edit = custom_model
    for change in [
        ("max_steps=4", "max_steps=40"),
        ("A model.", "The best model yet."),
        ("* SCALE", "* (SCALE)  # a comment"),
        ("UNUSED = 1", "UNUSED = 22"),
        ("return 1", "return 22"),
    ]:
        edit(*change)
        nmt.Translator.load(nmt.fit(config), allow_code=True).close()
    assert "has changed" not in caplog.text and starts(folder)[0]["code_digest"]
