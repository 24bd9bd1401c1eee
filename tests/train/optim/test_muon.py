import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, MODELS, build, events, interrupted_fit, random_ids, small_run, token_pairs
from safetensors.torch import load_file
from torch.testing import assert_close

import nmt
from nmt.train.hooks.metric import ValidMetric
from nmt.train.optim.muon import orthogonalize
from nmt.train.plan import make_plan
from nmt.train.run.folder import RunFolder
from nmt.train.updater import Updater


def batch(size=90):
    """Large enough for full-rank gradients. With lower rank, Muon amplifies rounding errors."""
    return token_pairs(random_ids([6, 2, 4] * 30), random_ids([3, 7, 5] * 30)).batch(np.arange(size), CPU)


def test_a_matrix_keeps_its_singular_vectors_and_gets_singular_values_near_one():
    x = torch.randn(3, 8, 20) * torch.logspace(0, -1.5, 8)[:, None]
    left, _, right = torch.linalg.svd(x, full_matrices=False)
    scales = left.mT @ orthogonalize(x / x.norm(dim=(1, 2), keepdim=True)) @ right.mT
    diagonals = scales.diagonal(dim1=1, dim2=2)
    assert_close(scales, diagonals.diag_embed(), atol=1e-3, rtol=0)
    assert diagonals.min() > 0.6 and diagonals.max() < 1.25


@pytest.mark.parametrize("name", ["transformer", "lstm-no-feeding", "universal-act"])
def test_updates_equal_torchs_muon_on_layers_and_adam_on_the_rest(name):
    model = build(MODELS[name].replace(dropout=0.0))
    start, plain, data = copy.deepcopy(model), copy.deepcopy(model).train(), batch()
    hidden, tables, vectors = [], [], []
    for key, weight in plain.named_parameters():
        is_table = any(word in key for word in ("embedding", "head", "signal", "halting"))
        (vectors if weight.dim() == 1 else tables if is_table else hidden).append(weight)
    groups = [{"params": tables, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    optimizers = [
        torch.optim.Muon(hidden, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.98), eps=1e-3),
    ]
    updater = Updater(model, nmt.MuonConfig(weight_decay=0.1, clip_norm=0, eps=1e-3), 0.1, torch.float32)
    for _ in range(3):
        updater.update([data], 0.01)
        (plain(data, 0.1).total / data.target_tokens).backward()
        for optimizer in optimizers:
            optimizer.step()
        plain.zero_grad()
    for ours, theirs, first in zip(model.parameters(), plain.parameters(), start.parameters(), strict=True):
        assert (ours - theirs).norm() < 0.2 * (theirs - first).norm()  # both round to bf16, each in its own way


def test_a_gradient_that_is_not_finite_leaves_no_trace():
    data, models = batch(), [model := build(MODELS["transformer"].replace(dropout=0.0)), copy.deepcopy(model)]
    for model, weights in zip(models, ([1, torch.nan, 1], [1, 1]), strict=True):
        updater = Updater(model, nmt.MuonConfig(weight_decay=0.1), 0.1, torch.float32)
        assert [bool(updater.update([data], 0.01, one).skipped) for one in weights] == [one != 1 for one in weights]
    assert_close(*(model.state_dict() for model in models), atol=0, rtol=0)


@pytest.mark.slow
def test_muon_learns_and_resumes_exactly(short_corpus, tmp_path):
    whole, parts = (
        replace(small_run(short_corpus, tmp_path / out, max_steps=30, log_every=10), optim="muon") for out in "ab"
    )
    interrupted_fit(parts, 13)
    assert_close(*(load_file(nmt.fit(config) / "model.safetensors") for config in (whole, parts)), atol=0, rtol=0)
    first, _, last = (event["loss"] for event in events(whole.out, "log"))
    assert last < first


def chosen(config):
    folder = RunFolder(Path(config.out))
    with folder.locked():
        planned = make_plan(config, ValidMetric.built_in("bleu"), folder, torch.float32, (), ()).config
    return planned.optim.name, planned.data.batch_tokens, planned.optim.lr


def test_auto_is_muon_for_a_new_transformer_whose_updates_are_large_enough(corpus, trained, tmp_path):
    config = replace(small_run(corpus, tmp_path), optim=nmt.TrainConfig().optim)
    assert chosen(replace(config, optim="adam")) == ("adam", 512, 0.004)
    assert chosen(config) == chosen(replace(config, optim="muon")) == ("muon", 1024, 0.008)
    for changes in (
        {"model": "transformer_small"},
        {"model": MODELS["lstm"]},
        {"model": nmt.TransformerConfig(width=64), "data": replace(config.data, batch_tokens=511)},
        {"data": replace(config.data, batch_size=32)},
        {"model": "transformer_small", "data": replace(config.data, batch_tokens=4096), "init": str(trained)},
    ):
        assert chosen(replace(config, **changes))[0] == "adam"


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_auto_resumes_with_the_optimizer_that_a_run_began_with(short_corpus, tmp_path, name):
    whole, parts = (
        replace(small_run(short_corpus, tmp_path / out, max_steps=4, log_every=1), optim=name) for out in "ab"
    )
    interrupted_fit(parts, 2)
    assert events(nmt.fit(replace(parts, optim="auto"))) == events(nmt.fit(whole))
