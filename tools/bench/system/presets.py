"""Time each preset's training and decoding on one device, with random weights and tokens. It needs no data.

Training uses Adam and the fast paths that a long run would, on sentences of 5 to 50 tokens. On a GPU, 200 untimed steps
first capture the CUDA graphs. Decoding forces outputs of 25 tokens. Each figure is a median, which drops the warm-up.
"""

import statistics
from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import nmt
from nmt.data.batch import TokenPairs
from nmt.data.sampler import BatchSampler
from nmt.data.store import Sentences
from nmt.models.build import build_model
from nmt.models.config import load_preset
from nmt.ops.cpu.allocator import retain_freed_memory
from nmt.parallel.devices import choose_devices, choose_dtype, use_device
from nmt.parallel.ranks import Ranks
from nmt.train.loader import Prefetcher
from nmt.train.perf.fast_path import enable_fast_path, should_use_graphs
from nmt.train.updater import Updater
from tools.bench.decode.length import VOCABULARY, engine_for, random_segments, seconds_for
from tools.bench.measure import REPEATS, clock, flag, hardware, print_table

OUTPUT_LENGTH = 25
_STEPS_TO_CAPTURE = 200  # by then, a GPU has a graph for nearly every shape of batch
FLAGS = [
    flag("models", ["transformer_small", "transformer_base", "universal_small", "lstm"]),
    flag("--device", "auto"),
    flag("--precision", "auto"),
    flag("--batch-tokens", 16_384),
    flag("--sentences", 256, "in a batch to decode"),
    flag("--steps", 15),
    flag("--vocab-size", VOCABULARY.size, "in training"),
    REPEATS,
]


def random_pairs(count: int, vocabulary: nmt.Vocabulary) -> TokenPairs:
    """Sources of 5 to 50 tokens, with targets of about their length."""
    rng = np.random.default_rng(1)
    lengths = rng.integers(5, 51, count)
    sides = (lengths, lengths + rng.integers(-3, 4, count))
    ids = ([rng.integers(4, vocabulary.size, length).tolist() for length in side] for side in sides)
    return TokenPairs(*(Sentences.from_ids(side, vocabulary) for side in ids))


def time_training(updater: Updater, prefetcher: Prefetcher, steps: int) -> float:
    started, tokens = clock(updater.device), 0
    for _ in range(steps):
        updater.update(batches := next(prefetcher).micro_batches, 1e-4)
        tokens += sum(batch.target_tokens for batch in batches)
    return tokens / (clock(updater.device) - started)


def measure(name: str, device: torch.device, args: Namespace) -> list[str]:
    config, vocabulary = load_preset(name), replace(VOCABULARY, size=args.vocab_size)
    loop, ranks, tokens = nmt.LoopConfig(max_minutes=60), Ranks(device), args.batch_tokens
    dtype, model = choose_dtype(args.precision, [device]), build_model(config, vocabulary, vocabulary, True).to(device)
    updater = Updater(model, nmt.AdamConfig(), 0.1, dtype, graphs := should_use_graphs(loop, model, dtype, device))
    pairs, repeats = random_pairs(min(3 * tokens, 50_000), vocabulary), range(args.repeats)
    with use_device(device, args.precision):
        batching = enable_fast_path(updater, loop, pairs, tokens, ranks, 0.0)
        with closing(Prefetcher(BatchSampler(pairs, tokens, seed=1), batching, ranks)) as prefetcher:
            time_training(updater, prefetcher, _STEPS_TO_CAPTURE * graphs)
            rates = [[time_training(updater, prefetcher, args.steps) for _ in repeats]]
    with closing(engine_for(config, device, args.precision)) as engine:
        for beam in (1, 4):
            segments = random_segments(args.sentences, beam, OUTPUT_LENGTH)
            rates.append([args.sentences * OUTPUT_LENGTH / seconds_for(engine, segments) for _ in repeats])
    return [name, str(dtype).removeprefix("torch."), *(f"{statistics.median(rate):,.0f}" for rate in rates)]


def run(args: Namespace, work: Path) -> None:
    retain_freed_memory()
    device = choose_devices(args.device)[0]
    print(f"{hardware(device)}; target tokens/s", flush=True)
    print_table(
        ["model", "dtype", "training", "beam 1", "beam 4"], (measure(name, device, args) for name in args.models)
    )
