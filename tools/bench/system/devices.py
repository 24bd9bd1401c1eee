"""Measure how training and decoding scale from one device to several. A CPU device is a single-threaded process.

  train   Multi30k, with the same tokens per update on any number of devices; the first 10 steps are dropped
  decode  a trained model in fp32; it fails unless all runs give the same translations
  split   one process on all cores: the number of engines that nmt chooses, against one engine with all threads

As many independent single-device commands also run at once, which shows what the machine itself allows. Small updates
scale worse, because Python's overhead, waiting for the slowest rank and the all-reduce weigh more.

The manual's figures are from `train --repeats 7`, `train --repeats 5 --batch-tokens 16384 --steps 30`,
`train --repeats 5 --preset transformer_small --steps 40`, and `decode split` with a trained universal_small.
"""

import os
import shutil
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import torch

import nmt
from nmt.errors import UserError
from nmt.io.lines import read_lines
from nmt.ops.cpu.allocator import retain_freed_memory
from nmt.parallel.devices import choose_devices
from tools.bench.measure import (
    MULTI30K,
    NMT_TRAIN,
    NMT_TRANSLATE,
    REPEATS,
    events,
    flag,
    hardware,
    median_rates,
    print_rates,
    run_command,
    search_rate,
    stats_rate,
    write_lines,
)

WARM_UP_STEPS = 10
FLAGS = [
    flag("jobs", nargs="+", choices=["train", "decode", "split"]),
    flag("--devices", 2),
    flag("--preset", "universal_tiny", "the model to train"),
    flag("--optim", ["adam", "muon"]),
    flag("--batch-tokens", 4096),
    flag("--steps", 50),
    flag("--model", help="an English-German model to decode with"),
    flag("--input", str(MULTI30K / "val.en")),
    flag("--beam", 4),
    REPEATS,
]


def time_training(options: list[str], work: Path, devices: str, repeat: int) -> float:
    out = Path(mkdtemp(dir=work))
    shutil.copytree(work / "first/prepared", out / "prepared")
    run_command([NMT_TRAIN, *options, f"devices={devices}", f"out={out}"])
    rates = [event["target_tokens_per_second"] for event in events(out, "log")][1:]
    return len(rates) / sum(1 / rate for rate in rates)


def time_decoding(options: list[str], work: Path, outputs: set[bytes], devices: str, repeat: int) -> float:
    out = Path(mkdtemp(dir=work))
    run_command([NMT_TRANSLATE, *options, f"devices={devices}", f"output={out / 'output'}", f"stats={out / 'stats'}"])
    outputs.add((out / "output").read_bytes())
    return stats_rate(out / "stats")


def compare_splits(model: str, lines: list[str], beam: int, repeats: int) -> None:
    chosen = nmt.Translator.load(model, devices="cpu", precision="fp32")
    with patch("nmt.decode.loading._MAX_CPU_ENGINES", 1):
        alone = nmt.Translator.load(model, devices="cpu", precision="fp32")
    retain_freed_memory()
    baselines = {
        "one engine": search_rate(alone, lines, beam=beam),
        "one engine, large batches": search_rate(alone, lines, beam=beam, batch_size=1024 // beam),
    }
    rates = median_rates({"chosen split": search_rate(chosen, lines, beam=beam), **baselines}, repeats)
    print_rates(rates, max(rates[name] for name in baselines))


def compare(measure: partial[float], devices: list[torch.device], repeats: int) -> None:
    def independently(repeat: int) -> float:
        with ThreadPoolExecutor(len(devices)) as threads:
            return sum(threads.map(lambda device: measure(f"[{device}]", repeat), devices))

    systems = {"one device": partial(measure, "1"), "all devices": partial(measure, str(len(devices)))}
    rates = median_rates({**systems, "independent commands": independently}, repeats)
    print_rates(rates, rates["one device"])


def run(args: Namespace, work: Path) -> None:
    if set(args.jobs) - {"train"} and not args.model:
        raise UserError("decode and split need --model")
    devices = choose_devices(args.devices)
    print(f"{hardware(devices[0])}; {len(devices)} devices", flush=True)
    if "split" in args.jobs:
        compare_splits(args.model, list(read_lines(args.input)), args.beam, args.repeats)
    os.environ["OMP_NUM_THREADS"] = "1"
    if "train" in args.jobs:
        valid = write_lines(work / "valid.tsv", ["A dog.\tEin Hund."])
        options = [f"data.train.src={MULTI30K / 'train.en'}", f"data.train.tgt={MULTI30K / 'train.de'}"]
        options += [f"data.valid.path={valid}", f"data.batch_tokens={args.batch_tokens}"]
        options += [f"model={args.preset}", f"train.log_every={WARM_UP_STEPS}"]
        run_command([NMT_TRAIN, *options, "devices=1", "train.max_steps=1", f"out={work / 'first'}"])
        options.append(f"train.max_steps={args.steps}")
        for optim in args.optim:
            print(f"\ntraining {args.preset} with {optim}, {args.batch_tokens} tokens per update")
            compare(partial(time_training, [*options, f"optim={optim}"], work), devices, args.repeats)
    if "decode" in args.jobs:
        print(f"\ndecoding at beam {args.beam} in fp32")
        options = [f"model={args.model}", f"input={args.input}", f"beam={args.beam}", "precision=fp32"]
        outputs: set[bytes] = set()
        compare(partial(time_decoding, options, work, outputs), devices, args.repeats)
        if len(outputs) > 1:
            sys.exit("the translations differ")
        print("All runs gave the same translations.")
