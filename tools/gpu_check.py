"""Run every CUDA path on generated data, and write one report. With --device cpu, the same code runs without a GPU."""

import argparse
import logging
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from bench_models import speeds
from gpu_checks import CAPTURED, MODELS, SMOOTH_MUON, Checks
from gpu_options import OPTIONS, against_plain_steps, replayed_optimizer, replayed_training, survives_a_failed_capture
from gpu_vectors import learns_vectors
from measure import hardware

import nmt
from nmt.parallel.devices import choose_devices

_MOST_SECONDS = 150  # for one check, so that a hang in one does not keep the others from running


def list_checks(checks: Checks, device: torch.device, small: bool) -> dict[str, Callable[[], str]]:
    is_gpu, twice = device.type == "cuda", [str(device)] * 2
    precisions = ["bf16"] if small else ["fp32", "tf32", "bf16", "fp16"]
    preset, sizes = ("transformer_tiny", (64, 1, 1, 1)) if small else ("transformer_base", (16_384, 256, 15, 3))
    listed: dict[str, Callable[[], str]] = {f"speed of {preset}": partial(speeds, preset, device, "auto", *sizes)}
    for name in list(MODELS)[: 1 if small else None]:
        listed[f"{name}: loss and gradients against the CPU's"] = partial(checks.gradients, name)
        listed |= {f"{name} in {kind}": partial(checks.trains_and_decodes, name, kind) for kind in precisions}
        listed[f"{name}: training never waits"] = partial(checks.never_waits, name)
    for name in ("transformer", "lstm", "universal")[: 1 if small else None]:
        listed[f"{name}: the search never waits"] = partial(checks.search_never_waits, name)
    for name in list(CAPTURED)[: 1 if small else None]:
        listed[f"{name}: the engine against the CPU's"] = partial(checks.engine, name)
    for optimizer in ["sgd"] if small else ["adam", "muon", "sgd", "yellowfin"]:
        listed[f"{optimizer}: a run moves between devices and precisions"] = partial(checks.moves, optimizer)
    for optimizer in ["muon"] if small else ["adam", "muon", "sgd"]:
        listed[f"{optimizer}: the step in CUDA graphs"] = partial(replayed_optimizer, optimizer, device)
    for option in OPTIONS[: 2 if small else None]:
        listed[f"train.{option} against plain steps"] = partial(against_plain_steps, option, preset, device, sizes[0])
    for method in ("skipgram", "swivel", "swivel with sampling")[: 1 if small else None]:
        listed[f"word vectors by {method}"] = partial(learns_vectors, method, [str(device)])
        if not small:
            pair = ["cuda:0", "cuda:1"] if is_gpu and torch.cuda.device_count() > 1 else twice
            listed[f"word vectors by {method} on two ranks"] = partial(learns_vectors, method, pair)
    listed["a corrector trains on noise, and drafts"] = checks.corrects
    listed[f"two Gloo ranks share {device}"] = partial(checks.ranks, twice)
    listed["train.profile writes a trace"] = checks.traces
    listed["one rank under torchrun"] = checks.torchrun
    listed[f"two decoding replicas share {device}"] = partial(checks.replicas, twice)
    listed["an ensemble takes a glossary and a prefix, samples and scores"] = checks.steers
    if is_gpu and torch.cuda.device_count() > 1:
        listed["two NCCL ranks on two GPUs"] = partial(checks.ranks, ["cuda:0", "cuda:1"])
        listed["two NCCL ranks shard Muon"] = partial(checks.ranks, ["cuda:0", "cuda:1"], optim=SMOOTH_MUON)
        listed["two decoding replicas on two GPUs"] = partial(checks.replicas, ["cuda:0", "cuda:1"])
    if is_gpu:
        for name, kind in product(("transformer_base", "transformer_gec", "universal_small", "lstm"), precisions):
            listed[f"{name} in {kind} passes the check on loading"] = partial(checks.takes_the_fast_path, name, kind)
        listed["the Triton kernels against their references"] = checks.kernels
        listed[f"speed-up of {preset} from CUDA graphs"] = partial(checks.graph_speed, preset)
        listed |= {f"{name}: CUDA graphs in training": partial(replayed_training, name, device) for name in CAPTURED}
        listed["two Gloo ranks without CUDA graphs"] = partial(checks.ranks, twice, cuda_graphs=False)
        listed["two Gloo ranks shard Muon"] = partial(checks.ranks, twice, optim=SMOOTH_MUON)
        listed["training goes on when a capture fails"] = partial(survives_a_failed_capture, device)
        listed["decoding goes on when memory runs out"] = checks.out_of_memory
    return listed


def run_checks(checks: dict[str, Callable[[], str]], heading: str, report: Path) -> bool:
    """The report is written again after each check, so that a crash leaves what came before it."""
    rows, failures, began = ["| check | result | seconds | found |", "| --- | --- | --- | --- |"], [], time.monotonic()
    for number, (name, check) in enumerate(checks.items(), 1):
        started = time.monotonic()
        torch.manual_seed(0)
        try:
            result, found = "passed", _in_time(check)
        except Exception:
            result, found = "FAILED", "see below"
            failures.append(f"## {name}\n\n```\n{traceback.format_exc()}```")
        rows.append(f"| {name} | {result} | {time.monotonic() - started:.1f} | {found} |")
        print(rows[-1], flush=True)
        summary = f"{number - len(failures)} of {len(checks)} checks passed in {time.monotonic() - began:.0f} s."
        report.write_text("\n\n".join([heading, summary, "\n".join(rows), *failures]) + "\n", encoding="utf-8")
    print(f"{summary} The report is {report}.")
    return not failures


def _in_time(check: Callable[[], str]) -> str:
    def give_up(*_: object) -> None:
        raise AssertionError(f"it took over {_MOST_SECONDS} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_MOST_SECONDS)
    try:
        return check()
    finally:
        signal.alarm(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--small", action="store_true", help="one of each kind of check, at a tiny size")
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"))
    parser.add_argument("--only", type=re.compile, default="", help="a regular expression for the checks' names")
    arguments = parser.parse_args()
    try:
        device = choose_devices(arguments.device)[0]
    except nmt.UserError:
        parser.error(f"torch sees no {arguments.device}; to try the script without a GPU, add --device cpu --small")
    logging.getLogger("nmt").setLevel(logging.WARNING)
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    heading = f"# GPU check\n\n{hardware(device)}." + " No GPU took part." * (device.type != "cuda")
    with TemporaryDirectory() as scratch:
        checks = list_checks(Checks(device, Path(scratch)), device, arguments.small)
        checks = {name: check for name, check in checks.items() if arguments.only.search(name)}
        if not checks:
            parser.error("--only matches no check")
        sys.exit(0 if run_checks(checks, heading, arguments.report) else 1)


if __name__ == "__main__":
    main()
