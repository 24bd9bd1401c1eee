"""The recurrent model against Luong's equations and PyTorch's own modules."""

import copy

import numpy as np
import pytest
import torch
from helpers import CPU, MODELS, build, random_ids, token_pairs
from torch import nn
from torch.testing import assert_close

from nmt.ops.cpu.repeated_linear import RepeatedLinear
from nmt.ops.recurrent import run_bidirectional


def reference_loss(model, source, target):
    """Luong's equations for one sentence, a token at a time, through torch's own modules and autograd."""
    config, scale = model.config, model.config.embedding_width**0.5
    states, last = model.encoder(model.source_embedding(torch.tensor([*source, 3])) * scale)
    last = (last[0] if config.cell == "lstm" else last)[-2:].flatten()
    first = model.bridge(last).tanh().view(config.decoder_layers, -1, config.width).unbind(1)
    state = first if config.cell == "lstm" else first[0]
    decoder, weights = model.decoder, dict(model.decoder.named_parameters())
    if config.input_feeding:
        inputs = config.embedding_width + model.feed.in_features
        decoder = type(decoder)(inputs, config.width, config.decoder_layers).double()
        weights["weight_ih_l0"] = torch.cat([weights["weight_ih_l0"], model.feed.weight], dim=1)
    attended, loss = torch.zeros(model.combine.out_features), 0
    for token, label in zip([2, *target], [*target, 3], strict=True):
        x = model.target_embedding.weight[token] * scale
        x = torch.cat([x, attended]) if config.input_feeding else x
        (hidden,), state = torch.func.functional_call(decoder, weights, (x[None], state))
        context = (states @ (model.keys.weight.T @ hidden)).softmax(0) @ states
        attended = model.combine(torch.cat([context, hidden])).tanh()
        loss = loss - (model.head.weight @ attended + model.head.bias).log_softmax(0)[label]
    return loss


@pytest.mark.parametrize("name", ["lstm", "lstm-no-feeding", "gru", "gru-no-feeding"])
def test_the_loss_and_gradients_match_the_reference(name):
    model = build(MODELS[name])
    plain = copy.deepcopy(model).double()
    sources, targets = random_ids([6, 1, 4]), random_ids([3, 7, 1])
    loss = model(token_pairs(sources, targets).batch(np.arange(3), CPU)).total
    expected = sum(reference_loss(plain, source, target) for source, target in zip(sources, targets, strict=True))
    actual = [loss, *torch.autograd.grad(loss, list(model.parameters()))]
    reference = [expected, *torch.autograd.grad(expected, list(plain.parameters()))]
    assert_close(actual, reference, atol=1e-4, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("lengths", [[5, 1, 3, 5], [1], [2, 2]])
def test_the_encoder_matches_a_packed_sequence(cls, lengths):
    rnn, x = cls(6, 4, 3, bidirectional=True), torch.randn(len(lengths), max(lengths), 6, requires_grad=True)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    packed, _ = rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    results = []
    for outputs in (run_bidirectional(rnn, x, mask)[mask], nn.utils.rnn.pad_packed_sequence(packed, True)[0][mask]):
        results.append([outputs, *torch.autograd.grad(outputs.sin().sum(), [x, *rnn.parameters()])])
    assert_close(*results)


@pytest.mark.parametrize(("shape", "has_bias"), [((5, 5), True), ((5, 5), False), ((3, 5, 5), False)])
@pytest.mark.parametrize("frozen", [False, True])
def test_repeated_linear_matches_autograd(shape, has_bias, frozen):
    weight, x = torch.randn(shape, requires_grad=not frozen), torch.randn(*shape[:-2], 2, 5, requires_grad=True)
    bias = torch.randn(5, requires_grad=True) if has_bias else None
    leaves = [tensor for tensor in (x, weight, bias) if tensor is not None and tensor.requires_grad]
    results = []
    for step in (RepeatedLinear(weight, bias), lambda x: x @ weight.mT + (bias if has_bias else 0)):
        step(x)  # a step whose output is unused
        loss = (step(step(step(x).tanh()).tanh()) + step(torch.ones_like(x))).square().sum()
        torch.autograd.grad(loss, x, retain_graph=True)  # as for a saliency map
        results.append([torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)])
    assert_close(*results, atol=1e-4, rtol=1e-4)
