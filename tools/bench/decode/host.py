"""Measure how fast the host can feed a GPU. It needs no GPU.

It runs nmt-translate from file to file at beam 4, with a mock model that only copies its source. Everything else is
real, at a GPU's batch sizes: reading, tokenizing, scheduling, the beam update and writing. It does so on 1, 2, 4 and
more cores. A GPU cannot decode faster than this with the same tokenizer.
"""

import os
import subprocess
import sys
from argparse import SUPPRESS, Namespace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from nmt.decode.config import TranslateConfig
from nmt.decode.engine.client import EngineClient
from nmt.decode.engine.engine import Engine
from nmt.decode.engine.scheduler import Scheduler
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.loading import Loaded, build_replica
from nmt.decode.replica import GPU_LIMITS
from nmt.decode.translate_file import translate_file
from nmt.formats.model_folder import load_spec
from nmt.formats.resolve import find_model
from nmt.io.lines import read_lines
from nmt.models.contract import ContinuousBatchingModel
from nmt.models.kv_cache import CacheShape, KVCache
from nmt.models.layers.head import SoftmaxHead
from nmt.models.prepacking import cpu_backend, use_backend
from nmt.models.state import Memory
from nmt.ops.cached_attention import ActiveSlots
from nmt.ops.search import AllowedTokens
from tools.bench.measure import NTREX, REPEATS, flag, median_rates, print_rates, processor, stats_rate, write_lines

FLAGS = [
    flag("model", help="only its tokenizer is used, which must be shared by both languages"),
    flag("--source", str(NTREX / "news.en")),
    flag("--source-prefix", "", "if the model needs one; it is copied too"),
    flag("--lines", 100_000),
    flag("--run-in", help=SUPPRESS),
    REPEATS,
]


class CopierHead(SoftmaxHead):
    def top_k(self, hidden: Tensor, memory: Memory, k: int, allowed: AllowedTokens) -> tuple[Tensor, Tensor]:
        log_probs = torch.full((k,), -torch.inf).index_fill_(0, torch.tensor(0), 0)
        return log_probs.expand(hidden.numel(), k), hidden.reshape(-1, 1).expand(-1, k)


class Copier(ContinuousBatchingModel):
    """Its hidden state is the source's next token."""

    def __init__(self) -> None:
        super().__init__()
        self.head = CopierHead(nn.Parameter(torch.zeros(1, 1)))

    def encode(self, source: Tensor, mask: Tensor) -> Memory:
        return Memory(source, mask, source)

    def cache_shape(self) -> CacheShape:
        return CacheShape(0, 0, 0, torch.float32)

    def new_cache(self, shape: CacheShape, backpointers: Tensor) -> KVCache:
        cache = KVCache(shape, backpointers)
        cache.cross_kv.append(torch.zeros_like(backpointers[:, 0]))
        return cache

    def prefill(self, cache: KVCache, slots: Tensor, memory: Memory) -> None:
        cache.cross_kv[0][slots, : memory.source.size(1)] = memory.source

    def step(self, tokens: Tensor, cache: KVCache, slots: ActiveSlots) -> Tensor:
        return cache.cross_kv[0][slots.ids, slots.positions][:, None].expand_as(tokens)

    def decode(self, *_: Any) -> Any:
        raise NotImplementedError

    def advance(self, *_: Any) -> Any:
        raise NotImplementedError


def load_copier(model: str, *_: object) -> Loaded:
    spec, copier = EnsembleSpec([load_spec(find_model(model))]), Copier()
    use_backend(copier, cpu_backend(copier, torch.float32))
    replica = build_replica([copier], spec, "fp32")
    replica.limits, replica.is_async = GPU_LIMITS, True
    torch.set_num_threads(1)  # its few tensor operations play the part of kernel launches
    scheduler = Scheduler([Engine(replica, max_memory=1e3)], GPU_LIMITS, shares_cores=False)
    return Loaded(spec, EngineClient(scheduler), [], torch.device("cpu"))


def measure(args: Namespace, work: Path, cores: list[int], repeat: int) -> float:
    """Starts a new process, since thread pools count the cores when they start."""
    flags = [args.model, "--source-prefix", args.source_prefix, "--run-in", str(work)]
    pin = partial(os.sched_setaffinity, 0, cores)
    subprocess.run([sys.executable, "-m", "tools.bench", "host", *flags], check=True, preexec_fn=pin)
    return stats_rate(work / "stats")


def run(args: Namespace, work: Path) -> None:
    if args.run_in:
        files: dict[str, Any] = {name: f"{args.run_in}/{name}" for name in ("input", "output", "stats")}
        config = TranslateConfig(model=args.model, source_prefix=args.source_prefix, max_input_length=200, **files)
        with patch("nmt.decode.translate_file.load_engine", load_copier):
            translate_file(config)
        return
    cores = sorted(os.sched_getaffinity(0))
    counts = [count for count in range(1, len(cores) + 1) if count.bit_count() == 1 or count == len(cores)]
    print(f"{processor()}; {args.lines:,} lines at beam 4; target tokens/s", flush=True)
    write_lines(work / "input", islice(cycle(read_lines(args.source)), args.lines))
    rates = median_rates({f"{n} core(s)": partial(measure, args, work, cores[:n]) for n in counts}, args.repeats)
    print_rates(rates, rates["1 core(s)"])
