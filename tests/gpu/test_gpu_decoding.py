"""Decoding on a GPU, with the CPU's search as the reference."""

import copy
import gc
import statistics
import time
from contextlib import closing
from functools import partial
from itertools import permutations

import pytest
import torch
from engines import segments_for
from gpu_cases import CAPTURABLE, LINES, MODELS, PRECISIONS, VOCAB_SIZE, forbidding_syncs, new_model
from helpers import CPU, random_ids, vocabulary
from multilingual import TEXTS, published
from torch.testing import assert_close

import nmt
from nmt.decode.engine.continuous import ContinuousPool
from nmt.decode.engine.fixed import FixedPool
from nmt.decode.loading import prepare_replica, start_engines
from nmt.decode.replica import Replica
from nmt.models.config import load_preset
from nmt.parallel.devices import choose_dtype


def replica_and_graphs(model, device, precision="auto", use_graphs=True):
    """As `Translator.load` prepares a model, but without a tokenizer."""
    make_replica = partial(Replica, model, [vocabulary(VOCAB_SIZE)], vocabulary(VOCAB_SIZE), precision)
    return prepare_replica([(model, choose_dtype(precision, [device]), {})], device, make_replica, use_graphs)


def engine_for(*arguments, **options):
    return closing(start_engines(*replica_and_graphs(*arguments, **options), alone=True))


def search(engine, segments):
    return engine.submit(segments)[0].result()


def fixed_length_segments(sentences, beam, length):
    sources = random_ids([19] * sentences, VOCAB_SIZE)
    return segments_for(sources, beam=beam, max_output_length=length - 1, min_length=length)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("preset", ["transformer_base", "transformer_gec", "universal_small", "lstm"])
def test_a_preset_gets_triton_kernels_and_cuda_graphs(preset, precision, cuda, warnings):
    """Otherwise the other tests could pass on the fallback path."""
    replica, graphs = replica_and_graphs(new_model(load_preset(preset)), cuda, precision)
    assert not warnings()
    assert type(replica.backend).__name__ == "TritonBackend" and graphs and not graphs.has_failed


@pytest.mark.parametrize("name", CAPTURABLE)
def test_continuous_batching_gives_the_cpus_outputs(name, device, warnings):
    """Sentences end at many lengths, so slots are refilled."""
    model, lengths = new_model(CAPTURABLE[name]), torch.randint(5, 51, (24,)).tolist()
    sources, segments = random_ids(lengths, VOCAB_SIZE), []
    for beam, keep_bias in ((1, 0), (4, 0), (4, 0.5)):
        segments += segments_for(sources, limits=lengths, beam=beam, keep_bias=keep_bias, batch_size=7)
    results = []
    for where in (device, CPU):
        with engine_for(copy.deepcopy(model), where, "fp32") as engine:
            results.append([best for (best,) in search(engine, segments)])
    same = [(a.log_prob, b.log_prob) for a, b in zip(*results, strict=True) if a.tokens == b.tokens]
    assert len(same) >= 0.9 * len(segments) and not warnings()  # some have a tie
    assert_close(*zip(*same, strict=True), rtol=0, atol=1e-2)


@pytest.mark.parametrize("name", ["transformer", "lstm", "universal"])
def test_steps_and_refills_never_sync(name, device, monkeypatch):
    """Only reading the finished sentences may wait, and that has its own stream."""
    pool, methods = (ContinuousPool, ["_advance", "admit"]) if name == "transformer" else (FixedPool, ["_step"])
    segments = fixed_length_segments(40, 4, 9)
    with engine_for(new_model(MODELS[name]), device) as engine:
        search(engine, segments)  # compiles the kernels and captures the graphs
        for method in methods:
            monkeypatch.setattr(pool, method, forbidding_syncs(device)(getattr(pool, method)))
        assert len(search(engine, segments)) == 40


@pytest.mark.parametrize("beam", [1, 4])
def test_cuda_graphs_speed_up_decoding(beam, cuda):
    """Large batches gain little, so their speed-ups are only printed. `pytest -rP` shows them."""

    def seconds(engine, segments):
        started = time.perf_counter()
        search(engine, segments)
        return time.perf_counter() - started

    model, speedups = new_model(load_preset("transformer_base")), {}
    with engine_for(copy.deepcopy(model), cuda, use_graphs=False) as eager, engine_for(model, cuda) as graphed:
        for sentences in (1, 32, 2048):
            segments = fixed_length_segments(sentences, beam, 30)
            ratios = [seconds(eager, segments) / seconds(graphed, segments) for _ in range(5)]
            speedups[sentences] = round(statistics.median(ratios), 2)  # the median drops the run that captures
    print(f"speed-up by number of sentences: {speedups}")
    assert speedups[1] > 1


@pytest.mark.parametrize("name", ["nllb", "mbart"])
def test_slots_have_their_own_languages(name, device, warnings):
    def scores(devices):
        with nmt.Translator.load(published(name), devices=devices, precision="fp32") as translator:
            options = {"max_output_length": 8, "batch_size": 3}
            futures = [
                translator.submit(TEXTS[one][0], source_lang=one, target_lang=other, **options)
                for one, other in permutations(TEXTS, 2)
            ]
            return [future.result()[0].score for future in futures]

    assert_close(scores(str(device)), scores("cpu"), rtol=0, atol=1e-2)
    assert not warnings()


def test_an_ensemble_takes_a_glossary_and_a_prefix_samples_and_scores(device, tiny_model, warnings):
    searches = [
        {"glossary": {"the": "Zorro", "euros": "Taler"}, "no_repeat_ngram_size": 2, "target_prefix": "Der"},
        {"sample": True, "top_p": 0.9},
        {"sample": True, "top_k": 5, "nbest": 2},
    ]

    def scores(devices):
        ensemble, lines = nmt.Translator.load([tiny_model] * 2, devices=devices, precision="fp32"), LINES[:16]
        found = [best for options in searches for best, *_ in ensemble.search(lines, max_output_length=20, **options)]
        return torch.tensor([one.score for one in (*found, *ensemble.score(lines, lines))])

    is_close = torch.isclose(scores(str(device)), scores("cpu"), atol=2e-3)
    assert (~is_close).sum() <= 2 and not warnings()  # a sample may have a tie


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_alignments_agree_with_the_cpus(device, tiny_model, warnings, precision):
    def links(devices, precision):
        pairs = nmt.Translator.load(tiny_model, devices=devices, precision=precision).score(
            LINES[:16], LINES[16:32], alignments=True
        )
        return {(row, link) for row, pair in enumerate(pairs) for link in pair.alignments}

    found, expected = links(str(device), precision), links("cpu", "fp32")
    assert len(found & expected) > 0.8 * len(found | expected) and not warnings()


def test_decoding_continues_when_memory_runs_out(cuda, tiny_model, warnings):
    """torch's allocator is capped at a quarter of what a full pool needs. The engine cannot see that cap."""
    lines, options = LINES * 32, {"batch_size": 2048, "beam": 16, "max_output_length": 12}
    torch.cuda.reset_peak_memory_stats(cuda)
    with nmt.Translator.load(tiny_model, devices=str(cuda), precision="fp32") as translator:
        in_use = torch.cuda.memory_allocated(cuda)
        expected = translator.translate(lines, **options)
    needed = torch.cuda.max_memory_allocated(cuda) - in_use
    with nmt.Translator.load(tiny_model, devices=str(cuda), precision="fp32") as translator:
        gc.collect()
        torch.cuda.empty_cache()
        cap = torch.cuda.memory_reserved(cuda) + needed / 4
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info(cuda)[1], cuda)
        try:
            found = translator.translate(lines, **options)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, cuda)
    assert warnings(), "memory never ran out"
    assert sum(map(str.__eq__, found, expected)) > 0.9 * len(lines)  # other batch shapes may break ties differently
