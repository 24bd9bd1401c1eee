"""Training and decoding speeds of the presets on one device, with random weights and random tokens."""

import argparse
import statistics
from contextlib import closing
from dataclasses import replace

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
from tools.bench.measure import clock, hardware

OUTPUT_LENGTH, TURNS = 25, 3
_STEPS_TO_CAPTURE = 200  # by then, a GPU has a graph for nearly every shape of batch


def random_pairs(count: int, vocabulary: nmt.Vocabulary = VOCABULARY) -> TokenPairs:
    """Sources of 5 to 50 tokens, with targets of about their length."""
    rng = np.random.default_rng(1)
    lengths = rng.integers(5, 51, count)
    sides = (lengths, lengths + rng.integers(-3, 4, count))
    ids = ([rng.integers(4, vocabulary.size, length).tolist() for length in side] for side in sides)
    return TokenPairs(*(Sentences.from_ids(side, vocabulary) for side in ids))


def time_training(updater: Updater, feed: Prefetcher, steps: int) -> float:
    started, tokens = clock(updater.device), 0
    for _ in range(steps):
        updater.update(batches := next(feed).micro_batches, 1e-4)
        tokens += sum(batch.target_tokens for batch in batches)
    return tokens / (clock(updater.device) - started)


def speeds(
    name: str,
    device: torch.device,
    precision: str,
    tokens: int,
    sentences: int,
    steps: int,
    turns: int,
    vocab_size: int = VOCABULARY.size,
) -> str:
    """Medians, in which the first turn's warm-up is lost. Training has the defaults of a long run."""
    retain_freed_memory()
    words, loop, ranks = replace(VOCABULARY, size=vocab_size), nmt.LoopConfig(max_minutes=60), Ranks(device)
    dtype, model = choose_dtype(precision, [device]), build_model(load_preset(name), words, words, True).to(device)
    updater = Updater(model, nmt.AdamConfig(), 0.1, dtype, graphs := should_use_graphs(loop, model, dtype, device))
    pairs = random_pairs(min(3 * tokens, 50_000), words)
    with use_device(device, precision):
        batching = enable_fast_path(updater, loop, pairs, tokens, ranks, 0.0)
        with closing(Prefetcher(BatchSampler(pairs, tokens, seed=1), batching, ranks)) as feed:
            time_training(updater, feed, _STEPS_TO_CAPTURE * graphs)
            rates = {"training": [time_training(updater, feed, steps) for _ in range(turns)]}
    with closing(engine_for(build_model(load_preset(name), VOCABULARY, VOCABULARY, True), device, precision)) as engine:
        for beam in (1, 4):
            segments = random_segments(sentences, beam, OUTPUT_LENGTH)
            rates[f"beam {beam}"] = [sentences * OUTPUT_LENGTH / seconds_for(engine, segments) for _ in range(turns)]
    medians = "; ".join(f"{job} {statistics.median(rate):.0f}" for job, rate in rates.items())
    return f"target tokens/s in {str(dtype).removeprefix('torch.')}: {medians}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["transformer_small", "transformer_base", "universal_small", "lstm"]
    )
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--batch-tokens", type=int, default=16_384)
    parser.add_argument("--sentences", type=int, default=256, help="in a batch to decode")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--vocab-size", type=int, default=VOCABULARY.size, help="in training")
    arguments = parser.parse_args()

    device = choose_devices(arguments.devices)[0]
    print(f"{hardware(device)}; medians of {TURNS}", flush=True)
    for name in arguments.models:
        sizes = (arguments.batch_tokens, arguments.sentences, arguments.steps, TURNS, arguments.vocab_size)
        print(f"{name}: {speeds(name, device, arguments.precision, *sizes)}", flush=True)


if __name__ == "__main__":
    main()
