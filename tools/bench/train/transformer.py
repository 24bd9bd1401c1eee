"""Time a Transformer's training in nmt and eole, with their peak memory.

Both get the same model, SentencePiece pieces, tokens per update, Adam, and dropout of 0.1 on blocks, attention and
activations. eole runs in each of its precisions. On a CPU it also runs with an update as one batch, and as four that it
accumulates. Compare nmt with its fastest row. The first third of each run is dropped as warm-up.

Unless --eole is given, the first run installs eole and OpenNMT-py in runs/peers, where they use nmt's torch.
With --device cuda it needs no data and no other flag: it trains transformer_base on a synthetic corpus.

The manual's figures are from `--steps 18`, with and without `--precision fp32`.
"""

import random
import statistics
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from itertools import islice, product
from pathlib import Path

from nmt.errors import UserError
from nmt.models.config import load_preset
from nmt.parallel.devices import choose_devices
from tools.bench.measure import CORPUS, MULTI30K, REPEATS, flag, hardware, median_rates, print_table, write_lines
from tools.bench.peers.eole_setup import GPU_OPTIONS, PRECISIONS, installed_eole, precisions, training_command
from tools.bench.peers.training import REPORTS, Speed, nmt_speed, peer_speed, prepare_corpus
from tools.bench.synthetic import news_length_pairs, synthetic_pairs

SYNTHETIC_PAIRS = 200_000
DROPOUT = 0.1  # everywhere, since eole has one rate for a block's output and for its activations
LIKE_EOLE = {"model.positions": "sinusoid", "model.gated": "false", "model.activation": "relu"}
DEFAULTS = {
    "cpu": {"model": "transformer_small", "vocab_size": 8000, "batch_tokens": 4096, "accumulate": [1, 4], "steps": 30},
    "cuda": {
        "model": "transformer_base",
        "vocab_size": 32_000,
        "batch_tokens": 25_000,
        "accumulate": [1],
        "steps": 450,
    },
}
FLAGS = [
    flag("--device", "cpu", "cpu or cuda, which sets the defaults of the flags that show none"),
    flag("--eole", help="the eole command, in its own environment", type=Path),
    *CORPUS,
    flag("--synthetic", help="generate a corpus instead", action=BooleanOptionalAction),
    flag("--compile", help="as a long run on a GPU does; eole runs both ways", action=BooleanOptionalAction),
    flag("--model", help="a preset"),
    flag("--vocab-size", type=int),
    flag("--batch-tokens", type=int),
    flag("--accumulate", help="numbers of batches in one of eole's updates", type=int, nargs="+"),
    flag("--precision", "auto", "with auto, eole tries each", choices=("auto", "fp32")),
    flag("--steps", type=int),
    REPEATS,
]


def time_nmt(args: Namespace, work: Path, seed: int) -> Speed:
    options = {"model": args.model, **LIKE_EOLE, "data.batch_tokens": args.batch_tokens, "train.compile": args.compile}
    dropouts = {f"model.{name}dropout": DROPOUT for name in ("", "attention_", "activation_")}
    return nmt_speed(args, work, seed, options | dropouts)


def time_eole(args: Namespace, work: Path, precision: str, parts: int, compiles: bool, seed: int) -> Speed:
    training = {
        "model_path": f"eole {precision} {parts} {compiles} {seed}",
        "torch_compile": compiles,
        "train_steps": args.steps,
        "batch_size": args.batch_tokens // parts,
        "accum_count": [parts],
        "decay_method": "noam",
        "learning_rate": 2,
        "warmup_steps": 1000,
        "dropout": [DROPOUT],
        "attention_dropout": [DROPOUT],
        **PRECISIONS[precision],
        **(GPU_OPTIONS if args.device.type == "cuda" else {}),
    }
    sizes = asdict(load_preset(args.model))
    command = training_command(args.eole, work, sizes, training, args.steps // REPORTS, seed)
    return peer_speed(command, work, args.vocab_size)


def write_synthetic_corpus(vocab_size: int, work: Path) -> tuple[Path, Path]:
    rng = random.Random(0)
    pairs = islice(news_length_pairs(synthetic_pairs(rng, vocab_size // 2), rng), SYNTHETIC_PAIRS)
    sources, targets = zip(*pairs, strict=True)
    return write_lines(work / "source", sources), write_lines(work / "target", targets)


def median_speeds(systems: Mapping[str, Callable[[int], Speed]], repeats: int) -> dict[str, Speed]:
    peaks: dict[str, list[float]] = {name: [] for name in systems}

    def rate(name: str, seed: int) -> float:
        speed = systems[name](seed)
        peaks[name].append(speed.peak_megabytes)
        return speed.tokens_per_second

    rates = median_rates({name: partial(rate, name) for name in systems}, repeats)
    return {name: Speed(rates[name], statistics.median(peaks[name])) for name in systems}


def print_comparison(ours: Speed, peers: Mapping[str, Speed]) -> None:
    rows = [["nmt", f"{ours.tokens_per_second:,.0f}", "", f"{ours.peak_megabytes:,.0f}", ""]]
    for name, (rate, peak) in peers.items():
        ratios = ours.tokens_per_second / rate, ours.peak_megabytes / peak
        rows.append([name, f"{rate:,.0f}", f"{ratios[0]:.2f}", f"{peak:,.0f}", f"{ratios[1]:.2f}"])
    print_table(["system", "target tokens/s", "nmt's ratio", "peak MB", "nmt's ratio"], rows)


def run(args: Namespace, work: Path) -> None:
    args.device = device = choose_devices(args.device)[0]
    is_gpu, has_corpus = device.type == "cuda", args.source != MULTI30K / "train.en"
    defaults = {**DEFAULTS[device.type], "synthetic": is_gpu and not has_corpus, "compile": is_gpu}
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})
    if args.steps < REPORTS:
        raise UserError(f"--steps must be at least {REPORTS}")
    args.eole = args.eole or installed_eole()
    sizes = f"{args.vocab_size} pieces, {args.batch_tokens} tokens per update"
    print(f"{hardware(device)}; {args.model}, {sizes}, precision {args.precision}; target tokens/s", flush=True)
    if args.synthetic:
        args.source, args.target = write_synthetic_corpus(args.vocab_size, work)
    prepare_corpus(args.source, args.target, args.vocab_size, work)
    systems = {"nmt": partial(time_nmt, args, work)}
    for precision, parts, compiles in product(
        precisions(args.precision, device), args.accumulate, {False, args.compile}
    ):
        name = f"eole {precision}{', compiled' * compiles}, {parts} × {args.batch_tokens // parts}"
        systems[name] = partial(time_eole, args, work, precision, parts, compiles)
    medians = median_speeds(systems, args.repeats)
    print_comparison(medians.pop("nmt"), medians)
