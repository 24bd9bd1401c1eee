"""What the benchmarks share."""

import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import torch

from nmt.train.run.folder import RunFolder

NMT_TRAIN, NMT_TRANSLATE, NMT_EMBED = (
    Path(sys.executable).with_name(f"nmt-{name}") for name in ("train", "translate", "embed")
)
MULTI30K = Path(os.environ.get("NMT_DATA", "data")).absolute() / "multi30k"
OWN_PEAK = Path(__file__).absolute().with_name("peak_rss.py")


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_megabytes: float  # resident, mapped files included


def processor() -> str:
    features = torch.cpu.get_capabilities()
    vectors = ", ".join(name for name in ("avx2", "avx512_f", "avx512_bf16", "amx_bf16") if features.get(name))
    name = features.get("cpu_name") or platform.processor()
    return f"{name} ({vectors}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def hardware(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device)}, with {processor()}" if device.type == "cuda" else processor()


def clock(device: torch.device) -> float:
    """The time, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def run(
    command: Sequence[str | Path], cwd: Path | None = None, until: str | None = None, threads: int | None = None
) -> Finished:
    """Run a command to its end, or kill it at the first line of output that starts with `until`."""
    started, lines, was_stopped = time.perf_counter(), [], False
    env = os.environ | {name: str(threads) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS") if threads}
    with NamedTemporaryFile("r") as peak:
        watched = [sys.executable, "-S", OWN_PEAK, peak.name, *command]
        with subprocess.Popen(
            watched, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            for line in process.stdout or ():
                lines.append(line)
                if was_stopped := bool(until and line.startswith(until)):
                    process.terminate()
                    break
        if process.returncode and not was_stopped:
            sys.exit(f"{command[0]} failed:\n{''.join(lines)}")
        return Finished("".join(lines), time.perf_counter() - started, int(peak.read()) / 1024)


def overrides(keys: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in keys.items()]


def events(out: Path, kind: str) -> list[dict[str, Any]]:
    """Those of one kind, from a training run's metrics."""
    return [event for event in RunFolder(out).events() if event["event"] == kind]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown, each row as soon as it is known."""
    for cells in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)


def take_turns(systems: Mapping[str, Callable[[int], float]], turns: int) -> dict[str, float]:
    """Each system's median rate. They alternate, so that a slow spell of the machine falls on all alike."""
    rates: dict[str, list[float]] = {name: [] for name in systems}
    for turn in range(1, turns + 1):
        for name, measure in systems.items():
            rates[name].append(measure(turn))
        print(f"turn {turn}: " + "; ".join(f"{name} {rate[-1]:.0f}" for name, rate in rates.items()), flush=True)
    medians = {name: statistics.median(rate) for name, rate in rates.items()}
    print("median: " + "; ".join(f"{name} {rate:.0f}" for name, rate in medians.items()), flush=True)
    return medians
