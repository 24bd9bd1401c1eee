"""Decoding a run's checkpoints, and the average of several."""

import shutil
from dataclasses import replace

import pytest
import torch
from helpers import UNSEEN, events, model_weights, small_run, write_lines
from safetensors.torch import load_file

import nmt

SOURCES = [source for source, _ in UNSEEN[:4]]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def out(short_corpus, tmp_path_factory):
    config = small_run(short_corpus, tmp_path_factory.mktemp("run"), max_steps=12, valid_every=4, keep_checkpoints=3)
    config.train.average_decay, config.train.valid_metric = 0.5, "loss"
    return nmt.fit(config)


def at(out, step):
    return out / "checkpoints" / f"step-{step}.safetensors"


def stored(path):
    """The EMA, straight from the file."""
    tensors = load_file(path)
    return {name.split("/")[-1]: tensors[name] for name in tensors if name.startswith("average/means/")}


def test_each_checkpoint_has_the_loss_that_it_was_validated_with(out, short_corpus):
    sources, targets = ((short_corpus / f"valid.{side}").read_text().splitlines() for side in ("en", "de"))
    for event in events(out, "valid"):
        scores = nmt.Translator.load(at(out, event["step"]), precision="fp32").score(sources, targets, raw=True)
        log_probs = torch.tensor([one for score in scores for one in score.log_probs])
        assert -log_probs.mean().item() == pytest.approx(event["valid_loss"], rel=1e-4)


def test_an_average_is_the_mean_of_the_weights_and_can_be_saved(out, tmp_path, run):
    translator = nmt.Translator.load(f"{out}/checkpoints/*", average=True, precision="fp32")
    translator.save(tmp_path / "mean")
    parts = [stored(at(out, step)) for step in (4, 8, 12)]
    torch.testing.assert_close(
        model_weights(tmp_path / "mean"), {key: sum(one[key] for one in parts) / 3 for key in parts[0]}
    )
    keys = f"input={write_lines(tmp_path / 'in.txt', SOURCES)}", "format=jsonl", "max_output_length=5"
    expected = run("translate", "model=mean", *keys)
    assert run("translate", f"model={out}/checkpoints/step-*", "average=true", *keys) == expected
    assert run("translate", f"model={at(out, 4)}", *keys) != expected


def test_a_checkpoint_can_be_fine_tuned(out, short_corpus, tmp_path):
    child = nmt.fit(replace(small_run(short_corpus, tmp_path, max_steps=1), init=str(at(out, 4))))
    assert events(child, "valid")[0]["valid_loss"] == pytest.approx(events(out, "valid")[0]["valid_loss"])


def test_what_cannot_be_loaded_or_averaged_is_explained(out, trained, short_corpus, tmp_path):
    other_seed = nmt.fit(replace(small_run(short_corpus, tmp_path / "seed", max_steps=1), seed=2))
    shutil.copy(at(trained, 400), at(other_seed, 400))
    for model, average, message in [
        (at(out, 5), False, "the run has step-4.safetensors, step-8.safetensors, step-12"),
        (out / "checkpoints", False, "name one checkpoint"),
        (shutil.copy(at(out, 4), tmp_path), False, "put it back"),
        (at(other_seed, 400), False, "from another run"),
        (f"{out}/checkpoints/*.pt", True, "no model matches"),
        (out, True, "needs several"),
        ([out, trained], True, "one architecture"),
        ([out, other_seed], True, "trained apart"),
    ]:
        with pytest.raises(nmt.UserError, match=message):
            nmt.Translator.load(model, average=average)
