"""Time a corrector's speculative decoding (draft=source) against greedy search, and time one essay.

Both run in one process on the same model, after a warm-up, from text to text. That includes scoring the edits, which
costs both the same. The rows with raw=true leave it out, and so show the searches alone. The essay is the input's first
300 words as one paragraph, with the default options.
"""

from argparse import Namespace
from itertools import accumulate
from pathlib import Path
from typing import Any

import nmt
from nmt.parallel.devices import choose_devices
from nmt.text.correction.tokenized import detokenize
from tools.bench.measure import (
    DATA,
    REPEATS,
    Measure,
    flag,
    hardware,
    median_rates,
    per_second,
    print_table,
    read_stripped,
)

ESSAY_WORDS = 300
FLAGS = [
    flag("model", help="a corrector's model folder"),
    flag("--input", DATA / "jfleg/test.src", "which is detokenized"),
    flag("--lines", 400, "in batches; a quarter of them go one at a time"),
    flag("--device", "cpu"),
    flag("--precision", "fp32"),
    REPEATS,
]


def run(args: Namespace, work: Path) -> None:
    translator = nmt.Translator.load(args.model, devices=args.device, precision=args.precision)
    lines, rows = list(map(detokenize, read_stripped(args.input)[: args.lines])), []
    singles = [[line] for line in lines[::4]]
    cases = {
        "one sentence": (singles, False),
        "one sentence, raw=true": (singles, True),
        "16 sentences": ([lines[start : start + 16] for start in range(0, len(lines) // 2, 16)], False),
        "all": ([lines], False),
    }

    def correct(calls: list[list[str]], **options: Any) -> list[str]:
        return [text for call in calls for text in translator.translate(call, beam=1, **options)]

    def timer(calls: list[list[str]], outputs: dict[str, list[str]], draft: str, raw: bool) -> Measure:
        def work() -> int:
            outputs[draft] = correct(calls, draft=draft, raw=raw)
            return len(outputs[draft])

        correct([calls[0][:64]], draft=draft)
        return per_second(work)

    print(f"{hardware(choose_devices(args.device)[0])}; {args.precision}; sentences/s")
    for title, (calls, raw) in cases.items():
        outputs: dict[str, list[str]] = {}
        timers = {draft: timer(calls, outputs, draft, raw) for draft in ("none", "source")}
        slow, fast = median_rates(timers, args.repeats).values()
        equal = f"{sum(map(str.__eq__, *outputs.values()))} of {len(outputs['none'])}"
        rows.append([title, f"{slow:.1f}", f"{fast:.1f}", f"{fast / slow:.2f}", equal])
    print_table(["a call has", "draft=none", "draft=source", "ratio", "equal outputs"], rows)
    totals = accumulate(len(line.split()) for line in lines)
    essay = " ".join(lines[: 1 + sum(total < ESSAY_WORDS for total in totals)])
    (rate,) = median_rates({"essays": per_second(lambda: len(translator.translate([essay])))}, args.repeats).values()
    print(f"An essay of {len(essay.split())} words takes {1 / rate:.2f} s.")
