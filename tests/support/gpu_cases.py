"""Models and data for tests/gpu."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from helpers import PAIRS, events, random_ids, token_pairs, vocabulary

import nmt
from nmt.models.build import build_model

VOCAB_SIZE, STEPS = 8000, 20
LINES = [source for source, _ in PAIRS[1000:1064]]
PRECISIONS = ["bf16", "fp16", "tf32", "fp32"]
# A tiny eps would magnify gradients that are only rounding error, and runs could not be compared.
SMOOTH_ADAM, SMOOTH_MUON = nmt.AdamConfig(eps=1e-5), nmt.MuonConfig(eps=1e-5, lr=1e-3)

_SIZES = {"width": 32, "feed_forward": 64, "heads": 2, "dropout": 0.0}
_LSTM = nmt.LSTMConfig(width=32, embedding_width=24, dropout=0.0)
_UNIVERSAL = nmt.UniversalConfig(encoder_steps=2, decoder_steps=2, **_SIZES)
MODELS = {
    "transformer": nmt.TransformerConfig(encoder_layers=1, decoder_layers=2, **_SIZES),
    "corrector": nmt.TransformerConfig(encoder_layers=2, decoder_layers=1, positions="distance", copy=True, **_SIZES),
    "example": nmt.CustomConfig("memory_model.MemoryModel", width=32, slots=3, dropout=0.0),
    "lstm": _LSTM,
    "lstm-no-feeding": replace(_LSTM, input_feeding=False, tied_output=False),
    "gru": replace(_LSTM, cell="gru"),
    "universal": _UNIVERSAL,
    "universal-act-convolution": replace(_UNIVERSAL, act=True, transition="convolution"),
}
CAPTURABLE = {name: config for name, config in MODELS.items() if name != "example"} | {
    f"transformer-{kind}": replace(MODELS["transformer"], positions=kind) for kind in ("relative", "learned", "rotary")
}


def new_model(config, **changes):
    return build_model(config.replace(**changes), vocabulary(VOCAB_SIZE), vocabulary(VOCAB_SIZE), True)


def random_pairs(count, shortest=5, longest=50):
    lengths = np.random.default_rng(count).integers(shortest, longest + 1, (2, count))
    return token_pairs(*(random_ids(side, VOCAB_SIZE) for side in lengths), VOCAB_SIZE)


def assert_loss_falls(folder):
    first, *_, last = (event["loss"] for event in events(folder, "log"))
    assert last < first


@contextmanager
def forbidding_syncs(device):
    """An operation that makes the host wait for the GPU raises an error. It also works as a decorator."""
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")
