"""Which kernels a GPU runs. `make gpu-check` checks their results."""

import pytest
import torch
from helpers import MODELS, build

from nmt.ops.attention import Mask, attention
from nmt.parallel.devices import use_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_bf16_runs_the_encoder_in_cudnn_and_in_bf16():
    model, source = build(MODELS["lstm"]).cuda(), torch.randint(4, 20, (3, 5), device="cuda")
    with torch.autocast("cuda", torch.bfloat16), torch.profiler.profile() as profile:
        memory = model.encode(source, source > 0)
    assert memory.states.dtype == torch.bfloat16 and "aten::_cudnn_rnn" in {event.name for event in profile.events()}


def test_attention_makes_no_cudnn_plan_for_each_shape():
    query = torch.randn(3, 5, 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with use_device(query.device, "auto"), torch.profiler.profile() as profile:
        attention(query, torch.stack([query, query], 2), Mask(query.new_ones(3, 1, 5, dtype=torch.bool)), 0.125)
    assert "aten::_scaled_dot_product_efficient_attention" in {event.name for event in profile.events()}
