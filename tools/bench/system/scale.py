"""Measure how start-up time and memory grow with the input, which is Multi30k repeated to each size.

Training is timed from the command to the start of its first update. The first start prepares the corpus, and the second
reuses it. Memory is the peak resident size, including mapped files and that update. Translation is at beam 4.
"""

from argparse import Namespace
from itertools import cycle, islice
from pathlib import Path

from nmt.io.lines import read_lines
from tools.bench.measure import (
    CORPUS,
    NMT_TRAIN,
    NMT_TRANSLATE,
    events,
    flag,
    print_table,
    processor,
    run_command,
    stats_rate,
    write_lines,
)

FLAGS = [
    flag("--model", help="a trained model for the source's language", required=True),
    *CORPUS,
    flag("--pairs", [1_000_000, 2_000_000, 3_000_000], "to train on", nargs="*"),
    flag("--lines", [5000, 50_000], "to translate", nargs="*"),
]


def repeated(path: Path, lines: int, copy: Path) -> Path:
    return write_lines(copy, islice(cycle(read_lines(str(path))), lines))


def run(args: Namespace, work: Path) -> None:
    def start_training(pairs: int) -> list[str]:
        source, target = repeated(args.source, pairs, work / "src"), repeated(args.target, pairs, work / "tgt")
        out, row = work / str(pairs), [f"{pairs:,}"]
        options = [f"data.train.src={source}", f"data.train.tgt={target}", f"out={out}", "train.log_every=1"]
        for _ in ("first", "second"):
            result = run_command([NMT_TRAIN, *options], until="step 1,")
            update_seconds = events(out, "log")[0]["seconds"]  # it depends on the batch, and not on the corpus
            row += [f"{result.seconds - update_seconds:.1f}", f"{result.peak_megabytes:,.0f}"]
        return row

    def translate(lines: int) -> list[str]:
        files = [f"input={repeated(sample, lines, work / 'src')}", f"output={work / 'hyp'}", f"stats={work / 'stats'}"]
        result = run_command([NMT_TRANSLATE, f"model={args.model}", *files])
        return [f"{lines:,}", f"{result.peak_megabytes:,.0f}", f"{stats_rate(work / 'stats'):,.0f}"]

    print(processor(), flush=True)
    print_table(["pairs", "first start, s", "peak MB", "second start, s", "peak MB"], map(start_training, args.pairs))
    # Every size repeats the same lines, so that only their number differs.
    sample = repeated(args.source, min(args.lines, default=0), work / "sample")
    print()
    print_table(["lines translated", "peak MB", "target tokens/s"], map(translate, args.lines))
