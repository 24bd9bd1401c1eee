"""Continuous batching, and callers that share it."""

import random
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed, wait
from contextlib import closing

import engines
import pytest
import torch
from engines import assert_same, segments_for
from helpers import MODELS, UNSEEN, build, random_ids, random_model

import nmt
from nmt.decode.engine import engine, scheduler
from nmt.decode.engine.continuous import ContinuousPool
from nmt.decode.engine.pools import SteppingPool

SOURCES = [source for source, _ in UNSEEN[:32]]


@pytest.fixture
def steps(monkeypatch):
    """Each step's pool and its number of sentences. The engine waits for `steps.go`."""

    class Steps(list):
        go = threading.Event()

    def watched(pool):
        seen.append((pool, len(pool.running)))
        assert seen.go.wait(30)
        return step(pool)

    seen, step = Steps(), SteppingPool.step
    seen.go.set()
    monkeypatch.setattr(SteppingPool, "step", watched)
    yield seen
    seen.go.set()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_arrival_and_any_pool_give_each_sentence_what_it_gets_alone(seed):
    rng = random.Random(seed)
    model = build(MODELS[rng.choice(["transformer", "transformer-distance-copy", "transformer-rotary-gated"])])
    slots, work = rng.choice([1, 2, 5, None]), []
    for source in random_ids(rng.choices(range(1, 20), k=14)):
        options = {"length_penalty": rng.choice([0, 1, 2]), "nbest": rng.randint(1, 3)}
        options |= {"max_output_length": rng.randint(2, 15), "keep_bias": rng.choice([0, 0, 1, 2])}
        work += segments_for([source], [{"prefix": source[: rng.randrange(3)]}], beam=3, batch_size=slots, **options)
    with closing(engines.scheduler_for(model, as_on_a_gpu=seed % 2 == 1)) as shared:
        futures = [(time.sleep(rng.random() / 200), shared.submit([segment])[0])[1] for segment in work]
        assert_same([future.result()[0] for future in futures], [engines.run(model, [one])[0] for one in work], 1e-4)


@pytest.mark.parametrize(("name", "count"), [("transformer", 31), ("lstm", 31 + 3 + 3 + 3 + 3)])
def test_slots_are_refilled_as_sentences_end_unless_the_batch_is_fixed(steps, name, count):
    limits = [30] + [2] * 9
    engines.search(build(MODELS[name]), random_ids([9] + [3] * 9), limits=limits, min_length=99, batch_size=2)
    assert len(steps) == count


@pytest.mark.parametrize("options", [{"beam": 2, "nbest": 2}, {"sample": True}, {"draft": "source"}], ids=str)
@pytest.mark.parametrize("name", ["transformer", "universal"])
def test_an_output_that_outgrows_its_pool_restarts_in_the_next_length_bucket(monkeypatch, name, options):
    model, sources, each = build(MODELS[name]), random_ids([2, 3, 1]), [{"seed": (row,)} for row in range(3)]
    options = {**options, "each": each, "limits": [40, 31, 32], "min_length": 99}
    expected = engines.search(model, sources, **options)
    monkeypatch.setattr("nmt.decode.request.MIN_CAPACITY", 32)
    assert {segment.pool_key.capacity for segment in segments_for(sources, **options)} == {32}
    assert_same(results := engines.search(model, sources, **options), expected)
    assert [len(best.tokens) for best, *_ in results] == options["limits"]


def test_a_huge_limit_takes_no_memory_for_it(translator, steps):
    assert translator.translate(SOURCES[:2], max_output_length=10**12) == translator.translate(SOURCES[:2])
    assert {pool.key.capacity for pool, _ in steps} == {256}


def test_a_single_sentence_gets_a_small_pool_and_memory_bounds_a_large_one(steps, monkeypatch):
    model, sources = random_model(), random_ids([3] * 40)
    with closing(engines.scheduler_for(model)) as shared:
        for count in (1, 40, 1):
            shared.submit(segments_for(sources[:count], max_output_length=1))[0].result()
    assert [pool.size for pool in dict(steps)] == [8, 128]
    steps.clear()
    monkeypatch.setattr(engine, "free_memory", lambda _: 8_000_000)
    engines.search(model, sources, max_output_length=1)
    (pool,) = dict(steps)
    held = [*pool._cache.self_kv, *pool._cache.cross_kv, *pool._search.beams]
    assert 2_000_000 < sum(tensor.nbytes for tensor in held) <= 4_400_000


def test_a_pool_that_was_short_of_memory_grows_once_there_is_more(steps, monkeypatch):
    monkeypatch.setattr(engine, "_REGROW_SECONDS", 0)
    with closing(engines.scheduler_for(random_model())) as shared:
        for memory in (1, 10**9):
            monkeypatch.setattr(engine, "free_memory", lambda _, memory=memory: memory)
            shared.submit(segments_for(random_ids([3] * 6), max_output_length=1))[0].result()
    assert [pool.size for pool in dict(steps)] == [1, 8]


def test_a_gpus_fixed_batches_follow_its_memory(steps, monkeypatch):
    sizes = []
    for memory in (10**9, 3 * 10**6):
        monkeypatch.setattr(engine, "free_memory", lambda _, memory=memory: memory)
        engines.run(build(MODELS["universal"]), segments_for(random_ids([30] * 32), limits=[1] * 32), as_on_a_gpu=True)
        sizes.append(max(count for _, count in steps))
        steps.clear()
    assert sizes[0] == 32 > sizes[1] >= 1


def test_an_idle_engine_frees_its_large_pools_and_starts_again(monkeypatch):
    monkeypatch.setattr(scheduler, "_IDLE_SECONDS", 0.01)
    work = segments_for(random_ids([3] * 12), max_output_length=3)
    with closing(engines.scheduler_for(random_model())) as shared:
        (runner,), first = shared._runners, shared.submit(work)[0].result()
        until(lambda: not runner.thread)
        assert not runner.engine._pools and shared.submit(work)[0].result() == first


def test_a_slot_that_held_nan_does_not_spoil_the_next_sentence():
    model, sound = build(MODELS["transformer-distance-copy"], joint=True), [[5, 6], [7]]
    model.source_embedding = torch.nn.Embedding.from_pretrained(model.source_embedding.weight.clone())
    model.source_embedding.weight[19] = torch.nan
    spoiled, *results = engines.search(model, [[19] * 9, *sound], batch_size=1)
    assert spoiled == []
    assert_same(results, engines.search(model, sound))


@pytest.mark.slow
def test_threads_share_a_batch(translator, steps):
    expected = [translator.translate([source])[0] for source in SOURCES]
    steps.clear()
    steps.go.clear()
    with ThreadPoolExecutor(len(SOURCES)) as callers:
        results = callers.map(lambda source: translator.translate([source])[0], SOURCES)
        until(lambda: len(translator._engine._scheduler._requests) == len(SOURCES))
        steps.go.set()
        assert list(results) == expected
    assert max(count for _, count in steps) > len(SOURCES) / 2


@pytest.mark.slow
def test_a_long_list_does_not_starve_another_caller(translator, steps):
    steps.go.clear()
    with ThreadPoolExecutor(1) as other:
        long = other.submit(translator.translate, SOURCES * 2, batch_size=1, beam=1)
        until(lambda: steps)
        short = translator.submit(SOURCES[0], batch_size=1, beam=1)
        short.add_done_callback(lambda _: taken.append(len(steps)))
        taken = []
        steps.go.set()
        long.result()
    assert taken[0] < len(steps) / 4


@pytest.mark.slow
def test_submit_gives_what_search_gives(translator):
    lines = [*SOURCES[:3], "", " ".join(SOURCES)]
    for options in ({}, {"nbest": 3}, {"glossary": {"driver": "Chauffeur"}}, {"rounds": 2}, {"target_prefix": "Der"}):
        futures = {translator.submit(line, **options): line for line in lines}
        for future in as_completed(futures, 60):
            (expected,) = translator.search([futures[future]], **options)
            assert [one.text for one in future.result()] == [one.text for one in expected]


def test_a_callback_may_translate(translator):
    inner = []
    translator.submit(SOURCES[0]).add_done_callback(lambda _: inner.append(translator.submit(SOURCES[1]).result(30)))
    until(lambda: inner)
    assert inner[0][0].text == translator.translate(SOURCES[1:2])[0]


def test_a_request_can_be_cancelled_while_it_waits_or_runs(trained, steps):
    with nmt.Translator.load(trained, devices="cpu", precision="fp32") as translator:
        endless = {"batch_size": 1, "beam": 1, "target_prefix": "Der " * 200}
        steps.go.clear()
        futures = [translator.submit(SOURCES[0], **endless) for _ in range(40)]
        kept = translator.submit(SOURCES[1], batch_size=1, beam=1)
        until(lambda: steps)
        assert all(future.cancel() for future in futures) and len(wait(futures, 5).done) == 40
        steps.go.set()
        assert len(steps) < 100 > len(kept.result(30)[0].tokens) and len(steps) < 100
        assert kept.result()[0].text == translator.translate(SOURCES[1:2], beam=1)[0]
        with pytest.raises(CancelledError):
            futures[0].result()


def test_closing_fails_what_is_left(trained, steps):
    translator = nmt.Translator.load(trained, devices="cpu", precision="fp32")
    steps.go.clear()
    future = translator.submit(SOURCES[0])
    future.add_done_callback(lambda _: steps.go.set())
    translator.close()
    with pytest.raises(nmt.UserError, match="has been closed"):
        future.result(5)


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        (None, {}, "not a string"),
        ("a", {"bean": 2}, "did you mean beam"),
        ("a", {"target_prefix": "a b c d e", "max_output_length": 2}, "raise max_output_length"),
        ("a", {"beam": 10**9}, "beam must be at least 1 and below"),
    ],
)
def test_a_bad_request_fails_alone(translator, line, options, message):
    before, bad, after = (
        translator.submit(SOURCES[0]),
        translator.submit(line, **options),
        translator.submit(SOURCES[1]),
    )
    with pytest.raises(nmt.UserError, match=message):
        bad.result(30)
    assert [future.result(30)[0].text for future in (before, after)] == translator.translate(SOURCES[:2])


@pytest.mark.parametrize("name", ["transformer", "example"])
def test_a_sentence_that_breaks_the_model_fails_alone_in_its_batch(name):
    model, sources = build(MODELS[name]), [[4, 5], [6, 99], [7]]  # 99 is outside the embeddings
    with closing(engines.scheduler_for(model)) as shared:
        first, bad, last = shared.submit(*([segment] for segment in segments_for(sources)))
        assert isinstance(bad.exception(30), IndexError)
        assert_same(first.result(30) + last.result(30), engines.search(model, sources[::2]))


def test_the_encoder_takes_groups_of_similar_length_within_batch_tokens(monkeypatch):
    shapes, prefill = [], ContinuousPool._prefill
    monkeypatch.setattr(
        ContinuousPool, "_prefill", lambda *given: (shapes.append(tuple(given[2].mask.shape)), prefill(*given))
    )
    engines.search(random_model(), random_ids([1, 1, 2, 49, 49, 49]), max_output_length=1, batch_tokens=100)
    assert shapes == [(3, 3), (2, 50), (1, 50)]
