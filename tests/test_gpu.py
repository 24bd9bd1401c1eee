import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CPU, MODELS, UNSEEN, build, events, random_ids, small_run, token_pairs
from torch.testing import assert_close

import nmt
from nmt.ops.attention import attention
from nmt.parallel.devices import choose_devices

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_gives_the_cpus_loss_and_gradients(name):
    config = MODELS[name].changed(dropout=0.0)
    pairs, on_cpu = token_pairs(random_ids([6, 2, 4]), random_ids([3, 7, 1])), build(config).train()
    on_gpu = copy.deepcopy(on_cpu).cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for model, device in ((on_cpu, CPU), (on_gpu, choose_devices("cuda")[0])):
            (loss := model(pairs.batch(np.arange(3), device), 0.1).total).backward()
            model.results = [loss.cpu(), *(weight.grad.cpu() for weight in model.parameters())]
    assert_close(on_gpu.results, on_cpu.results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_trains_a_model_that_a_cpu_decodes_alike(corpus, tmp_path, name, precision):
    config = small_run(corpus, tmp_path, max_steps=20, log_every=5)
    nmt.fit(replace(config, model=MODELS[name], devices="cuda", precision=precision))
    assert events(tmp_path, "log")[-1]["loss"] < events(tmp_path, "log")[0]["loss"]

    def scores(device, precision):
        translator = nmt.Translator.load(tmp_path, devices=device, precision=precision, allow_code=True)
        return [best.score for (best,) in translator.search([source for source, _ in UNSEEN[:4]], max_output_length=5)]

    assert scores("cuda", precision) == pytest.approx(scores("cpu", "fp32"), abs=2e-3 if precision == "fp32" else 0.1)


@pytest.mark.parametrize("optim", ["adam", "sgd", "yellowfin"])
def test_a_run_moves_between_the_cpu_and_a_gpu(corpus, tmp_path, optim):
    for steps, device, precision in (
        (10, "cpu", "fp32"),
        (40, "cuda", "fp16"),
        (50, "cuda", "bf16"),
        (60, "cpu", "fp32"),
    ):
        config = small_run(corpus, tmp_path, max_steps=steps, log_every=10)
        nmt.fit(replace(config, model=MODELS["lstm"], optim=optim, devices=device, precision=precision))
    logged = events(tmp_path, "log")
    assert [event["step"] for event in logged] == [10, 20, 30, 40, 50, 60] and logged[-1]["loss"] < logged[0]["loss"]


def test_bf16_runs_the_encoder_in_cudnn_and_in_bf16():
    model, source = build(MODELS["lstm"]).cuda(), torch.randint(4, 20, (3, 5), device="cuda")
    with torch.autocast("cuda", torch.bfloat16), torch.profiler.profile() as profile:
        memory = model.encode(source, source > 0)
    assert memory.states.dtype == torch.bfloat16 and "aten::_cudnn_rnn" in {event.name for event in profile.events()}


def test_attention_makes_no_cudnn_plan_for_each_shape():
    query = torch.randn(3, 4, 5, 64, device=choose_devices("cuda")[0], dtype=torch.bfloat16, requires_grad=True)
    with torch.profiler.profile() as profile:
        attention(query, query, query, torch.ones(3, 1, 1, 5, dtype=torch.bool, device=query.device))
    assert "aten::_scaled_dot_product_efficient_attention" in {event.name for event in profile.events()}
