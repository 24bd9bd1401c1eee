"""Measure how time and memory grow with the input: from the command to the first update, and in translation."""

import argparse
import json
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from nmt.io.lines import read_lines
from tools.bench.measure import MULTI30K, NMT_TRAIN, NMT_TRANSLATE, processor, run


def repeat(path: Path, lines: int, copy: Path) -> Path:
    with copy.open("w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in islice(cycle(read_lines(str(path))), lines))
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a trained model for the source's language")
    parser.add_argument("--source", type=Path, default=MULTI30K / "train.en")
    parser.add_argument("--target", type=Path, default=MULTI30K / "train.de")
    parser.add_argument("--pairs", type=int, nargs="*", default=[1_000_000, 2_000_000, 3_000_000])
    parser.add_argument("--lines", type=int, nargs="*", default=[5000, 50_000])
    arguments = parser.parse_args()

    print(processor(), flush=True)
    with TemporaryDirectory() as scratch:
        work = Path(scratch)
        for pairs in arguments.pairs:
            source, target = (
                repeat(arguments.source, pairs, work / "src"),
                repeat(arguments.target, pairs, work / "tgt"),
            )
            keys = [f"data.train.src={source}", f"data.train.tgt={target}", f"out={work / str(pairs)}"]
            for start in ("first", "second"):
                result = run([NMT_TRAIN, *keys, "train.log_every=1"], until="step 1,")
                # An update is as long as its batch, so take it out of the time to start.
                update = json.loads((work / str(pairs) / "metrics.jsonl").read_text().splitlines()[0])["seconds"]
                print(
                    f"{pairs} pairs, {start} start: training after {result.seconds - update:.1f} s, "
                    f"peak {result.peak_megabytes:.0f} MB with the first update",
                    flush=True,
                )
        # The same lines over again, so that only their number differs.
        sample = repeat(arguments.source, min(arguments.lines, default=0), work / "sample")
        for lines in arguments.lines:
            keys = [f"input={repeat(sample, lines, work / 'src')}", f"output={work / 'hyp'}"]
            result = run([NMT_TRANSLATE, f"model={arguments.model}", *keys, f"stats={work / 'stats'}"])
            stats = json.loads((work / "stats").read_text())
            rate = stats["target_tokens"] / stats["seconds"]
            print(f"{lines} lines translated: peak {result.peak_megabytes:.0f} MB, {rate:.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
