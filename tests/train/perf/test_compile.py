"""torch.compile, activation checkpointing and unpadded batches change how a step is computed, but not its results."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import CPU, MODELS, build, events, random_ids, small_run, token_pairs
from torch.testing import assert_close

import nmt
from nmt.ops.cpu import native
from nmt.ops.linear import linear
from nmt.ops.varlen import skipping_padding
from nmt.train.perf.compile import wrap_layers


def gradients_and_kept_bytes(model, batch):
    kept = []

    def keep(tensor):
        kept.append(0 if isinstance(tensor, torch.nn.Parameter) else tensor.nbytes)
        return tensor

    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model(batch).total
    return torch.autograd.grad(loss, list(model.parameters())), sum(kept)


@pytest.fixture
def batch():
    return token_pairs(random_ids([16, 2, 9]), random_ids([3, 17, 5])).batch(np.arange(3), CPU)


WITH_LAYERS = {
    name: MODELS[name]
    for name in ("transformer", "transformer-distance-copy", "universal", "universal-act-convolution")
} | {kind: MODELS["transformer"].replace(positions=kind) for kind in ("relative", "learned", "rotary")}


@pytest.mark.parametrize("name", WITH_LAYERS)
def test_activation_checkpointing_saves_memory_and_draws_the_same_dropout(name, batch):
    eager = build(WITH_LAYERS[name].replace(attention_dropout=0.2, activation_dropout=0.2)).train()
    wrap_layers(model := copy.deepcopy(eager), recompute=True, use_compile=False)
    (found, kept), (expected, eager_kept) = (gradients_and_kept_bytes(one, batch) for one in (model, eager))
    assert_close(found, expected)
    assert kept < 0.6 * eager_kept and model.state_dict().keys() == eager.state_dict().keys()


@pytest.mark.slow
@pytest.mark.parametrize("skips_padding", [False, True])
def test_a_layer_compiles_into_one_graph(batch, monkeypatch, skips_padding):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    eager = build(MODELS["transformer-rotary-gated"])
    wrap_layers(model := copy.deepcopy(eager), recompute=False, use_compile=True)
    with skipping_padding(skips_padding):
        assert_close(*(gradients_and_kept_bytes(one, batch)[0] for one in (model, eager)), atol=1e-4, rtol=1e-4)


def test_a_model_without_layers_is_rejected(short_corpus, tmp_path):
    with pytest.raises(nmt.UserError, match=r"train\.recompute needs"):
        nmt.fit(replace(small_run(short_corpus, tmp_path, max_steps=1, recompute=True), model=MODELS["lstm"]))


@pytest.mark.parametrize("name", ["transformer-rotary-gated", "universal"])
def test_no_padding_reaches_a_linear_layer(name, batch, monkeypatch):
    model, rows = build(MODELS[name]), set()

    def recording(x, *arguments, **options):  # a hook would count as a change to its layer
        rows.add(x.shape[:-1].numel())
        return linear(x, *arguments, **options)

    monkeypatch.setattr("nmt.models.layers.blocks.linear", recording)
    with native.using(None):
        found, _ = gradients_and_kept_bytes(model, batch)
        assert rows == {batch.source_tokens, batch.target_tokens}
        with skipping_padding(False):
            assert_close(found, gradients_and_kept_bytes(model, batch)[0], atol=1e-4, rtol=1e-4)
    assert batch.source.numel() in rows


def test_the_options_do_not_change_a_runs_losses(short_corpus, tmp_path):
    losses = []
    for out, keys in {"eager": {}, "changed": {"recompute": True, "skip_padding": False}}.items():
        config = small_run(short_corpus, tmp_path / out, max_steps=6, log_every=2, **keys)
        config.model = config.model.replace(dropout=0, attention_dropout=0, activation_dropout=0)
        losses.append([event["loss"] for event in events(nmt.fit(config), "log")])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
