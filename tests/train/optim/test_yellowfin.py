import copy
import io
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nmt import YellowFin
from nmt.train.optim.yellowfin import cubic_root


def parameters(*shapes, dtype=torch.float64):
    return [torch.nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in shapes]


def take_step(optimizer, weights, gradient):
    """Take one step with a flat gradient, split to match the weights."""
    for weight, part in zip(weights, torch.as_tensor(gradient).split([w.numel() for w in weights]), strict=True):
        weight.grad = part.view_as(weight).to(weight.dtype)
    optimizer.step()
    return torch.cat([weight.detach().flatten() for weight in weights])


def published_steps(gradients, beta, window, nesterov, clips, decay):
    """A reference that keeps whole histories and solves the cubic with NumPy. Yields weights, lr and momentum."""
    eps, seen, highs, lows, ratios = 1e-6, [], [], [], []
    weights, velocity, rate, momentum, high = 0.0, 0.0, 1e-4, 0.0, math.inf

    def average(values):
        return np.average(values, axis=0, weights=beta ** np.arange(len(values))[::-1])

    for step, gradient in enumerate(gradients):
        norm, limit = np.linalg.norm(gradient), math.sqrt(high) if clips else math.inf
        seen.append(gradient * min(1, 10 * limit / norm))
        squares = np.square(seen).sum(1)
        highs.append(np.log(eps + squares[-window:].max()))
        lows.append(np.log(eps + squares[-window:].min()))
        high, low = np.exp(average(highs)), np.exp(average(lows))
        variance = max(eps, average(squares) - np.square(average(seen)).sum())
        ratios.append(average(np.sqrt(squares)) / (average(squares) + eps))
        if step:
            p = (average(ratios) + eps) ** 2 * (low + eps) ** 2 / (2 * (variance + eps))
            root = min(np.roots([1, -3, 3 + p, -1]), key=lambda x: abs(x.imag)).real
            spread = math.sqrt(max((high + eps) / (low + eps), 1 + eps))
            momentum = max(root**2, ((spread - 1) / (spread + 1)) ** 2)
            rate = (1 - math.sqrt(momentum)) ** 2 / (low + eps) * min(1, (step + 1) / (10 * window))
        gradient = gradient * min(1, limit / norm) + decay * weights
        velocity = momentum * velocity + gradient
        weights = weights - rate * (gradient + momentum * velocity if nesterov else velocity)
        yield weights, rate, momentum


@pytest.mark.parametrize(("nesterov", "clips", "decay"), [(False, True, 0), (True, True, 0.1), (False, False, 0.1)])
def test_steps_follow_the_published_algorithm_across_groups(nesterov, clips, decay):
    gradients = np.random.default_rng(0).normal(0.3, 1, (50, 10))
    gradients[20] *= 50
    weights = parameters((2, 3), (4,))
    groups = [{"params": [weight]} for weight in weights]
    optimizer = YellowFin(groups, beta=0.9, window=4, nesterov=nesterov, adaptive_clip=clips, weight_decay=decay)
    for gradient, (expected, *tuned) in zip(
        gradients, published_steps(gradients, 0.9, 4, nesterov, clips, decay), strict=True
    ):
        assert_close(take_step(optimizer, weights, gradient), torch.tensor(expected))
        assert [optimizer.param_groups[1][key] for key in ("tuned_lr", "momentum")] == pytest.approx(tuned)


def test_the_cubics_root_is_right_at_any_scale():
    assert [cubic_root(0.5), cubic_root(2)] == pytest.approx([0.410245, 0.229083], abs=1e-6)
    assert cubic_root(1e9) == pytest.approx(1e-9, rel=1e-5) and 1 - cubic_root(1e-24) == pytest.approx(1e-8, rel=1e-5)
    assert all(0 <= cubic_root(10.0**power) <= 1 for power in range(-200, 200))


def test_yellowfin_fits_a_regression_with_a_closure_and_a_scheduler():
    x, layer = torch.randn(512, 5), torch.nn.Linear(5, 1)
    optimizer = YellowFin(layer.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=1000)

    def closure():
        optimizer.zero_grad()
        rows = x[torch.randint(512, (32,))]
        (loss := (layer(rows)[:, 0] - rows @ torch.arange(5.0)).square().mean()).backward()
        return loss.item()

    losses = [(optimizer.step(closure), scheduler.step())[0] for _ in range(1001)]
    assert losses[-1] < losses[0] / 1000 and optimizer.param_groups[0]["tuned_lr"] == 0
    assert not optimizer.param_groups[0]["nesterov"]


def test_groups_have_their_own_factor_and_share_the_tuner():
    weights = parameters((3,), (3,))
    optimizer = YellowFin([{"params": weights[:1]}, {"params": weights[1:], "lr": 0.25}])
    for _ in range(5):
        moved = take_step(optimizer, weights, torch.randn(3).repeat(2))
    assert_close(moved[3:], moved[:3] / 4)
    with pytest.raises(ValueError, match="share one tuner"):
        optimizer.add_param_group({"params": parameters((1,)), "window": 5})


def test_a_saved_state_resumes_exactly():
    gradients, weights = torch.randn(40, 10), parameters((2, 3), (4,), dtype=torch.float32)
    optimizer = YellowFin(weights, window=3)
    for gradient in gradients[:20]:
        take_step(optimizer, weights, gradient)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    copies = copy.deepcopy(weights)
    resumed = YellowFin(copies)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert all(
        torch.equal(take_step(optimizer, weights, one), take_step(resumed, copies, one)) for one in gradients[20:]
    )


@pytest.mark.parametrize("clips", [True, False])
@pytest.mark.parametrize("scales", [[0] * 30, [1e37] * 30, [1e-30] * 30, [0, 1, 1e37, 0, 1e-30, 1] * 5, [1e37, 1] * 15])
def test_zero_and_huge_gradients_leave_all_finite(scales, clips):
    weights = parameters((2, 3), (4,), dtype=torch.float32)
    optimizer = YellowFin(weights, adaptive_clip=clips)
    for scale in scales:
        moved = take_step(optimizer, weights, torch.randn(10) * scale)
        assert moved.abs().max() < 1e4 and 0 <= optimizer.param_groups[0]["momentum"] <= 1
    assert moved.any() or max(scales) < 1


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_leaves_no_trace(bad):
    gradients, results = torch.randn(6, 4), []
    for sequence in (gradients, [*gradients[:3], torch.tensor([1, bad, 0, 1]), *gradients[3:]]):
        optimizer = YellowFin(weights := parameters((4,)))
        results.append([take_step(optimizer, weights, gradient) for gradient in sequence][-1])
    assert torch.equal(*results)


def test_sparse_and_missing_gradients_are_taken():
    unused, table = torch.nn.Parameter(torch.ones(2)), torch.nn.Embedding(5, 2, sparse=True)
    before, optimizer = table.weight.detach().clone(), YellowFin([unused, table.weight])
    for _ in range(3):
        table(torch.tensor([1])).sum().backward()
        optimizer.step()
    assert (table.weight != before).any(1).tolist() == [False, True, False, False, False] and unused.tolist() == [1, 1]


def test_device_syncs_do_not_grow_with_the_parameters():
    def reads(count):
        optimizer = YellowFin(weights := parameters(*[(2,)] * count))
        take_step(optimizer, weights, torch.randn(2 * count))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            optimizer.step()
        return sum(event.name == "aten::item" and "step" in event.cpu_parent.name for event in profile.events())

    assert reads(1) == reads(30) == 2


def test_a_huge_first_gradient_is_forgotten():
    gradients, tuned = torch.randn(30, 4), []
    for sequence in (gradients, [torch.full((4,), 1e6), *gradients]):
        optimizer = YellowFin(weights := parameters((4,)))
        tuned.append(
            ([take_step(optimizer, weights, one) for one in sequence][-1], optimizer.param_groups[0]["tuned_lr"])
        )
    assert tuned[1][1] == pytest.approx(tuned[0][1]) and (tuned[1][0] - tuned[0][0]).norm() < 0.11


def test_bf16_weights_are_tuned_as_fp32_ones():
    gradients, rates = 0.01 + 0.002 * torch.randn(1000, 8), []
    for dtype in (torch.float32, torch.bfloat16):
        optimizer = YellowFin(weights := parameters((8,), dtype=dtype))
        for gradient in gradients:
            take_step(optimizer, weights, gradient)
        rates.append(optimizer.param_groups[0]["tuned_lr"])
    assert rates[1] == pytest.approx(rates[0], rel=0.05)
