"""CUDA graphs in decoding, through a mock on the CPU."""

from contextlib import closing
from dataclasses import replace

import engines
import pytest
import torch
from engines import assert_same
from helpers import LSTM, MODELS, build, random_ids, vocabulary
from mock_cuda import Graph, install
from multilingual import published

from nmt.decode.engine import continuous
from nmt.decode.engine.cuda_graphs import graphs_for
from nmt.decode.ensemble import Ensemble
from nmt.decode.loading import start_engines
from nmt.decode.replica import Replica
from nmt.formats.model_folder import load_spec, read_tensors
from nmt.models.transformer import Transformer

TRANSFORMER, EOS = MODELS["transformer"], 3
CAPTURED = {name: config for name, config in MODELS.items() if name != "example"} | {
    "relative": replace(TRANSFORMER, positions="relative", norm="rms", gated=True),
    "learned": replace(TRANSFORMER, positions="learned", max_positions=18, post_norm=True),
    "lstm-copy": replace(LSTM, copy=True),
}
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def mock_cuda(monkeypatch):
    install(monkeypatch)
    monkeypatch.setattr(Graph, "may_go_back", True)  # nothing that is kept lies in the graphs' memory
    monkeypatch.setattr("nmt.decode.engine.fixed._GPU_GROWTH", 6)
    monkeypatch.setattr("nmt.decode.request.MIN_CAPACITY", 32)  # the reference attends to all of it


def segments(lengths=(1, 4, 2, 1), **options):
    """The outputs' limits are 13, 22, 16 and 13 tokens."""
    options = {"beam": 3, "nbest": options.get("beam", 3), "min_length": 99} | options
    return engines.segments_for(random_ids(lengths), [{"seed": (row,)} for row in range(len(lengths))], **options)


def assert_replays_change_nothing(model, work, **engine):
    assert_same(results := engines.run(model, work, graphs=True, **engine), engines.run(model, work, **engine))
    return results


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("name", CAPTURED)
def test_replays_give_the_results_of_eager_steps(name, beam, caplog):
    work = segments(beam=beam, batch_size=3, position_limit=CAPTURED[name].position_limit)
    assert_replays_change_nothing(build(CAPTURED[name]), work)
    assert Graph.replays > 3 * Graph.captures > 0 and not caplog.messages


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 1, "keep_bias": 1.0},
        {"keep_bias": 1.0, "no_repeat_ngram_size": 2},
        {"beam": None, "nbest": 1, "sample": True, "top_k": 9, "top_p": 0.9, "temperature": 2},
        {"beam": None, "nbest": 1, "sample": True, "top_p": 0.9},
    ],
    ids=str,
)
@pytest.mark.parametrize("members", [1, 2])
def test_every_option_holds_in_replays_and_sentences_end_by_themselves(options, members, caplog):
    def favor_eos_late(log_probs, context):
        log_probs[:, :, EOS] += context.lengths / 2 - 4

    runs = tuple((token, token) for token in range(5, 20))
    target = replace(vocabulary(20), forced_bos=(4,), search_forces_bos=True, suppressed_sequences=runs)
    model = build(TRANSFORMER) if members == 1 else Ensemble([build(TRANSFORMER), build(LSTM)])
    work = segments([6, 3, 9, 5, 2], **options, min_length=1, processors=(favor_eos_late,), batch_size=3)
    work[1] = work[1]._replace(prefix=[4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15], limit=15)
    results = assert_replays_change_nothing(model, work, target=target)
    assert len({len(best.tokens) for best, *_ in results}) > 1 and Graph.replays and not caplog.messages


def test_a_pools_graphs_are_captured_once_whatever_the_requests_differ_in():
    scheduler = engines.scheduler_for(model := build(TRANSFORMER), graphs=True)
    for turn in range(3):
        work = segments([1, 4, 2, 1, 3, 2], batch_size=4, length_penalty=turn / 2, nbest=turn + 1, min_length=99 + turn)
        assert_same(scheduler.submit(work)[0].result(), engines.run(model, work))
        assert (Graph.captures, Graph.pools) == (2, 1)  # steps of four slots, and of two


def test_steps_are_padded_to_few_sizes_and_by_little():
    sizes = [continuous.graph_size(count) for count in range(1, 8193)]
    assert len(set(sizes)) == 21 and all(count <= size for count, size in enumerate(sizes, 1))
    assert all(size < 1.5 * count for count, size in enumerate(sizes, 1) if count > 64)


def test_custom_models_subclasses_and_the_switch_run_eagerly(monkeypatch):
    class Subclass(Transformer):
        def advance(self, tokens, state):
            calls.append(1)
            return super().advance(tokens, state)

    calls = []
    for model in (build(MODELS["example"]), Subclass(vocabulary(20), vocabulary(20), True, **TRANSFORMER.options())):
        engines.run(model, segments([1]), graphs=True)
    monkeypatch.setenv("NMT_CUDA_GRAPHS", "0")
    engines.run(build(TRANSFORMER), segments([1]), graphs=True)
    assert not Graph.captures and len(calls) > 13


@pytest.mark.parametrize("name", ["transformer", "universal-convolution"])
def test_a_failed_capture_warns_once_and_changes_no_result(name, caplog):
    def read(log_probs, context):
        int(context.lengths.max())

    assert_replays_change_nothing(build(MODELS[name]), segments([1, 2, 3], processors=(read,), batch_size=2))
    (message,) = caplog.messages
    assert "without CUDA graphs" in message and message.endswith("is capturing") and Graph.captures == 1


@pytest.mark.parametrize("name", ["transformer", "lstm"])
@pytest.mark.parametrize(("call", "is_halved"), [(3, True), (2, False)], ids=["in an eager step", "in a capture"])
def test_running_out_of_memory_gives_up_the_memory_pool_but_not_graphs(name, call, is_halved, caplog):
    calls = iter(range(1, 999))

    def allocate(log_probs, context):
        if next(calls) == call:
            raise torch.OutOfMemoryError

    work = segments([1, 1, 4, 4], processors=(allocate,))
    assert_replays_change_nothing(build(MODELS[name]), work)
    assert Graph.pools == 2 and Graph.replays
    assert ["ran out of memory" in message for message in caplog.messages] == [True] * is_halved


@pytest.fixture(scope="module", params=["nllb", "mbart"])
def folder(request):
    """It is made before CUDA is mocked, which would break transformers' imports."""
    return published(request.param)


def test_refilled_slots_get_their_own_languages(folder):
    spec = load_spec(folder)
    model, target = spec.build_with(read_tensors(folder, spec)), spec.tokenizers.for_search().target.vocabulary
    work = [one for _, token in target.languages[:4] for one in segments((2, 3), language=token, batch_size=3)]

    def search(graphs):
        replica = Replica(model, [spec.tokenizers.source.vocabulary], target)
        with closing(
            start_engines(replica, graphs_for(model, replica.device) if graphs else None, alone=True)
        ) as engine:
            return engine.submit(work)[0].result()

    assert_same(results := search(graphs=True), search(graphs=False))
    assert Graph.replays > 3 * Graph.captures > 0 and len({best.log_prob for best, *_ in results}) == len(work)
