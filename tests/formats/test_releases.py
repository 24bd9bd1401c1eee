"""What earlier commits stored opens and resumes. Each one runs from git's history, in a process of its own."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import SMALL_MODEL, UNSEEN, events, model_weights, small_run
from torch.testing import assert_close

import nmt

# Together, they write every earlier version of every format.
COMMITS = ["5180b88", "9364690", "e13feeb", "f2c3dd9", "d333dd4", "3c8c674", "c03b96d"]
SOURCES = [source for source, _ in UNSEEN[:4]]
SCRIPT = """
import json, shutil, sys
import nmt
from nmt.train.updater import Updater

corpus, model, sources = json.loads(sys.argv[1])
update, steps = Updater.update, iter(range(1, 100))

def copy_and_update(*arguments, **keywords):
    if next(steps) == 6:  # as kill -9 would leave it
        shutil.copytree("whole", "unfinished")
    return update(*arguments, **keywords)

Updater.update = copy_and_update
data = nmt.DataConfig(train=nmt.CorpusConfig(src=f"{corpus}/train.en", tgt=f"{corpus}/train.de"), vocab_size=500)
loop = nmt.LoopConfig(max_steps=8, valid_every=4, log_every=1)
config = nmt.TrainConfig(out="whole", data=data, model=nmt.TransformerConfig(**model), train=loop, precision="fp32")
config.optim = nmt.AdamConfig()
translator = nmt.Translator.load(nmt.fit(config), precision="fp32")
print(json.dumps([nmt.__file__, translator.translate(sources, beam=1, max_output_length=5)]))
"""
pytestmark = pytest.mark.slow


def write_runs(commit, corpus, folder):
    archive = subprocess.run(
        ["git", "archive", commit, "nmt", "configs"], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout has no history that holds {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    (folder / "configs").rename(folder / "nmt/configs")
    arguments = [sys.executable, "-c", SCRIPT, json.dumps([str(corpus), SMALL_MODEL | {"dropout": 0}, SOURCES])]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    package, translations = json.loads(done.stdout)
    assert Path(package).is_relative_to(folder)
    return translations


@pytest.mark.parametrize("commit", COMMITS)
def test_models_open_and_runs_resume(commit, short_corpus, tmp_path, caplog):
    translations, whole = write_runs(commit, short_corpus, tmp_path), tmp_path / "whole"
    with nmt.Translator.load(whole, devices="cpu", precision="fp32") as translator:
        assert translator.translate(SOURCES, beam=1, max_output_length=5, raw=True) == translations
    checkpoint = nmt.Translator.load(whole / "checkpoints/step-8.safetensors").model.state_dict()
    assert checkpoint.keys() >= model_weights(whole).keys()

    config = small_run(short_corpus, tmp_path / "unfinished", max_steps=8, valid_every=4, log_every=1)
    config.model, config.data.valid = nmt.TransformerConfig(**SMALL_MODEL, dropout=0), nmt.CorpusConfig()
    losses = [[event["loss"] for event in events(folder, "log")] for folder in (nmt.fit(config), whole)]
    assert "Using the prepared data" in caplog.text and "Resuming from step 4" in caplog.text
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    nmt.Translator.load(config.out).close()

    # Its checkpoints have no checksums, so a finished run's model must not be written again from one.
    before, config = model_weights(whole), replace(config, out=str(whole))
    with (whole / "checkpoints/step-8.safetensors").open("r+b") as file:
        file.seek(-60_000, os.SEEK_END), file.write(bytes(60_000))
    assert_close(model_weights(nmt.fit(config)), before, rtol=0, atol=0)
    assert "already finished" in caplog.text
    with pytest.raises(nmt.UserError, match=r"model\.dropout was 0"):
        nmt.fit(replace(config, model=replace(config.model, dropout=0.4)))

    # They have no tokenizer digest either, so the tokenizer is never retrained for them.
    tokenizer = (whole / "tokenizer.model").read_bytes()
    (whole / "config.json").unlink()
    nmt.fit(config)
    (whole / "config.json").unlink(), shutil.rmtree(whole / "prepared")
    with pytest.raises(nmt.UserError, match="has lost the tokenizer"):
        nmt.fit(config)
    assert (whole / "tokenizer.model").read_bytes() == tokenizer
