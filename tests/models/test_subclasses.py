"""A subclass of nmt.Transformer keeps the fast paths of what it leaves alone, and no override is bypassed."""

import copy
import threading
import time
from contextlib import closing

import engines
import numpy as np
import pytest
import subclasses as ideas
import torch
from helpers import CPU, build, forced_log_prob, random_ids, token_pairs, uncached_log_probs, vocabulary
from mock_cuda import Graph, install
from t5_memory import MemoryTransformer
from torch.nn import functional as F

import nmt
from nmt.decode.loading import start_engines
from nmt.decode.replica import Replica
from nmt.models.contract import batches_continuously
from nmt.models.custom.uncached import Uncached, for_search
from nmt.models.prepacking import cpu_backend, use_backend
from nmt.ops.cpu.native import kernels
from nmt.ops.varlen import skipping_padding

SIZES = {"encoder_layers": 2, "decoder_layers": 2, "width": 64, "feed_forward": 48, "heads": 2, "dropout": 0}
ALL = {"fused encoder", "fused decoder", "continuous batching", "KV cache"}
DECODER_CHANGED = {"fused encoder", "KV cache"}
FAST_PATHS = {
    ideas.Unchanged: ALL,
    ideas.GatedEncoder: ALL,
    ideas.AppendsSlots: ALL,
    ideas.AddsLoss: ALL,
    ideas.OneMoreLayer: ALL,
    ideas.NewEncoderLayer: ALL - {"fused encoder"},
    ideas.OtherScale: ALL - {"fused encoder"},
    ideas.Patched: ALL - {"fused encoder"},
    ideas.NewFeedForward: DECODER_CHANGED,
    ideas.NewAttention: DECODER_CHANGED,
    ideas.OtherHeads: DECODER_CHANGED,
    ideas.Hooked: DECODER_CHANGED,
    ideas.LoRA: DECODER_CHANGED,
    ideas.Wrapped: DECODER_CHANGED,
    ideas.CappedLogits: ALL - {"continuous batching"},
    ideas.CappedCopy: ALL - {"continuous batching"},
    ideas.HeadReadsExtras: ALL - {"continuous batching"},
    MemoryTransformer: ALL - {"continuous batching"},
    ideas.ChangesDecode: {"fused encoder", "fused decoder"},
    ideas.PatchesDecode: {"fused encoder", "fused decoder"},
    ideas.MixesPositions: {"fused encoder"},
    ideas.Windowed: {"fused encoder"},
}
EVERY_IDEA = [*FAST_PATHS, ideas.NoCache]
LENGTHS, EOS = (5, 1, 9, 3, 7), 3


def model_of(cls, **options):
    return build(nmt.CustomConfig(cls, **SIZES | options))


def prepared(model, dtype=torch.float32):
    model = for_search(model)
    use_backend(model, cpu_backend(model, dtype))
    return model


def twins(cls, **options):
    """The model in plain PyTorch, and as the engine gets it."""
    plain, other = model_of(cls, **options), model_of(cls, **options)
    other.load_state_dict(plain.state_dict())
    return plain, other


def assert_scores_are_those_of_decode(plain, sources, results, tolerance=1e-3):
    for source, candidates in zip(sources, results, strict=True):
        expected = [forced_log_prob(plain, source, one.tokens) for one in candidates]
        assert [one.log_prob for one in candidates] == pytest.approx(expected, abs=tolerance) != []


@pytest.mark.parametrize("cls", EVERY_IDEA)
def test_search_computes_what_encode_and_decode_do(cls):
    (plain, other), sources = twins(cls), random_ids(LENGTHS)
    results = engines.search(prepared(other), sources, beam=3, nbest=3, max_output_length=7, min_length=4, batch_size=3)
    assert_scores_are_those_of_decode(plain, sources, results)


@pytest.mark.parametrize("cls", EVERY_IDEA)
def test_so_does_int8_within_its_rounding(cls):
    (plain, other), sources = twins(cls), random_ids(LENGTHS)
    results = engines.search(prepared(other, torch.int8), sources, beam=2, max_output_length=4, min_length=4)
    assert_scores_are_those_of_decode(plain, sources, results, tolerance=0.5)


@pytest.mark.skipif(not kernels(), reason="needs the CPU kernels")
@pytest.mark.parametrize("cls", FAST_PATHS)
def test_only_the_changed_part_loses_its_fast_paths(cls):
    searched = prepared(model := model_of(cls))
    used = {
        "fused encoder": model.fused_encoder,
        "fused decoder": model.fused_decoder,
        "continuous batching": batches_continuously(searched),
        "KV cache": not isinstance(searched, Uncached),
    }
    assert {name for name in used if used[name]} == FAST_PATHS[cls]


@pytest.mark.parametrize("skips_padding", [True, False])
@pytest.mark.parametrize("cls", EVERY_IDEA)
def test_training_computes_the_same_as_one_sentence_at_a_time(cls, skips_padding):
    model, sources, targets = model_of(cls), random_ids(LENGTHS), random_ids(LENGTHS[::-1])
    expected = -sum(map(forced_log_prob, [model] * len(sources), sources, targets))
    with skipping_padding(skips_padding):
        loss = model.train()(token_pairs(sources, targets).batch(np.arange(len(sources)), CPU))
    assert loss.metrics["loss"].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("cls", EVERY_IDEA)
def test_each_passes_check_model(cls, caplog):
    nmt.check_model(nmt.CustomConfig(cls, **SIZES))
    assert "passes every check" in caplog.text


def test_a_heads_own_logits_are_trained_with_label_smoothing():
    model, batch = model_of(ideas.CappedLogits), token_pairs(*[random_ids([4])] * 2).batch(np.arange(1), CPU)
    hidden = model.decode(batch.target, batch.target_mask, model.encode(batch.source, batch.source_mask)).hidden[0]
    logits = 3 * (hidden @ model.head.weight.T / 3).tanh()
    expected = F.cross_entropy(logits, batch.labels, label_smoothing=0.2, reduction="sum")
    torch.testing.assert_close(model(batch, 0.2).total, expected)


def test_the_copy_head_has_the_same_gradient_through_its_log_probs_as_through_its_loss():
    model, batch = model_of(nmt.Transformer, copy=True), token_pairs(*[[[5, 6, 5], [7]]] * 2).batch(np.arange(2), CPU)
    gradients = []
    for loss in (model.head.loss, super(nmt.SoftmaxHead, model.head).loss):
        memory = model.encode(batch.source, batch.source_mask)
        total = loss(model.decode(batch.target, batch.target_mask, memory).hidden, memory, batch, 0.0)
        gradients.append(torch.autograd.grad(total, [*model.parameters()]))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_int8_logits_are_not_shifted():
    plain, hidden = model_of(nmt.Transformer), torch.randn(3, 64)
    with torch.no_grad():
        plain.head.weight += 1
        logits = prepared(copy.deepcopy(plain), torch.int8).head.logits(hidden)
        torch.testing.assert_close(logits, plain.head.logits(hidden), atol=0.1, rtol=0)


@pytest.mark.parametrize("cls", [ideas.NoCache, ideas.ChangesDecode])
def test_without_a_cache_greedy_and_speculative_search_take_the_best_token(cls):
    (plain, other), sources = twins(cls), random_ids(LENGTHS)
    greedy = engines.search(model := prepared(other), sources, beam=1, max_output_length=8)
    engines.assert_same(engines.search(model, sources, draft="source", max_output_length=8), greedy)
    for source, [best] in zip(sources, greedy, strict=True):
        log_probs = uncached_log_probs(plain, source, best.tokens)[:-1, EOS + 1 :]
        assert (log_probs.argmax(1) + EOS + 1).tolist() == best.tokens


def test_a_slow_search_is_explained(caplog):
    for_search(model_of(type("OnlyDecode", (ideas.ChangesDecode,), {})))
    assert "OnlyDecode overrides decode but not advance" in caplog.text


def test_a_memory_that_outgrows_the_kv_cache_moves_to_a_larger_one(monkeypatch):
    monkeypatch.setattr("nmt.decode.request.MIN_CAPACITY", 32)
    (plain, other), sources = twins(ideas.AppendsSlots, slots=27), random_ids([1, 9, 2, 2])
    results = engines.search(prepared(other), sources, beam=2, max_output_length=5, batch_size=1)
    assert_scores_are_those_of_decode(plain, sources, results)


def test_the_steps_after_a_custom_encoder_are_captured_and_the_encoder_is_not(monkeypatch):
    install(monkeypatch)
    monkeypatch.setattr(Graph, "may_go_back", True)
    monkeypatch.setattr("nmt.decode.request.MIN_CAPACITY", 32)
    model, sources = model_of(ideas.AppendsSlots), random_ids([3, 3, 3])
    calls = []
    model.encoder_norm.register_forward_hook(lambda *_: calls.append(None))
    results = engines.run(
        model, engines.segments_for(sources, beam=2, min_length=6, max_output_length=6, batch_size=1), graphs=True
    )
    assert len(calls) == 3 and Graph.replays > Graph.captures > 0
    assert_scores_are_those_of_decode(model, sources, results)


@pytest.mark.parametrize(("has_hook", "instances"), [(False, 2), (True, 1)])
def test_engines_do_not_share_what_a_custom_encoder_keeps(monkeypatch, has_hook, instances):
    threads, models = set(), set()

    class KeepsItsSource(nmt.Transformer):
        def encode(self, source, mask):
            self.source = source
            threads.add(threading.get_ident())
            models.add(self)
            time.sleep(0.005)
            return super().encode(self.source, mask)

    monkeypatch.setattr("nmt.decode.engine.scheduler.get_intra_op_threads", lambda: 2)
    (plain, model), sources = twins(KeepsItsSource), random_ids([4] * 200)
    if has_hook:
        model.encoder_norm.register_forward_hook(lambda *_: None)
    segments = engines.segments_for(sources, beam=1, max_output_length=2, batch_size=8)
    with closing(start_engines(Replica(prepared(model), [vocabulary(20)], vocabulary(20)))) as scheduler:
        results = scheduler.submit(segments)[0].result()
    assert len(threads) == 2 and instances <= len(models) <= 2 * instances - 1
    assert_scores_are_those_of_decode(plain, sources, results)


def test_a_subclass_has_the_defaults_and_limits_of_its_baseline():
    config = nmt.CustomConfig(ideas.GatedEncoder, width=512, positions="learned", max_positions=40).with_defaults()
    baseline = nmt.TransformerConfig(width=512, positions="learned", max_positions=40)
    assert config.arguments == baseline.options() | {"gain": 0.0}
    assert (config.position_limit, config.default_learning_rate()) == (40, baseline.default_learning_rate())


class SetsOptions(nmt.Transformer):
    def __init__(self, source, target, joint, **options):
        super().__init__(source, target, joint, copy=True, **{"positions": "learned"} | options)


def test_options_that_a_subclass_sets_itself_are_recorded_and_give_way_to_the_users():
    config = nmt.CustomConfig(SetsOptions).with_defaults()
    assert build(config).config == config.base == nmt.TransformerConfig(copy=True, positions="learned")
    assert config.arguments == config.base.options() and config.position_limit == 1024
    assert build(config.replace(positions="sinusoid")).config.positions == "sinusoid"
    with pytest.raises(nmt.UserError, match="multiple values for keyword argument 'copy'"):
        config.replace(copy=False).check_before_training()


def test_a_hook_on_a_linear_layer_sees_neither_the_activation_nor_the_residual():
    block, x, seen = model_of(nmt.Transformer).encoder[0].feed_forward, torch.randn(1, 3, 64), []
    expected = block(x)
    for layer in (block.expand, block.output):
        layer.register_forward_hook(lambda layer, inputs, y: seen.append((y, inputs[0] @ layer.weight.T)))
    torch.testing.assert_close(block(x), expected)
    torch.testing.assert_close(*zip(*seen, strict=True))


def test_a_patched_class_is_not_fused(monkeypatch):
    monkeypatch.setattr(nmt.FeedForward, "forward", lambda self, x: x)
    (plain, other), sources = twins(nmt.Transformer), random_ids(LENGTHS)
    assert_scores_are_those_of_decode(plain, sources, engines.search(prepared(other), sources, max_output_length=4))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (nmt.CustomConfig(ideas.AppendsSlots, slot=2), "did you mean model.slots"),
        (nmt.CustomConfig(ideas.AppendsSlots, positions="rope"), "model.positions"),
        (nmt.CustomConfig(ideas.AppendsSlots, width=30), "multiple of model.heads"),
    ],
)
def test_a_mistake_is_explained_before_training(config, message):
    with pytest.raises(nmt.UserError, match=message):
        config.check_before_training()
