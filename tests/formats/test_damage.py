"""A damaged file in a run's folder is named in the error, and causes no further damage."""

import copy
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import PAIRS, interrupted_fit, model_weights, small_run, snapshot
from torch.testing import assert_close

import nmt
from nmt.data import prepare
from nmt.models.weights import distinct_weights
from nmt.train.run.folder import RunFolder
from nmt.train.updater import Updater
from nmt.train.validation import ValidationResult, Validator


def zero(path, start=None, size=4096):
    content = bytearray(path.read_bytes())
    start = len(content) // 2 if start is None else start
    content[start : start + size] = bytes(len(content[start : start + size]))
    path.write_bytes(content)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def scripted(monkeypatch):
    """Validations give these BLEU scores in turn. Returns the list of the weights that they saw."""

    def script(*scores):
        seen, scores = [], iter(scores)

        def validate(self, model, *_):
            seen.append(copy.deepcopy(distinct_weights(model)))
            return ValidationResult(1.0, next(scores))

        monkeypatch.setattr(Validator, "__call__", validate)
        return seen

    return script


def test_a_damaged_checkpoint_is_named_and_the_model_stays(short_corpus, tmp_path):
    nmt.fit(config := small_run(short_corpus, tmp_path, max_steps=4, valid_every=2))
    zero(tmp_path / "checkpoints/step-4.safetensors")
    before = snapshot(tmp_path)
    with pytest.raises(nmt.UserError, match=r"step-4.safetensors is damaged.*delete it"):
        nmt.fit(config)
    assert snapshot(tmp_path) == before


def test_a_better_model_outlives_its_checkpoint(short_corpus, tmp_path, scripted, caplog):
    seen = scripted(1, 9, 5, 6, 10)
    nmt.fit(config := small_run(short_corpus, tmp_path, max_steps=4, valid_every=2))
    (tmp_path / "checkpoints/step-4.safetensors").unlink()
    config.optim.lr, config.train.max_steps = 0.1, 6
    assert_same(model_weights(nmt.fit(config)), seen[1])
    assert caplog.messages[-1].endswith("best model: step 4, BLEU 9.00.")
    config.train.max_steps = 8
    assert_same(model_weights(nmt.fit(config)), seen[4])


@pytest.mark.parametrize("corrupt", [zero, Path.unlink, lambda path: os.truncate(path, 500)])
@pytest.mark.parametrize("steps", [6, 8])
def test_a_damaged_model_is_restored_from_its_checkpoint(short_corpus, tmp_path, scripted, caplog, corrupt, steps):
    seen = scripted(9, 1, 2, 3)
    nmt.fit(config := small_run(short_corpus, tmp_path, max_steps=6, valid_every=2, keep_checkpoints=1))
    corrupt(tmp_path / "model.safetensors")
    with pytest.raises(nmt.UserError, match=r"model\.safetensors is (damaged|missing)"):
        nmt.Translator.load(tmp_path)
    config.train.max_steps = steps
    assert_same(model_weights(nmt.fit(config)), seen[0])
    assert f"{tmp_path}/model.safetensors is" in caplog.text


def test_without_its_checkpoint_the_next_best_model_is_restored(short_corpus, tmp_path, scripted, caplog):
    seen = scripted(9, 5, 2)
    nmt.fit(config := small_run(short_corpus, tmp_path, max_steps=6, valid_every=2))
    zero(tmp_path / "model.safetensors"), zero(tmp_path / "checkpoints/step-2.safetensors")
    assert_same(model_weights(nmt.fit(config)), seen[1])
    assert "step-2.safetensors is damaged" in caplog.text


@pytest.mark.parametrize("names", [["config.json"], ["config.json", "model.safetensors", "tokenizer.model"]])
def test_a_finished_runs_deleted_model_is_written_again(short_corpus, tmp_path, names):
    nmt.fit(config := small_run(short_corpus, tmp_path, max_steps=2))
    weights, manifest = model_weights(tmp_path), (tmp_path / "config.json").read_bytes()
    for name in names:
        (tmp_path / name).unlink()
    assert_same(model_weights(nmt.fit(config)), weights)
    assert (tmp_path / "config.json").read_bytes() == manifest
    nmt.Translator.load(tmp_path).close()


def test_damaged_tokens_are_named_and_can_be_made_again(short_corpus, tmp_path):
    whole = nmt.fit(small_run(short_corpus, tmp_path / "whole", max_steps=4))
    interrupted_fit(config := small_run(short_corpus, tmp_path / "run", max_steps=4), after_updates=2)
    zero(tmp_path / "run/prepared/target.tokens")
    with pytest.raises(nmt.UserError, match=r"target\.tokens is damaged.*delete the folder"):
        nmt.fit(config)
    shutil.rmtree(tmp_path / "run/prepared")
    assert_same(model_weights(nmt.fit(config)), model_weights(whole))


def test_an_edited_config_opens_once_its_checksum_is_taken_out(trained_copy):
    path = trained_copy / "config.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))  # as git may check it out
    nmt.Translator.load(trained_copy).close()
    path.write_bytes(path.read_bytes().replace(b'"heads": 4', b'"heads": 8'))
    with pytest.raises(nmt.UserError, match=r'config\.json is damaged.*if you edited it, take out its "checksum"'):
        nmt.Translator.load(trained_copy)
    path.write_bytes(b"".join(line for line in path.read_bytes().splitlines(True) if b'"checksum"' not in line))
    nmt.Translator.load(trained_copy).close()


@pytest.mark.parametrize("moment", [(Updater, "update"), (prepare, "learn_vocabulary")])
def test_a_run_whose_folder_is_deleted_leaves_the_next_run_alone(short_corpus, tmp_path, monkeypatch, moment):
    out, theirs, original = tmp_path / "out", {}, getattr(*moment)

    def start_another(*arguments):
        monkeypatch.undo()
        shutil.rmtree(out)
        theirs.update(snapshot(nmt.fit(replace(small_run(short_corpus, out, max_steps=1), seed=2))))
        return original(*arguments)

    monkeypatch.setattr(*moment, start_another)
    with pytest.raises(nmt.UserError, match=str(out)):
        nmt.fit(small_run(short_corpus, out, max_steps=3))
    assert theirs and snapshot(out) == theirs


def damage(path, rng):
    content = bytearray(path.read_bytes())
    offset = rng.randrange(min(len(content), rng.choice([300, 3000, len(content)])))  # headers are small, and matter
    match rng.choice(["flip", "flip", "digit", "zeros", "truncate", "delete"]):
        case "digit" if digits := [index for index, byte in enumerate(content[:20_000]) if chr(byte) in "0123456789"]:
            content[rng.choice(digits)] ^= 1
        case "zeros":
            size = len(content[offset : offset + rng.choice([1, 64, 65536])])
            content[offset : offset + size] = bytes(size)
        case "truncate":
            del content[offset:]
        case "delete":
            path.unlink()
            return
        case _:
            content[offset] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [4, 6], ids=["finished", "resumed"])
def test_damage_to_any_one_file_gives_the_right_result_or_names_it(short_corpus, tmp_path, steps):
    def config(out, steps):
        config = small_run(short_corpus, out, max_steps=steps, valid_every=2, valid_samples=0, average_decay=0.9)
        return replace(config, optim=nmt.AdamConfig(schedule="constant", warmup_steps=1))

    def translate(folder):
        with nmt.Translator.load(folder, devices="cpu", precision="fp32") as translator:
            return [(one.text, one.score) for [one] in translator.search([PAIRS[0][0]], max_output_length=4)]

    def resume(folder):
        weights = model_weights(nmt.fit(config(folder, steps)))
        return {name: weight.tolist() for name, weight in weights.items()}, translate(folder)

    intact, run, rng = nmt.fit(config(tmp_path / "intact", 4)), tmp_path / "run", random.Random(steps)
    expected = {translate: translate(intact), resume: resume(shutil.copytree(intact, tmp_path / "expected"))}
    names = sorted(path.relative_to(intact) for path in snapshot(intact) if path.stat().st_size)
    assert len(names) > 15
    outcomes = []
    for name in names * int(os.environ.get("DAMAGE_ROUNDS", 2)):
        shutil.rmtree(run, ignore_errors=True)
        damage(shutil.copytree(intact, run) / name, rng)
        for use, result in expected.items():
            before = snapshot(run)
            try:
                outcomes.append(use(run) == result)
                assert outcomes[-1], name
            except nmt.UserError as error:
                outcomes.append(False)
                assert name.name in str(error) and snapshot(run) == before
    assert any(outcomes) and not all(outcomes)


def test_damaged_events_are_named_and_kept(short_corpus, tmp_path, caplog):
    nmt.fit(small_run(short_corpus, tmp_path, max_steps=2, log_every=1))
    zero(path := tmp_path / "metrics.jsonl", 20, 10)
    before = path.read_bytes()
    nmt.fit(small_run(short_corpus, tmp_path, max_steps=3, log_every=1))
    assert f"{path} is damaged" in caplog.text and path.read_bytes().startswith(before)
    assert [event["step"] for event in RunFolder(tmp_path).events()] == [2, 2, 3, 3]


@pytest.mark.parametrize(
    "name",
    ["metrics.jsonl", "tokenizer.model", "config.json", "run.yaml", "provenance.jsonl", "prepared/valid.json"],
)
def test_the_users_files_in_out_are_not_overwritten(short_corpus, tmp_path, name):
    (tmp_path / "prepared").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(nmt.UserError, match=f"would overwrite .*{name}"):
        nmt.fit(small_run(short_corpus, tmp_path, max_steps=1))
    assert (tmp_path / name).read_text() == "mine"


def test_the_users_files_beside_prepared_data_are_not_overwritten(short_corpus, tmp_path):
    prepare.prepare((config := small_run(short_corpus, tmp_path, max_steps=1)).data, tmp_path / "prepared")
    (tmp_path / "metrics.jsonl").write_text('{"bleu": 1}\n')
    with pytest.raises(nmt.UserError, match=r"would overwrite .*metrics\.jsonl"):
        nmt.fit(config)
