"""What the benchmarks share."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

NMT_TRAIN, NMT_TRANSLATE = (Path(sys.executable).with_name(name) for name in ("nmt-train", "nmt-translate"))


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_megabytes: float  # resident, mapped files included


def processor() -> str:
    features = torch.cpu.get_capabilities()
    vectors = ", ".join(name for name in ("avx2", "avx512_f", "avx512_bf16", "amx_bf16") if features.get(name))
    name = features.get("cpu_name") or platform.processor()
    return f"{name} ({vectors}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def run(command: Sequence[str | Path], cwd: Path | None = None, until: str | None = None) -> Finished:
    """Run a command to its end, or kill it at the first line of output that starts with `until`."""
    started, lines, was_stopped = time.perf_counter(), [], False
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            lines.append(line)
            if was_stopped := bool(until and line.startswith(until)):
                process.kill()
                break
        _, status, usage = os.wait4(process.pid, 0)
    if status and not was_stopped:
        sys.exit(f"{command[0]} failed:\n{''.join(lines)}")
    return Finished("".join(lines), time.perf_counter() - started, usage.ru_maxrss / 1024)  # Linux counts in KiB
