"""How fast the host can feed a GPU: `nmt-translate` from file to file, with a model that only copies its source.

All else is real, at a GPU's sizes: reading, tokenising, the scheduler, the pools, the beam update, and writing.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from nmt.decode import translate_file
from nmt.decode.config import TranslateConfig
from nmt.decode.engine.client import EngineClient
from nmt.decode.engine.engine import Engine
from nmt.decode.engine.scheduler import Scheduler
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.loading import build_replica
from nmt.decode.replica import GPU_LIMITS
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
from tools.bench.decode.cpu import NTREX
from tools.bench.measure import processor, take_turns


class GivenTokens(SoftmaxHead):
    def top_k(self, hidden: Tensor, memory: Memory, k: int, allowed: AllowedTokens) -> tuple[Tensor, Tensor]:
        log_probs = torch.full((k,), -torch.inf).index_fill_(0, torch.tensor(0), 0)
        return log_probs.expand(hidden.numel(), k), hidden.reshape(-1, 1).expand(-1, k)


class Copier(ContinuousBatchingModel):
    """Its hidden state is the source's next token."""

    def __init__(self) -> None:
        super().__init__()
        self.head = GivenTokens(nn.Parameter(torch.zeros(1, 1)))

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


def load_copier(model: str, *_: object) -> tuple[EnsembleSpec, EngineClient]:
    spec, copier = EnsembleSpec([load_spec(find_model(model))]), Copier()
    use_backend(copier, cpu_backend(copier, torch.float32))
    replica = build_replica([copier], spec, "fp32")
    replica.limits, replica.is_async = GPU_LIMITS, True
    torch.set_num_threads(1)  # its few tensor operations stand for launches
    return spec, EngineClient(Scheduler([Engine(replica, max_memory=1e3)], GPU_LIMITS, shares_cores=False))


def rate(model: str, prefix: str, folder: Path, cores: list[int], turn: int) -> float:
    """In a process of its own, since thread pools count the cores as they start."""
    command = [sys.executable, __file__, model, "--source-prefix", prefix, "--run-in", str(folder)]
    subprocess.run(command, check=True, preexec_fn=partial(os.sched_setaffinity, 0, cores))
    stats = json.loads((folder / "stats").read_text())
    return stats["target_tokens"] / stats["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="only its tokenizer is used, which must serve both sides")
    parser.add_argument("--source", default=str(NTREX / "news.en"))
    parser.add_argument("--source-prefix", default="", help="if the model needs one; it is copied too")
    parser.add_argument("--lines", type=int, default=100_000)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--run-in", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if folder := arguments.run_in:
        files = {key: str(folder / key) for key in ("input", "output", "stats")} | {
            "source_prefix": arguments.source_prefix
        }
        with patch.object(translate_file, "load_engine", load_copier):
            translate_file.translate_file(TranslateConfig(model=arguments.model, max_input_length=200, **files))  # type: ignore[arg-type]
        return

    lines, cores = list(read_lines(arguments.source)), sorted(os.sched_getaffinity(0))
    counts = [count for count in range(1, len(cores) + 1) if count.bit_count() == 1 or count == len(cores)]
    print(f"{processor()}; {arguments.lines:,} lines at beam 4; target tokens/s", flush=True)
    with TemporaryDirectory() as scratch:
        text = "".join(lines[number % len(lines)] + "\n" for number in range(arguments.lines))
        Path(scratch, "input").write_text(text, encoding="utf-8")
        given = arguments.model, arguments.source_prefix, Path(scratch)
        systems = {f"{count} core(s)": partial(rate, *given, cores[:count]) for count in counts}
        take_turns(systems, arguments.turns)


if __name__ == "__main__":
    main()
