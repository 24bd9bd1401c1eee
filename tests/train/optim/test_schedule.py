import pytest

from nmt import AdamConfig, LoopConfig
from nmt.train.optim.schedule import Progress, lr_factor
from nmt.train.run.early_stopping import ValidationHistory
from nmt.train.validation import ValidationResult


def rates(budget, optim=None):
    """For a run with 100 steps an epoch and 50 a minute."""
    factors, spent = [], 0
    while spent < 1:
        step = len(factors) + 1
        spent = Progress(step, step / 100, step * 1.2).budget_used(budget)
        factors.append(lr_factor(optim or AdamConfig(), step, spent))
    return factors


@pytest.mark.parametrize(
    "budget", [{"max_steps": 500}, {"max_epochs": 5}, {"max_minutes": 10}, {"max_steps": 9999, "max_epochs": 5}]
)
def test_the_learning_rate_rises_and_falls_over_any_kind_of_budget(budget):
    expected = [min(step / 100, (501 - step) / 401) for step in range(1, 501)]
    assert rates(LoopConfig(**budget)) == pytest.approx(expected)


@pytest.mark.parametrize(("steps", "peak"), [(1, 1), (10, 2), (100_000, 4000)])
def test_warm_up_suits_short_and_long_runs(steps, peak):
    factors = rates(LoopConfig(max_steps=steps))
    assert factors[peak - 1] == pytest.approx(1) and min(factors) > 0


def test_inverse_square_root_with_a_fixed_warm_up_ignores_the_budget():
    optim = AdamConfig(schedule="inverse_sqrt", warmup_steps=10)
    assert rates(LoopConfig(max_steps=40), optim) == rates(LoopConfig(max_steps=90), optim)[:40]
    assert rates(LoopConfig(max_steps=40), optim)[-1] == 0.5


def test_a_run_with_no_budget_has_one():
    assert len(rates(LoopConfig())) == 3000


@pytest.mark.parametrize(("epoch_steps", "expected"), [(30, [200, 400]), (450, [450, 900]), (10**6, [5000, 10_000])])
def test_validation_comes_each_epoch_within_bounds(epoch_steps, expected):
    history, steps = ValidationHistory(LoopConfig()), []
    for step in range(1, 10_001):
        if history.is_due(step, step / epoch_steps):
            history.add(step, step / epoch_steps, ValidationResult(1, 1))
            steps.append(step)
    assert steps[:2] == expected


@pytest.mark.parametrize(("metric", "expected"), [("bleu", [1, 1, 1, 0]), ("loss", [1, 1, 0, 1])])
def test_the_best_validation_follows_the_metric_then_the_loss(metric, expected):
    history = ValidationHistory(LoopConfig(valid_metric=metric))
    results = [ValidationResult(5, 0), ValidationResult(4, 0), ValidationResult(4.5, 9), ValidationResult(3, 8)]
    assert [history.add(step, 0, result) for step, result in enumerate(results)] == expected
