import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CPU, events, interrupted_fit, model_weights, poison_losses, small_run
from sacrebleu import corpus_bleu
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import nmt
from nmt.train.optim.ema import EMA
from nmt.train.perf import memory


def stored(folder, step, prefix="updater/weights/"):
    tensors = load_file(folder / f"checkpoints/step-{step}.safetensors")
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def ema_weights(updates, decay):
    """The weight of each update in the documented EMA."""
    decays = [min(decay, (t - 1) / (t + 8)) for t in range(1, updates + 1)]
    return (1 - np.array(decays)) * np.append(np.cumprod(decays[:0:-1])[::-1], 1)


def test_the_folder_holds_the_ema_of_the_steps_and_training_is_unchanged(short_corpus, tmp_path):
    plain = nmt.fit(small_run(short_corpus, tmp_path / "plain", max_steps=8, save_every=1, keep_checkpoints=8))
    averaged = nmt.fit(small_run(short_corpus, tmp_path / "averaged", max_steps=8, average_decay=0.3))
    steps = [stored(plain, step) for step in range(1, 9)]
    expected = {
        name: sum(s * one[name] for s, one in zip(ema_weights(8, 0.3), steps, strict=True)) for name in steps[0]
    }
    assert_close(model_weights(averaged), expected, rtol=0, atol=1e-6)
    assert_close(stored(averaged, 8), steps[-1], rtol=0, atol=0)


def test_a_slow_ema_takes_few_passes_and_resumes_between_them():
    model = torch.nn.Linear(1, 1, bias=False)
    whole, broken, seen = EMA(model, 0.999), EMA(model, 0.999), []
    for update in range(1, 12_001):
        model.weight.data.fill_(update)
        whole.update()
        broken.update()
        seen.append(whole.state_dict()["means"]["weight"].item())
        if update % 997 == 0:
            state, broken = broken.state_dict(), EMA(model, 0.999)
            broken.load_state_dict(state)
    assert seen[-1] == pytest.approx(ema_weights(12_000, 0.999) @ np.arange(1, 12_001), abs=11)
    assert len(set(seen[-1100:])) <= 101
    assert_close(broken.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_ema_never_syncs_with_its_device():
    ema = EMA(torch.nn.Linear(2, 2, device="meta"), 0.9)
    for _ in range(3):
        ema.update()
    assert ema.state_dict()["means"]["weight"].device != CPU


def test_the_logged_bleu_is_that_of_the_folder(corpus, tmp_path):
    config = small_run(corpus, tmp_path, max_steps=30, average_decay=0.999)
    folder = nmt.fit(replace(config, optim=nmt.AdamConfig(lr=0.05, schedule="constant")))
    sources, references = ((corpus / name).read_text().splitlines() for name in ("valid.en", "valid.de"))
    outputs = nmt.Translator.load(folder, devices="cpu", precision="fp32").translate(sources, beam=1)
    assert 0 < events(folder, "valid")[0]["bleu"] == pytest.approx(corpus_bleu(outputs, [references]).score)


def test_a_resumed_ema_is_exact_and_skipped_batches_leave_it_finite(short_corpus, tmp_path):
    def config(name):
        return small_run(short_corpus, tmp_path / name, max_steps=6, valid_every=3, average_decay=0.9)

    with pytest.MonkeyPatch.context() as patch:
        poison_losses(patch, lambda call: call in (1, 3))
        whole = nmt.fit(config("whole"))
    with pytest.MonkeyPatch.context() as patch:
        poison_losses(patch, lambda call: call in (1, 3))
        interrupted_fit(config("broken"), after_updates=6)
    broken = nmt.fit(config("broken"))
    assert events(broken) == events(whole)
    assert_close(stored(broken, 6, "average/"), stored(whole, 6, "average/"), rtol=0, atol=0)  # NaN equals nothing


def test_switching_at_a_resume_keeps_the_validated_weights(short_corpus, tmp_path):
    def fit(steps, decay):
        config = small_run(short_corpus, tmp_path, max_steps=steps, average_decay=decay, valid_metric="loss")
        return model_weights(nmt.fit(config))

    plain = fit(2, 0)
    with safe_open(path := tmp_path / "checkpoints/step-2.safetensors", "pt") as file:
        header = json.loads(file.metadata()["nmt"])
    del header["state"]["average"], header["checksum"]  # as an earlier release wrote it
    save_file({name: one.clone() for name, one in load_file(path).items()}, path, {"nmt": json.dumps(header)})
    assert_close(fit(2, 0), plain, rtol=0, atol=0)
    averaged = fit(5, 0.9)
    assert_close(averaged, stored(tmp_path, 5, "average/means/"), rtol=0, atol=0)
    (tmp_path / "model.safetensors").unlink()
    assert_close(fit(5, 0.9), averaged, rtol=0, atol=0)
    assert_close(fit(8, 0), stored(tmp_path, 8), rtol=0, atol=0)
    assert not stored(tmp_path, 8, "average/")


def test_the_memory_check_counts_the_ema(short_corpus, tmp_path, monkeypatch):
    config = small_run(short_corpus, tmp_path, max_steps=1)
    monkeypatch.setattr(memory, "_saved_bytes", lambda *_: 0)
    weight_bytes = sum(weight.nbytes for weight in model_weights(nmt.fit(config)).values())
    # Gradients and two casts. A resumed run has loaded its two moments already, and a new one has not.
    monkeypatch.setattr(memory, "available_memory", lambda: 3.5 * weight_bytes)
    with pytest.raises(nmt.UserError, match="does not fit in memory"):
        nmt.fit(replace(config, out=str(tmp_path / "new")))
    config.train.max_steps = 2
    with pytest.raises(nmt.UserError, match="does not fit in memory"):
        nmt.fit(replace(config, train=replace(config.train, average_decay=0.9)))
    nmt.fit(config)
