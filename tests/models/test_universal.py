"""The Universal Transformer, its convolutional transition, and ACT."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CPU, SMALL_MODEL, UNIVERSAL, build, events, random_ids, small_run, token_pairs, vocabulary
from torch.nn import functional as F
from torch.testing import assert_close

import nmt
from nmt.models.build import build_model
from nmt.models.config import load_preset
from nmt.models.layers.act import ACTState
from nmt.models.layers.convolution import SeparableConvolution
from nmt.models.layers.embeddings import sinusoids
from nmt.ops.varlen import skipping_padding


@pytest.fixture
def pairs():
    return token_pairs(random_ids([6, 1, 4]), random_ids([3, 7, 1]))


def test_it_is_a_transformer_with_tied_layers_and_signals_before_each(pairs):
    model, batch = build(UNIVERSAL), pairs.batch(np.arange(3), CPU)
    reference = build(nmt.TransformerConfig(**SMALL_MODEL | {"encoder_layers": 2, "decoder_layers": 3}))
    reference.source_embedding = reference.target_embedding = model.target_embedding
    reference.encoder_norm, reference.decoder_norm = model.encoder.norm, model.decoder.norm
    for stack, layers in ((model.encoder, reference.encoder), (model.decoder, reference.decoder)):
        for step, layer in enumerate(layers):
            layer.self_attention, layer.feed_forward = stack.self_attention, stack.transition
            layer.cross_attention = model.cross_attention

            def add_signals(_, inputs, step=step, stack=stack):
                x, *others = inputs
                again = sinusoids(torch.arange(x.size(1)), 16) if step else 0  # the reference adds the first itself
                return x + again + 4 * stack.step_signal.weight[step], *others

            layer.register_forward_pre_hook(add_signals)

    def hidden(one):
        return one.decode(batch.target, batch.target_mask, one.encode(batch.source, batch.source_mask)).hidden

    with skipping_padding(False):  # the hook takes a sentence in each row
        expected = hidden(reference)
    assert_close(hidden(model)[batch.target_mask], expected[batch.target_mask], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("causal", "padding"), [(True, (4, 0)), (False, (2, 2))])
def test_the_convolution_matches_conv1d(causal, padding):
    convolution, x = SeparableConvolution(6, 3, 5, causal, 0.0), torch.randn(2, 7, 6)
    depthwise = F.conv1d(F.pad(x.mT, padding), convolution.taps.T[:, None], groups=6)
    assert_close(convolution.depthwise(x, None, None, ""), depthwise.mT)


def test_act_matches_a_loop_over_positions():
    hidden, logits = torch.randn(5, 1, 40, 3), torch.randn(5, 1, 40, 1) * 2 - 1
    act = ACTState(hidden[0], torch.arange(40)[None] < 30)
    for step in range(5):
        act.add(hidden[step], logits[step], is_last=step == 4)
    counts, remainders = [], []
    for position in range(30):
        cumulative, output = 0.0, torch.zeros(3)
        for step, probability in enumerate(logits[:, 0, position, 0].sigmoid().tolist()):
            halts = cumulative + probability > 0.99 or step == 4
            weight = 1 - cumulative if halts else probability
            cumulative, output = cumulative + weight, weight * hidden[step, 0, position] + (1 - weight) * output
            if halts:
                break
        counts.append(step + 1)
        remainders.append(weight)
        assert_close(act.output[0, position], output)
    assert len(set(counts)) > 3
    assert act.totals()[0].tolist() == pytest.approx([sum(counts), sum(counts) + sum(remainders)])


def test_the_ponder_cost_and_steps_do_not_depend_on_padding_or_batching(pairs):
    model = build(replace(UNIVERSAL, act=True))
    together = model(pairs.batch(np.arange(3), CPU))
    alone = [model(pairs.batch(np.array([row]), CPU)).metrics for row in range(3)]
    assert_close(together.metrics, {name: sum(one[name] for one in alone) for name in alone[0]})
    assert_close(together.total, together.metrics["loss"] + together.metrics["extra_loss"])


@pytest.mark.parametrize(("probability", "steps"), [(0.999, (1, 1)), (0.4, (3, 3)), (0.01, (4, 6))])
def test_a_fixed_halting_probability_gives_the_expected_steps_and_cost(pairs, probability, steps):
    model, batch = build(replace(UNIVERSAL, act=True)), pairs.batch(np.arange(3), CPU)
    for stack in (model.encoder, model.decoder):
        stack.halting_unit.weight.data.zero_()
        stack.halting_unit.bias.data.fill_(torch.tensor(probability).logit())
    calls = []
    model.decoder.transition.register_forward_hook(lambda *_: calls.append(1))
    means = {name: value.item() / batch.target_tokens for name, value in model(batch).metrics.items()}
    assert (means["encoder_steps"], means["decoder_steps"]) == pytest.approx(steps) and len(calls) == steps[1]
    assert means["extra_loss"] == pytest.approx(0.01 * sum(count + 1 - (count - 1) * probability for count in steps))


def test_the_mean_steps_are_logged_and_the_validation_loss_has_no_ponder_cost(corpus, tmp_path):
    config = replace(small_run(corpus, tmp_path, max_steps=2), model=replace(UNIVERSAL, act=True, ponder_cost=100))
    logged, validation = events(nmt.fit(config))
    assert 1 <= logged["encoder_steps"] <= 4 and 1 <= logged["decoder_steps"] <= 6
    assert logged["extra_loss"] > 200 and logged["loss"] < 10 and validation["valid_loss"] < 10


@pytest.mark.parametrize(
    ("name", "steps", "width", "inner", "heads"),
    [("tiny", 4, 128, 256, 4), ("small", 3, 256, 1024, 4), ("base", 6, 1024, 4096, 16)],
)
def test_presets_have_their_documented_sizes(name, steps, width, inner, heads):
    with torch.device("meta"):
        model = build_model(load_preset(f"universal_{name}"), vocabulary(100), vocabulary(100), True)
    matrices = sum(weight.numel() for weight in model.parameters() if weight.dim() == 2)
    assert matrices == (100 + 2 * steps) * width + 12 * width**2 + 4 * width * inner
    assert model.cross_attention.heads == heads
