import json
import time
from dataclasses import replace

import pytest
import torch
from helpers import CPU, events, model_weights, small_run, token_pairs, vocabulary
from memory_model import MemoryModel
from torch.testing import assert_close
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import nmt
from nmt.models.config import as_config
from nmt.ops import native
from nmt.train import arithmetic
from nmt.train.arithmetic import peak_rate, token_operations

PRODUCT = 6  # operations for a weight and a token: a multiplication and an addition, forward and twice backward


def counted(config, size):
    return token_operations(config.build(vocabulary(size), vocabulary(size), True), token_pairs([[5]], [[6]], size))


def test_a_transformers_count_is_the_textbooks():
    layers, width, inner, size = 3, 256, 1024, 8000
    # Cross-attention's keys and values are made for each source token, and its queries and output for each target one.
    each_side = layers * (4 * width**2 + 2 * width**2 + 2 * width * inner)
    expected = (PRODUCT * each_side, PRODUCT * (each_side + width * size))
    assert counted(as_config("transformer_small"), size) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("cell", "gates", "feeds"), [("lstm", 4, True), ("lstm", 4, False), ("gru", 3, False)])
def test_a_recurrent_count_is_the_textbooks(cell, gates, feeds):
    width, embedded, size, half = 128, 48, 200, 64
    encoder = 2 * gates * half * ((embedded + half) + (width + half)) + width**2
    decoder = gates * width * ((embedded + feeds * embedded + width) + 2 * width) + (2 * width + size) * embedded
    config = nmt.LSTMConfig(cell=cell, width=width, embedding_width=embedded, input_feeding=feeds, tied_output=True)
    assert counted(config, size) == pytest.approx((PRODUCT * encoder, PRODUCT * decoder), rel=0.01)
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled


@native.using(None)
def test_the_peak_is_that_of_a_device_of_known_speed(monkeypatch):
    now = [0.0]

    def multiply(left, right, out):
        now[0] += 1e-5 + 2 * left.numel() * right.size(1) / 1e10

    monkeypatch.setattr(torch, "mm", multiply)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert peak_rate(CPU, torch.float32) == pytest.approx(1e10, rel=0.01) and now[0] < 0.3


def test_the_share_follows_from_the_logged_speeds(short_corpus, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(arithmetic, "_peaks", {})
    monkeypatch.setattr(arithmetic, "peak_rate", lambda *_: 1e9)
    config = small_run(short_corpus, tmp_path, max_steps=2)
    event = json.loads((nmt.fit(config) / "metrics.jsonl").read_text().splitlines()[0])
    source, target = counted(config.model, len(model_weights(tmp_path)["target_embedding.weight"]))
    rate = source * event["source_tokens_per_second"] + target * event["target_tokens_per_second"]
    assert event["peak_share"] == pytest.approx(rate / 1e9, abs=1e-3)
    assert f"{event['peak_share']:.0%} of peak" in caplog.text


class Uncountable(MemoryModel):
    def encode(self, source, mask):
        assert not is_in_torch_dispatch_mode()
        return super().encode(source, mask)


def test_counting_changes_no_run_and_may_fail(short_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(arithmetic, "_counts", {})
    monkeypatch.setattr(arithmetic, "_peaks", {})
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
