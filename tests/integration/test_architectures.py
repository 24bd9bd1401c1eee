"""Every architecture and optimizer goes through the one trainer and the one search."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    LSTM,
    MODELS,
    UNIVERSAL,
    UNSEEN,
    build,
    events,
    interrupted_fit,
    random_ids,
    small_run,
    token_pairs,
)
from sacrebleu import corpus_bleu
from safetensors.torch import load_file
from torch.testing import assert_close

import nmt
from nmt.formats.model_folder import load_spec
from nmt.train.updater import Updater


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "steps"),
    [
        (nmt.LSTMConfig(encoder_layers=1, decoder_layers=1, width=64, embedding_width=48, dropout=0), 400),
        (replace(UNIVERSAL, decoder_steps=2, width=64, feed_forward=128, heads=4, dropout=0), 280),
    ],
    ids=["lstm", "universal"],
)
def test_it_learns_to_translate_and_keeps_blank_lines(corpus, tmp_path, model, steps):
    config = replace(small_run(corpus, tmp_path, max_steps=steps), model=model, optim=nmt.AdamConfig(lr=0.01))
    config.data.vocab_size = 1000  # whole words, which make the sentences short
    sources, references = zip(*UNSEEN, strict=True)
    empty, space, *translations = nmt.Translator.load(nmt.fit(config), devices="cpu").translate(["", " ", *sources])
    assert empty == space == "" and corpus_bleu(translations, [references]).score > 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "optim"),
    [("lstm", "yellowfin"), ("gru-no-feeding", "sgd"), ("universal-act", "adam"), ("example", "adam")],
)
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(short_corpus, tmp_path, name, optim):
    whole, broken = (
        replace(small_run(short_corpus, tmp_path / out, max_steps=8, log_every=3), model=MODELS[name], optim=optim)
        for out in ("whole", "broken")
    )
    interrupted_fit(broken, after_updates=4)
    folders = nmt.fit(whole), nmt.fit(broken)
    assert events(folders[0]) == events(folders[1])
    assert_close(*(load_file(folder / "model.safetensors") for folder in folders), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MODELS)
def test_half_precision_trains_and_decodes_near_fp32(name, dtype):
    model, batch = build(MODELS[name]), token_pairs(random_ids([5, 2]), random_ids([3, 4])).batch(np.arange(2), CPU)

    def gradient(loss):
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss.total, list(model.parameters()))])

    @torch.inference_mode()
    def first_scores():
        state = model.start(model.encode(batch.source, batch.source_mask), 2)
        return model.head.log_probs(model.advance(torch.full((2, 2, 2), 2), state), state.memory)

    mixed = gradient(Updater(model, nmt.AdamConfig(), 0.0, dtype).loss(batch))
    assert torch.cosine_similarity(mixed, gradient(model(batch)), dim=0) > 0.97
    expected = first_scores()
    model.to(dtype)
    assert_close(first_scores(), expected, atol=0.15, rtol=0)


def test_sgd_equals_its_formula():
    model, batch = build(replace(LSTM, dropout=0)), token_pairs([[5, 6]], [[7]]).batch(np.arange(1), CPU)
    updater, velocity = Updater(model, nmt.SGDConfig(momentum=0.5, clip_norm=0), 0.0, torch.float32), 0
    for _ in range(3):
        velocity = 0.5 * velocity + torch.autograd.grad(model(batch).total / 2, model.bridge.weight)[0]
        expected = model.bridge.weight - 0.1 * velocity
        updater.update([batch], 0.1)
        assert_close(model.bridge.weight, expected)


@pytest.mark.slow
def test_yellowfin_lowers_the_loss_and_logs_what_it_tunes(short_corpus, tmp_path):
    config = replace(small_run(short_corpus, tmp_path, max_steps=60, log_every=20), model=LSTM, optim="yellowfin")
    first, _, last = events(nmt.fit(config), "log")
    assert last["loss"] < first["loss"] - 0.1
    assert all(first[key] != last[key] and last[key] > 0 for key in ("lr", "momentum")) and last["momentum"] < 1


def test_init_takes_another_architecture_unless_one_is_asked_for(short_corpus, tmp_path):
    parent = nmt.fit(replace(small_run(short_corpus, tmp_path / "parent", max_steps=1), model=LSTM))
    config = replace(small_run(short_corpus, tmp_path / "child", max_steps=1), init=str(parent))
    with pytest.raises(nmt.UserError, match=r"another architecture \(model=lstm\)"):
        nmt.fit(replace(config, model="universal_small"))
    child = nmt.fit(replace(config, model=nmt.TransformerConfig(dropout=0.4)))
    assert load_spec(child).config == replace(LSTM, dropout=0.4)
    grandchild = nmt.fit(replace(config, init=str(child), out=str(tmp_path / "grandchild"), model="transformer_small"))
    assert load_spec(grandchild).config.dropout == 0.4


def test_batches_may_be_counted_in_sentences_and_a_run_keeps_to_it(corpus, tmp_path):
    config = small_run(corpus, tmp_path, max_epochs=1)
    config.data.batch_size = 300
    assert events(nmt.fit(config))[-1]["step"] == 1500 / 300
    config.data.batch_size = 100
    with pytest.raises(nmt.UserError, match=r"data\.batch_size was 300"):
        nmt.fit(config)
