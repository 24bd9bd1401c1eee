"""What the benchmarks share: declaring flags, running commands, timing, and printing tables."""

import json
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

import nmt
from nmt.io.lines import read_lines, zip_lines
from nmt.train.run.folder import RunFolder

NMT_TRAIN, NMT_TRANSLATE, NMT_EMBED = (
    Path(sys.executable).with_name(f"nmt-{name}") for name in ("train", "translate", "embed")
)
DATA = Path(os.environ.get("NMT_DATA", "data")).absolute()
MULTI30K, NTREX = DATA / "multi30k", DATA / "ntrex"
_PEAK_RSS = Path(__file__).absolute().with_name("peak_rss.py")

Measure = Callable[[int], float]  # from the repeat's number, which may serve as a seed, to a rate


def flag(name: str, default: Any = None, help: str = "", **options: Any) -> tuple[str, dict[str, Any]]:
    """Arguments for `add_argument`. The default implies the type, and a list as default takes several values."""
    values = default if isinstance(default, list) else [default]
    if isinstance(default, list):
        options.setdefault("nargs", "+" if name.startswith("-") else "*")
    if values and values[0] not in (None, ""):
        options.setdefault("type", type(values[0]))
        help = f"{help} (default: {' '.join(map(str, values))})".strip()
    return name, {"default": default, "help": help, **options}


REPEATS = flag("--repeats", 3, "runs of each system, of which the median counts")
CORPUS = flag("--source", MULTI30K / "train.en"), flag("--target", MULTI30K / "train.de")


def processor() -> str:
    features = torch.cpu.get_capabilities()
    simd = ", ".join(name for name in ("avx2", "avx512_f", "avx512_bf16", "amx_bf16") if features.get(name))
    name = features.get("cpu_name") or platform.processor()
    return f"{name} ({simd}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def hardware(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device)}, with {processor()}" if device.type == "cuda" else processor()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints Markdown, each row as soon as it is ready."""
    for cells in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def read_aligned(paths: Sequence[str]) -> list[tuple[str, ...]]:
    return list(zip_lines([read_lines(path) for path in paths], paths))


def read_stripped(path: Path | str) -> list[str]:
    return [line.strip() for line in read_lines(str(path))]


def write_lines(path: Path, lines: Iterable[str]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
    return path


class CommandResult(NamedTuple):
    output: str
    seconds: float
    peak_megabytes: float  # resident, including mapped files


def run_command(
    command: Sequence[str | Path], cwd: Path | None = None, until: str | None = None, threads: int | None = None
) -> CommandResult:
    """Runs a command to its end, or kills it at the first line of output that starts with `until`."""
    started, lines, was_stopped = time.perf_counter(), [], False
    env = os.environ | {name: str(threads) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS") if threads}
    with NamedTemporaryFile("r") as peak:
        wrapped = [sys.executable, "-S", _PEAK_RSS, peak.name, *command]
        with subprocess.Popen(
            wrapped, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            for line in process.stdout or ():
                lines.append(line)
                if was_stopped := bool(until and line.startswith(until)):
                    process.terminate()
                    break
        if process.returncode and not was_stopped:
            sys.exit(f"{command[0]} failed:\n{''.join(lines)}")
        return CommandResult("".join(lines), time.perf_counter() - started, int(peak.read()) / 1024)


def overrides(options: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value}" for name, value in options.items()]


def events(out: Path, kind: str) -> list[dict[str, Any]]:
    """The events of one kind in a training run's metrics.jsonl."""
    return [event for event in RunFolder(out).events() if event["event"] == kind]


def stats_rate(path: Path) -> float:
    """Target tokens/s, from the file that nmt-translate's `stats` option writes."""
    stats = json.loads(path.read_text())
    return stats["target_tokens"] / stats["seconds"]


def clock(device: torch.device) -> float:
    """The time, once the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def per_second(work: Callable[[], int]) -> Measure:
    """Times `work`, which returns how many items it processed."""

    def measure(repeat: int) -> float:
        started = time.perf_counter()
        return work() / (time.perf_counter() - started)

    return measure


def search_rate(translator: nmt.Translator, lines: list[str], **options: Any) -> Measure:
    """Target tokens/s, from text to text."""
    return per_second(lambda: sum(len(best.tokens) for (best,) in translator.search(lines, **options)))


def median_rates(systems: Mapping[str, Measure], repeats: int) -> dict[str, float]:
    """The systems alternate, so that a slow period of the machine affects all of them."""
    rates: dict[str, list[float]] = {name: [] for name in systems}
    for repeat in range(1, repeats + 1):
        for name, measure in systems.items():
            rates[name].append(measure(repeat))
        print(f"run {repeat}: " + "; ".join(f"{name} {rate[-1]:.0f}" for name, rate in rates.items()), flush=True)
    return {name: statistics.median(rate) for name, rate in rates.items()}


def print_rates(rates: Mapping[str, float], baseline: float, unit: str = "target tokens/s") -> None:
    print_table(["", unit, "ratio"], ([name, f"{rate:,.0f}", f"{rate / baseline:.2f}"] for name, rate in rates.items()))
