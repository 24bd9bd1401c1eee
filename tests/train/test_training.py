import copy
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    PAIRS,
    UNSEEN,
    events,
    interrupted_fit,
    model_weights,
    poison_losses,
    random_ids,
    random_model,
    small_run,
    snapshot,
    token_pairs,
    write_lines,
)
from sacrebleu import corpus_bleu
from safetensors import SafetensorError
from torch.testing import assert_close

import nmt
from nmt.data.tokenizers.training import train_tokenizers
from nmt.decode.engine.pools import SteppingPool
from nmt.io import tensors as tensor_files
from nmt.models import weights
from nmt.train.perf import memory
from nmt.train.run.folder import RunFolder
from nmt.train.updater import Updater
from nmt.train.validation import ValidationResult, Validator


def checkpoint_names(folder):
    return [path.stem for path in RunFolder(folder).checkpoints.paths()]


def test_training_learns_to_translate_unseen_sentences(translator):
    sources, references = zip(*UNSEEN, strict=True)
    assert corpus_bleu(translator.translate(sources), [references]).score > 50


def test_metrics_have_the_documented_fields(trained):
    first = json.loads((trained / "metrics.jsonl").read_text().splitlines()[0])
    assert first["step"] == 50 and 0 < first["loss"] < math.log(500) + 1 and 0 < first["padding"] < 0.2
    assert first["source_tokens_per_second"] > 0 and first["target_tokens_per_second"] > 0
    assert [event["step"] for event in events(trained, "valid")] == [200, 400]


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("clip_norm", [0, 0.5])
def test_updates_equal_plain_pytorch_however_the_batch_is_split(parts, clip_norm):
    model = random_model(dropout=0)
    plain = copy.deepcopy(model)
    updater = Updater(model, nmt.AdamConfig(clip_norm=clip_norm, eps=1e-2), 0.1, torch.float32)
    adam = torch.optim.Adam(plain.parameters(), lr=0.01, betas=(0.9, 0.98), eps=1e-2)
    for _ in range(3):
        pairs = token_pairs(random_ids([2, 5, 3, 9, 4, 1]), random_ids([1, 2, 3, 9, 8, 4]))
        total = updater.update([pairs.batch(rows, CPU) for rows in np.split(np.arange(6), parts)], 0.01)
        batch = pairs.batch(np.arange(6), CPU)
        hidden = plain.decode(batch.target, batch.target_mask, plain.encode(batch.source, batch.source_mask)).hidden
        logits = (hidden @ plain.head.weight.T)[batch.target_mask]
        loss = torch.nn.functional.cross_entropy(logits, batch.labels, label_smoothing=0.1)
        adam.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), clip_norm or math.inf)
        adam.step()
        assert total.metrics["loss"].item() / batch.target_tokens == pytest.approx(loss.item(), rel=1e-5)
    assert_close(model.state_dict(), plain.state_dict())


def test_micro_batches_do_not_change_the_losses(short_corpus, tmp_path):
    losses = []
    for tokens in (None, 100):
        config = small_run(short_corpus, tmp_path / str(tokens), max_steps=4, log_every=1, micro_batch_tokens=tokens)
        config.model = replace(config.model, dropout=0, attention_dropout=0, activation_dropout=0)
        losses.append([event["loss"] for event in events(nmt.fit(config), "log")])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_stopped_and_resumed_run_equals_an_uninterrupted_one(short_corpus, tmp_path, precision):
    def config(name):
        run = replace(small_run(short_corpus, tmp_path / name, max_steps=10, log_every=3), precision=precision)
        return replace(run, optim=nmt.AdamConfig(warmup_steps=8))

    whole = nmt.fit(config("whole"))
    interrupted_fit(config("broken"), after_updates=5)
    assert len(checkpoint_names(tmp_path / "broken")) == 1
    shutil.rmtree(tmp_path / "broken/prepared")  # it can always be made again
    broken = nmt.fit(config("broken"))
    assert events(broken) == events(whole)
    assert events(whole, "log")[-1]["loss"] < events(whole, "log")[0]["loss"]
    assert_close(model_weights(broken), model_weights(whole), rtol=0, atol=0)


def test_the_best_weights_and_the_patience_survive_a_resume_and_pruning(short_corpus, tmp_path, monkeypatch, caplog):
    scores, seen = iter([1, 5, 4, 3, 2, 99]), []

    def scripted(self, model, *_):
        seen.append(copy.deepcopy(weights.distinct_weights(model)))
        return ValidationResult(1.0, next(scores))

    monkeypatch.setattr(Validator, "__call__", scripted)
    config = small_run(short_corpus, tmp_path, max_steps=100, valid_every=2, patience=3, keep_checkpoints=1)
    interrupted_fit(config, after_updates=7)
    nmt.fit(config)
    assert checkpoint_names(tmp_path) == ["step-4", "step-10"] and "Stopped early" in caplog.text
    assert_close(model_weights(tmp_path), seen[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("budget", "key", "least"), [({"max_epochs": 1}, "epoch", 1), ({"max_minutes": 0.005}, "seconds", 0.3)]
)
def test_a_run_ends_with_its_budget(short_corpus, tmp_path, budget, key, least):
    nmt.fit(small_run(short_corpus, tmp_path, log_every=1, **budget))
    *_, before, last, validation = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert before[key] <= least <= last[key] and validation["event"] == "valid"


def test_a_finished_run_says_so_and_goes_on_with_a_larger_budget(short_corpus, tmp_path, caplog):
    nmt.fit(small_run(short_corpus, tmp_path, max_steps=2))
    before = snapshot(tmp_path)
    nmt.fit(small_run(short_corpus, tmp_path, max_steps=2))
    assert "already finished" in caplog.text and "raise train.max_steps" in caplog.text
    assert snapshot(tmp_path) == before
    nmt.fit(small_run(short_corpus, tmp_path, max_steps=3))
    assert [event["step"] for event in events(tmp_path, "log")] == [2, 3]


def test_another_run_is_rejected_with_the_difference_named(short_corpus, tmp_path):
    config = small_run(short_corpus, tmp_path, max_steps=1)
    nmt.fit(config)
    before = snapshot(tmp_path)
    for changes, message in [
        ({"model": replace(config.model, width=32)}, "model.width was 16, and is now 32"),
        ({"seed": 2}, "seed was 1"),
        ({"data": replace(config.data, vocab_size=400)}, "data.vocab_size was 500"),
        ({"data": replace(config.data, train=config.data.valid)}, "data.train was 400 pairs"),
        ({"data": replace(config.data, valid=nmt.CorpusConfig())}, "data.valid was 8 pairs"),
    ]:
        with pytest.raises(nmt.UserError, match=message):
            nmt.fit(replace(config, **changes))
    with RunFolder(tmp_path).locked(), pytest.raises(nmt.UserError, match="another nmt-train is running"):
        nmt.fit(config)
    assert snapshot(tmp_path) == before
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(nmt.UserError, match="holds a model but no checkpoint"):
        nmt.fit(config)


def test_init_starts_at_step_zero_from_the_weights_alone(corpus, trained_copy, tmp_path):
    config = replace(small_run(corpus, tmp_path / "new", max_steps=2, log_every=1), init=str(trained_copy))
    with pytest.raises(nmt.UserError, match=r"another architecture .*model\.width=64"):
        nmt.fit(config)
    config = replace(config, model=nmt.TransformerConfig(dropout=0), optim=nmt.AdamConfig(lr=0.02))
    interrupted_fit(config, after_updates=1)
    parent_bleu = events(trained_copy, "valid")[-1]["bleu"]
    shutil.rmtree(trained_copy)
    start, first, _, validation = events(nmt.fit(config))
    assert first["step"] == 1 and first["loss"] < 2.5
    assert (start["step"], start["bleu"]) == (0, parent_bleu) and validation["bleu"] < parent_bleu


def test_separate_and_own_vocabularies_train_and_translate(short_corpus, tmp_path):
    own = train_tokenizers(PAIRS, 350, joint=False)
    own.save(tmp_path)
    config = small_run(short_corpus, tmp_path / "run", max_steps=2)
    config.data.tokenizer, config.data.target_tokenizer = str(tmp_path / "source.model"), str(tmp_path / "target.model")
    folder = nmt.fit(config)
    assert (folder / "target.model").read_bytes() == own.target.to_bytes()
    assert model_weights(folder)["source_embedding.weight"].shape == (350, 16)
    assert next(nmt.Translator.load(folder).search(["The baker"], max_output_length=3))[0].tokens


def test_one_non_finite_gradient_is_skipped(short_corpus, tmp_path, monkeypatch, caplog):
    poison_losses(monkeypatch, lambda call: call == 2)
    nmt.fit(small_run(short_corpus, tmp_path, max_steps=4))
    assert caplog.text.count("not finite") == 1
    assert all(weight.isfinite().all() for weight in model_weights(tmp_path).values())
    assert math.isfinite(events(tmp_path, "log")[0]["loss"])


def test_non_finite_forever_stops_with_the_last_good_checkpoint(short_corpus, tmp_path, monkeypatch):
    poison_losses(monkeypatch, lambda call: call > 3)
    with pytest.raises(nmt.UserError, match=r"diverged.*optim\.lr"):
        nmt.fit(small_run(short_corpus, tmp_path, max_steps=100, save_every=1))
    assert checkpoint_names(tmp_path) == ["step-2", "step-3"]
    assert all(weight.isfinite().all() for weight in model_weights(tmp_path).values())


def test_a_full_disk_leaves_the_last_checkpoint_whole(short_corpus, tmp_path, monkeypatch):
    save_file = tensor_files.save_file

    def fill_disk(tensors, path, metadata):
        if path.name == "step-4.safetensors":
            path.write_bytes(b"half")
            raise SafetensorError("No space left on device")
        save_file(tensors, path, metadata)

    config = small_run(short_corpus, tmp_path, max_steps=5, save_every=2, log_every=1, keep_checkpoints=1)
    with monkeypatch.context() as patch, pytest.raises(nmt.UserError, match="No space left"):
        patch.setattr(tensor_files, "save_file", fill_disk)
        nmt.fit(config)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-2.safetensors"]
    assert [event["step"] for event in events(nmt.fit(config), "log")] == [1, 2, 3, 4, 5]


def test_a_failed_validation_loses_no_training(short_corpus, tmp_path, monkeypatch):
    def run_out_of_memory(*_):
        raise MemoryError

    config = small_run(short_corpus, tmp_path, max_steps=3)
    with monkeypatch.context() as patch, pytest.raises(nmt.UserError, match=r"lower train\.micro_batch_tokens"):
        patch.setattr(SteppingPool, "step", run_out_of_memory)
        nmt.fit(config)
    monkeypatch.delattr(Updater, "update")
    assert [(event["event"], event["step"]) for event in events(nmt.fit(config))] == [("log", 3), ("valid", 3)]


@pytest.mark.parametrize("step", [2, 4])
def test_a_stop_does_not_wait_for_validation_which_comes_on_resuming(short_corpus, tmp_path, caplog, step):
    whole = nmt.fit(small_run(short_corpus, tmp_path / "whole", max_steps=4, valid_every=2))
    interrupted_fit(
        config := small_run(short_corpus, tmp_path / "broken", max_steps=4, valid_every=2), after_updates=step
    )
    assert f"Stopped and saved at step {step}" in caplog.text
    assert step not in [event["step"] for event in events(config.out, "valid")]
    assert events(nmt.fit(config)) == events(whole)
    assert_close(model_weights(tmp_path / "broken"), model_weights(whole), rtol=0, atol=0)


def test_a_resumed_run_keeps_the_defaults_that_it_began_with(short_corpus, tmp_path, monkeypatch):
    whole = nmt.fit(small_run(short_corpus, tmp_path / "whole", max_steps=4))
    interrupted_fit(config := small_run(short_corpus, tmp_path / "broken", max_steps=4), after_updates=2)
    monkeypatch.setattr("nmt.train.plan.default_batch_tokens", lambda tokens: 77)
    monkeypatch.setattr(nmt.TransformerConfig, "default_learning_rate", lambda self: 0.5)
    assert events(nmt.fit(config)) == events(whole)


def test_a_start_clears_its_own_half_written_files_only(trained_copy):
    ours, theirs = (trained_copy / f".nmt-partial-{name}" / name for name in ("model.safetensors", "hyp.de"))
    for path in (ours, theirs):
        path.parent.mkdir()
        path.touch()
    with RunFolder(trained_copy).locked():
        assert theirs.exists() and not ours.parent.exists()


def test_odd_validation_lines_are_handled(short_corpus, tmp_path):
    config = small_run(short_corpus, tmp_path / "run", max_steps=1)
    config.data.batch_tokens = 64
    config.data.valid.src = write_lines(tmp_path / "en", ["The baker paid. " * 100, "", "The driver"])
    config.data.valid.tgt = write_lines(tmp_path / "de", ["Der Bäcker hat bezahlt. " * 100, "", ""])
    assert math.isfinite(events(nmt.fit(config), "valid")[0]["valid_loss"])


@pytest.mark.slow
def test_a_batch_that_cannot_fit_is_found_before_the_first_step(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 3_000_000)
    config = small_run(corpus, tmp_path, max_steps=1, micro_batch_tokens=8192)
    config.data.batch_tokens = 8192
    with pytest.raises(nmt.UserError, match=r"lower train\.micro_batch_tokens"):
        nmt.fit(config)
    assert not (tmp_path / "metrics.jsonl").exists()
    config.train.micro_batch_tokens = 512
    assert events(nmt.fit(config))[0]["step"] == 1
