"""Time training beside eole, with peak memory: the same model, dropout, pieces and token budget, taking turns.

It installs eole in runs/peers, unless --eole is given. With --device cuda, it needs no data and no other flag.
"""

import argparse
import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory

from nmt.errors import UserError
from nmt.models.config import load_preset
from nmt.parallel.devices import choose_devices
from tools.bench.measure import MULTI30K, hardware, print_table, take_turns
from tools.bench.peers.eole_setup import ON_A_GPU, PRECISIONS, installed_eole, precisions, training_command
from tools.bench.peers.training import Speed, nmt_speed, peer_speed, write_pieces
from tools.bench.synthetic import as_long_as_news, invented_pairs

INVENTED_PAIRS = 200_000
REPORTS = 3  # each system's first is left out as warm-up
DROPOUT = 0.1  # everywhere, since eole has one rate for a block's output and for its activations
LIKE_EOLE = {"model.positions": "sinusoid", "model.gated": "false", "model.activation": "relu", "optim": "adam"}
DEFAULTS = {
    "cpu": {"model": "transformer_small", "vocab_size": 8000, "batch_tokens": 4096, "parts": [1, 4], "steps": 30},
    "cuda": {"model": "transformer_base", "vocab_size": 32_000, "batch_tokens": 25_000, "parts": [1], "steps": 450},
}


def time_nmt(arguments: argparse.Namespace, work: Path, turn: int) -> Speed:
    keys = {
        "data.train.src": arguments.source,
        "data.train.tgt": arguments.target,
        "data.tokenizer": work / "tokenizer.model",
        "data.copy_augmentation": 0,  # so that both systems have the same data
        "data.batch_tokens": arguments.batch_tokens,
        "model": arguments.model,
        **LIKE_EOLE,
        **{f"model.{name}dropout": DROPOUT for name in ("", "attention_", "activation_")},
        "train.max_steps": arguments.steps,
        "train.log_every": arguments.steps // REPORTS,
        "train.compile": arguments.compile,
        "devices": arguments.device,
        "precision": arguments.precision,
        "seed": turn,
    }
    return nmt_speed(keys)


def time_eole(
    arguments: argparse.Namespace, work: Path, precision: str, parts: int, compiles: bool, turn: int
) -> Speed:
    training = {
        "model_path": f"eole {precision} {parts} {compiles} {turn}",
        "torch_compile": compiles,
        "train_steps": arguments.steps,
        "batch_size": arguments.batch_tokens // parts,
        "accum_count": [parts],
        "decay_method": "noam",
        "learning_rate": 2,
        "warmup_steps": 1000,
        "dropout": [DROPOUT],
        "attention_dropout": [DROPOUT],
        **PRECISIONS[precision],
        **(ON_A_GPU if arguments.device.type == "cuda" else {}),
    }
    sizes = asdict(load_preset(arguments.model))
    command = training_command(arguments.eole, work, sizes, training, arguments.steps // REPORTS, turn)
    return peer_speed(command, work, arguments.vocab_size)


def invent_corpus(arguments: argparse.Namespace, work: Path) -> None:
    draw = random.Random(0)
    pairs = islice(as_long_as_news(invented_pairs(draw, arguments.vocab_size // 2), draw), INVENTED_PAIRS)
    arguments.source, arguments.target = paths = work / "source", work / "target"
    for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def median_speeds(systems: Mapping[str, Callable[[int], Speed]], turns: int) -> dict[str, Speed]:
    peaks: dict[str, list[float]] = {name: [] for name in systems}

    def rate(name: str, turn: int) -> float:
        speed = systems[name](turn)
        peaks[name].append(speed.peak_megabytes)
        return speed.tokens_per_second

    rates = take_turns({name: partial(rate, name) for name in systems}, turns)
    return {name: Speed(rates[name], statistics.median(peaks[name])) for name in systems}


def print_comparison(ours: Speed, peers: Mapping[str, Speed]) -> None:
    rows = [["nmt", f"{ours.tokens_per_second:,.0f}", "", f"{ours.peak_megabytes:,.0f}", ""]]
    for name, (rate, peak) in peers.items():
        ratios = ours.tokens_per_second / rate, ours.peak_megabytes / peak
        rows.append([name, f"{rate:,.0f}", f"{ratios[0]:.2f}", f"{peak:,.0f}", f"{ratios[1]:.2f}"])
    print_table(["system", "target tokens/s", "nmt's ratio", "peak MB", "nmt's ratio"], rows)


def parse_arguments() -> argparse.Namespace:
    parser, switch = argparse.ArgumentParser(description=__doc__), argparse.BooleanOptionalAction
    parser.add_argument("--device", default="cpu", help="cpu or cuda, which sets the other defaults")
    parser.add_argument("--eole", type=Path, help="the eole command, in its own environment")
    parser.add_argument("--source", type=Path, default=MULTI30K / "train.en")
    parser.add_argument("--target", type=Path, default=MULTI30K / "train.de")
    parser.add_argument("--invented", action=switch, help="make up a corpus, in place of those two")
    parser.add_argument("--compile", action=switch, help="as in a long run on a GPU; eole tries both ways")
    parser.add_argument("--model")
    parser.add_argument("--vocab-size", type=int)
    parser.add_argument("--batch-tokens", type=int)
    parser.add_argument("--parts", type=int, nargs="+", help="eole accumulates an update from this many batches")
    parser.add_argument("--precision", choices=("auto", "fp32"), default="auto", help="with auto, eole tries each")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    try:
        device = choose_devices(given.device)[0]
    except UserError as error:
        parser.error(str(error))
    is_gpu, has_corpus = device.type == "cuda", given.source != parser.get_default("source")
    parser.set_defaults(**DEFAULTS[device.type], invented=is_gpu and not has_corpus, compile=is_gpu)
    (arguments := parser.parse_args()).device = device
    if arguments.steps < REPORTS:
        parser.error(f"--steps must be at least {REPORTS}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.eole = arguments.eole or installed_eole()
    sizes = f"{arguments.vocab_size} pieces, {arguments.batch_tokens} tokens an update"
    print(
        f"{hardware(arguments.device)}; {arguments.model}, {sizes}, precision {arguments.precision}; target tokens/s",
        flush=True,
    )
    with TemporaryDirectory() as scratch:
        work = Path(scratch)
        if arguments.invented:
            invent_corpus(arguments, work)
        write_pieces(arguments.source, arguments.target, arguments.vocab_size, work)
        peers: dict[str, Callable[[int], Speed]] = {}
        kinds = precisions(arguments.precision, arguments.device)
        for one, parts, compiles in product(kinds, arguments.parts, {False, arguments.compile}):
            name = f"eole {one}{', compiled' * compiles}, {parts} × {arguments.batch_tokens // parts}"
            peers[name] = partial(time_eole, arguments, work, one, parts, compiles)
        medians = median_speeds({"nmt": partial(time_nmt, arguments, work), **peers}, arguments.turns)
    print_comparison(medians.pop("nmt"), medians)


if __name__ == "__main__":
    main()
