"""The checks of `make gpu-check` for keys that change how a training step is computed, and not what it gives."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from bench_length import VOCABULARY
from gpu_checks import require
from measure import clock

import nmt
from nmt.data.batch import Batch, TokenPairs
from nmt.data.store import Sentences
from nmt.models.config import load_preset
from nmt.ops.layout import skipping_padding
from nmt.parallel.devices import choose_dtype, computing_on
from nmt.train.layering import wrap_layers
from nmt.train.updater import Updater

OPTIONS = ("skip_padding", "recompute", "compile")
_MOST_DIFFERENCE = 0.05  # of the gradient's norm; two routes in bf16 round differently


def against_plain_steps(option: str, preset: str, device: torch.device, tokens: int) -> str:
    """On sentences of 15 to 30 tokens, so a quarter of a batch is padding. With skip_padding, a GPU in a half
    precision runs variable-length attention."""
    model = load_preset(preset).changed(dropout=0.0).build(VOCABULARY, VOCABULARY, True).to(device)
    batches = [_ragged_batch(tokens // 30 + extra, device) for extra in range(3)]
    (expected, plain_seconds), (found, seconds) = (_steps(copy.deepcopy(model), one, batches) for one in (None, option))
    difference = float((found - expected).norm() / expected.norm())
    require(difference < _MOST_DIFFERENCE, f"the gradient differs by {difference:.1%}")
    return f"the gradient differs by {difference:.2%}; {plain_seconds / seconds:.2f}x the speed"


def _ragged_batch(sentences: int, device: torch.device) -> Batch:
    rng = np.random.default_rng(sentences)
    ids = [[rng.integers(4, VOCABULARY.size, rng.integers(14, 30)).tolist() for _ in range(sentences)] for _ in "st"]
    return TokenPairs(*(Sentences.from_ids(side, VOCABULARY) for side in ids)).batch(np.arange(sentences), device)


def _steps(model: nmt.Model, option: str | None, batches: Sequence[Batch]) -> tuple[torch.Tensor, float]:
    """The first gradient, and the time of an update on each batch, once they have all been seen."""
    device = batches[0].source.device
    wrap_layers(model, option == "recompute", option == "compile")
    updater = Updater(model, nmt.AdamConfig(), 0.1, choose_dtype("auto", [device]))
    with computing_on(device, "auto"), skipping_padding(option == "skip_padding"):
        (updater.loss(batches[0]).total / batches[0].target_tokens).backward()
        gradient = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
        for _ in range(2):
            started = clock(device)
            for batch in batches:
                updater.update([batch], 1e-4)
        return gradient, clock(device) - started
