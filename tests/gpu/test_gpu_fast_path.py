"""Training steps on a GPU: the Triton kernels, torch.compile and CUDA graphs must not change the gradients."""

import copy
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from gpu_cases import CAPTURABLE, MODELS, SMOOTH_MUON, forbidding_syncs, new_model, random_pairs
from helpers import CPU
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import nmt
from nmt.data.sampler import BatchSampler
from nmt.models.config import load_preset
from nmt.ops.varlen import skipping_padding
from nmt.parallel.devices import choose_dtype, use_device
from nmt.parallel.ranks import Ranks
from nmt.train.loader import Prefetcher
from nmt.train.perf.fast_path import enable_fast_path
from nmt.train.updater import Updater

OPTIONS = ("skip_padding", "recompute", "compile", "cuda_graphs")


def short_pairs(count):
    """About a quarter of a batch of them is padding."""
    return random_pairs(count, 14, 29)


def whole_batch(pairs, device, is_varlen=False):
    return pairs.batch(np.arange(len(pairs)), device, is_varlen=is_varlen)


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def gradient_and_seconds(model, corpora, enabled=(), precision="auto"):
    """With these options on and the others off: the first batch's gradient, and the time of an update on each batch."""
    model, device = copy.deepcopy(model), next(model.parameters()).device
    loop = nmt.LoopConfig(**{option: option in enabled for option in OPTIONS})
    updater = Updater(model, nmt.AdamConfig(), 0.1, choose_dtype(precision, [device]), loop.cuda_graphs)
    with use_device(device, precision), skipping_padding(loop.skip_padding):
        first = corpora[0]
        is_varlen = (
            bool(enabled)
            and enable_fast_path(updater, loop, first, len(first.target.tokens), Ranks(device), 0).is_varlen
        )
        batches = [whole_batch(pairs, device, is_varlen) for pairs in corpora]
        for _ in range(4):  # by the last round, each shape has its graph
            started = time.perf_counter()
            assert sum(updater.update([batch], 0.0).skipped for batch in batches) == 0  # waits for the GPU
        seconds = time.perf_counter() - started
        (updater.loss(batches[0]).total / batches[0].target_tokens).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]), seconds


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_gradients_equal_the_cpus(name, device):
    model, pairs = new_model(MODELS[name]), random_pairs(3)

    def loss_and_gradients(device):
        with use_device(device, "fp32"):
            replica, batch = copy.deepcopy(model).to(device), whole_batch(pairs, device)
            loss = replica(batch, 0.1).total / batch.target_tokens
            return [loss, *torch.autograd.grad(loss, list(replica.parameters()))]

    assert_close(loss_and_gradients(device), loss_and_gradients(CPU), rtol=0, atol=1e-4, check_device=False)


@pytest.mark.parametrize("enabled", [*zip(OPTIONS), ("skip_padding", "compile", "cuda_graphs")], ids="+".join)
def test_an_option_keeps_the_gradient(enabled, device, warnings):
    """Each option also turns on the fused loss. `pytest -rP` shows the speed-ups."""
    preset, tokens = ("transformer_base", 16_384) if device.type == "cuda" else ("transformer_tiny", 64)
    model = new_model(load_preset(preset), dropout=0.0).to(device)
    corpora = [short_pairs(tokens // 30 + extra) for extra in range(3)]
    torch.compiler.reset()
    (found, seconds), (expected, eager_seconds) = (gradient_and_seconds(model, corpora, on) for on in (enabled, ()))
    print(f"{preset}: {eager_seconds / seconds:.2f}x the speed of eager steps")
    assert relative_error(found, expected) < 0.05 and not warnings()  # the two paths round differently in bf16


@pytest.mark.parametrize("name", CAPTURABLE)
def test_cuda_graphs_keep_the_gradient(name, cuda, warnings):
    model, corpora = new_model(CAPTURABLE[name]).to(cuda), [short_pairs(count) for count in (17, 40, 18)]
    found, expected = (
        gradient_and_seconds(model, corpora, on, "fp32")[0] for on in (("skip_padding", "cuda_graphs"), ())
    )
    assert relative_error(found, expected) < 1e-3 and not warnings()


@pytest.mark.parametrize("name", CAPTURABLE)
def test_each_replay_draws_new_dropout_masks(name, cuda, warnings):
    model, batch = new_model(CAPTURABLE[name], dropout=0.3).to(cuda), whole_batch(short_pairs(17), cuda)
    updater = Updater(model, nmt.SGDConfig(), 0.1, choose_dtype("auto", [cuda]), True)
    with use_device(cuda, "auto"):
        losses = {float(updater.update([batch], 0.0).metrics["loss"]) for _ in range(6)}
    assert len(losses) == 6 and not warnings()


@pytest.mark.parametrize(
    "optimizer", [SMOOTH_MUON, nmt.AdamConfig(eps=1e-4), nmt.SGDConfig()], ids=lambda one: one.name
)
def test_the_optimizers_graph_follows_the_learning_rate_and_skips_nan(optimizer, device, warnings):
    model, batch = new_model(MODELS["transformer"]).to(device), whole_batch(short_pairs(40), device)

    def weight_change(use_graphs):
        updater = Updater(copy.deepcopy(model), optimizer, 0.1, torch.float32, use_graphs)
        for step, rate in enumerate([1e-3, 2e-3, 0.0, 9.0, 5e-3, 1e-3]):
            updater.update([batch], rate, torch.nan if step == 3 else None)
        return (parameters_to_vector(updater.model.parameters()) - parameters_to_vector(model.parameters())).detach()

    with use_device(device, "fp32"):
        assert relative_error(weight_change(True), weight_change(False)) < 0.02 and not warnings()


def test_training_continues_after_a_failed_capture(cuda, warnings, monkeypatch):
    model, batch = new_model(MODELS["transformer"], dropout=0.1).to(cuda), whole_batch(short_pairs(9), cuda)
    monkeypatch.setattr("nmt.models.transformer.dropout", lambda x, _: x * float(x.isfinite().all()))  # a sync
    updater = Updater(model, nmt.AdamConfig(), 0.1, choose_dtype("auto", [cuda]), True)
    with use_device(cuda, "auto"):
        first, *_, last = (updater.update([batch], 0.01).metrics["loss"] for _ in range(9))
    assert len(warnings()) == 1 and last < first


@pytest.mark.parametrize("name", MODELS)
def test_updates_never_sync(name, device):
    model, ranks = new_model(MODELS[name], dropout=0.1).to(device), Ranks(device)
    tokens = 4096 if device.type == "cuda" else 64  # a large batch uses other kernels than a small one
    pairs, loop = random_pairs(500), nmt.LoopConfig(micro_batch_tokens=tokens, compile=False)
    batching = enable_fast_path(Updater(model, nmt.SGDConfig(), 0.1, torch.float32), loop, pairs, 2 * tokens, ranks, 0)
    auto, prefetcher = (
        choose_dtype("auto", [device]),
        Prefetcher(BatchSampler(pairs, 2 * tokens, seed=1), batching, ranks),
    )
    cases = [(nmt.AdamConfig(), auto, False), (nmt.MuonConfig(), auto, True), (nmt.SGDConfig(), torch.float16, False)]
    with use_device(device, "auto"), closing(prefetcher):
        for optimizer, dtype, use_graphs in cases:
            updater, micro_batches = Updater(model, optimizer, 0.1, dtype, use_graphs), next(prefetcher).micro_batches
            for _ in range(3):  # these set up libraries, the optimizer's state and graphs
                updater.update(micro_batches, 1e-4)
            with forbidding_syncs(device):
                updater.update(micro_batches, 1e-4)
                next(prefetcher)


def test_a_long_run_of_transformer_base_uses_the_whole_fast_path(cuda, warnings, caplog):
    model, ranks, pairs = new_model(load_preset("transformer_base")).to(cuda), Ranks(cuda), random_pairs(20_000)
    updater = Updater(model, nmt.AdamConfig(), 0.1, choose_dtype("auto", [cuda]), True)
    torch.compiler.reset()
    with use_device(cuda, "auto"):
        batching = enable_fast_path(updater, nmt.LoopConfig(max_minutes=60), pairs, 16_384, ranks, 0)
        with closing(Prefetcher(BatchSampler(pairs, 16_384, seed=1), batching, ranks)) as prefetcher:
            outcomes = [updater.update(next(prefetcher).micro_batches, 1e-4) for _ in range(60)]
    assert batching.is_varlen and "Compiling" in caplog.text and not warnings()
    assert not any(outcome.skipped for outcome in outcomes)
