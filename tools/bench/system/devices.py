"""How training and decoding scale from one device to several. On a CPU, a device is a process with one thread."""

import argparse
import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from unittest.mock import patch

import torch

import nmt
from nmt.io.lines import read_lines
from nmt.ops.cpu.allocator import retain_freed_memory
from nmt.parallel.devices import choose_devices
from tools.bench.measure import MULTI30K, NMT_TRAIN, NMT_TRANSLATE, hardware, run, take_turns

WARM_UP_STEPS = 10


def time_training(keys: list[str], scratch: Path, devices: str, turn: int) -> float:
    out = Path(mkdtemp(dir=scratch))
    shutil.copytree(scratch / "first/prepared", out / "prepared")
    run([NMT_TRAIN, *keys, f"devices={devices}", f"out={out}"])
    events = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    rates = [event["target_tokens_per_second"] for event in events if event["event"] == "log"][1:]
    return len(rates) / sum(1 / rate for rate in rates)


def time_decoding(keys: list[str], scratch: Path, outputs: set[bytes], devices: str, turn: int) -> float:
    out = Path(mkdtemp(dir=scratch))
    run([NMT_TRANSLATE, *keys, f"devices={devices}", f"output={out / 'output'}", f"stats={out / 'stats'}"])
    outputs.add((out / "output").read_bytes())
    stats = json.loads((out / "stats").read_text())
    return stats["target_tokens"] / stats["seconds"]


def compare_splits(model: str, lines: list[str], beam: int, turns: int) -> None:
    """One process on all the CPU's threads: the split that it chooses, against all threads on each step."""
    chosen = nmt.Translator.load(model, devices="cpu", precision="fp32")
    with patch("nmt.decode.loading._MAX_CPU_ENGINES", 1):
        alone = nmt.Translator.load(model, devices="cpu", precision="fp32")

    def measure(translator: nmt.Translator, batch_size: int | None, turn: int) -> float:
        started = time.perf_counter()
        tokens = sum(len(best.tokens) for (best,) in translator.search(lines, beam=beam, batch_size=batch_size))
        return tokens / (time.perf_counter() - started)

    retain_freed_memory()
    systems = {"chosen": partial(measure, chosen, None), "one engine": partial(measure, alone, None)}
    systems["one engine, large batches"] = partial(measure, alone, 1024 // beam)
    split, *others = take_turns(systems, turns).values()
    print(f"  the chosen split gives {split / max(others):.2f}x the best with one engine")


def compare(measure: partial[float], devices: list[torch.device], turns: int) -> None:
    """Separate commands that run at once show what the machine itself allows."""

    def separately(turn: int) -> float:
        with ThreadPoolExecutor(len(devices)) as threads:
            return sum(threads.map(lambda device: measure(f"[{device}]", turn), devices))

    systems = {"one": partial(measure, "1"), "together": partial(measure, str(len(devices)))}
    one, together, apart = take_turns({**systems, "separately": separately}, turns).values()
    print(f"  {len(devices)} devices give {together / one:.2f}x, and as many separate commands {apart / one:.2f}x")
    print(f"  together they reach {together / apart:.1%} of the separate commands")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=["train", "decode", "split"])
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--preset", default="universal_tiny", help="the model to train")
    parser.add_argument("--optim", nargs="+", default=["adam", "muon"])
    parser.add_argument("--batch-tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--model", help="the folder of an English-German model to decode with")
    parser.add_argument("--input", type=Path, default=MULTI30K / "val.en")
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if set(arguments.jobs) - {"train"} and not arguments.model:
        parser.error("decode and split need --model")

    devices = choose_devices(arguments.devices)
    print(f"{hardware(devices[0])}; target tokens/s", flush=True)
    if "split" in arguments.jobs:
        compare_splits(arguments.model, list(read_lines(str(arguments.input))), arguments.beam, arguments.turns)
    os.environ["OMP_NUM_THREADS"] = "1"
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        if "train" in arguments.jobs:
            (scratch / "valid.tsv").write_text("A dog.\tEin Hund.\n")
            keys = [f"data.train.src={MULTI30K / 'train.en'}", f"data.train.tgt={MULTI30K / 'train.de'}"]
            keys += [f"data.valid.path={scratch / 'valid.tsv'}", f"data.batch_tokens={arguments.batch_tokens}"]
            keys += [f"model={arguments.preset}", f"train.log_every={WARM_UP_STEPS}"]
            run([NMT_TRAIN, *keys, "devices=1", "train.max_steps=1", f"out={scratch / 'first'}"])
            keys.append(f"train.max_steps={arguments.steps}")
            for optim in arguments.optim:
                print(f"training {arguments.preset} with {optim}, in updates of {arguments.batch_tokens} tokens")
                compare(partial(time_training, [*keys, f"optim={optim}"], scratch), devices, arguments.turns)
        if "decode" in arguments.jobs:
            print(f"decoding at beam {arguments.beam} in fp32")
            keys = [f"model={arguments.model}", f"input={arguments.input}", f"beam={arguments.beam}"]
            outputs: set[bytes] = set()
            measure = partial(time_decoding, [*keys, "precision=fp32"], scratch, outputs)
            compare(measure, devices, arguments.turns)
            if len(outputs) > 1:
                sys.exit("the translations differ")
            print("  all gave the same translations")


if __name__ == "__main__":
    main()
