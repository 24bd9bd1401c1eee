"""Whole training runs on a GPU."""

import json

import pytest
import torch
from embedding import topic_lines, topic_purity
from gpu_cases import LINES, MODELS, PRECISIONS, STEPS, assert_loss_falls
from helpers import write_lines
from pretrained import checkpoint
from torch.testing import assert_close

import nmt

SCORE_TOLERANCES = {"fp32": 2e-3, "tf32": 0.1, "bf16": 0.2, "fp16": 0.1}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_and_then_decodes_as_on_the_cpu(name, precision, device, tiny_run, warnings):
    folder = nmt.fit(tiny_run(model=MODELS[name].replace(dropout=0.1), precision=precision))
    assert not [message for message in warnings() if "without" in message]
    assert_loss_falls(folder)

    def scores(devices, precision):
        translator = nmt.Translator.load(folder, devices=devices, precision=precision, allow_code=True)
        searches = {beam: translator.search(LINES[:4], beam=beam, max_output_length=6) for beam in (1, 4)}
        return {beam: [best.score for (best,) in found] for beam, found in searches.items()}

    found, expected = scores(str(device), precision), scores("cpu", "fp32")
    # In low precision, greedy search may break a near tie the other way, and never recover.
    for beam in (1, 4) if precision == "fp32" else (4,):
        assert_close(found[beam], expected[beam], rtol=0, atol=SCORE_TOLERANCES[precision])


def test_a_corrector_trains_on_noise_and_decodes_speculatively(device, tiny_run):
    """On a GPU, worker processes make the noise."""
    config = tiny_run(model=MODELS["corrector"].replace(source_word_dropout=0.1))
    config.data.train.transforms, config.train.edit_weight = ["from_target", "noise"], 2.0
    config.train.max_steps, config.train.log_every = 200, 50  # it copies from the start, so its loss falls slowly
    assert_loss_falls(folder := nmt.fit(config))
    corrector = nmt.Translator.load(folder, devices=str(device), precision="fp32")
    greedy, speculative = (
        corrector.translate(LINES, beam=1, draft=draft, keep_bias=2.0, max_output_length=20)
        for draft in ("none", "source")
    )
    assert sum(map(str.__ne__, greedy, speculative)) <= 1  # one line may have a tie


@pytest.mark.parametrize(("family", "compiles"), [("t5", False), ("flan", True), ("bart", False)])
def test_a_pretrained_model_is_fine_tuned_on_the_fast_path_and_decodes_speculatively(
    family, compiles, device, tiny_run, warnings
):
    loop = nmt.LoopConfig(max_steps=2 * STEPS, log_every=5, compile=compiles)
    config = tiny_run(init=str(checkpoint(family)), model=nmt.TransformerConfig(), train=loop, precision="auto")
    config.data.tokenizer, config.optim = None, nmt.AdamConfig(scale_parameter=family == "t5", lr=0.003)
    assert_loss_falls(folder := nmt.fit(config))
    with nmt.Translator.load(folder, devices=str(device), precision="fp32") as model:
        greedy, speculative = (
            model.translate(LINES, beam=1, draft=draft, keep_bias=2.0, max_output_length=20)
            for draft in ("none", "source")
        )
    assert sum(map(str.__ne__, greedy, speculative)) <= 1  # one line may have a tie
    assert not [message for message in warnings() if "without" in message]


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "muon", "yellowfin"])
def test_a_run_resumes_on_another_device_and_in_another_precision(optimizer, device, tiny_run, tmp_path):
    stages = [("cpu", "fp32"), (str(device), "fp16"), (str(device), "bf16"), ("cpu", "fp32")]
    for stage, (devices, precision) in enumerate(stages, 1):
        loop = nmt.LoopConfig(max_steps=10 * stage, log_every=10)
        nmt.fit(tiny_run(out=str(tmp_path), optim=optimizer, devices=devices, precision=precision, train=loop))
    assert_loss_falls(tmp_path)


def test_the_profiler_traces_kernels(device, tiny_run):
    folder = nmt.fit(tiny_run(train=nmt.LoopConfig(max_steps=STEPS, profile=True)))
    categories = {event.get("cat") for event in json.loads((folder / "trace.json").read_text())["traceEvents"]}
    assert ("kernel" if device.type == "cuda" else "cpu_op") in categories


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("method", "empty_samples"), [("skipgram", None), ("swivel", None), ("swivel", 5)])
def test_word_vectors_cluster_by_topic(method, empty_samples, ranks, device, tmp_path):
    config = nmt.EmbedConfig(
        input=[write_lines(tmp_path / "text", topic_lines())],
        output=str(tmp_path / "vectors"),
        method=method,
        swivel=nmt.SwivelConfig(empty_samples=empty_samples),
        dim=10,
        epochs=10,
        devices=["cuda:0", "cuda:1"] if ranks == 2 <= torch.cuda.device_count() else [str(device)] * ranks,
    )
    assert topic_purity(nmt.fit_vectors(config)) > 0.9
