"""Time speculative decoding (draft=source) against greedy search, with a corrector.

Both run in one process on the same model, after a warm-up. The time covers tokenizing, the encoder, the search and
detokenizing. The table also counts the outputs that are equal, and those that differ from their source.
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

import nmt
from nmt.io.lines import read_lines
from nmt.parallel.devices import choose_devices
from tools.bench.measure import DATA, REPEATS, Measure, flag, hardware, median_rates, per_second, print_table

BATCH_SIZES = (1, 32, None)
FLAGS = [
    flag("model", help="a corrector's model folder"),
    flag("--input", str(DATA / "jfleg/test.src")),
    flag("--device", "cpu"),
    flag("--precision", "fp32"),
    REPEATS,
]


def run(args: Namespace, work: Path) -> None:
    translator = nmt.Translator.load(args.model, devices=args.device, precision=args.precision)
    lines, rows = list(read_lines(args.input)), []

    def timer(options: dict[str, Any]) -> Measure:
        return per_second(lambda: len(translator.translate(lines, **options)))

    print(f"{hardware(choose_devices(args.device)[0])}; {args.precision}; {len(lines)} lines; sentences/s")
    for size in BATCH_SIZES:
        searches: dict[str, dict[str, Any]] = {
            "greedy": {"beam": 1, "batch_size": size},
            "speculative": {"draft": "source", "batch_size": size},
        }
        greedy, drafted = (translator.translate(lines, **options) for options in searches.values())  # also the warm-up
        slow, fast = median_rates({name: timer(options) for name, options in searches.items()}, args.repeats).values()
        equal, unedited = (sum(map(str.__eq__, greedy, other)) for other in (drafted, lines))
        rows.append(
            [size or "default", f"{slow:.0f}", f"{fast:.0f}", f"{fast / slow:.2f}", equal, len(lines) - unedited]
        )
    print_table(["batch size", "beam=1", "draft=source", "ratio", "equal outputs", "edited lines"], rows)
