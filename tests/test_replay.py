"""CUDA graphs in training, through a stand-in on the CPU."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from cuda_stand_in import Graph, install
from helpers import CPU, MODELS, build, events, random_ids, small_run, token_pairs
from torch.testing import assert_close

import nmt
from nmt.ops import native
from nmt.ops.layout import skipping_padding
from nmt.train import replay
from nmt.train.replay import Shape
from nmt.train.updater import Updater

BUILT_IN = [name for name in MODELS if name != "example"]


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    install(monkeypatch)
    monkeypatch.setattr(Graph, "may_go_back", True)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 1)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (9, 100))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 1)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its LSTM hides a workspace from the stand-in
    with native.using(None), skipping_padding(False):
        yield


def batch(sentences, longest_source, longest_target, edit_weight=1.0, is_varlen=False):
    rng = np.random.default_rng([sentences, longest_source, longest_target])
    sides = (random_ids([most - 1, *rng.integers(1, most, sentences - 1)]) for most in (longest_source, longest_target))
    return token_pairs(*sides).batch(np.arange(sentences), CPU, edit_weight, is_varlen)


def updaters(name, dtype=torch.float32):
    model = build(MODELS[name].changed(dropout=0.0))
    return [Updater(copy.deepcopy(model), nmt.SGDConfig(), 0.1, dtype, replays) for replays in (True, False)]


def assert_same_updates(graphed, plain, updates):
    for micro_batches in updates:
        assert_close(*(one.update(micro_batches, 0.05).metrics for one in (graphed, plain)), rtol=1e-4, atol=1e-4)
    assert_close(graphed.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", BUILT_IN)
def test_replays_give_the_updates_of_plain_steps(name, caplog, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "any", lambda _: True)  # on a CPU, ACT asks whether all have halted
    wide, also_wide, narrow = batch(17, 8, 5), batch(18, 8, 6, edit_weight=2.0), batch(3, 2, 4)
    updates = [[narrow], [wide, narrow], [also_wide, wide], [narrow], [also_wide]]
    assert_same_updates(*updaters(name), updates)
    assert (Graph.captures, Graph.replays, Graph.pools) == (2, 4, 1) and not caplog.messages


@pytest.mark.parametrize("name", [name for name in BUILT_IN if build(MODELS[name]).takes_varlen])
def test_replays_of_variable_length_batches_give_the_updates_of_padded_ones(name, caplog, monkeypatch):
    monkeypatch.setattr(replay, "_VARLEN_BITS", 2)  # much filler, on either side or both
    graphed, plain = updaters(name)
    for sizes in [(3, 2, 4), (17, 8, 5), (18, 8, 5, 2.0), (3, 2, 4), (17, 8, 5), (4, 3, 9), (3, 2, 4), (18, 8, 5)]:
        with torch.random.fork_rng():
            found = graphed.update([batch(*sizes, is_varlen=True)], 0.05).metrics
        assert_close(found, plain.update([batch(*sizes)], 0.05).metrics, rtol=1e-4, atol=1e-4)
    assert_close(graphed.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-4)
    assert Graph.replays and not caplog.messages


def test_batches_of_a_budget_take_few_shapes_and_little_padding():
    shapes, excess = set(), []
    for length in range(4, 257):
        rows = 16_384 // length
        filled = replace(batch(1, 2, 2), source=torch.empty(rows, length), target=torch.empty(rows, length))
        shapes.add(shape := Shape.around(filled))
        assert shape.sentences >= rows and shape.source_length == shape.target_length >= length
        excess.append(shape.sentences * shape.target_length / (rows * length))
    assert len(shapes) < 80 and np.mean(excess) < 1.1 and max(excess) < 1.25


@pytest.mark.parametrize("cause", ["a custom model", "fp16", "the switch", "little memory", "too many shapes"])
def test_steps_stay_plain(cause, monkeypatch):
    if cause == "the switch":
        monkeypatch.setenv("NMT_CUDA_GRAPHS", "0")
    if cause == "little memory":
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 4)
    if cause == "too many shapes":
        monkeypatch.setattr(replay, "_MOST_GRAPHS", 0)
    name = "example" if cause == "a custom model" else "transformer"
    assert_same_updates(*updaters(name, torch.float16 if cause == "fp16" else torch.float32), [[batch(3, 2, 4)]] * 4)
    assert not Graph.captures


@pytest.mark.parametrize("error", [RuntimeError("refused"), torch.OutOfMemoryError()])
def test_after_a_failed_capture_training_goes_on_with_plain_steps(error, caplog, monkeypatch):
    def fail(_):
        raise error

    monkeypatch.setattr(Graph, "capture_end", fail)
    assert_same_updates(*updaters("transformer"), [[batch(3, 2, 4)]] * 5)
    warnings = [message.startswith("Training goes on without CUDA graphs") for message in caplog.messages]
    assert Graph.captures == 1 and warnings == [True]


def test_a_run_replays_if_it_is_asked_to(short_corpus, tmp_path):
    losses, replays = [], []
    for asks in (False, True):
        keys = {"max_steps": 12, "log_every": 4, "skip_padding": False, "cuda_graphs": asks}
        config = small_run(short_corpus, tmp_path / str(asks), **keys)
        config.model = config.model.changed(dropout=0.0, attention_dropout=0.0, activation_dropout=0.0)
        losses.append([event["loss"] for event in events(nmt.fit(config), "log")])
        replays.append(Graph.replays)
    assert losses[1] == pytest.approx(losses[0], abs=1e-3) and 0 == replays[0] < replays[1]
