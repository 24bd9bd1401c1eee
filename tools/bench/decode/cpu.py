"""Time decoding with t5-small beside CTranslate2 and transformers, on a CPU, and draw the README's chart.

CTranslate2 first tries its settings of workers and batch size, and keeps the fastest. nmt keeps its defaults.
CTranslate2 is no dependency of nmt: `pip install ctranslate2`.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import sacrebleu
import torch

import tools.bench.peers.decoding as decode_systems
from nmt.formats.resolve import find_model
from nmt.ops.cpu.native import kernels
from tools.bench.decode.chart import draw_bars
from tools.bench.decode.roofline import needed_operations, operations_per_second
from tools.bench.measure import processor, take_turns
from tools.bench.peers.decoding import PREFIX, Job

NTREX = Path(os.environ.get("NMT_DATA", "data")) / "ntrex"
BATCH_SIZES, GPU_WORKERS, CALLERS = (8, 16, 32, 64, 128), (1, 2, 4), 32
LINES_TO_TRY_SINGLY, BASELINE = 48, "baseline int8"


class Case(NamedTuple):
    title: str
    beam: int
    callers: int = 0  # as in `Job`


CASES = {
    "beam": Case("beam 4", 4),
    "greedy": Case("beam 1", 1),
    "single": Case("beam 1, one sentence at a time", 1, callers=1),
    "single beam": Case("beam 4, one sentence at a time", 4, callers=1),
}


class Run(NamedTuple):
    texts: list[str]
    lengths: list[int]
    seconds: float
    load_seconds: float
    peak_megabytes: float

    @property
    def rate(self) -> float:
        return sum(self.lengths) / self.seconds


def run_job(job: Job, checkout: Path | None = None) -> Run:
    """With a `checkout`, nmt is imported from there."""
    command, given = [sys.executable, decode_systems.__file__], json.dumps(job._asdict())
    env = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
    printed = subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True, env=env)
    return Run(**json.loads(printed.stdout))


def convert(folder: Path, converted: Path) -> None:
    import_module("ctranslate2").converters.TransformersConverter(str(folder)).convert(str(converted))
    shutil.copy(folder / "spiece.model", converted)


def at_its_best(job: Job, batch_sizes: Sequence[int] = BATCH_SIZES) -> Job:
    """The best number of workers, and then the best batch size for them."""
    lines = job.lines[:LINES_TO_TRY_SINGLY] if job.callers else job.lines

    @cache
    def rate(**settings: int) -> float:
        try:
            found = run_job(job._replace(lines=lines, **settings)).rate  # type: ignore[arg-type]
        except subprocess.CalledProcessError:  # as when a GPU's memory runs out; the cause is on stderr
            found = 0.0
        print(f"{job.system} {job.precision} with {settings}: {found:.0f}", flush=True)
        return found

    divisors = [count for count in range(1, job.cores + 1) if job.cores % count == 0]
    counts = divisors if job.device == "cpu" else (1,) if job.callers else GPU_WORKERS
    workers = max(counts, key=lambda count: rate(workers=count, batch_size=job.batch_size))
    sizes = [job.batch_size] if job.callers else batch_sizes
    return job._replace(workers=workers, batch_size=max(sizes, key=lambda size: rate(workers=workers, batch_size=size)))


def contenders(case: Case, folder: Path, converted: Path, lines: list[str], arguments: Any) -> dict[str, Job]:
    job = partial(Job, beam=case.beam, lines=lines, callers=case.callers, cores=torch.get_num_threads())
    jobs, precisions = {}, ["int8"] if case.callers else arguments.precisions
    for precision in precisions:
        jobs[f"nmt {precision}"] = ours = job("nmt", str(folder), precision)
        if precision == "int8" and not case.callers:
            jobs[f"nmt int8, {CALLERS} callers"] = ours._replace(callers=CALLERS)
        if precision == "int8" and arguments.baseline:
            jobs[BASELINE] = ours
        jobs[f"CTranslate2 {precision}"] = at_its_best(job("CTranslate2", str(converted), precision))
    if "fp32" in precisions:
        jobs["transformers fp32"] = job("transformers", str(folder), "fp32")
    return jobs


def compare(
    jobs: dict[str, Job], arguments: Any, references: list[str], share: Callable[[Job, Run], float]
) -> dict[str, float]:
    """Prints a table, and returns each system's median rate."""
    runs: dict[str, list[Run]] = {name: [] for name in jobs}
    turns = arguments.turns

    def measure(name: str, turn: int) -> float:
        runs[name].append(run_job(jobs[name], arguments.baseline if name == BASELINE else None))
        return runs[name][-1].rate

    rates = take_turns({name: partial(measure, name) for name in jobs}, turns)
    print("| system | tokens/s | to CTranslate2 | of the ceiling | BLEU | peak MB | load s | workers, batch |")
    for name, job in jobs.items():
        middle = sorted(runs[name], key=lambda run: run.rate)[turns // 2]
        cells: list[Any] = [name, f"{rates[name]:,.0f}", f"{rates[name] / rates[f'CTranslate2 {job.precision}']:.2f}"]
        cells += [f"{share(job, middle):.0%}", f"{sacrebleu.corpus_bleu(middle.texts, [references]).score:.2f}"]
        cells.append(f"{max(run.peak_megabytes for run in runs[name]):,.0f}")
        cells.append(f"{statistics.median(run.load_seconds for run in runs[name]):.1f}")
        cells.append("defaults" if job.system == "nmt" else f"{job.workers}, {job.batch_size}")
        print(f"| {' | '.join(cells)} |", flush=True)
    return rates


def torch_megabytes() -> float:
    """What importing torch adds to a bare Python."""
    code = "from decode_systems import peak_megabytes as peak; bare = peak(); import torch; print(peak() - bare)"
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-t5/t5-small", help="the hub name or folder of a T5")
    parser.add_argument("--source", type=Path, default=NTREX / "news.en")
    parser.add_argument("--reference", type=Path, default=NTREX / "news.de")
    parser.add_argument("--lines", type=int, default=512, help="a quarter of them go one at a time")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--precisions", nargs="+", choices=["int8", "fp32"], default=["int8", "fp32"])
    parser.add_argument("--baseline", type=Path, help="another checkout of nmt, with its kernels built, to time too")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    arguments = parser.parse_args()
    lines, references = (
        [line.strip() for line in path.read_text("utf-8-sig").rstrip().split("\n")[: arguments.lines]]
        for path in (arguments.source, arguments.reference)
    )
    folder, found = find_model(arguments.model), kernels()
    if not (folder / "spiece.model").exists():  # nmt fetches only the tokenizer's other file
        import_module("huggingface_hub").hf_hub_download(arguments.model, "spiece.model", revision=folder.name)
    peaks = {precision: operations_per_second(precision) for precision in ("int8", "fp32")}
    print(f"{processor()}, {found.name if found else 'no'} kernels; importing torch takes {torch_megabytes():.0f} MB")
    print(", ".join(f"{name} {version(name)}" for name in ("ctranslate2", "transformers")))
    print("ceiling: " + ", ".join(f"{precision} {peak / 1e9:,.0f} GOP/s" for precision, peak in peaks.items()))

    def share(job: Job, run: Run) -> float:
        needed = needed_operations(folder, [PREFIX + line for line in job.lines], job.beam * sum(run.lengths))
        return needed / run.seconds / peaks[job.precision]

    panels = {}
    with TemporaryDirectory() as scratch:
        convert(folder, converted := Path(scratch, "converted"))
        for case in map(CASES.__getitem__, arguments.cases):
            count = len(lines) // 4 if case.callers else len(lines)
            print(f"\n{case.title}; {count} lines; target tokens/s", flush=True)
            jobs = contenders(case, folder, converted, lines[:count], arguments)
            rates = compare(jobs, arguments, references[:count], share)
            panels[case.title] = {name: rate for name, rate in rates.items() if name != BASELINE and "," not in name}
    if arguments.chart:
        draw_bars(panels, f"{Path(arguments.model).name}, target tokens/s", processor(), arguments.chart)


if __name__ == "__main__":
    main()
