"""Distil a Multi30k model with recipe=student, and compare the student with its teacher and with no teacher.

The baseline is the same recipe and budget without a teacher. The teacher's shortlist is learnt from the same
translations as the student's. BLEU is on test_2016_flickr. Speeds are lines/s from text to text, in one process, on
that set alone and on --repeat copies of it. The ratio is to the teacher's default search, on the copies.
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

import nmt
from tools.bench.measure import MULTI30K, REPEATS, flag, median_rates, per_second, print_table, processor, read_stripped
from tools.bench.quality.multi30k import TEST, bleu, train

FLAGS = [
    flag("teacher", None, "a model that was trained on Multi30k"),
    flag("--options", [], "more options of nmt-train, for both students"),
    flag("--runs", None, "a folder to keep the two runs in, so that they are trained only once", type=Path),
    flag("--repeat", 10),
    REPEATS,
]


def run(args: Namespace, work: Path) -> None:
    student, baseline = ((args.runs or work) / name for name in ("student", "no-teacher"))
    for out, options in ((student, [f"teacher={args.teacher}"]), (baseline, [])):
        print(f"{out.name}: {train(['recipe=student', *options, *args.options], out).minutes:.1f} minutes")
    teacher, ours, theirs = (nmt.Translator.load(one, precision="int8") for one in (args.teacher, student, baseline))
    pairs = (read_stripped(next(student.glob(f"distilled/*.{side}-*.txt"))) for side in ("source", "target"))
    teacher.learn_shortlist(work / "shortlist", *pairs)
    systems: dict[str, tuple[nmt.Translator, dict[str, Any]]] = {
        "teacher, defaults": (nmt.Translator.load(args.teacher), {}),
        "teacher, int8, greedy, shortlist": (teacher, {"beam": 1, "shortlist": work / "shortlist"}),
        "student, int8, greedy, shortlist": (ours, {"beam": 1, "shortlist": True}),
        "student, int8, greedy": (ours, {"beam": 1}),
        "student, int8, beam 4": (ours, {}),
        "no teacher, int8, greedy": (theirs, {"beam": 1}),
        "no teacher, int8, beam 4": (theirs, {}),
    }
    lines = read_stripped(MULTI30K / f"{TEST}.en")

    def translate(name: str, copies: int = 1) -> list[str]:
        return systems[name][0].translate(lines * copies, **systems[name][1])

    def rates(copies: int) -> dict[str, float]:
        timers = {name: per_second(lambda name=name: len(translate(name, copies))) for name in [*systems][:5]}  # type: ignore[misc]
        return median_rates(timers, args.repeats)

    scores = {name: bleu(translate(name), TEST) for name in systems}
    short, long = rates(1), rates(args.repeat)
    speeds = {
        name: [f"{short[name]:,.0f}", f"{rate:,.0f}", f"{rate / long['teacher, defaults']:.1f}"]
        for name, rate in long.items()
    }
    print(processor())
    rows = ([name, f"{score:.2f}", *speeds.get(name, [""] * 3)] for name, score in scores.items())
    print_table(["", "BLEU", f"{len(lines):,} lines", f"{len(lines) * args.repeat:,} lines", "ratio"], rows)
