"""Learning rates that are relative to each tensor's RMS."""

import numpy as np
import pytest
import torch
from helpers import CPU, MODELS, build, random_ids, token_pairs
from torch.testing import assert_close

import nmt
from nmt.train.updater import Updater


@pytest.mark.parametrize("config", [nmt.AdamConfig, nmt.MuonConfig, nmt.SGDConfig])
def test_each_tensors_step_is_multiplied_by_its_rms(config):
    batch, steps = token_pairs(random_ids([5, 2]), random_ids([3, 6])).batch(np.arange(2), CPU), []
    for scales in (False, True):
        torch.manual_seed(0)
        model = build(MODELS["transformer"])
        before = [weight.detach().clone() for weight in model.parameters()]
        Updater(model, config(scale_parameter=scales), 0.0, torch.float32).update([batch], 0.1)
        steps.append([weight.detach() - old for weight, old in zip(model.parameters(), before, strict=True)])
    for plain, scaled, weight in zip(*steps, before, strict=True):
        assert_close(scaled, plain * weight.square().mean().sqrt().clamp(min=0.01), atol=1e-5, rtol=1e-3)
