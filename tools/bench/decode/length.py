"""Compare the time per token in outputs of 200 tokens with that in outputs of 20.

A model with random weights is forced to an exact output length. The encoder and the first two steps are not counted,
since they would favor the longer outputs.
"""

import time
from argparse import Namespace
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch

import nmt
from nmt.decode.config import SearchConfig
from nmt.decode.engine.scheduler import Scheduler
from nmt.decode.loading import prepare_replica, start_engines
from nmt.decode.replica import Replica
from nmt.decode.request import RequestOptions, Segment
from nmt.models.build import build_model
from nmt.models.config import ModelConfig, load_preset
from nmt.ops.cpu.allocator import retain_freed_memory
from nmt.parallel.devices import choose_devices, choose_dtype
from tools.bench.measure import REPEATS, flag, hardware, median_rates, print_table

VOCABULARY = nmt.Vocabulary(8000, pad=0, bos=2, eos=3)
SOURCE_LENGTH, LENGTHS = 20, (20, 200)
FLAGS = [
    flag("--model", "universal_small", "a preset"),
    flag("--act", help="turn on a Universal Transformer's ACT", action="store_true"),
    flag("--device", "auto"),
    REPEATS,
]


def engine_for(config: ModelConfig, device: torch.device, precision: str) -> Scheduler:
    """An engine for a model with random weights and no tokenizer."""
    model = build_model(config, VOCABULARY, VOCABULARY, True)
    make_replica = partial(Replica, model, [VOCABULARY], VOCABULARY, precision)
    prepared = prepare_replica([(model, choose_dtype(precision, [device]), {})], device, make_replica, True)
    return start_engines(*prepared, alone=True)


def random_segments(sentences: int, beam: int, length: int) -> list[Segment]:
    """Each output has `length` tokens, including EOS."""
    options = RequestOptions(SearchConfig(beam=beam, max_output_length=length - 1), min_length=length)
    sources = np.random.default_rng(0).integers(4, VOCABULARY.size, (sentences, SOURCE_LENGTH - 1))
    return list(map(options.segment, sources.tolist()))


def seconds_for(engine: Scheduler, segments: list[Segment]) -> float:
    started = time.perf_counter()
    engine.submit(segments)[0].result()
    return time.perf_counter() - started


def tokens_per_second(engine: Scheduler, sentences: int, beam: int, length: int, repeat: int) -> float:
    searches = max(LENGTHS) // length
    whole, start = (
        sum(seconds_for(engine, random_segments(sentences, beam, tokens)) for _ in range(searches))
        for tokens in (length, 2)
    )
    return searches * sentences * (length - 2) / (whole - start)


def run(args: Namespace, work: Path) -> None:
    retain_freed_memory()
    device, config, rows = choose_devices(args.device)[0], load_preset(args.model), []
    print(f"{hardware(device)}; {args.model}; target tokens/s", flush=True)
    with closing(engine_for(config.replace(act=True) if args.act else config, device, "auto")) as engine:
        for sentences, beam in ((1, 1), (1, 4), (32, 1), (32, 4)):
            systems = {f"{n} tokens": partial(tokens_per_second, engine, sentences, beam, n) for n in LENGTHS}
            short, long = median_rates(systems, args.repeats).values()
            rows.append([sentences, beam, f"{short:,.0f}", f"{long:,.0f}", f"{short / long:.2f}"])
    print_table(["sentences", "beam", *systems, "ratio of time per token"], rows)
