import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from nmt import UserError
from nmt.ops.activation import dropout
from nmt.ops.attention import Mask, attention, attention_reference
from nmt.ops.cpu import native
from nmt.ops.loss import softmax_loss, softmax_loss_reference
from nmt.ops.search import top_k


def loss_inputs(tokens=37, size=101):
    return (
        torch.randn(tokens, 16).requires_grad_(),
        torch.randn(size, 16).requires_grad_(),
        torch.randint(size, (tokens,)),
    )


def test_a_second_derivative_is_rejected_rather_than_silently_wrong():
    hidden, weight, labels = loss_inputs()
    with pytest.raises(UserError, match="second derivatives"):
        torch.autograd.grad(softmax_loss(hidden.tanh(), weight, labels, 0.0), hidden, create_graph=True)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("chunk", [1, 8, None])
@pytest.mark.parametrize("has_bias", [False, True])
def test_chunked_loss_and_gradients_equal_cross_entropy(smoothing, chunk, has_bias):
    hidden, weight, labels = loss_inputs()
    bias = torch.randn(len(weight), requires_grad=True) if has_bias else None
    leaves = (hidden, weight, bias)[: 2 + has_bias]
    ours = softmax_loss(hidden, weight, labels, smoothing, bias, chunk=chunk)
    expected = softmax_loss_reference(hidden, weight, labels, smoothing, bias)
    assert_close(ours, expected)
    assert_close(torch.autograd.grad(ours / 7, leaves), torch.autograd.grad(expected / 7, leaves))
    with torch.no_grad():
        assert_close(softmax_loss(hidden, weight, labels, smoothing, bias, chunk=chunk), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-9, 65536.0])
def test_chunked_loss_in_half_precision_respects_any_loss_scale(dtype, scale):
    hidden, weight, labels = loss_inputs()
    with torch.autocast("cpu", dtype):
        ours = softmax_loss(hidden, weight, labels, 0.1, chunk=8)
    expected = torch.autograd.grad(softmax_loss_reference(hidden, weight, labels, 0.1), (hidden, weight))
    for gradient, reference in zip(torch.autograd.grad(ours * scale, (hidden, weight)), expected, strict=True):
        assert (gradient / scale - reference).norm() < 0.03 * reference.norm()


def test_chunked_loss_never_holds_all_the_logits():
    hidden, weight, labels = loss_inputs(tokens=1000, size=1000)
    with torch.profiler.profile(profile_memory=True) as profile:
        softmax_loss(hidden, weight, labels, 0.1, chunk=50).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 2 * 50 * 1000 * 4


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("has_kernels", [False, True])
def test_dropout_drops_its_rate_independently_and_keeps_the_mean(rate, has_kernels):
    with native.using(native.kernels() if has_kernels else None):  # neighbors, distant elements, and two calls
        output = torch.cat([half for _ in range(2) for half in dropout(torch.ones(2, 2**18, 4), rate)], dim=1)
    dropped = (output == 0).float()
    assert_close(dropped.mean(0), torch.full((16,), rate), atol=0.005, rtol=0)
    assert_close(torch.corrcoef(dropped.T), torch.eye(16), atol=0.01, rtol=0)
    assert output.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)


@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention_equals_the_reference(causal):
    inputs = torch.randn(2, 5, 3, 4, 8, requires_grad=True)
    mask = Mask(None if causal else torch.arange(5) < torch.tensor([5, 2]).view(2, 1, 1))
    outputs = [function(inputs[:, :, 0], inputs[:, :, 1:], mask, 0.35) for function in (attention, attention_reference)]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in outputs), atol=1e-4, rtol=1e-4)


@given(st.integers(1, 6), st.integers(6, 5000), st.integers(0, 5000))
def test_top_k_equals_torch(k, size, cluster):
    scores = torch.randn(3, size)
    scores[0, cluster % size :][:k] += 10  # all of the best in one block
    scores[1, -2:] += 10  # in the partial last block
    scores[2, 2:] = -torch.inf
    values, indices = top_k(scores, k)
    assert torch.equal(values, scores.topk(k).values)
    assert torch.equal(scores.gather(1, indices), values)
    assert all(len(set(row)) == k for row in indices.tolist())
