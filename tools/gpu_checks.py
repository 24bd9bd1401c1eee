"""The checks of `make gpu-check`. Each returns what it found, or raises."""

import copy
import gc
import json
import socket
import statistics
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from bench_length import VOCABULARY, engine_for, random_segments, readied, seconds_for
from bench_models import random_pairs
from demo_data import distinct_pairs
from safetensors.torch import load_file
from torch.testing import assert_close

import nmt
from nmt.cli import train
from nmt.data.sampler import BatchSampler
from nmt.data.tokenizers.training import train_tokenizers
from nmt.decode.config import SearchConfig
from nmt.decode.engine.continuous import ContinuousPool
from nmt.decode.engine.fixed import FixedPool
from nmt.decode.engine.scheduler import Scheduler
from nmt.decode.request import Found, Options
from nmt.log import log
from nmt.models.build import build_model
from nmt.models.config import load_preset
from nmt.parallel.devices import choose_dtype, use_device
from nmt.parallel.ranks import Ranks
from nmt.train.loader import Prefetcher
from nmt.train.perf.fast_path import speed_up
from nmt.train.updater import Updater

sys.path.append(str(Path(__file__).parents[1] / "examples"))

_SIZES: dict[str, Any] = {"width": 32, "feed_forward": 64, "heads": 2, "dropout": 0.0}
_LSTM = nmt.LSTMConfig(width=32, embedding_width=24, dropout=0.0)
_UNIVERSAL = nmt.UniversalConfig(encoder_steps=2, decoder_steps=2, **_SIZES)
MODELS: dict[str, Any] = {
    "transformer": nmt.TransformerConfig(encoder_layers=1, decoder_layers=2, **_SIZES),
    "corrector": nmt.TransformerConfig(encoder_layers=2, decoder_layers=1, positions="distance", copy=True, **_SIZES),
    "the example model": nmt.CustomConfig("memory_model.MemoryModel", width=32, slots=3, dropout=0.0),
    "lstm": _LSTM,
    "lstm without feeding": replace(_LSTM, input_feeding=False, tied_output=False),
    "gru": replace(_LSTM, cell="gru"),
    "universal": _UNIVERSAL,
    "universal with ACT and convolutions": replace(_UNIVERSAL, act=True, transition="convolution"),
}
CAPTURED = {name: config for name, config in MODELS.items() if not isinstance(config, nmt.CustomConfig)} | {
    f"transformer with {kind} positions": replace(MODELS["transformer"], positions=kind)
    for kind in ("relative", "learned", "rotary")
}
_SCORE_TOLERANCES = {"fp32": 2e-3, "tf32": 0.1, "bf16": 0.2, "fp16": 0.1}
_STEPS, _SMOOTH_ADAM = 20, nmt.AdamConfig(eps=1e-5)  # a tiny eps would blow up gradients that are all rounding error
SMOOTH_MUON = nmt.MuonConfig(eps=1e-5, lr=1e-3)


def require(condition: object, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)


class Checks:
    def __init__(self, device: torch.device, scratch: Path) -> None:
        self._device, self._scratch = device, scratch
        pairs = distinct_pairs(1064)
        for name, part in {"train": pairs[:1000], "valid": pairs[1000:1004]}.items():
            (scratch / name).write_text("".join(f"{source}\t{target}\n" for source, target in part), encoding="utf-8")
        train_tokenizers(pairs[:1000], 400, joint=True).save(scratch)
        self._lines = [source for source, _ in pairs[1000:]]

    def gradients(self, name: str) -> str:
        pairs, results = random_pairs(3), []
        model = build_model(MODELS[name], VOCABULARY, VOCABULARY, True)
        for device in (torch.device("cpu"), self._device):
            with use_device(device, "fp32"):
                own, batch = copy.deepcopy(model).to(device), pairs.batch(np.arange(3), device)
                loss = own(batch, 0.1).total / batch.target_tokens
                results.append([one.cpu() for one in (loss, *torch.autograd.grad(loss, list(own.parameters())))])
        return _agreement(results[1], results[0], 1e-4)

    def trains_and_decodes(self, name: str, precision: str) -> str:
        with patch.object(log, "warning") as warning:
            folder = self._fit(model=MODELS[name].replace(dropout=0.1), precision=precision)
        require("without" not in str(warning.call_args_list), str(warning.call_args_list))  # the kernels, or the graphs
        losses, scores = _falling_losses(folder), []
        for device, kind in ((str(self._device), precision), ("cpu", "fp32")):
            translator = nmt.Translator.load(folder, devices=device, precision=kind, allow_code=True)
            searches = (translator.search(self._lines[:4], beam=beam, max_output_length=6) for beam in (1, 4))
            scores.append([torch.tensor([best.score for (best,) in search]) for search in searches])
        # In low precision, greedy search may take the other side of a near tie, and never recover.
        beams = slice(0 if precision == "fp32" else 1, None)
        return f"{losses}; scores: {_agreement(scores[0][beams], scores[1][beams], _SCORE_TOLERANCES[precision])}"

    def corrects(self) -> str:
        """On a GPU, the noise comes from workers."""
        config = self._config(model=MODELS["corrector"].replace(source_word_dropout=0.1))
        config.data.train.transforms, config.train.edit_weight = ["from_target", "noise"], 2.0
        config.train.max_steps, config.train.log_every = 200, 50  # it copies from the start, so its loss falls slowly
        corrector = nmt.Translator.load(folder := nmt.fit(config), devices=str(self._device), precision="fp32")
        greedy, drafted = (
            corrector.translate(self._lines, beam=1, draft=draft, keep_bias=2.0, max_output_length=20)
            for draft in ("none", "source")
        )
        same = sum(map(str.__eq__, greedy, drafted))
        require(same >= len(greedy) - 1, f"only {same} drafts equal greedy search")  # one may meet a tie
        return f"{_falling_losses(folder)}; {same} of {len(greedy)} drafts equal greedy search"

    def moves(self, optimizer: str) -> str:
        """One run, resumed on the device in each half precision, and then on the CPU again."""
        out, here = mkdtemp(dir=self._scratch), str(self._device)
        for turn, (device, precision) in enumerate([("cpu", "fp32"), (here, "fp16"), (here, "bf16"), ("cpu", "fp32")]):
            loop = nmt.LoopConfig(max_steps=10 * (turn + 1), log_every=10)
            self._fit(out=out, optim=optimizer, devices=device, precision=precision, train=loop)
        return _falling_losses(Path(out))

    def never_waits(self, name: str) -> str:
        device, model = self._device, build_model(MODELS[name].replace(dropout=0.1), VOCABULARY, VOCABULARY, True)
        tokens = 4096 if device.type == "cuda" else 64  # a large batch takes other kernels
        pairs, loop = random_pairs(500), nmt.LoopConfig(micro_batch_tokens=tokens, compile=False)
        updater = Updater(model.to(device), nmt.SGDConfig(), 0.1, torch.float32)
        batching = speed_up(updater, loop, pairs, 2 * tokens, Ranks(device), 0)
        feed = Prefetcher(BatchSampler(pairs, 2 * tokens, seed=1), batching, Ranks(device))
        optimizers = [(choose_dtype("auto", [device]), kind()) for kind in (nmt.AdamConfig, nmt.MuonConfig)]
        with use_device(device, "auto"), closing(feed), ExitStack() as afterwards:
            afterwards.callback(_forbid_waiting, device, False)
            for dtype, optimizer in [*optimizers, (torch.float16, nmt.SGDConfig())]:
                updater = Updater(
                    model.to(device), optimizer, 0.1, dtype, replays=isinstance(optimizer, nmt.MuonConfig)
                )
                share = next(feed)
                for is_forbidden in (False, False, False, True):  # the first ones set up libraries, state and graphs
                    _forbid_waiting(device, is_forbidden)
                    updater.update(share.micro_batches, 1e-4)
                next(feed)
                _forbid_waiting(device, False)
        return "updates"

    def search_never_waits(self, name: str) -> str:
        """Refills and steps are queued without a wait. Only reading what has ended may wait, on a stream of its own."""
        pool = FixedPool if name != "transformer" else ContinuousPool

        def forbidding(method: Any) -> Any:
            def watched(*arguments: Any) -> None:
                _forbid_waiting(self._device, True)
                try:
                    method(*arguments)
                finally:
                    _forbid_waiting(self._device, False)

            return watched

        with closing(self._engine(MODELS[name], "auto")) as engine:
            seconds_for(engine, segments := random_segments(40, 4, 9))  # which compiles and captures
            watched = "_step" if pool is FixedPool else "_advance"
            with patch.object(pool, watched, forbidding(getattr(pool, watched))), ExitStack() as stack:
                if pool is ContinuousPool:
                    stack.enter_context(patch.object(pool, "admit", forbidding(pool.admit)))
                seconds_for(engine, segments)
        return "steps" + ", and refills" * (pool is ContinuousPool)

    def takes_the_fast_path(self, preset: str, precision: str) -> str:
        """Else every other check would pass in plain PyTorch."""
        replica, graphs = readied(
            build_model(load_preset(preset), VOCABULARY, VOCABULARY, True), self._device, precision
        )
        require(type(replica.backend).__name__ == "TritonBackend", "the kernels were refused; the log says why")
        require(graphs and not graphs.has_failed, "CUDA graphs were refused; the log says why")
        return "Triton kernels and CUDA graphs"

    def kernels(self) -> str:
        """The test suite's comparisons with the references, which without a GPU run in Triton's interpreter."""
        files = ["tests/ops/test_triton.py", "tests/ops/test_triton_training.py"]
        command = [sys.executable, "-m", "pytest", "-qx", "--tb=short", *files, "-k", "not (compiles or search)"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
        require(result.returncode == 0, result.stdout + result.stderr)
        return result.stdout.splitlines()[-1]

    def engine(self, name: str) -> str:
        """Sentences end at many lengths and slots are refilled. The CPU's search is the oracle."""
        model, sources = (
            build_model(CAPTURED[name], VOCABULARY, VOCABULARY, True),
            random_pairs(24).source.lists(np.arange(24)),
        )
        configs = (SearchConfig(beam=beam, keep_bias=bias, batch_size=7) for beam, bias in ((1, 0), (4, 0), (4, 0.5)))
        segments = [Options(config).segment(one)._replace(limit=len(one)) for config in configs for one in sources]
        results: list[Found] = []
        for device in (self._device, torch.device("cpu")):
            with (
                patch.object(log, "warning") as warning,
                closing(engine_for(copy.deepcopy(model), device, "fp32")) as engine,
            ):
                results.append(engine.submit(segments)[0].result())
            require(not warning.called, str(warning.call_args))
        same = [(ours, theirs) for (ours,), (theirs,) in zip(*results, strict=True) if ours.tokens == theirs.tokens]
        require(len(same) >= 0.9 * len(segments), f"only {len(same)} outputs equal the CPU's")  # some meet a tie
        found, expected = ([torch.tensor([one.log_prob for one in side])] for side in zip(*same, strict=True))
        return f"{len(same)} of {len(segments)} outputs equal the CPU's; scores {_agreement(found, expected, 1e-2)}"

    def graph_speed(self, preset: str, batches: tuple[int, ...] = (1, 32, 2048), length: int = 30) -> str:
        """The median loses the first turn's captures."""
        gains = []
        with ExitStack() as stack:
            plain, graphed = (
                stack.enter_context(closing(self._engine(load_preset(preset), "auto", on))) for on in (0, 1)
            )
            for sentences, beam in product(batches, (1, 4)):
                segments = random_segments(sentences, beam, length)
                turns = [seconds_for(plain, segments) / seconds_for(graphed, segments) for _ in range(5)]
                gains.append(f"{sentences} at beam {beam}: {statistics.median(turns):.2f}x")
        return f"by sentences: {'; '.join(gains)}"

    def _engine(self, config: Any, precision: str, may_capture: int = True) -> Scheduler:
        return engine_for(build_model(config, VOCABULARY, VOCABULARY, True), self._device, precision, bool(may_capture))

    def ranks(self, devices: list[str], cuda_graphs: bool | None = None, optim: Any = _SMOOTH_ADAM) -> str:
        loop = nmt.LoopConfig(max_steps=_STEPS, log_every=5, cuda_graphs=cuda_graphs)
        folder = self._fit(devices=devices, optim=optim, train=loop)
        alone = self._alone if optim is _SMOOTH_ADAM else self._fit(optim=optim)
        return f"weights against one rank's: {_agreement(_weights(folder), _weights(alone), 1e-4)}"

    def traces(self) -> str:
        folder = self._fit(train=nmt.LoopConfig(max_steps=_STEPS, profile=True))
        kind = "kernel" if self._device.type == "cuda" else "cpu_op"
        count = sum(one.get("cat") == kind for one in json.loads((folder / "trace.json").read_text())["traceEvents"])
        require(count, f"the trace has no {kind}")
        return f"{count} events of the kind {kind}"

    def torchrun(self) -> str:
        """Runs this file, which is nmt-train with waiting forbidden in the middle of the run."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        config = self._config(optim=_SMOOTH_ADAM)
        keys = {"out": config.out, "devices": f"[{self._device}]", "precision": "fp32", "optim.eps": config.optim.eps}
        keys |= {f"data.{part}.path": self._scratch / part for part in ("train", "valid")}
        keys |= {"data.tokenizer": config.data.tokenizer, "data.batch_tokens": config.data.batch_tokens}
        keys |= {"train.max_steps": _STEPS, "optim": "adam"}
        keys |= {f"model.{key}": one for key, one in config.model.options().items() if one is not None}
        command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
        command += [__file__, *(f"{key}={value}" for key, value in keys.items())]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        require(result.returncode == 0 and f"over {backend}" in result.stderr, result.stderr)
        return f"{backend}; weights against no group's: {_agreement(_weights(config.out), _weights(self._alone), 1e-4)}"

    def replicas(self, devices: list[str]) -> str:
        results = []
        for chosen in (devices[:1], devices):
            with nmt.Translator.load(self._alone, devices=chosen, precision="fp32") as translator:
                results.append(translator.translate(self._lines, batch_size=8, max_output_length=12))
        same = sum(map(str.__eq__, *results))
        require(same >= len(self._lines) - 2, f"only {same} translations equal one replica's")  # one may meet a tie
        return f"{same} of {len(self._lines)} lines equal one replica's"

    def steers(self) -> str:
        """An ensemble under each way of steering, with CUDA graphs where there are any, against the CPU."""
        ways: list[dict[str, Any]] = [
            {"glossary": {"the": "Zorro", "euros": "Taler"}, "no_repeat_ngram_size": 2, "target_prefix": "Der"},
            {"sample": True, "top_p": 0.9},
            {"sample": True, "top_k": 5, "nbest": 2},
        ]
        lines, scores = self._lines[:16], []
        for device in (str(self._device), "cpu"):
            translator = nmt.Translator.load([self._alone] * 2, devices=device, precision="fp32")
            with patch.object(log, "warning") as warning:
                found = [best for keys in ways for best, *_ in translator.search(lines, max_output_length=20, **keys)]
            require(not warning.called, str(warning.call_args))
            of_pairs = [one.score for one in translator.score(lines, lines)]
            scores.append(torch.tensor([one.score for one in found] + of_pairs))
        same = int(torch.isclose(scores[0], scores[1], atol=2e-3).sum())
        require(same >= len(scores[0]) - 2, f"only {same} scores equal the CPU's")  # a draw may meet a tie
        return f"{same} of {len(scores[0])} scores equal the CPU's"

    def out_of_memory(self) -> str:
        """A GPU only: torch's allocator is held to a quarter of what a full pool takes, which the engine cannot see."""
        lines, options = self._lines * 32, {"batch_size": 2048, "beam": 16, "max_output_length": 12}
        torch.cuda.reset_peak_memory_stats(self._device)
        with nmt.Translator.load(self._alone, devices=str(self._device), precision="fp32") as translator:
            in_use = torch.cuda.memory_allocated(self._device)
            expected = translator.translate(lines, **options)
        needed = torch.cuda.max_memory_allocated(self._device) - in_use
        with nmt.Translator.load(self._alone, devices=str(self._device), precision="fp32") as translator:
            gc.collect()
            torch.cuda.empty_cache()
            limit = torch.cuda.memory_reserved(self._device) + needed / 4
            torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info(self._device)[1], self._device)
            try:
                with patch.object(log, "warning") as warning:
                    found = translator.translate(lines, **options)
            finally:
                torch.cuda.set_per_process_memory_fraction(1.0, self._device)
        same = np.mean([ours == theirs for ours, theirs in zip(found, expected, strict=True)])
        require(warning.called, "memory never ran out")
        require(same > 0.9, f"only {same:.0%} of the lines are as before")  # other shapes may break ties otherwise
        return f"{same:.1%} of the lines are as before"

    @cached_property
    def _alone(self) -> Path:
        return self._fit(optim=_SMOOTH_ADAM)

    def _fit(self, **changes: Any) -> Path:
        return nmt.fit(self._config(**changes))

    def _config(self, **changes: Any) -> Any:
        training, valid = (nmt.CorpusConfig(path=str(self._scratch / part)) for part in ("train", "valid"))
        config = nmt.TrainConfig(
            out=mkdtemp(dir=self._scratch),
            data=nmt.DataConfig(
                train=training, valid=valid, tokenizer=str(self._scratch / "tokenizer.model"), batch_tokens=256
            ),
            model=MODELS["transformer"],
            train=nmt.LoopConfig(max_steps=_STEPS, log_every=5),
            devices=str(self._device),
            precision="fp32",
        )
        return replace(config, **changes)


def _forbid_waiting(device: torch.device, is_forbidden: bool) -> None:
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error" if is_forbidden else "default")


def _weights(folder: str | Path) -> list[torch.Tensor]:
    return [weight for _, weight in sorted(load_file(Path(folder, "model.safetensors")).items())]


def _agreement(found: list[torch.Tensor], expected: list[torch.Tensor], tolerance: float) -> str:
    assert_close(found, expected, rtol=0, atol=tolerance)
    largest = max((ours - theirs).abs().max().item() for ours, theirs in zip(found, expected, strict=True))
    return f"differ by at most {largest:.1e}"


def _falling_losses(folder: Path) -> str:
    events = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    first, *_, last = (event["loss"] for event in events if event["event"] == "log")
    require(last < first, f"the loss went from {first} to {last}")
    return f"loss {first:.2f} to {last:.2f}"


def _train_without_waiting() -> None:
    update, steps = Updater.update, iter(range(1, 99))

    def watched(updater: Updater, *arguments: Any) -> Any:
        _forbid_waiting(updater.device, 3 <= next(steps) < _STEPS)
        return update(updater, *arguments)

    with patch.object(Updater, "update", watched):
        train.main()


if __name__ == "__main__":
    _train_without_waiting()
