"""Training and decoding speeds of the presets on one device, with random weights and random tokens."""

import argparse
import statistics
import time

import numpy as np
import torch
from bench_length import SOURCE_LENGTH, VOCABULARY, tokens_per_second
from measure import hardware

import nmt
from nmt.data.batch import TokenPairs
from nmt.data.buckets import ShuffledBatches
from nmt.data.store import Sentences
from nmt.models.config import load_preset
from nmt.ops.allocator import retain_freed_memory
from nmt.parallel.devices import choose_devices, choose_dtype
from nmt.train.updater import Updater

OUTPUT_LENGTH, TURNS = 25, 3


def random_pairs(count: int) -> TokenPairs:
    """Sources of 5 to 50 tokens, with targets of about their length."""
    rng = np.random.default_rng(1)
    lengths = rng.integers(5, 51, count)
    sides = (lengths, lengths + rng.integers(-3, 4, count))
    ids = ([rng.integers(4, VOCABULARY.size, length).tolist() for length in side] for side in sides)
    return TokenPairs(*(Sentences.from_ids(side, VOCABULARY) for side in ids))


def time_training(updater: Updater, batches: ShuffledBatches, steps: int) -> float:
    started, tokens = time.perf_counter(), 0
    for _ in range(steps):
        updater.update([batch := batches.pairs.batch(next(batches), updater.device)], 1e-4)
        tokens += batch.target_tokens
    return tokens / (time.perf_counter() - started)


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
    arguments = parser.parse_args()

    retain_freed_memory()
    device, pairs = choose_devices(arguments.devices)[0], random_pairs(50_000)
    dtype = choose_dtype(arguments.precision, [device])
    source = torch.randint(4, VOCABULARY.size, (arguments.sentences, SOURCE_LENGTH), device=device)
    print(f"{hardware(device)}; {dtype}; target tokens/s, medians of {TURNS}", flush=True)
    for name in arguments.models:
        model = load_preset(name).build(VOCABULARY, VOCABULARY, True).to(device)
        updater, batches = (
            Updater(model, nmt.AdamConfig(), 0.1, dtype),
            ShuffledBatches(pairs, arguments.batch_tokens, 1),
        )
        rates = {"training": [time_training(updater, batches, arguments.steps) for _ in range(TURNS)]}
        model.to(dtype).eval()
        for beam in (1, 4):
            rates[f"beam {beam}"] = [tokens_per_second(model, source, beam, OUTPUT_LENGTH, n) for n in range(TURNS)]
        print(
            f"{name}: " + "; ".join(f"{job} {statistics.median(rate):.0f}" for job, rate in rates.items()), flush=True
        )


if __name__ == "__main__":
    main()
