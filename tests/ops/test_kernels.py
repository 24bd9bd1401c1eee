"""Each build of the C++ inference kernels that this CPU runs, against the references."""

import copy
import random

import numpy as np
import pytest
import torch
from engines import assert_same, run, segments_for
from helpers import CPU, build, random_ids
from int8_reference import CheckedInt8Linear, check_int8_layers, use_the_stacks_norm
from kernel_cases import check_beam_updates, check_cached_attention, check_top_k
from torch.testing import assert_close

import nmt
from nmt.data.store import ranges
from nmt.models.prepacking import use_backend
from nmt.ops.activation import ACTIVATIONS
from nmt.ops.attention import DistanceBias, Mask, attention_reference
from nmt.ops.cpu import skipgram
from nmt.ops.cpu.backend import CpuBackend
from nmt.ops.cpu.linear import PrepackedLinear
from nmt.ops.cpu.quantization import MAX_INT8_INPUTS, QuantizedLinear
from nmt.ops.cpu.shortlist import ShortlistLinear
from nmt.ops.linear import linear_reference
from nmt.ops.norm import normalize_reference

SHAPES = [(1, 1, 1), (2, 7, 5), (3, 8, 64), (5, 33, 65), (6, 129, 17), (7, 64, 130), (13, 515, 31), (271, 19, 600)]
SIZES = {"encoder_layers": 2, "decoder_layers": 2, "width": 38, "feed_forward": 77, "heads": 3, "head_width": 32}
STYLES = {
    "plain": {},
    "distance": {"positions": "distance"},
    "rotary": {"positions": "rotary"},
    "t5": {"positions": "relative", "norm": "rms", "gated": True, "activation": "gelu_tanh", "scale_attention": False},
    "bart": {"post_norm": True, "bias": True, "activation": "gelu", "feed_forward": 301},
}


@pytest.fixture(autouse=True)
def inference_mode(kernels):
    with torch.inference_mode():
        yield


@pytest.fixture
def backend(kernels):
    return CpuBackend(kernels)


@pytest.fixture(params=[1, 3], ids=["one thread", "three threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.int8], ids=str)
def gemm_dtype(request, kernels):
    """A build without bf16 runs fp32 again, with another seed."""
    if request.param == torch.bfloat16 and not kernels.has_bf16:
        torch.manual_seed(1)
        return torch.float32
    return request.param


def reference(kernels, weight, bias, gemm_dtype):
    if gemm_dtype == torch.int8:
        return QuantizedLinear(weight, bias, kernels.build.sums_in_16_bits)
    return lambda x, *rest: linear_reference(x.to(gemm_dtype).float(), weight.to(gemm_dtype).float(), bias, *rest)


def test_linear_layers_of_odd_shapes(kernels, threads, gemm_dtype):
    for rows, inputs, outputs in SHAPES:
        x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5
        for bias, residual in ((None, None), (torch.randn(outputs), torch.randn(rows, outputs))):
            ours, theirs = (
                PrepackedLinear(kernels, weight, bias, gemm_dtype),
                reference(kernels, weight, bias, gemm_dtype),
            )
            for activation in ACTIVATIONS:
                assert_close(ours(x, activation, residual), theirs(x, activation, residual), atol=1e-5, rtol=1e-5)
            rounded = PrepackedLinear(kernels, weight, bias, gemm_dtype, outputs_bf16=True)(x)
            assert torch.equal(rounded, ours(x).bfloat16())


def test_a_shortlists_logits_are_those_of_the_whole_layer(kernels, threads, gemm_dtype):
    for inputs, shared, beams in ((5, 1, 1), (37, 64, 4), (64, 70, 7)):
        whole, order = (
            PrepackedLinear(kernels, torch.randn(301, inputs), torch.randn(301), gemm_dtype),
            torch.randperm(301),
        )
        layer, slots = ShortlistLinear(whole, order[:shared], 5, 128), torch.tensor([4, 0, 2])
        for counts in ([128, 0, 65], [3, 64, 17]):  # the second leaves stale weights behind
            own = [order[shared:][torch.randperm(301 - shared)[:count]] for count in counts]
            layer.assign(slots, *map(torch.from_numpy, ranges(np.array(counts))), torch.cat(own))
            logits = layer(x := torch.randn(3, beams, inputs), slots)
            for row, tokens in enumerate(own):
                tokens, is_real = torch.cat([order[:shared], tokens]), logits[row, 0] > -torch.inf
                assert torch.equal(layer.tokens[slots[row], is_real], tokens)
                assert torch.equal(logits[row][:, is_real], whole(x[row])[:, tokens])


def test_a_single_sparse_row_matches_its_result_in_a_batch(kernels, threads, gemm_dtype):
    weight, x = torch.randn(200, 77), torch.cat([torch.eye(77), torch.zeros(1, 77), (torch.randn(6, 77) - 1).relu()])
    ours, theirs = PrepackedLinear(kernels, weight, None, gemm_dtype), reference(kernels, weight, None, gemm_dtype)
    alone = torch.stack([ours(row) for row in x])
    assert torch.equal(alone, ours(x))
    assert_close(alone, theirs(x), atol=1e-5, rtol=1e-5)


def test_linear_layers_take_any_strides_and_reject_another_width(kernels, gemm_dtype):
    weight, x = torch.randn(24, 20).T, torch.randn(24, 3, 2).permute(2, 1, 0)
    ours, theirs = PrepackedLinear(kernels, weight, None, gemm_dtype), reference(kernels, weight, None, gemm_dtype)
    for residual in (torch.randn(20), torch.randn(20, 3, 2).permute(2, 1, 0), torch.randn(2, 3, 20).double()):
        assert_close(ours(x, None, residual), theirs(x, None, residual), atol=1e-5, rtol=1e-5)
    assert ours(x[:0]).shape == (0, 3, 20) and ours(x[0, 0]).shape == (20,)
    for wrong in (x[..., 1:], x.long()):
        with pytest.raises(RuntimeError, match="takes floats"):
            ours(wrong)


def test_activations_far_from_zero(kernels):
    x = torch.tensor([-1e30, -200, -88, -20, -6, -1e-3, 0, 1e-3, 6, 20, 88, 200, 1e10, torch.nan])[:, None]
    for name, activation in ACTIVATIONS.items():
        actual = PrepackedLinear(kernels, torch.ones(1, 1), None, torch.float32)(x, name)
        assert_close(actual, activation(x.double()).float(), atol=1e-6, rtol=1e-6, equal_nan=True)


def checked_int8(kernels, weight, bias=None, outputs_bf16=False):
    layer = PrepackedLinear(kernels, weight, bias, torch.int8, outputs_bf16)
    return CheckedInt8Linear(layer, weight, bias, kernels.build.sums_in_16_bits)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [*SHAPES, (4, 1031, 1100)])
def test_int8_matches_integer_arithmetic(kernels, threads, rows, inputs, outputs):
    """Each row and each output has its own scale. Rows are centered, all positive, all negative or sparse."""
    x = torch.randn(rows, inputs) * torch.randn(rows, 1).exp()
    x = torch.cat([x, x.abs() + 1, -x.abs() - 1, x.relu()])
    weight, bias = torch.randn(outputs, inputs) * torch.randn(outputs, 1).exp() / inputs**0.5, torch.randn(outputs)
    checked_int8(kernels, weight)(x)
    checked_int8(kernels, weight, outputs_bf16=True)(x)
    for activation in ACTIVATIONS:
        checked_int8(kernels, weight, bias)(x[:rows], activation, torch.randn(rows, outputs))


def test_int8_rounds_ties_to_even_and_clamps(kernels):
    """The scale is 1. In the last row, both the zero point and the maximum round up, to a byte of 256."""
    ties = torch.arange(255) + 0.5
    x = torch.stack([torch.cat([torch.tensor([0.0, 255]), ties]) - shift for shift in (0, 100, 101, 1.5)])
    checked_int8(kernels, torch.eye(257))(x)


def test_int8_never_saturates(kernels):
    """The largest bytes meet the largest weights, in every pattern of eight signs."""
    signs = (torch.arange(256)[:, None] >> torch.arange(8) & 1).float().repeat(1, 64)
    weight = torch.cat([2 * signs - 1, signs, -signs, torch.rand(64, 512)])
    checked_int8(kernels, weight)(torch.cat([signs, -signs])[::5])


def test_int8_is_exact_at_the_maximum_width(kernels):
    """The sums come close to 2^31. In the last row, the zero point's correction cancels nearly all of them."""
    ones = torch.ones(MAX_INT8_INPUTS)
    x = torch.stack([ones, -ones, -(torch.arange(MAX_INT8_INPUTS) == 7).float()])
    checked_int8(kernels, torch.stack([ones, -ones, torch.rand(MAX_INT8_INPUTS)]))(x)


def test_int8_is_close_to_fp32_whatever_the_scale_of_a_row_or_an_output(kernels):
    row_scales, output_scales = torch.logspace(-12, 12, 9)[:, None], torch.logspace(-6, 6, 200)
    x, weight = torch.randn(9, 512), torch.randn(200, 512)
    actual = PrepackedLinear(kernels, weight * output_scales[:, None], None, torch.int8)(x * row_scales)
    assert (actual / row_scales / output_scales - x @ weight.T).norm() < 0.02 * (x @ weight.T).norm()


def test_a_row_is_bit_identical_in_any_batch(kernels, threads, gemm_dtype):
    layer, x = PrepackedLinear(kernels, torch.randn(70, 50), torch.randn(70), gemm_dtype), torch.randn(23, 50)
    x[3], x[4, 49], x[5, 0], x[6] = 0, torch.nan, torch.inf, x[6] * 1e6
    together = layer(x, "gelu")
    assert_close(together, torch.stack([layer(row, "gelu") for row in x]), atol=0, rtol=0, equal_nan=True)
    assert together.isfinite().all(1).tolist() == [row not in (4, 5) for row in range(23)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_of_odd_shapes(backend, threads, dtype):
    pick = random.Random(0).choice
    for _ in range(60):
        sentences, queries, keys = pick([1, 3]), pick([1, 2, 5]), pick([1, 7, 16, 17, 50])
        heads, width = pick([1, 3]), pick([32, 64, 96, 128])
        query = torch.randn(sentences, heads, queries, width).transpose(1, 2)
        keys_and_values = torch.randn(sentences, keys + pick([0, 3]), 2, heads, width).to(dtype)[:, :keys]
        visible = torch.rand(pick([1, sentences]), pick([1, queries]), keys) < 0.6
        visible[:, :, pick(range(keys))] = True
        positions = torch.randint(30, (pick([1, sentences]), queries))
        distances = DistanceBias(torch.randn(heads, pick([1, 9, 201])), positions, pick([1, 3]))
        arguments = (query, keys_and_values, Mask(visible, pick([None, distances])), pick([1.0, 0.125]))
        assert_close(backend.attention(*arguments), attention_reference(*arguments), atol=2e-5, rtol=1e-5)


def test_attention_is_bit_identical_whatever_the_other_queries_and_masked_keys(backend):
    query, keys_and_values = torch.randn(1, 6, 2, 32), torch.randn(1, 60, 2, 2, 32)
    visible = torch.rand(6, 60) < 0.3
    keys_and_values[:, ~visible.any(0)] = torch.nan
    together = backend.attention(query, keys_and_values, Mask(visible[None]), 0.3)
    for index, is_visible in enumerate(visible):
        alone = backend.attention(
            query[:, [index]], keys_and_values[:, is_visible], Mask(is_visible[is_visible][None, None]), 0.3
        )
        assert torch.equal(together[:, [index]], alone)


@pytest.mark.parametrize("size", [1, 7, 16, 33, 1001])
def test_norms(backend, threads, size):
    x, gain = torch.randn(size, 20, 2).permute(2, 1, 0) * 30, torch.randn(size)
    assert_close(backend.normalize(x, gain, None, 1e-6), normalize_reference(x, gain, None, 1e-6))
    x[0, 0, 0], x[0, 1, -1], x[0, 2] = -torch.inf, torch.nan, x[0, 2] - 1e4
    assert_close(backend.log_softmax(x.clone()), x.log_softmax(-1), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 128, False), (4, 2, 64, True), (3, 3, 32, False), (9, 1, 96, True)], ids=str)
def test_self_and_cross_attention_over_the_kv_cache(backend, threads, dtype, shape):
    check_cached_attention(backend, CPU, dtype, *shape, 1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(("size", "k"), [(1, 1), (5, 5), (17, 3), (40, 33), (1001, 1), (4099, 9)])
def test_log_softmax_with_top_k(backend, threads, size, k):
    check_top_k(backend, CPU, torch.float32, size, k)


@pytest.mark.parametrize(("width", "count", "steps"), [(1, 1, 9), (4, 5, 30), (3, 2, 9), (33, 34, 9)])
def test_the_beam_update(backend, width, count, steps):
    check_beam_updates(backend, CPU, width, count, steps)


def test_rows_are_copied_between_views(backend):
    whole, source = torch.randn(6, 5, 3), torch.randn(4, 7, 3)[:, :2]
    expected, indices, sources = whole.clone(), torch.tensor([5, 0, 2]), torch.tensor([3, 3, 1])
    expected[indices, :2] = source[sources]
    expected[indices, 2:4] = source[:1]
    expected[sources[1:]] = expected[indices[:2]]
    backend.copy_rows(whole[:, :2], indices, source, sources)
    backend.copy_rows(whole[:, 2:4], indices, source[:1].expand(3, -1, -1))
    backend.copy_rows(whole, sources[1:], whole, indices[:2])
    assert torch.equal(whole, expected)


def hidden_states(model, beams):
    """Exercise what a search does: steps of one or more tokens, reordering, a growing cache and a dropped sentence."""
    torch.manual_seed(1)
    source, mask = torch.randint(20, (3, 5)), torch.arange(5) < torch.tensor([[5], [1], [3]])
    memory, sentences = model.encode(source, mask), 3
    actual, state = [memory.states[mask]], model.start(memory, beams)
    for count in (1, 1, 12, 2, 1):
        actual.append(model.advance(torch.randint(20, (sentences, beams, count)), state))
        state.reorder(torch.randint(beams, (sentences, beams)))
        if count > 1:
            sentences = len(state.drop(torch.arange(sentences) == 0))
    return torch.cat([part.flatten() for part in actual])


def beam_search(model):
    sources = [[5, 9, 4, 11], [7], [8, 6, 12, 5, 17, 4, 9]]
    return run(model, segments_for(sources, None, [6, 3, 5], beam=3, nbest=3, batch_size=2))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("beams", [1, 3])
def test_the_fused_stack_matches_the_python_layers(kernels, threads, style, beams):
    """kernels/stack.h restates nmt/models/layers/. The last line bounds only the error of quantization itself."""
    model = build(nmt.TransformerConfig(**SIZES | STYLES[style]))
    segments = segments_for(random_ids([4, 1, 7, 2]), None, [9, 3, 5, 6], beam=beams, nbest=beams, batch_size=2)
    expected, searched = hidden_states(model, beams), run(model, segments)
    use_backend(fp32 := copy.deepcopy(model), CpuBackend(kernels))
    use_backend(model, CpuBackend(kernels, torch.int8))
    assert fp32.fused_decoder and model.fused_decoder and (model.fused_encoder or style == "distance")
    assert_close(hidden_states(fp32, beams), expected, atol=2e-4, rtol=1e-4)
    assert_same(run(fp32, segments), searched)
    assert 0 < (hidden_states(model, beams) - expected).norm() < (0.3 if style == "t5" else 0.1) * expected.norm()


@pytest.mark.parametrize("style", STYLES)
def test_an_int8_model_matches_integer_arithmetic(kernels, style, monkeypatch):
    """Each GEMM of the Python layers is checked on its real input, and the fused stack must match them bit for bit."""
    use_the_stacks_norm(monkeypatch)
    fused, checked = (build(nmt.TransformerConfig(**SIZES | STYLES[style])) for _ in range(2))
    checked.load_state_dict(fused.state_dict())
    use_backend(fused, CpuBackend(kernels, torch.int8))
    layers = check_int8_layers(monkeypatch)
    use_backend(checked, CpuBackend(kernels, torch.int8))
    assert fused.fused_decoder and not checked.fused_decoder
    assert torch.equal(hidden_states(fused, 3), hidden_states(checked, 3))
    assert beam_search(fused) == beam_search(checked)
    assert len(layers) > 26 and all(layer.calls for layer in layers)


@pytest.mark.parametrize("style", STYLES)
def test_a_bf16_or_fp32_stack_matches_its_layers_bit_for_bit(kernels, style, monkeypatch):
    use_the_stacks_norm(monkeypatch)
    model = build(nmt.TransformerConfig(**SIZES | STYLES[style]))
    use_backend(model, CpuBackend(kernels, torch.bfloat16 if kernels.decodes_in(torch.bfloat16) else torch.float32))
    assert model.fused_decoder
    states, results = hidden_states(model, 3), beam_search(model)
    model.fused_encoder = model.fused_decoder = None
    assert torch.equal(states, hidden_states(model, 3)) and beam_search(model) == results


@pytest.mark.parametrize(("width", "negatives", "sharing"), [(16, 1, 1), (48, 5, 1), (32, 20, 7)])
def test_the_skipgram_kernel_matches_batches_of_one_pair(kernels, width, negatives, sharing):
    shapes = [(50,), (50,), (-(-50 // sharing), negatives)]
    pairs = skipgram.Pairs(*(torch.randint(30, shape, dtype=torch.int32) for shape in shapes), sharing)
    table, touched = torch.randn(2 * 31, width), torch.zeros(2, 2 * 31, dtype=torch.uint8)
    expected = table.double()
    skipgram.sgd_step(table, touched[0], pairs, 0.05)
    skipgram.sgd_step_batched(expected, touched[1], pairs, 0.05, batch_size=1)
    assert_close(table, expected.float(), atol=1e-4, rtol=0)
    assert touched[0].equal(touched[1]) and not touched.all()
