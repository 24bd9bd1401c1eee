"""CUDA graphs in training, tested on the CPU with fake graphs."""

import copy
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CPU, MODELS, SMALL_MODEL, build, events, random_ids, small_run, token_pairs
from mock_cuda import Graph, install
from torch.testing import assert_close
from user_hooks import last_weights, quick_run

import nmt
from nmt.data.sampler import BatchSampler
from nmt.io.lines import read_lines
from nmt.ops.cpu import native
from nmt.ops.varlen import skipping_padding
from nmt.parallel.ranks import Ranks
from nmt.train.perf import cuda_graphs, fast_path
from nmt.train.perf.cuda_graphs import BucketShape, pad_batch
from nmt.train.updater import Updater

BUILT_IN = [name for name in MODELS if name != "example"]
SGD = nmt.SGDConfig()
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    install(monkeypatch)
    monkeypatch.setattr(Graph, "may_go_back", True)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 1)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (9, 100))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 1)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its LSTM hides a workspace from the fake graphs
    with native.using(None), skipping_padding(False):
        yield


def batch(sentences, max_source, max_target, edit_weight=1.0, is_varlen=False):
    rng = np.random.default_rng([sentences, max_source, max_target])
    sides = (random_ids([n - 1, *rng.integers(1, n, sentences - 1)]) for n in (max_source, max_target))
    return token_pairs(*sides).batch(np.arange(sentences), CPU, edit_weight, is_varlen)


def updaters(name, dtype=torch.float32, optimizer=SGD):
    model = build(MODELS[name].replace(dropout=0.0))
    return [Updater(copy.deepcopy(model), optimizer, 0.1, dtype, replays) for replays in (True, False)]


def assert_same_updates(graphed, eager, updates):
    for micro_batches in updates:
        assert_close(*(one.update(micro_batches, 0.05).metrics for one in (graphed, eager)), rtol=1e-4, atol=1e-4)
    assert_close(graphed.model.state_dict(), eager.model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", BUILT_IN)
def test_replays_give_the_updates_of_eager_steps(name, caplog, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "any", lambda _: True)  # on a CPU, ACT asks whether all have halted
    wide, also_wide, narrow = batch(17, 8, 5), batch(18, 8, 6, edit_weight=2.0), batch(3, 2, 4)
    updates = [[narrow], [wide, narrow], [also_wide, wide], [narrow], [also_wide]]
    assert_same_updates(*updaters(name), updates)
    assert (Graph.captures, Graph.replays, Graph.pools) == (2 + 1, 4 + 4, 1) and not caplog.messages


@pytest.mark.parametrize("name", [name for name in BUILT_IN if build(MODELS[name]).supports_varlen])
def test_replays_of_variable_length_batches_give_the_updates_of_padded_ones(name, caplog, monkeypatch):
    monkeypatch.setattr("nmt.train.perf.cuda_graphs._MIN_VARLEN_UNITS", 2)  # much padding, on either side or both
    graphed, eager = updaters(name)
    for sizes in [(3, 2, 4), (17, 8, 5), (18, 8, 5, 2.0), (3, 2, 4), (17, 8, 5), (4, 3, 9), (3, 2, 4), (18, 8, 5)]:
        with torch.random.fork_rng():
            found = graphed.update([batch(*sizes, is_varlen=True)], 0.05).metrics
        assert_close(found, eager.update([batch(*sizes)], 0.05).metrics, rtol=1e-4, atol=1e-4)
    assert_close(graphed.model.state_dict(), eager.model.state_dict(), rtol=0, atol=1e-4)
    assert Graph.replays and not caplog.messages


OPTIMIZERS = [
    nmt.AdamConfig(eps=1e-4, weight_decay=0.1),
    nmt.MuonConfig(eps=1e-4, weight_decay=0.1),
    nmt.SGDConfig(nesterov=True, weight_decay=0.1),
    nmt.YellowFinConfig(),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda one: one.name)
def test_the_optimizers_graph_follows_the_rate_skips_and_keeps_frozen_rows(optimizer, caplog, monkeypatch):
    graphed, eager = both = updaters("transformer", optimizer=optimizer)
    one, first = batch(32, 8, 8), graphed.model.target_embedding.weight[4:9].detach().clone()
    for updater in both:
        updater.freeze({"target_embedding.weight": torch.arange(4, 9)})
    # The first update is skipped, and so is the fifth.
    for number, (rate, weight) in enumerate(zip([9, 0.01, 0, 0.03, 9, 0.002], [torch.nan, 1, 1, 1] * 2, strict=False)):
        if number == 3 and optimizer.name != "yellowfin":
            monkeypatch.setattr(graphed._optimizer, "step", None)  # only a replay can step now
        assert [bool(updater.update([one], rate, weight / 99).skipped) for updater in both] == [weight != 1] * 2
    assert_close(graphed.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)
    assert graphed.log_values() == pytest.approx(eager.log_values(), rel=0.01) and not caplog.messages
    assert_close(graphed.model.target_embedding.weight[4:9], first, rtol=0, atol=0)


def test_after_the_optimizers_capture_fails_its_step_is_still_taken(caplog, monkeypatch):
    def fail_at_the_second(_):
        if Graph.captures == 2:
            raise RuntimeError("refused")

    monkeypatch.setattr(Graph, "capture_end", fail_at_the_second)
    assert_same_updates(*updaters("transformer", optimizer=OPTIMIZERS[1]), [[batch(32, 8, 8)]] * 5)
    assert Graph.captures == 2 and len(caplog.messages) == 1


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("fault", [None, "a stale input", "a replay that does nothing"])
def test_graphs_are_compared_with_the_eager_path_before_the_first_step(name, fault, caplog, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "any", lambda _: True)
    monkeypatch.setattr(fast_path, "_GPU", "cpu")
    monkeypatch.setattr(fast_path, "_use_kernels", lambda *_: True)  # fake graphs cannot see the interpreter
    graphed, eager = updaters(name)
    with monkeypatch.context() as patch:
        if fault == "a stale input":
            patch.setattr(torch.Tensor, "copy_", lambda self, _: self)
        elif fault:
            patch.setattr(Graph, "replay", lambda _: None)
        pairs, loop = token_pairs(random_ids([5, 1, 9]), random_ids([2, 7, 4])), nmt.LoopConfig(max_steps=9)
        fast_path.enable_fast_path(graphed, loop, pairs, 64, Ranks(CPU), 0.0)
    Graph.replays = 0
    assert_same_updates(graphed, eager, [[batch(3, 2, 4)]] * 4)
    assert bool(Graph.replays) == (not fault)
    assert ["without CUDA graphs: MismatchError" in message for message in caplog.messages] == [True] * bool(fault)


@pytest.mark.parametrize("tokens", [1000, 4096, 4700, 18_000, 25_000])
def test_bucket_padding_is_under_three_percent_on_news(tokens):
    if not (path := Path(os.environ.get("NMT_DATA", ""), "wmt-news/train.tsv.gz")).exists():
        pytest.skip("it needs NMT_DATA")
    sides = zip(*(line.split("\t") for line in read_lines(str(path))), strict=True)
    pairs = token_pairs(*([[4] * (len(text) // 5) for text in side] for side in sides))  # about five letters per token
    stream = BatchSampler(pairs, tokens, seed=1)
    batches = [pairs.batch(next(stream), CPU, is_varlen=True) for _ in range(100)]
    filled = [pad_batch(one, BucketShape.for_batch(one)) for one in batches]
    assert sum(one.padded_tokens for one in batches) > 0.97 * sum(one.padded_tokens for one in filled)


def test_batches_of_a_budget_take_few_shapes_and_little_padding():
    shapes, excess = set(), []
    for length in range(4, 257):
        rows = 16_384 // length
        filled = replace(batch(1, 2, 2), source=torch.empty(rows, length), target=torch.empty(rows, length))
        shapes.add(shape := BucketShape.for_batch(filled))
        assert shape.sentences >= rows and shape.source_length == shape.target_length >= length
        excess.append(shape.sentences * shape.target_length / (rows * length))
    assert len(shapes) < 80 and np.mean(excess) < 1.1 and max(excess) < 1.25


@pytest.mark.parametrize("cause", ["a custom model", "fp16", "the switch", "little memory", "too many shapes"])
def test_steps_stay_eager(cause, monkeypatch):
    if cause == "the switch":
        monkeypatch.setenv("NMT_CUDA_GRAPHS", "0")
    if cause == "little memory":
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 4)
    if cause == "too many shapes":
        monkeypatch.setattr(cuda_graphs, "_MAX_GRAPHS", 0)
    name = "example" if cause == "a custom model" else "transformer"
    assert_same_updates(*updaters(name, torch.float16 if cause == "fp16" else torch.float32), [[batch(3, 2, 4)]] * 4)
    assert not Graph.captures


@pytest.mark.parametrize("error", [RuntimeError("refused"), torch.OutOfMemoryError()])
def test_after_a_failed_capture_training_continues_with_eager_steps(error, caplog, monkeypatch):
    def fail(_):
        raise error

    monkeypatch.setattr(Graph, "capture_end", fail)
    assert_same_updates(*updaters("transformer"), [[batch(3, 2, 4)]] * 5)
    warnings = [message.startswith("Training goes on without CUDA graphs") for message in caplog.messages]
    assert Graph.captures == 1 and warnings == [True]


def test_the_cuda_graphs_option_turns_on_replays(short_corpus, tmp_path):
    losses, replays, padding = [], [], []
    for enabled in (False, True):
        keys = {"max_steps": 12, "log_every": 4, "skip_padding": False, "cuda_graphs": enabled}
        config = small_run(short_corpus, tmp_path / str(enabled), **keys)
        config.model = config.model.replace(dropout=0.0, attention_dropout=0.0, activation_dropout=0.0)
        losses.append([event["loss"] for event in events(nmt.fit(config), "log")])
        replays.append(Graph.replays)
        padding.append(sum(event["padding"] for event in events(config.out, "log")))
    assert losses[1] == pytest.approx(losses[0], abs=1e-3) and 0 == replays[0] < replays[1]
    assert padding[0] < padding[1]


def halve_the_rate(state):
    for group in state.optimizer.param_groups:
        group["lr"] *= 0.5


CHANGES = {
    "none": lambda state: state.log(norm=state.model.eval().target_embedding.weight.norm()),
    "frozen": lambda state: state.model.encoder.requires_grad_(False),
    "attribute": lambda state: setattr(state.model.decoder[0].feed_forward.norm, "eps", 9.0),
    "hook": lambda state: state.model.decoder_norm.register_forward_hook(lambda module, inputs, output: output / 2),
    "rate": halve_the_rate,
    "momentum": lambda state: state.optimizer.param_groups[0].update(momentum=0.1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_replay_bypasses_what_a_callback_changes(short_corpus, trained, tmp_path, caplog, change):
    callback, outs = SimpleNamespace(on_step_end=lambda state: state.step == 5 and CHANGES[change](state)), []
    norms = []
    for use_graphs in (False, True):
        config = quick_run(short_corpus, trained, tmp_path / str(use_graphs), max_steps=9, cuda_graphs=use_graphs)
        config.train.skip_padding = False
        config.model, config.optim = nmt.TransformerConfig(**SMALL_MODEL, dropout=0.0), SGD
        outs.append(nmt.fit(config, [callback, SimpleNamespace(on_step_end=lambda one: norms.append(one.grad_norm))]))
    assert_close(*map(last_weights, outs), rtol=0, atol=1e-4)
    assert norms[9:] == pytest.approx(norms[:9], rel=1e-3)
    assert Graph.replays and ("goes on without CUDA graphs" in caplog.text) == (change != "none")
