"""The model options for GEC: the copy head, loss weights for edits, word dropout and the ALiBi-style bias."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CPU, MODELS, build, random_ids, token_pairs, uncached_log_probs
from torch.testing import assert_close

import nmt
from nmt.models.layers.distance_bias import alibi_table
from nmt.models.layers.embeddings import embed_tokens
from nmt.ops.attention import DistanceBias, Mask, attention
from nmt.ops.loss import softmax_loss, softmax_loss_reference

COPYING = {name: replace(MODELS[name], copy=True) for name in ("transformer-distance-copy", "lstm", "universal")}


@pytest.mark.parametrize("name", COPYING)
def test_the_copy_heads_loss_is_that_of_a_distribution_over_the_vocabulary(name):
    model, sources, targets = build(COPYING[name]), [[4, 5, 4, 6], [7]], [[4, 9, 6], [8, 8, 7, 9]]
    losses = []
    for source, target in zip(sources, targets, strict=True):
        log_probs = uncached_log_probs(model, source, target)
        assert_close(log_probs.exp().sum(1), torch.ones(len(target) + 1))
        losses.append(-log_probs[range(len(target) + 1), [*target, 3]])
    batch = token_pairs(sources, targets).batch(np.arange(2), CPU, edit_weight=3)
    assert batch.loss_weights.tolist() == [1, 3, 1, 1, 3, 3, 1, 3, 1]
    assert_close(model(batch, 0.0).total, torch.cat(losses) @ batch.loss_weights)


@pytest.mark.parametrize("name", COPYING)
def test_models_with_a_copy_head_pass_check_model(name, caplog):
    nmt.check_model(COPYING[name])
    assert "passes every check" in caplog.text


def test_a_closed_gate_leaves_only_the_sources_tokens():
    model = build(COPYING["lstm"])
    model.head.gate.bias.data.fill_(-50)
    assert_close(uncached_log_probs(model, [4, 5, 4], [9]).exp()[:, [3, 4, 5]].sum(1), torch.ones(2))


def test_copying_needs_a_joint_vocabulary():
    with pytest.raises(nmt.UserError, match="one vocabulary"):
        build(COPYING["lstm"], joint=False)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_chunked_loss_with_weights_and_copying_matches_the_reference(smoothing):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((11, 8), (20, 8), (20,), (11,))]
    (hidden, weight, bias, extra), labels, loss_weights = inputs, torch.randint(20, (11,)), torch.rand(11) * 3
    losses = [
        softmax_loss(hidden, weight, labels, smoothing, bias, loss_weights, extra, chunk=4),
        softmax_loss_reference(hidden, weight, labels, smoothing, bias, loss_weights, extra),
    ]
    assert_close(*([loss, *torch.autograd.grad(loss, inputs)] for loss in losses), atol=1e-4, rtol=1e-4)


def test_word_dropout_zeroes_whole_vectors_and_only_in_training():
    table, tokens = torch.nn.Embedding(20, 8), torch.randint(20, (40, 50))
    vectors = embed_tokens(table, tokens, 0.25)
    is_dropped = (vectors == 0).all(2)
    assert is_dropped.float().mean() == pytest.approx(0.25, abs=0.03)
    assert_close(vectors[~is_dropped], table(tokens)[~is_dropped] / 0.75)
    assert torch.equal(embed_tokens(table.eval(), tokens, 0.25), table(tokens))


@pytest.mark.parametrize("key", ["source_word_dropout", "target_word_dropout"])
@pytest.mark.parametrize("name", COPYING)
def test_every_architecture_drops_words(name, key):
    model = build(replace(COPYING[name], dropout=0, **{key: 0.5}))
    batch = token_pairs(random_ids([9]), random_ids([9])).batch(np.arange(1), CPU)
    assert model.eval()(batch, 0).total != model.train()(batch, 0).total


def test_the_alibi_bias_has_a_slope_for_each_head():
    distances = DistanceBias(alibi_table(3, heads=2, max_slope=1, device=CPU), torch.tensor([[0, 3]]))
    scores = Mask(torch.tensor([[[True, True, False]]]), distances).dense
    assert scores.tolist() == [[[[0, -1, -np.inf], [-3, -2, -np.inf]], [[0, -0.25, -np.inf], [-0.75, -0.5, -np.inf]]]]


@pytest.mark.parametrize("distances", [None, DistanceBias(torch.randn(3, 7), torch.arange(5)[None])])
def test_bf16_attention_and_its_gradients_match_fp32(distances):
    inputs = [torch.randn(2, 5, 3, 8, requires_grad=True), torch.randn(2, 5, 2, 3, 8, requires_grad=True)]
    mask = Mask(torch.rand(2, 1, 5) < torch.tensor([1, 0.5, 0.5, 0, 1]), distances)
    outputs = [attention(*inputs, mask, 0.35), attention(*(one.bfloat16() for one in inputs), mask, 0.35).float()]
    assert_close(*([one, *torch.autograd.grad(one.sum(), inputs)] for one in outputs), atol=0.05, rtol=0.05)
