"""Learning rates that are relative to each tensor's RMS."""

import pytest
import torch

import nmt


@pytest.mark.parametrize("config", [nmt.AdamConfig, nmt.MuonConfig])
def test_the_first_step_is_the_rate_times_each_tensors_rms(config):
    weights = [torch.nn.Parameter(torch.full((3, 2), value)) for value in (20.0, -0.5, 0.0)]
    optimizer = config(scale_parameter=True).build([{"params": weights, "weight_decay": 0.0}])
    for weight, group in zip(weights, optimizer.param_groups, strict=True):
        weight.grad, group["lr"] = torch.ones_like(weight), 0.1
    optimizer.step()
    assert [weight[0, 0].item() for weight in weights] == pytest.approx([18, -0.55, -0.001], rel=1e-4)
