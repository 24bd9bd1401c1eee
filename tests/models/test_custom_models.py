"""The example model, used as its author would use it: from a folder of their own."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import memory_model
import pytest
import torch
from helpers import CPU, MODELS, UNSEEN, build, command, events, small_run, small_run_keys, without_checksums
from memory_model import MemoryModel
from sacrebleu import corpus_bleu
from safetensors.torch import load_file

import nmt
from nmt.train.updater import needs_loss_scale

SOURCES, REFERENCES = zip(*UNSEEN, strict=True)
SCRIPT = """
import sys
config = nmt.TrainConfig(out="run", model=MemoryModel, devices="cpu", train=nmt.LoopConfig(max_steps=1))
config.data.train = config.data.valid = nmt.CorpusConfig(src=sys.argv[1], tgt=sys.argv[2])
print(len(nmt.Translator.load(nmt.fit(config), allow_code=True).translate(["A dog."], max_output_length=2)))
"""


@pytest.fixture(scope="module")
def custom_run(short_corpus, tmp_path_factory):
    return nmt.fit(
        replace(small_run(short_corpus, tmp_path_factory.mktemp("custom"), max_steps=1), model=MODELS["example"])
    )


@pytest.mark.slow
def test_the_commands_train_resume_and_translate_outside_the_checkout(corpus, tmp_path, run, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(memory_model.__file__, tmp_path / "my_idea.py")
    options = [key for key in small_run_keys(corpus, "run") if not key.startswith(("model.", "data.vocab_size"))]
    options += ["model._target_=my_idea.MemoryModel", "+model.width=48", "model.slots=2", "optim.lr=0.01"]
    options += ["data.vocab_size=1000"]  # whole words, which are learned sooner
    run("train", *options, "train.max_steps=10")
    assert "Resuming from step 10" in command("nmt-train", *options, "train.max_steps=100", cwd=tmp_path).stderr
    stored = json.loads((tmp_path / "run/config.json").read_text())["model"]
    assert stored == {"_target_": "my_idea.MemoryModel", "width": 48, "slots": 2, "dropout": 0.1}
    output = command("nmt-translate", "model=run", "allow_code=true", input="\n".join(SOURCES), cwd=tmp_path).stdout
    assert corpus_bleu(output.splitlines(), [REFERENCES]).score > 30


@pytest.mark.slow
def test_a_class_in_a_script_is_stored_by_the_scripts_name_and_not_run_twice(short_corpus, tmp_path, run, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "script.py").write_text(Path(memory_model.__file__).read_text() + SCRIPT)
    arguments = [sys.executable, "script.py", short_corpus / "valid.en", short_corpus / "valid.de"]
    assert subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True).stdout == "1\n"
    assert json.loads((tmp_path / "run/config.json").read_text())["model"]["_target_"] == "script.MemoryModel"
    (tmp_path / "script.py").write_text(Path(memory_model.__file__).read_text() + "nmt.fit(nmt.TrainConfig(out='x'))")
    assert "starts training" in run("translate", "model=run", "allow_code=true", "input=script.py", fails=True)


def test_an_argument_that_is_added_later_has_its_default(custom_run, short_corpus, tmp_path, monkeypatch):
    build = MemoryModel.__init__

    def newer(self, source, target, joint, width=256, slots=8, dropout=0.1, gated=False):
        build(self, source, target, joint, width, slots, dropout)

    monkeypatch.setattr(MemoryModel, "__init__", newer)
    config = replace(
        small_run(short_corpus, shutil.copytree(custom_run, tmp_path / "run"), max_steps=2), model=MODELS["example"]
    )
    with pytest.raises(nmt.UserError, match=r"model\.gated was False"):
        nmt.fit(replace(config, model=config.model.replace(gated=True)))
    assert events(nmt.fit(config))[-1]["step"] == 2
    assert events(nmt.fit(replace(config, init=str(custom_run), out=str(tmp_path / "tuned"))))


def test_buffers_see_only_real_updates_and_an_unimportable_class_warns(short_corpus, tmp_path, caplog):
    class Counting(MemoryModel):
        def __init__(self, source, target, joint):
            super().__init__(source, target, joint, width=16)
            self.register_buffer("passes", torch.tensor(0))

        def encode(self, source, mask):
            self.passes += self.training
            self.last = super().encode(source, mask)  # such a model cannot be deep-copied
            return self.last

    nmt.fit(replace(small_run(short_corpus, tmp_path, max_steps=3), model=Counting, precision="bf16"))
    assert load_file(tmp_path / "model.safetensors")["passes"] == 3 and "will not find" in caplog.text


def test_a_folders_code_never_runs_without_allow_code(custom_run, short_corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = shutil.copytree(custom_run, Path("model"))
    (path := without_checksums(folder / "config.json")).write_text(path.read_text().replace("memory_model.", "noisy."))
    Path("noisy.py").write_text("from memory_model import MemoryModel\nopen('imported', 'w').close()")
    fine_tuning = replace(small_run(short_corpus, "tuned", max_steps=1), init="model", model="transformer_small")
    for attempt, message in [
        (lambda: nmt.Translator.load(folder), "allow_code=true"),
        (lambda: nmt.fit(fine_tuning), "allow_code=true"),
        (lambda: nmt.fit(small_run(short_corpus, folder, max_steps=2)), "model was custom"),
    ]:
        with pytest.raises(nmt.UserError, match=message):
            attempt()
    assert events(nmt.fit(replace(fine_tuning, model=MODELS["example"], out="named")))  # it needs only the tensors
    assert not Path("imported").exists()
    assert events(nmt.fit(replace(fine_tuning, allow_code=True))) and Path("imported").exists()


def test_a_checkpoint_that_no_longer_fits_the_code_is_rejected(custom_run, short_corpus, tmp_path, monkeypatch):
    folder = shutil.copytree(custom_run, tmp_path / "run")
    monkeypatch.setattr(memory_model.nn, "LayerNorm", memory_model.nn.Identity)
    with pytest.raises(nmt.UserError, match="does not fit the model"):
        nmt.fit(replace(small_run(short_corpus, folder, max_steps=2), model=MODELS["example"]))


class Abstract(nmt.Model):
    def encode(self, source, mask): ...


class Headless(MemoryModel):
    def __init__(self, source, target, joint):
        nmt.Model.__init__(self)


class NeedsAnArgument(MemoryModel):
    def __init__(self, source, target, joint, depth): ...


@pytest.mark.parametrize(
    ("target", "arguments", "message"),
    [
        ("absent.Model", {}, "cannot import the model class absent.Model"),
        ("memory_model.py", {}, "named as module.Class"),
        ("memory_model.attend", {}, "not a subclass of nmt.Model"),
        (Abstract, {}, "must define decode"),
        (Headless, {}, "no output head"),
        (NeedsAnArgument, {}, "missing a required argument: 'depth'"),
        (MemoryModel, {"slot": 3}, "did you mean model.slots?"),
        (MemoryModel, {"slots": object()}, "saved as JSON"),
    ],
)
def test_a_mistake_in_the_class_is_explained(target, arguments, message):
    with pytest.raises(nmt.UserError, match=message):
        nmt.check_model(nmt.CustomConfig(target, **arguments))


def test_the_loss_is_scaled_wherever_autocast_would_run_an_rnn_in_fp16():
    plain, recurrent, gpu = build(MODELS["example"]), build(MODELS["example"]), torch.device("cuda")
    recurrent.rnn = torch.nn.GRU(4, 4)
    assert needs_loss_scale(recurrent, torch.bfloat16, gpu) and needs_loss_scale(plain, torch.float16, CPU)
    assert not any(needs_loss_scale(model, torch.bfloat16, gpu) for model in (plain, build(MODELS["lstm"])))
    assert not needs_loss_scale(recurrent, torch.bfloat16, CPU) and not needs_loss_scale(recurrent, torch.float32, gpu)
