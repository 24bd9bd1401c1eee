"""The training kernels of each build, against autograd on the references in fp64."""

import numpy as np
import pytest
import torch
from helpers import CPU, MODELS, build, random_ids, token_pairs
from torch.testing import assert_close

import nmt
from nmt.ops.activation import ACTIVATIONS, activate, activate_reference
from nmt.ops.attention import DistanceBias, Mask, apply_rope, attention, attention_reference
from nmt.ops.cpu import native
from nmt.ops.cpu.epilogue import Epilogue
from nmt.ops.cpu.gemm import PrepackedMatrix, prepack_cache, weight_gradient
from nmt.ops.linear import linear, linear_reference
from nmt.ops.loss import softmax_loss, softmax_loss_reference
from nmt.ops.norm import normalize, normalize_reference, normalize_with_residual
from nmt.ops.recurrent import cell, cell_reference
from nmt.ops.varlen import LayoutPair, PaddedLayout, skipping_padding

pytestmark = pytest.mark.usefixtures("kernels")
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 4e-2}  # rounding may flip the sign of a ReLU's input
# rows, inputs, outputs: with partial tiles in each dimension, and deeper than a block in each of the three GEMMs
SHAPES = [(1, 1, 1), (2, 7, 5), (7, 64, 130), (13, 531, 31), (3, 17, 601), (541, 19, 66)]


@pytest.fixture(params=["fp32", "bf16", "bf16 with torch's GEMM"])
def dtype(request, kernels, monkeypatch):
    if "torch" in request.param:
        monkeypatch.setattr(kernels, "trains_in", lambda dtype: False)
    return torch.float32 if request.param == "fp32" else torch.bfloat16


def randn(*shape):
    """Values that bf16 represents exactly, so that both sides of a comparison get the same inputs."""
    return torch.randn(shape).bfloat16().float()


def assert_agree(fast, reference, inputs, dtype):
    """Compare the results, and the gradients of all inputs."""
    results, direction = [], None
    for function, is_fast in ((fast, True), (reference, False)):
        leaves = [(tensor.clone() if is_fast else tensor.double()).requires_grad_() for tensor in inputs]
        with torch.autocast("cpu", dtype, enabled=is_fast and dtype != torch.float32):
            output = function(*leaves)
        direction = randn(*output.shape) if direction is None else direction
        results.append([output, *torch.autograd.grad(output, leaves, direction.to(output.dtype))])
    for ours, expected in zip(*results, strict=True):
        assert ours.shape == expected.shape
        assert (ours - expected).norm() <= TOLERANCES[dtype] * (expected.norm() + 0.1)


def seeded(function):
    def run(*inputs):
        torch.manual_seed(5)
        return function(*inputs)

    return run


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_linear(rows, inputs, outputs, dtype):
    x, weight, bias, residual = (
        randn(1, rows, inputs),
        randn(outputs, inputs),
        randn(outputs),
        randn(1, rows, outputs),
    )
    assert_agree(linear, lambda *arguments: linear_reference(*arguments, None), [x, weight], dtype)
    keep = seeded(linear)(torch.ones(1, rows, 1), torch.ones(outputs, 1), None, None, None, 0.3).detach()
    for activation in (None, "relu", "gelu"):
        for added in ([], [residual]):

            def fast(x, weight, bias, residual=None, activation=activation):
                return linear(x, weight, bias, activation, residual, 0.3)

            def reference(x, weight, bias, residual=0, activation=activation):
                return linear_reference(x, weight, bias, activation) * keep + residual

            assert_agree(seeded(fast), reference, [x, weight, bias, *added], dtype)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(545, 515, 1090), (1100, 40, 1100), (32, 512, 64)])
def test_gemms_of_small_integers_are_exact_over_many_blocks(rows, inputs, outputs, kernels):
    dtype = torch.bfloat16 if kernels.trains_in(torch.bfloat16) else torch.float32
    x, weight, gradient = (
        torch.randint(-3, 4, shape).float() for shape in ((rows, inputs), (outputs, inputs), (rows, outputs))
    )
    assert PrepackedMatrix(kernels, weight.T, dtype).gemm(x, Epilogue(torch.empty(rows, outputs))).equal(x @ weight.T)
    assert weight_gradient(kernels, gradient, x.to(dtype)).equal(gradient.T @ x)


def test_a_gemm_reads_nothing_past_a_partial_block(dtype, kernels):
    """Sanitizers cannot see what an AMX tile loads."""
    x, matrix = randn(3, 38), randn(38, 128)
    x[1:], matrix[:, 64:] = torch.nan, torch.nan
    assert PrepackedMatrix(kernels, matrix, dtype).gemm(x, Epilogue(torch.empty(3, 128)))[0, :64].isfinite().all()


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [*SHAPES, (300, 200, 300)])
@pytest.mark.parametrize("zeros", [0, 0.5, 1])
def test_the_sparse_gemm(rows, inputs, outputs, zeros):
    x = randn(1, rows, inputs) * (torch.rand(rows, inputs) >= zeros)
    arguments = [x, randn(outputs, inputs), randn(outputs), randn(1, rows, outputs)]

    def both(function, **more):
        return lambda x, weight, bias, residual: function(x, weight, bias, None, residual, **more)

    assert_agree(both(linear, is_sparse=True), both(linear_reference), arguments, torch.float32)


def test_the_sparse_gemm_does_not_skip_nan():
    x, weight = torch.zeros(3, 200), randn(5, 200).requires_grad_()
    x[1, 7] = torch.nan
    (y := linear(x, weight, is_sparse=True)).sum().backward()
    assert y.isnan().all(1).tolist() == [False, True, False] and weight.grad[:, 7].isnan().all()


def test_linear_takes_views_and_frozen_weights(dtype):
    def through_views(function):
        return lambda x, weight: function(x.transpose(0, 1)[..., ::2], weight[:, 1::2].T, None).mT

    assert_agree(through_views(linear), through_views(linear_reference), [randn(3, 5, 18), randn(9, 14)], dtype)
    weight = randn(4, 6)
    assert_agree(lambda x: linear(x, weight), lambda x: x @ weight.double().T, [randn(6)], dtype)


def test_a_weight_that_changes_within_an_update_is_prepacked_again():
    x, weight = randn(3, 4), torch.nn.Parameter(randn(5, 4))
    with prepack_cache():
        before = linear(x, weight)
        with torch.no_grad():
            weight.mul_(2)
        assert_close(linear(x, weight), 2 * before)


def test_results_do_not_depend_on_the_threads():
    model, batch = build(MODELS["transformer"]), token_pairs(*[random_ids([40] * 9)] * 2).batch(np.arange(9), CPU)
    results, before = [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(torch.autograd.grad(seeded(model.train())(batch).total, list(model.decoder.parameters())))
    torch.set_num_threads(before)
    assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name])
def test_gated_activations(name, dtype):
    inputs, keep = [2 * randn(5, 37), randn(5, 37)], seeded(activate)(torch.ones(5, 37), "relu", 0.2)
    fast = seeded(lambda x, other: activate(x.to(dtype), name, 0.2, other.to(dtype)))
    assert_agree(fast, lambda x, other: activate_reference(x, name, 0.0, other) * keep, inputs, dtype)


@pytest.mark.parametrize(("rows", "size"), [(1, 3), (5, 32), (70, 45)])
def test_norms(rows, size, dtype):
    x, gain, bias = randn(rows, size) + 3, randn(size), randn(size)
    for inputs in ([x, gain], [x, gain, bias]):
        assert_agree(
            lambda x, gain, bias=None: (
                torch.mul(*normalize_with_residual(x, gain, bias, 1e-2)) + normalize(x, gain, bias, 1e-2)
            ),
            lambda x, gain, bias=None: normalize_reference(x, gain, bias, 1e-2) * (x + 1),
            inputs,
            dtype,
        )


@pytest.mark.parametrize("width", [2, 32, 38])
def test_rope_is_complex_multiplication(width, dtype):
    angles = torch.randn(1, 5, width // 2)
    sin_cos = torch.cat([angles.sin(), angles.cos()], dim=2)

    def rotated(x):
        product = torch.complex(*x.chunk(2, dim=3)) * (1j * angles[:, :, None]).exp()
        return torch.cat([product.real, product.imag], dim=3)

    def keys_rotated(x):
        return torch.stack([rotated(x[:, :, 0]), x[:, :, 1]], dim=2)

    for reference, x in ((rotated, randn(2, 5, 3, width)), (keys_rotated, randn(2, 5, 2, 3, width))):
        for override in (native.kernels(), None):
            with native.using(override):
                assert_agree(lambda x: apply_rope(x.to(dtype), sin_cos), reference, [x], dtype)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (7, 35)])
def test_the_lstm_cell(rows, width, dtype):
    def stepped(function, kind):
        return lambda a, b, memory: torch.cat(function(a.to(kind), b.to(kind), (memory, memory)))

    inputs = [3 * randn(rows, 4 * width), randn(rows, 4 * width), randn(rows, width)]
    assert_agree(stepped(cell, dtype), stepped(cell_reference, torch.float64), inputs, dtype)


@pytest.mark.parametrize("size", [1, 37, 600])
def test_the_loss(size, dtype):
    labels, loss_weights = torch.randint(size, (21,)), torch.rand(21)
    assert_agree(
        lambda x, weight, bias, extra: softmax_loss(x, weight, labels, 0.1, bias, loss_weights, extra, chunk=8),
        lambda x, weight, bias, extra: softmax_loss_reference(x, weight, labels, 0.1, bias, loss_weights, extra),
        [randn(21, 9), randn(size, 9), randn(size), randn(21) - 4],
        dtype,
    )


def sentence_masks(kind, is_unpadded):
    queries = torch.arange(35) < torch.tensor([1, 35, 16, 17, 4])[:, None]
    keys = queries if kind == "causal" else torch.arange(19) < torch.tensor([19, 1, 8, 9, 3])[:, None]
    layouts = LayoutPair(PaddedLayout(queries, is_unpadded), PaddedLayout(keys, is_unpadded), kind == "causal")
    distances = DistanceBias(torch.randn(2, 13), torch.arange(35)[None]) if kind == "distances" else None
    return (
        Mask(None if kind == "causal" else keys[:, None], distances, layouts),
        queries[:, :, None, None],
        keys.size(1),
    )


@pytest.mark.parametrize("kind", ["cross", "causal", "distances"])
@pytest.mark.parametrize(("is_unpadded", "width"), [(True, 64), (False, 5), (True, 40)])
def test_attention(kind, is_unpadded, width, dtype):
    mask, is_real, keys = sentence_masks(kind, is_unpadded)

    def fast(query, keys_and_values):
        unpadded = mask.layouts.queries.unpad(query).to(dtype), mask.layouts.keys.unpad(keys_and_values).to(dtype)
        return mask.layouts.queries.pad(attention(*unpadded, mask, 0.2)) * is_real

    inputs = [randn(5, 35, 2, width), randn(5, keys, 2, 2, width)]
    assert_agree(fast, lambda *arguments: attention_reference(*arguments, mask, 0.2) * is_real, inputs, dtype)


@pytest.mark.parametrize("kind", ["cross", "causal"])
def test_attention_drops_the_same_weights_in_both_passes(kind):
    mask, is_real, keys = sentence_masks(kind, is_unpadded=False)
    query, keys_and_values = randn(5, 35, 2, keys), randn(5, keys, 2, 2, keys)

    def weights(function, query, keys_and_values, rate):
        """With an identity matrix as the values, the context is the attention weights."""
        identity = torch.eye(keys)[None, :, None].expand(5, -1, 2, -1)
        return function(query, torch.stack([keys_and_values[:, :, 0], identity], dim=2), mask, 0.2, rate) * is_real

    is_kept = weights(seeded(attention), query, keys_and_values, 0.25) > 0
    assert is_kept.sum() / weights(attention, query, keys_and_values, 0).count_nonzero() == pytest.approx(
        0.75, abs=0.04
    )

    def reference(query, keys_and_values):
        kept = weights(attention_reference, query, keys_and_values, 0) * is_kept / 0.75
        return torch.einsum("sqhk,skhw->sqhw", kept, keys_and_values[:, :, 1])

    assert_agree(
        seeded(lambda *arguments: attention(*arguments, mask, 0.2, 0.25)),
        reference,
        [query, keys_and_values],
        torch.float32,
    )


_SIZES = {"encoder_layers": 1, "decoder_layers": 1, "width": 18, "feed_forward": 21, "heads": 3}
WHOLE_MODELS = {name: config for name, config in MODELS.items() if name != "example"} | {
    "t5": nmt.TransformerConfig(**_SIZES, positions="relative", norm="rms", gated=True, activation="gelu_tanh"),
    "bart": nmt.TransformerConfig(**_SIZES, positions="learned", post_norm=True, bias=True, embedding_norm=True),
}


@pytest.mark.parametrize("name", WHOLE_MODELS)
def test_a_models_gradients_match_the_padded_reference(name):
    model = build(WHOLE_MODELS[name]).eval()
    batch = token_pairs(random_ids([6, 1, 19]), random_ids([3, 18, 1])).batch(np.arange(3), CPU)
    loss = model(batch, 0.1).total
    with native.using(None), skipping_padding(False):
        expected = model(batch, 0.1).total
    results = [[tensor, *torch.autograd.grad(tensor, list(model.parameters()))] for tensor in (loss, expected)]
    assert_close(*results, atol=2e-4, rtol=2e-4)


def test_a_head_takes_any_bias_and_a_computed_weight():
    hidden, weight, labels = randn(5, 4).requires_grad_(), randn(9, 4), torch.arange(5)
    for bias in (randn(9).double(), randn(18)[::2]):
        expected = softmax_loss_reference(hidden, weight, labels, 0.1, bias.float())
        assert_close(softmax_loss(hidden, weight, labels, 0.1, bias=bias), expected)
    with torch.inference_mode():
        assert_close(softmax_loss(hidden, weight * 1, labels, 0.1, bias=bias), expected)
