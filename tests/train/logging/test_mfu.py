import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import events, model_weights, small_run, token_pairs, vocabulary
from memory_model import MemoryModel
from torch.testing import assert_close
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import nmt
from nmt.models.build import build_model
from nmt.models.custom.config import as_config
from nmt.ops.cpu import native
from nmt.train.logging import mfu
from nmt.train.logging.mfu import flops_per_token, rated_peak, timed_peak

FLOPS = 6  # per weight and token: a multiply-add in the forward pass, and two in the backward pass


def count_flops(config, size):
    return flops_per_token(
        build_model(config, vocabulary(size), vocabulary(size), True), token_pairs([[5]], [[6]], size)
    )


def test_a_transformers_flops_match_the_formula():
    layers, width, inner, size = 3, 256, 1024, 8000
    # Cross-attention's keys and values are made for each source token, and its queries and output for each target one.
    each_side = layers * (4 * width**2 + 2 * width**2 + 2 * width * inner)
    expected = (FLOPS * each_side, FLOPS * (each_side + width * size))
    assert count_flops(as_config("transformer_small"), size) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("cell", "gates", "feeding"), [("lstm", 4, True), ("lstm", 4, False), ("gru", 3, False)])
def test_an_rnns_flops_match_the_formula(cell, gates, feeding):
    width, embedded, size, half = 128, 48, 200, 64
    encoder = 2 * gates * half * ((embedded + half) + (width + half)) + width**2
    decoder = gates * width * ((embedded + feeding * embedded + width) + 2 * width) + (2 * width + size) * embedded
    config = nmt.LSTMConfig(cell=cell, width=width, embedding_width=embedded, input_feeding=feeding, tied_output=True)
    assert count_flops(config, size) == pytest.approx((FLOPS * encoder, FLOPS * decoder), rel=0.01)
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled


@native.using(None)
def test_the_peak_is_that_of_a_device_of_known_speed(monkeypatch):
    now = [0.0]

    def multiply(left, right, out):
        now[0] += 1e-5 + 2 * left.numel() * right.size(1) / 1e10

    monkeypatch.setattr(torch, "mm", multiply)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert timed_peak(torch.float32) == pytest.approx(1e10, rel=0.01) and now[0] < 0.3


@pytest.mark.parametrize(
    ("name", "capability", "sms", "megahertz", "teraflops"),  # from NVIDIA's data sheets: 16 bits, TF32, fp32
    [
        ("Tesla V100-SXM2-16GB", (7, 0), 80, 1530, (125, 15.7, 15.7)),
        ("Tesla T4", (7, 5), 40, 1590, (65, 8.1, 8.1)),
        ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1410, (312, 156, 19.5)),
        ("NVIDIA GeForce RTX 3090", (8, 6), 82, 1695, (71, 35.6, 35.6)),
        ("NVIDIA GeForce RTX 4090", (8, 9), 128, 2520, (165.2, 82.6, 82.6)),
        ("NVIDIA L40S", (8, 9), 142, 2520, (362, 183, 91.6)),
        ("NVIDIA L40", (8, 9), 142, 2490, (181, 90.5, 90.5)),
        ("NVIDIA H100 80GB HBM3", (9, 0), 132, 1980, (989, 495, 67)),
        ("NVIDIA H200", (9, 0), 132, 1980, (989, 495, 67)),
        ("NVIDIA B200", (10, 0), 148, 1965, (2250, 1125, 75)),
        ("a later one", (15, 0), 1, 1, (0, 0, 0)),
    ],
)
def test_a_gpus_peak_is_that_of_its_data_sheet(monkeypatch, name, capability, sms, megahertz, teraflops):
    gpu = SimpleNamespace(name=name, multi_processor_count=sms, clock_rate=megahertz * 1000)
    gpu.major, gpu.minor = capability
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    kinds = [(torch.bfloat16, "tf32"), (torch.float32, "tf32"), (torch.float32, "ieee")]
    for (dtype, setting), expected in zip(kinds, teraflops, strict=True):
        monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=setting))
        assert (rated_peak(torch.device("cuda:0"), dtype) or 0) == pytest.approx(expected * 1e12, rel=0.02)


def test_mfu_follows_from_the_logged_speeds(short_corpus, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(mfu, "_peak_cache", {})
    monkeypatch.setattr(mfu, "timed_peak", lambda *_: 1e9)
    config = small_run(short_corpus, tmp_path, max_steps=2)
    event = json.loads((nmt.fit(config) / "metrics.jsonl").read_text().splitlines()[0])
    source, target = count_flops(config.model, len(model_weights(tmp_path)["target_embedding.weight"]))
    rate = source * event["source_tokens_per_second"] + target * event["target_tokens_per_second"]
    assert event["peak_share"] == pytest.approx(rate / 1e9, abs=1e-3)
    assert f"{event['peak_share']:.0%} MFU" in caplog.text


class Uncountable(MemoryModel):
    def encode(self, source, mask):
        assert not is_in_torch_dispatch_mode()
        return super().encode(source, mask)


def test_counting_changes_no_run_and_may_fail(short_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(mfu, "_flops_cache", {})
    monkeypatch.setattr(mfu, "_peak_cache", {})
    plain, odd = (
        nmt.fit(
            replace(
                small_run(short_corpus, tmp_path / one.__name__, max_steps=2), model=nmt.CustomConfig(one, width=16)
            )
        )
        for one in (MemoryModel, Uncountable)
    )
    assert ["peak_share" in (folder / "metrics.jsonl").read_text() for folder in (plain, odd)] == [True, False]
    assert events(plain) == events(odd)
    assert_close(model_weights(plain), model_weights(odd), rtol=0, atol=0)
