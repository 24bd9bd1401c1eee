"""Each build of the C++ kernels that this processor runs, against the references."""

import copy
import random

import pytest
import torch
from engines import assert_same, run, segments_for
from helpers import CPU, build, random_ids
from kernel_cases import check_beam_updates, check_cached_attention, check_top_k
from torch.testing import assert_close

import nmt
from nmt.models.prepacking import use_backend
from nmt.ops.activation import ACTIVATIONS
from nmt.ops.attention import DistanceBias, Mask, attention_reference
from nmt.ops.cpu import skipgram
from nmt.ops.cpu.backend import CpuBackend
from nmt.ops.cpu.linear import PrepackedLinear
from nmt.ops.cpu.quantization import QuantizedLinear, quantize_weight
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
def decoding(kernels):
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
def product(request, kernels):
    """A build without bf16 tries fp32 again, on other numbers."""
    if request.param == torch.bfloat16 and not kernels.has_bf16:
        torch.manual_seed(1)
        return torch.float32
    return request.param


def reference(kernels, weight, bias, product):
    if product == torch.int8:
        return QuantizedLinear(weight, bias, kernels.build.sums_in_16_bits)
    return lambda x, *rest: linear_reference(x.to(product).float(), weight.to(product).float(), bias, *rest)


def test_linear_layers_of_odd_shapes(kernels, threads, product):
    for rows, inputs, outputs in SHAPES:
        x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5
        for bias, residual in ((None, None), (torch.randn(outputs), torch.randn(rows, outputs))):
            ours, theirs = PrepackedLinear(kernels, weight, bias, product), reference(kernels, weight, bias, product)
            for activation in ACTIVATIONS:
                assert_close(ours(x, activation, residual), theirs(x, activation, residual), atol=1e-5, rtol=1e-5)
            rounded = PrepackedLinear(kernels, weight, bias, product, gives_bf16=True)(x)
            assert torch.equal(rounded, ours(x).bfloat16())


def test_a_lone_row_that_is_mostly_zero_gives_what_it_gives_in_a_batch(kernels, threads, product):
    weight, x = torch.randn(200, 77), torch.cat([torch.eye(77), torch.zeros(1, 77), (torch.randn(6, 77) - 1).relu()])
    ours, theirs = PrepackedLinear(kernels, weight, None, product), reference(kernels, weight, None, product)
    alone = torch.stack([ours(row) for row in x])
    assert torch.equal(alone, ours(x))
    assert_close(alone, theirs(x), atol=1e-5, rtol=1e-5)


def test_linear_layers_take_any_layout_and_refuse_another_width(kernels, product):
    weight, x = torch.randn(24, 20).T, torch.randn(24, 3, 2).permute(2, 1, 0)
    ours, theirs = PrepackedLinear(kernels, weight, None, product), reference(kernels, weight, None, product)
    for residual in (torch.randn(20), torch.randn(20, 3, 2).permute(2, 1, 0), torch.randn(2, 3, 20).double()):
        assert_close(ours(x, None, residual), theirs(x, None, residual), atol=1e-5, rtol=1e-5)
    assert ours(x[:0]).shape == (0, 3, 20) and ours(x[0, 0]).shape == (20,)
    for wrong in (x[..., 1:], x.long()):
        with pytest.raises(RuntimeError, match="takes floats"):
            ours(wrong)


def test_activations_far_from_zero(kernels):
    x = torch.tensor([-1e30, -200, -88, -20, -6, -1e-3, 0, 1e-3, 6, 20, 88, 200, 1e10, torch.nan])[:, None]
    for name, activation in ACTIVATIONS.items():
        found = PrepackedLinear(kernels, torch.ones(1, 1), None, torch.float32)(x, name)
        assert_close(found, activation(x.double()).float(), atol=1e-6, rtol=1e-6, equal_nan=True)


def test_int8_never_saturates(kernels):
    """The largest bytes meet the largest weights, in every pattern of eight signs."""
    signs = (torch.arange(256)[:, None] >> torch.arange(8) & 1).float().repeat(1, 512)
    weight, x = torch.cat([2 * signs - 1, signs, -signs, torch.rand(64, 4096)]), torch.cat([signs, -signs])[::5]
    whole, steps = quantize_weight(weight, kernels.build.sums_in_16_bits)
    found = PrepackedLinear(kernels, weight, None, torch.int8)(x)
    assert_close(found, (x.double() @ whole.double().T * steps).float(), atol=1e-3, rtol=1e-5)
    assert (found - x @ weight.T).abs().max() < 0.02 * 4096


def test_int8_is_close_to_fp32_whatever_the_scale_of_a_row_or_an_output(kernels):
    row_scales, output_scales = torch.logspace(-12, 12, 9)[:, None], torch.logspace(-6, 6, 200)
    x, weight = torch.randn(9, 512), torch.randn(200, 512)
    found = PrepackedLinear(kernels, weight * output_scales[:, None], None, torch.int8)(x * row_scales)
    assert (found / row_scales / output_scales - x @ weight.T).norm() < 0.02 * (x @ weight.T).norm()


def test_a_row_is_the_same_to_the_bit_whatever_its_neighbours(kernels, threads, product):
    layer, x = PrepackedLinear(kernels, torch.randn(70, 50), torch.randn(70), product), torch.randn(23, 50)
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


def test_attention_is_the_same_to_the_bit_whatever_the_other_queries_and_hidden_slots(backend):
    query, keys_and_values = torch.randn(1, 6, 2, 32), torch.randn(1, 60, 2, 2, 32)
    visible = torch.rand(6, 60) < 0.3
    keys_and_values[:, ~visible.any(0)] = torch.nan
    together = backend.attention(query, keys_and_values, Mask(visible[None]), 0.3)
    for index, seen in enumerate(visible):
        alone = backend.attention(query[:, [index]], keys_and_values[:, seen], Mask(seen[seen][None, None]), 0.3)
        assert torch.equal(together[:, [index]], alone)


@pytest.mark.parametrize("size", [1, 7, 16, 33, 1001])
def test_norms(backend, threads, size):
    x, gain = torch.randn(size, 20, 2).permute(2, 1, 0) * 30, torch.randn(size)
    assert_close(backend.normalize(x, gain, None, 1e-6), normalize_reference(x, gain, None, 1e-6))
    x[0, 0, 0], x[0, 1, -1], x[0, 2] = -torch.inf, torch.nan, x[0, 2] - 1e4
    assert_close(backend.log_softmax(x.clone()), x.log_softmax(-1), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 128, False), (4, 2, 64, True), (3, 3, 32, False), (9, 1, 96, True)], ids=str)
def test_attention_through_backpointers_and_across(backend, threads, dtype, shape):
    check_cached_attention(backend, CPU, dtype, *shape, 1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(("size", "k"), [(1, 1), (5, 5), (17, 3), (40, 33), (1001, 1), (4099, 9)])
def test_log_softmax_with_top_k(backend, threads, size, k):
    check_top_k(backend, CPU, torch.float32, size, k)


@pytest.mark.parametrize(("width", "count", "steps"), [(1, 1, 9), (4, 5, 30), (3, 2, 9), (33, 34, 9)])
def test_the_beam_update(backend, width, count, steps):
    check_beam_updates(backend, CPU, width, count, steps)


def test_rows_are_copied_between_views(backend):
    whole, source = torch.randn(6, 5, 3), torch.randn(4, 7, 3)[:, :2]
    expected, places, origins = whole.clone(), torch.tensor([5, 0, 2]), torch.tensor([3, 3, 1])
    expected[places, :2] = source[origins]
    expected[places, 2:4] = source[:1]
    expected[origins[1:]] = expected[places[:2]]
    backend.copy_rows(whole[:, :2], places, source, origins)
    backend.copy_rows(whole[:, 2:4], places, source[:1].expand(3, -1, -1))
    backend.copy_rows(whole, origins[1:], whole, places[:2])
    assert torch.equal(whole, expected)


def hidden_states(model, beams):
    """Through a search's moves: one token or several, reordering, a buffer that grows, and a dropped sentence."""
    torch.manual_seed(1)
    source, mask = torch.randint(20, (3, 5)), torch.arange(5) < torch.tensor([[5], [1], [3]])
    memory, sentences = model.encode(source, mask), 3
    found, decoding = [memory.states[mask]], model.start(memory, beams)
    for count in (1, 1, 12, 2, 1):
        found.append(model.advance(torch.randint(20, (sentences, beams, count)), decoding))
        decoding.reorder(torch.randint(beams, (sentences, beams)))
        if count > 1:
            sentences = len(decoding.drop(torch.arange(sentences) == 0))
    return torch.cat([part.flatten() for part in found])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("beams", [1, 3])
def test_a_stack_of_layers_gives_what_its_modules_do(kernels, threads, style, beams):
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
def test_a_rounded_stack_is_its_rounded_layers_to_the_bit(kernels, style):
    """With RMS norms, because torch's layer norm rounds otherwise, which int8 can turn into a whole step."""
    segments = segments_for(random_ids([4, 1, 7]), None, [6, 3, 5], beam=3, nbest=3, batch_size=2)
    for dtype in (torch.int8, torch.bfloat16):
        model = build(nmt.TransformerConfig(**SIZES | STYLES[style] | {"norm": "rms"}))
        use_backend(model, CpuBackend(kernels, dtype))
        if model.fused_decoder:
            stacked, searched = hidden_states(model, 3), run(model, segments)
            model.fused_encoder = model.fused_decoder = None
            assert torch.equal(stacked, hidden_states(model, 3)) and run(model, segments) == searched
        else:
            assert dtype == torch.bfloat16


@pytest.mark.parametrize(("width", "negatives", "sharing"), [(16, 1, 1), (48, 5, 1), (32, 20, 7)])
def test_skip_grams_steps_are_those_of_batches_of_one_pair(kernels, width, negatives, sharing):
    shapes = [(50,), (50,), (-(-50 // sharing), negatives)]
    pairs = skipgram.Pairs(*(torch.randint(30, shape, dtype=torch.int32) for shape in shapes), sharing)
    table, touched = torch.randn(2 * 31, width), torch.zeros(2, 2 * 31, dtype=torch.uint8)
    expected = table.double()
    skipgram.sgd_step(table, touched[0], pairs, 0.05)
    skipgram.sgd_step_batched(expected, touched[1], pairs, 0.05, batch_size=1)
    assert_close(table, expected.float(), atol=1e-4, rtol=0)
    assert touched[0].equal(touched[1]) and not touched.all()
