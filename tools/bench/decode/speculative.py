"""Compare draft=source with greedy search, on a corrector and a file of sentences.

Both run in one process on the same model. The time covers tokenising, the encoder, the search and detokenising.
"""

import argparse
import time
from functools import partial
from typing import Any

import nmt
from nmt.io.lines import read_lines
from nmt.parallel.devices import choose_devices
from tools.bench.measure import MULTI30K, hardware, take_turns

SEARCHES: dict[str, dict[str, Any]] = {"greedy": {"beam": 1}, "draft": {"draft": "source"}}
BATCHES = {"one at a time": 1, "batches of 32": 32, "default batches": None}


def time_search(translator: nmt.Translator, lines: list[str], keys: dict[str, Any], turn: int) -> float:
    started = time.perf_counter()
    translator.translate(lines, **keys)
    return len(lines) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a corrector's folder")
    parser.add_argument("--input", default=str(MULTI30K.with_name("jfleg") / "test.src"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    translator = nmt.Translator.load(arguments.model, devices=arguments.device, precision=arguments.precision)
    lines = list(read_lines(arguments.input))
    print(f"{hardware(choose_devices(arguments.device)[0])}; {arguments.precision}; sentences/s")
    for name, size in BATCHES.items():
        searches = {search: keys | {"batch_size": size} for search, keys in SEARCHES.items()}
        greedy, drafted = (translator.translate(lines, **keys) for keys in searches.values())  # also the warm-up
        timers = {search: partial(time_search, translator, lines, keys) for search, keys in searches.items()}
        rates = take_turns(timers, arguments.turns)
        same, edited = (sum(map(str.__eq__, greedy, other)) for other in (drafted, lines))
        print(
            f"{name}: {rates['draft'] / rates['greedy']:.2f} times as fast; "
            f"{same} of {len(lines)} outputs are equal, and {len(lines) - edited} have an edit"
        )


if __name__ == "__main__":
    main()
