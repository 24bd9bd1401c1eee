"""The checks of `make gpu-check` for what changes how a training step is computed, and not what it gives."""

import copy
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from bench_length import VOCABULARY
from gpu_checks import CAPTURED, SMOOTH_MUON, require
from measure import clock
from torch.nn.utils import parameters_to_vector

import nmt
from nmt.data.batch import Batch, TokenPairs
from nmt.data.store import Sentences
from nmt.log import log
from nmt.models.build import build_model
from nmt.models.config import load_preset
from nmt.ops.varlen import skipping_padding
from nmt.parallel.devices import choose_dtype, use_device
from nmt.parallel.ranks import Ranks
from nmt.train.perf.fast_path import speed_up
from nmt.train.updater import Updater

PARTS = ("skip_padding", "recompute", "compile", "cuda_graphs")
OPTIONS = (*PARTS, "skip_padding, compile and cuda_graphs")
_MOST_DIFFERENCE = 0.05  # of the gradient's norm; two routes in bf16 round differently


def against_plain_steps(option: str, preset: str, device: torch.device, tokens: int) -> str:
    """On sentences of 15 to 30 tokens, so a quarter of a batch is padding. Each option also has the fused loss."""
    model = build_model(load_preset(preset).replace(dropout=0.0), VOCABULARY, VOCABULARY, True).to(device)
    batches = [_ragged_pairs(tokens // 30 + extra) for extra in range(3)]
    return _compared(_steps(model, batches, option), _steps(model, batches), _MOST_DIFFERENCE)


def replayed_training(name: str, device: torch.device) -> str:
    """Two shapes take turns. With dropout, each replay must draw its own."""
    batches = [_ragged_pairs(sentences) for sentences in (17, 40, 18)]
    model = build_model(CAPTURED[name], VOCABULARY, VOCABULARY, True).to(device)
    replayed = _steps(model, batches, "skip_padding and cuda_graphs", "fp32")
    found = _compared(replayed, _steps(model, batches, "", "fp32"), 1e-3)
    model = build_model(CAPTURED[name].replace(dropout=0.3), VOCABULARY, VOCABULARY, True).to(device)
    updater = Updater(model, nmt.SGDConfig(), 0.1, choose_dtype("auto", [device]), replays=True)
    with use_device(device, "auto"), patch.object(log, "warning") as warning:
        losses = {float(updater.update([_whole(batches[0], device)], 0.0).metrics["loss"]) for _ in range(6)}
    require(not warning.called and len(losses) == 6, f"six draws of dropout gave {losses}; {warning.call_args}")
    return found


def replayed_optimizer(name: str, device: torch.device) -> str:
    """The rate changes at each update, and one that is not finite is skipped."""
    model, moves = build_model(CAPTURED["transformer"], VOCABULARY, VOCABULARY, True).to(device), []
    config = {"adam": nmt.AdamConfig(eps=1e-4), "muon": SMOOTH_MUON, "sgd": nmt.SGDConfig()}[name]
    batch, start = _whole(_ragged_pairs(40), device), parameters_to_vector(model.parameters()).detach()
    with use_device(device, "fp32"), patch.object(log, "warning") as warning:
        for replays in (True, False):
            updater = Updater(copy.deepcopy(model), config, 0.1, torch.float32, replays)
            for number, rate in enumerate([1e-3, 2e-3, 0.0, 9.0, 5e-3, 1e-3]):
                updater.update([batch], rate, torch.nan if number == 3 else None)
            moves.append(parameters_to_vector(updater.model.parameters()).detach() - start)
    difference = float((moves[0] - moves[1]).norm() / moves[1].norm())
    require(not warning.called and difference < 0.02, f"the updates differ by {difference:.1%}; {warning.call_args}")
    return f"the updates differ by {difference:.2%}"


def survives_a_failed_capture(device: torch.device) -> str:
    model = build_model(CAPTURED["transformer"].replace(dropout=0.1), VOCABULARY, VOCABULARY, True).to(device)
    model.decoder_norm.register_forward_hook(lambda _, __, states: states * float(states.isfinite().all()))
    updater = Updater(model, nmt.AdamConfig(), 0.1, choose_dtype("auto", [device]), replays=True)
    with use_device(device, "auto"), patch.object(log, "warning") as warning:
        first, *_, last = (updater.update([_whole(_ragged_pairs(9), device)], 0.01).metrics["loss"] for _ in range(9))
    torch.cuda.empty_cache()
    require(warning.call_count == 1 and last < first, f"{warning.call_count} warnings; loss {first} to {last}")
    return "one warning, and the loss falls"


def _compared(found: tuple[torch.Tensor, float], expected: tuple[torch.Tensor, float], tolerance: float) -> str:
    difference = float((found[0] - expected[0]).norm() / expected[0].norm())
    require(difference < tolerance, f"the gradient differs by {difference:.1%}")
    return f"the gradient differs by {difference:.2%}; {expected[1] / found[1]:.2f}x the speed"


def _ragged_pairs(sentences: int) -> TokenPairs:
    rng = np.random.default_rng(sentences)
    ids = [[rng.integers(4, VOCABULARY.size, rng.integers(14, 30)).tolist() for _ in range(sentences)] for _ in "st"]
    return TokenPairs(*(Sentences.from_ids(side, VOCABULARY) for side in ids))


def _whole(pairs: TokenPairs, device: torch.device, is_varlen: bool = False) -> Batch:
    return pairs.batch(np.arange(len(pairs)), device, is_varlen=is_varlen)


def _steps(
    model: nmt.Model, parts: Sequence[TokenPairs], option: str = "", precision: str = "auto"
) -> tuple[torch.Tensor, float]:
    """The first batch's gradient, and the time of an update on each batch, once all have been seen and captured."""
    model, device = copy.deepcopy(model), next(model.parameters()).device
    keys: dict[str, Any] = {key: key in option for key in PARTS}
    updater = Updater(model, nmt.AdamConfig(), 0.1, choose_dtype(precision, [device]), keys["cuda_graphs"])
    with (
        use_device(device, precision),
        skipping_padding(keys["skip_padding"]),
        patch.object(log, "warning") as warning,
    ):
        loop, tokens = nmt.LoopConfig(**keys), len(parts[0].target.tokens)
        is_varlen = bool(option) and speed_up(updater, loop, parts[0], tokens, Ranks(device), 0).is_varlen
        batches = [_whole(pairs, device, is_varlen) for pairs in parts]
        for _ in range(4):
            started = clock(device)
            for batch in batches:
                updater.update([batch], 0.0)
        seconds = clock(device) - started
        (updater.loss(batches[0]).total / batches[0].target_tokens).backward()
    require(not warning.called, str(warning.call_args))
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]), seconds
