"""The checks of `make gpu-check`. Each returns what it found, or raises."""

import copy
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
from bench_length import VOCABULARY, shun_eos
from bench_models import random_pairs
from demo_data import distinct_pairs
from measure import clock
from safetensors.torch import load_file
from torch.testing import assert_close

import nmt
from nmt.cli import train
from nmt.data.stream import ShuffledBatches
from nmt.data.subwords import train_tokenizers
from nmt.decode.config import SearchConfig
from nmt.decode.hooks import LimitLength, Progress
from nmt.decode.replica import Replica
from nmt.decode.search import GPU_PACE, Found, Search
from nmt.decode.tasks import Task
from nmt.log import log
from nmt.models.config import load_preset
from nmt.parallel.devices import choose_dtype, computing_on
from nmt.parallel.ranks import Ranks
from nmt.train.feed import Feed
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
        model = MODELS[name].build(VOCABULARY, VOCABULARY, True)
        for device in (torch.device("cpu"), self._device):
            with computing_on(device, "fp32"):
                own, batch = copy.deepcopy(model).to(device), pairs.batch(np.arange(3), device)
                loss = own(batch, 0.1).total / batch.target_tokens
                results.append([one.cpu() for one in (loss, *torch.autograd.grad(loss, list(own.parameters())))])
        return _agreement(results[1], results[0], 1e-4)

    def trains_and_decodes(self, name: str, precision: str) -> str:
        folder = self._fit(model=MODELS[name].changed(dropout=0.1), precision=precision)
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
        config = self._config(model=MODELS["corrector"].changed(source_word_dropout=0.1))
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
        device, model = self._device, MODELS[name].changed(dropout=0.1).build(VOCABULARY, VOCABULARY, True)
        tokens = 4096 if device.type == "cuda" else 64  # a large batch takes other kernels
        feed = Feed(ShuffledBatches(random_pairs(500), 2 * tokens, seed=1), tokens, Ranks(device))
        optimizers = [(choose_dtype("auto", [device]), kind()) for kind in (nmt.AdamConfig, nmt.MuonConfig)]
        with computing_on(device, "auto"), closing(feed), ExitStack() as afterwards:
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
            self._search_without_waiting(model.eval())
        return "updates, and a stride of beam search"

    @torch.inference_mode()
    def _search_without_waiting(self, model: nmt.Model) -> None:
        source, steps = torch.randint(4, 99, (3, 5), device=self._device), iter(range(1, 99))

        def forbid_within_first_stride(log_probs: torch.Tensor, progress: Progress) -> None:
            _forbid_waiting(self._device, next(steps) < GPU_PACE.steps)

        hooks = (forbid_within_first_stride, LimitLength([2, 6, 6], VOCABULARY.eos, self._device))
        Search(model, VOCABULARY, 4, 1.0)(model.encode(source, source > 0), hooks)

    def graphs(self, name: str) -> str:
        """The outputs end at many lengths, so sentences are dropped and graphs are made anew."""
        model, sources = CAPTURED[name].build(VOCABULARY, VOCABULARY, True), random_pairs(8).source
        scores: list[list[torch.Tensor]] = [[], []]
        for precision in ("fp32", "auto"):
            replicas = self._without_and_with_graphs(model, precision)
            for config in (SearchConfig(beam=1), SearchConfig(beam=4, keep_bias=0.5)):
                expected = replicas[0](Task(sources, config), [shun_eos])
                found = _replayed(replicas[1], Task(sources, config))
                for row, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
                    require(ours[0].tokens == theirs[0].tokens, f"{precision}, beam {config.beam}: row {row} differs")
                for side, results in zip(scores, (found, expected), strict=True):
                    side.append(torch.tensor([best.log_prob for best, *_ in results]))
        return f"the same tokens; log-probabilities {_agreement(scores[0], scores[1], 1e-2)}"

    def graph_speed(self, preset: str, batches: tuple[int, ...] = (1, 32, 256), length: int = 30) -> str:
        """Whole batches, with the encoder and the captures. The median loses the first turn's warm-up."""
        replicas = self._without_and_with_graphs(load_preset(preset).build(VOCABULARY, VOCABULARY, True), "auto")

        def seconds(replica: Replica, task: Task) -> float:
            started = clock(self._device)
            replica(task, [shun_eos])
            return clock(self._device) - started

        gains = []
        for sentences, beam in product(batches, (1, 4)):
            task = Task(random_pairs(sentences).source, SearchConfig(beam=beam, max_output_length=length))
            _replayed(replicas[1], task)
            turns = [seconds(replicas[0], task) / seconds(replicas[1], task) for _ in range(5)]
            gains.append(f"{sentences} at beam {beam}: {statistics.median(turns):.2f}x")
        return f"by sentences in a batch: {'; '.join(gains)}"

    def _without_and_with_graphs(self, model: nmt.Model, precision: str) -> list[Replica]:
        model.to(self._device, choose_dtype(precision, [self._device]))
        return [Replica(model, VOCABULARY, precision, may_capture) for may_capture in (False, True)]

    def ranks(self, devices: list[str], cuda_graphs: bool = False) -> str:
        loop = nmt.LoopConfig(max_steps=_STEPS, log_every=5, cuda_graphs=cuda_graphs)
        folder = self._fit(devices=devices, optim=_SMOOTH_ADAM, train=loop)
        return f"weights against one rank's: {_agreement(_weights(folder), _weights(self._alone), 1e-4)}"

    def torchrun(self) -> str:
        """Runs this file, which is nmt-train with waiting forbidden in the middle of the run."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        config = self._config(optim=_SMOOTH_ADAM)
        keys = {"out": config.out, "devices": f"[{self._device}]", "precision": "fp32", "optim.eps": config.optim.eps}
        keys |= {f"data.{part}.path": self._scratch / part for part in ("train", "valid")}
        keys |= {"data.tokenizer": config.data.tokenizer, "data.batch_tokens": config.data.batch_tokens}
        keys |= {"train.max_steps": _STEPS, "optim": "adam"}
        keys |= {f"model.{key}": one for key, one in config.model.settings().items() if one is not None}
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
        require(results[0] == results[1], "the translations differ from one replica's")
        return f"{len(self._lines)} lines equal one replica's"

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
        """A GPU only: torch's allocator is held to half of what one large batch takes."""
        translator = nmt.Translator.load(self._alone, devices=str(self._device), precision="fp32")
        lines, options = self._lines * 32, {"batch_size": 2048, "batch_tokens": 10**6, "beam": 16}
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        idle, in_use = torch.cuda.memory_reserved(self._device), torch.cuda.memory_allocated(self._device)
        expected = translator.translate(lines, max_output_length=12, **options)
        limit = idle + (torch.cuda.max_memory_allocated(self._device) - in_use) / 2
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info(self._device)[1], self._device)
        try:
            with patch.object(log, "warning") as warning:
                found = translator.translate(lines, max_output_length=12, **options)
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


def _replayed(replica: Replica, task: Task) -> Found:
    """Fails where the search would quietly fall back to plain steps."""
    stretches: list[range] = []
    with patch.object(log, "warning") as warning:
        found = replica(task, [shun_eos, lambda _, progress: stretches.append(progress.stride)])
    require(not warning.called, str(warning.call_args))
    require(len(stretches) == 2 * len(set(stretches)), "some steps were not replayed")  # a plain one, and the capture
    return found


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
