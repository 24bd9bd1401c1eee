"""CUDA graphs in decoding, through a stand-in on the CPU."""

from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from cuda_stand_in import Graph, install
from gpu_checks import Checks
from helpers import CPU, LSTM, MODELS, UNSEEN, build, random_ids, vocabulary

import nmt
from nmt.data.store import Sentences
from nmt.decode.beams import Pace
from nmt.decode.config import SearchConfig
from nmt.decode.replica import Replica
from nmt.decode.search import GPU_PACE
from nmt.decode.tasks import Task
from nmt.models.transformer import Transformer
from nmt.ops import native

TRANSFORMER, EOS = MODELS["transformer"], 3
CAPTURED = {name: config for name, config in MODELS.items() if name != "example"} | {
    "relative": replace(TRANSFORMER, positions="relative", norm="rms", gated=True),
    "learned": replace(TRANSFORMER, positions="learned", max_positions=18, post_norm=True),
    "lstm-copy": replace(LSTM, copy=True),
}


@pytest.fixture(autouse=True)
def in_torch_alone():
    """As on a GPU. The stand-in cannot record a C++ kernel."""
    with native.using(None):
        yield


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    install(monkeypatch)
    monkeypatch.setattr("nmt.decode.search.CPU_PACE", Pace(3, 2, 0.25))


def task(lengths=(1, 4, 2, 1), **keys):
    """The outputs' limits are 13, 22, 16 and 13 tokens."""
    config = SearchConfig(**{"beam": 3, "nbest": keys.get("beam", 3)} | keys)
    return Task(Sentences.from_ids(random_ids(lengths), vocabulary(20)), config)


def shun_eos(log_probs, progress):
    log_probs[:, :, EOS] -= 100


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert [one.tokens for one in ours] == [one.tokens for one in theirs] != []
        assert [one.log_prob for one in ours] == pytest.approx([one.log_prob for one in theirs], abs=1e-3)


def replicas(config=TRANSFORMER, target=None):
    model = build(config)
    return [Replica(model, target or vocabulary(20), "fp32", may_capture) for may_capture in (True, False)]


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("name", CAPTURED)
def test_replays_give_the_results_of_plain_steps(name, beam, caplog):
    graphed, plain = replicas(CAPTURED[name])
    work = task(beam=beam)._replace(most_positions=CAPTURED[name].most_positions)
    assert_same(graphed(work, [shun_eos]), plain(work, [shun_eos]))
    assert Graph.captures >= 3 and Graph.replays == 5 * Graph.captures and not caplog.messages


@pytest.mark.parametrize("corrects", [False, True])
@pytest.mark.parametrize("beam", [1, 3])
def test_every_hook_holds_in_replays_and_sentences_end_by_themselves(beam, corrects):
    def tire(log_probs, progress):
        log_probs[:, :, EOS] += progress.length * (progress.sentences[:, None] + 1) / 4 - 4

    runs = tuple((token, token) for token in range(5, 20))
    graphed, plain = replicas(target=replace(vocabulary(20), lead=(4,), forces_lead=True, banned_sequences=runs))
    work = task([6, 3, 9, 5], beam=beam, keep_bias=1.0)._replace(corrects=corrects)
    assert_same(found := graphed(work, [tire]), plain(work, [tire]))
    assert len({len(best.tokens) for best, *_ in found}) > 1 and Graph.replays


@pytest.mark.parametrize(
    "keys",
    [
        {"glossary": {"driver": "Chauffeur", "francs": "Schweizer Franken", "The": "Der"}, "nbest": 2},
        {"target_prefixes": ["Unsere Ärztin hat am achten Mai um acht Uhr", "", "Der"], "no_repeat_ngram_size": 1},
        {"sample": True, "top_k": 9, "top_p": 0.99, "temperature": 2, "nbest": 2},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_an_ensemble_is_steered_in_replays_as_in_plain_steps(trained, keys, monkeypatch, caplog):
    results = []
    for switch in "10":
        monkeypatch.setenv("NMT_CUDA_GRAPHS", switch)
        translator = nmt.Translator.load([trained] * 2, devices="cpu", precision="fp32")
        results.append(list(translator.search([source for source, _ in UNSEEN[:3]], **keys)))
    assert results[0] == results[1] and Graph.replays and not caplog.messages


def test_the_gpus_pace_captures_once_in_32_steps_and_all_searches_share_a_pool(monkeypatch):
    monkeypatch.setattr("nmt.decode.search.CPU_PACE", GPU_PACE)
    (graphed, plain), works = replicas(), [task([1, 9, 2]), task([2])]
    for work in works:
        assert_same(graphed(work, [shun_eos]), plain(work, [shun_eos]))
    assert (Graph.captures, Graph.pools) == (2 + 1, 1)


def test_threads_that_share_a_replica_take_turns():
    (graphed, plain), works = replicas(), [task(), task([3, 1])]
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda work: graphed(work, [shun_eos]), works))
    for ours, work in zip(found, works, strict=True):
        assert_same(ours, plain(work, [shun_eos]))


def test_custom_models_subclasses_and_the_switch_keep_to_plain_steps(monkeypatch):
    class Subclass(Transformer):
        pass

    for model in (build(MODELS["example"]), Subclass(TRANSFORMER, vocabulary(20), vocabulary(20), True)):
        Replica(model, vocabulary(20), "fp32")(task([1]))
    monkeypatch.setenv("NMT_CUDA_GRAPHS", "0")
    replicas()[0](task([1]))
    assert not Graph.captures


@pytest.mark.parametrize("name", ["transformer", "universal-convolution"])
def test_a_failed_capture_warns_once_and_changes_no_result(name, caplog):
    def read(log_probs, progress):
        int(progress.length)

    (graphed, plain), work = replicas(MODELS[name]), task([1, 2])
    for _ in range(2):
        assert_same(graphed(work, [shun_eos, read]), plain(work, [shun_eos]))
    (message,) = caplog.messages
    assert "without CUDA graphs" in message and message.endswith("is capturing") and Graph.captures == 1


def raising(error, at_call):
    calls = iter(range(1, 999))

    def hook(log_probs, progress):
        if next(calls) == at_call:
            raise error

    return hook


@pytest.mark.parametrize(("call", "is_halved"), [(3, True), (4, False)], ids=["in a plain step", "in a capture"])
def test_running_out_of_memory_gives_up_the_pool_but_not_graphs(call, is_halved, caplog):
    (graphed, plain), work = replicas(), task()
    assert_same(graphed(work, [shun_eos, raising(torch.OutOfMemoryError(), call)]), plain(work, [shun_eos]))
    assert Graph.pools == 2 and ["ran out of memory" in message for message in caplog.messages] == [True] * is_halved


@pytest.mark.parametrize("call", [2, 3], ids=["in a capture", "after replays"])
def test_a_hook_can_cancel_the_search_and_the_next_one_works(call):
    (graphed, plain), work = replicas(), task([1])
    with pytest.raises(CancelledError):
        graphed(work, [shun_eos, raising(CancelledError(), call)])
    assert_same(graphed(work), plain(work))


def test_the_gpu_checks_pass_and_notice_plain_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_checks.load_preset", lambda _: TRANSFORMER)
    monkeypatch.setattr("gpu_checks.random_pairs", lambda _: Mock(source=task([1, 2]).sources))
    monkeypatch.setattr("gpu_checks.VOCABULARY", vocabulary(20))
    checks = Checks(CPU, tmp_path)
    assert "the same tokens" in checks.graphs("corrector")
    assert "1 at beam 4" in checks.graph_speed("any", batches=(1,), length=2)
    monkeypatch.setenv("NMT_CUDA_GRAPHS", "0")
    with pytest.raises(AssertionError, match="not replayed"):
        checks.graphs("corrector")
