"""Time t5-small's decoding on a CPU in nmt, CTranslate2 and transformers. It needs `pip install ctranslate2`.

The systems translate NTREX from English to German. Each run is a process of its own, timed from text to text after a
warm-up. nmt keeps its defaults. CTranslate2 first tries each number of workers and batch sizes from 8 to 128, and
keeps the fastest. Its memory is that of those settings, and converting its model is not timed. The 32 callers are
threads that each send one sentence at a time. A full run takes about 25 minutes.

The roofline is the time that the linear layers' arithmetic would take, without padding, at the best rate measured for
a large GEMM. Single sentences stay far below it, since every token reads most of the decoder's weights from memory.

`--chart docs/decoding.svg` redraws the README's chart.
"""

import shutil
import statistics
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from sacrebleu import corpus_bleu

from nmt.formats.resolve import find_model
from nmt.ops.cpu.native import kernels
from tools.bench.decode.jobs import CASES, Case, Run, run_jobs, torch_megabytes, tuned
from tools.bench.decode.roofline import needed_operations, peak_operations_per_second
from tools.bench.measure import NTREX, REPEATS, flag, print_table, processor, read_stripped
from tools.bench.peers.decoding import PREFIX, Job

CALLERS, BASELINE = 32, "baseline int8"
FLAGS = [
    flag("--model", "google-t5/t5-small", "the hub name or folder of a T5"),
    flag("--source", NTREX / "news.en"),
    flag("--reference", NTREX / "news.de"),
    flag("--lines", 512, "the single-sentence cases take a quarter of them"),
    flag("--cases", list(CASES), choices=CASES),
    flag("--precisions", ["int8", "fp32"], choices=["int8", "fp32"]),
    flag("--baseline", help="another checkout of nmt, with its kernels built, to time too"),
    flag("--chart", help="an SVG file to draw", type=Path),
    REPEATS,
]


def make_jobs(case: Case, folder: Path, converted: Path, lines: list[str], args: Namespace) -> dict[str, Job]:
    job = partial(Job, beam=case.beam, lines=lines, callers=case.callers, cores=torch.get_num_threads())
    jobs, precisions = {}, ["int8"] if case.callers else args.precisions
    for precision in precisions:
        jobs[f"nmt {precision}"] = ours = job("nmt", str(folder), precision)
        if precision == "int8" and not case.callers:
            jobs[f"nmt int8, {CALLERS} callers"] = ours._replace(callers=CALLERS)
        if precision == "int8" and args.baseline:
            jobs[BASELINE] = ours._replace(checkout=args.baseline)
        jobs[f"CTranslate2 {precision}"] = tuned(job("CTranslate2", str(converted), precision))
    if "fp32" in precisions:
        jobs["transformers fp32"] = job("transformers", str(folder), "fp32")
    return jobs


def compare(
    jobs: dict[str, Job], repeats: int, references: list[str], of_roofline: Callable[[Job, Run], float]
) -> dict[str, float]:
    """Prints a table, and returns each system's median rate."""
    rates, runs = run_jobs(jobs, repeats)

    def row(name: str, job: Job) -> list[str]:
        middle = sorted(runs[name], key=lambda run: run.rate)[repeats // 2]
        return [
            name,
            f"{rates[name]:,.0f}",
            f"{rates[name] / rates[f'CTranslate2 {job.precision}']:.2f}",
            f"{of_roofline(job, middle):.0%}",
            f"{corpus_bleu(middle.texts, [references]).score:.2f}",
            f"{max(run.peak_megabytes for run in runs[name]):,.0f}",
            f"{statistics.median(run.load_seconds for run in runs[name]):.1f}",
            "defaults" if job.system == "nmt" else f"{job.workers}, {job.batch_size}",
        ]

    header = ["system", "tokens/s", "to CTranslate2", "of roofline", "BLEU", "peak MB", "load s", "workers, batch"]
    print_table(header, map(row, jobs, jobs.values()))
    return rates


def draw_chart(panels: dict[str, dict[str, float]], title: str, path: Path) -> None:
    """Each panel has its own scale, which starts at zero."""
    heights = [len(rates) for rates in panels.values()]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nmt", "font.size": 9}):
        figure = Figure(figsize=(7, 0.7 + 0.22 * sum(heights) + 0.3 * len(panels)), layout="constrained")
        column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (name, rates) in zip(column, panels.items(), strict=True):
            colors = ["#1f6feb" if system.startswith("nmt") else "#a8b1bb" for system in rates]
            axes.bar_label(axes.barh(list(rates), list(rates.values()), color=colors), fmt="{:,.0f}", padding=3)
            axes.set_title(name, loc="left", fontsize=9, fontweight="bold")
            axes.set(xticks=[], xlim=(0, 1.1 * max(rates.values())), ylim=(len(rates) - 0.5, -0.5))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.suptitle(title, fontweight="bold")
        figure.supxlabel(processor(), fontsize=8, color="#57606a")
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def run(args: Namespace, work: Path) -> None:
    lines, references = (read_stripped(path)[: args.lines] for path in (args.source, args.reference))
    folder, found = find_model(args.model), kernels()
    if not (folder / "spiece.model").exists():  # nmt downloads only tokenizer.json
        import_module("huggingface_hub").hf_hub_download(args.model, "spiece.model", revision=folder.name)
    peaks = {precision: peak_operations_per_second(precision) for precision in ("int8", "fp32")}
    print(f"{processor()}, {found.name if found else 'no'} kernels; importing torch takes {torch_megabytes():.0f} MB")
    print(", ".join(f"{name} {version(name)}" for name in ("ctranslate2", "transformers")))
    print("roofline: " + ", ".join(f"{precision} {peak / 1e9:,.0f} GOP/s" for precision, peak in peaks.items()))

    def of_roofline(job: Job, run: Run) -> float:
        needed = needed_operations(folder, [PREFIX + line for line in job.lines], job.beam * sum(run.lengths))
        return needed / run.seconds / peaks[job.precision]

    converted, panels = work / "converted", {}
    import_module("ctranslate2").converters.TransformersConverter(str(folder)).convert(str(converted))
    shutil.copy(folder / "spiece.model", converted)
    for case in (CASES[name] for name in args.cases):
        count = len(lines) // 4 if case.callers else len(lines)
        print(f"\n{case.title}; {count} lines; target tokens/s", flush=True)
        jobs = make_jobs(case, folder, converted, lines[:count], args)
        rates = compare(jobs, args.repeats, references[:count], of_roofline)
        panels[case.title] = {name: rate for name, rate in rates.items() if name != BASELINE and "," not in name}
    if args.chart:
        draw_chart(panels, f"{Path(args.model).name}, target tokens/s", args.chart)
